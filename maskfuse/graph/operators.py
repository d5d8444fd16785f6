"""The one table of what each operator is, and the named groups of operators.

An operator that is not in the table is unknown, and is never taken for harmless. No other file lists operator names.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple


class Trait(enum.Flag):
    """A fact about an operator. An operator may have several."""

    NONE = 0
    # The operator's results are elements of its first input.
    MOVES = enum.auto()
    # The operator's result is a bool.
    BOOLEAN = enum.auto()
    # A last-digit difference in the operator's input can change its result altogether.
    DECIDES = enum.auto()
    # Runtimes compute the operator to a fixed number of decimals, however small the result.
    SQUASHES = enum.auto()
    # The operator multiplies its first input by weights.
    WEIGHS = enum.auto()
    # The operator draws random numbers.
    RANDOM = enum.auto()
    # The operator multiplies its first two inputs as matrices.
    PRODUCT = enum.auto()
    # The operator divides by the number of the elements that it takes in.
    AVERAGES = enum.auto()


class Operator(NamedTuple):
    """One row of the table."""

    # The name of the rule in `axes.py` that says where the operator's axes go.
    rule: str
    traits: Trait = Trait.NONE
    # The default of the operator's `axis` attribute, if it has one.
    axis: int = 0
    # For an operator that combines several elements: the value of an element that adds nothing to the result.
    neutral: float | None = None


_ROWS = {
    "Add Sub Mul Div Pow Mod Min Max Sum Mean Where Clip PRelu BitShift": Operator("elementwise"),
    "Neg Abs Sqrt Reciprocal Exp Log BitwiseAnd BitwiseOr BitwiseXor BitwiseNot": Operator("elementwise"),
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh": Operator("elementwise"),
    "Tanh Relu LeakyRelu ThresholdedRelu Softsign HardSigmoid HardSwish": Operator("elementwise"),
    "Celu Gelu Mish Swish Shrink": Operator("elementwise"),
    "com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.BiasGelu": Operator("elementwise"),
    "Sigmoid Softplus Elu Selu Erf": Operator("elementwise", Trait.SQUASHES),
    "Cast Round Floor Ceil Sign": Operator("elementwise", Trait.DECIDES),
    "Less Greater LessOrEqual GreaterOrEqual": Operator("elementwise", Trait.BOOLEAN | Trait.DECIDES),
    "Equal Not And Or Xor IsNaN IsInf": Operator("elementwise", Trait.BOOLEAN),
    "Identity": Operator("elementwise", Trait.MOVES),
    "CastLike Dropout ai.onnx.ml.LabelEncoder": Operator("first_alone"),
    "DequantizeLinear BatchNormalization": Operator("per_channel", axis=1),
    "QuantizeLinear": Operator("per_channel", Trait.DECIDES, axis=1),
    "DynamicQuantizeLinear": Operator("from_axis", Trait.DECIDES),
    "Softmax LogSoftmax": Operator("along_axis", axis=-1, neutral=-math.inf),
    "LpNormalization": Operator("along_axis", axis=-1, neutral=0),
    "Hardmax": Operator("along_axis", Trait.DECIDES, axis=-1, neutral=-math.inf),
    "LRN": Operator("along_axis", axis=1),
    "CumSum": Operator("along_axis", neutral=0),
    "Trilu": Operator("triangle"),
    "Attention": Operator("attention"),
    "LayerNormalization RMSNormalization": Operator("from_axis", axis=-1),
    "GroupNormalization": Operator("from_axis", axis=1),
    "InstanceNormalization": Operator("from_axis", axis=2),
    "GlobalAveragePool": Operator("global_pool", Trait.AVERAGES, neutral=0),
    "GlobalMaxPool": Operator("global_pool", neutral=-math.inf),
    "GlobalLpPool": Operator("global_pool", neutral=0),
    "ReduceSum ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare": Operator("reduction", neutral=0),
    "ReduceMean": Operator("reduction", Trait.AVERAGES, neutral=0),
    "ReduceProd": Operator("reduction", neutral=1),
    "ReduceMax ReduceLogSumExp": Operator("reduction", neutral=-math.inf),
    "ReduceMin": Operator("reduction", neutral=math.inf),
    "ArgMax": Operator("reduction", Trait.DECIDES, neutral=-math.inf),
    "ArgMin": Operator("reduction", Trait.DECIDES, neutral=math.inf),
    "TopK": Operator("picks_along_axis", Trait.DECIDES, axis=-1),
    "Split": Operator("picks_along_axis", Trait.MOVES),
    "MaxPool": Operator("window", neutral=-math.inf),
    "AveragePool": Operator("window", Trait.AVERAGES, neutral=0),
    "LpPool": Operator("window", neutral=0),
    "Conv ConvTranspose": Operator("window", Trait.WEIGHS, neutral=0),
    "ConvInteger": Operator("window", Trait.WEIGHS),
    "STFT": Operator("spectra"),
    "DFT": Operator("fourier"),
    "MatMul MatMulInteger": Operator("matmul", Trait.WEIGHS | Trait.PRODUCT),
    "Gemm": Operator("gemm", Trait.WEIGHS | Trait.PRODUCT),
    "Einsum": Operator("einsum", Trait.WEIGHS | Trait.PRODUCT),
    "QLinearMatMul QLinearConv": Operator("unknown", Trait.WEIGHS),
    "com.microsoft.FusedMatMul com.microsoft.FusedGemm com.microsoft.MatMulNBits": Operator("unknown", Trait.PRODUCT),
    "com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat": Operator("unknown", Trait.PRODUCT),
    "LSTM GRU RNN": Operator("recurrent", Trait.WEIGHS),
    "Reshape Flatten Squeeze Unsqueeze": Operator("reshape", Trait.MOVES),
    "Expand Tile": Operator("repeat", Trait.MOVES),
    "ConstantOfShape": Operator("repeat"),
    "Transpose": Operator("transpose", Trait.MOVES),
    "Gather": Operator("gather", Trait.MOVES),
    "Slice": Operator("slice", Trait.MOVES),
    "Concat": Operator("concat"),
    "Pad": Operator("pad"),
    "Resize": Operator("resize"),
    "OneHot": Operator("one_hot", axis=-1),
    "ReverseSequence": Operator("reverse"),
    "RandomUniform RandomUniformLike RandomNormal RandomNormalLike": Operator("unknown", Trait.RANDOM),
    "Multinomial Bernoulli": Operator("unknown", Trait.RANDOM),
}
OPERATORS = {name: row for names, row in _ROWS.items() for name in names.split()}


def operator_of(op: str) -> Operator:
    """The operator's row of the table. An operator without a row gets the rule "unknown"."""
    return OPERATORS.get(op, Operator("unknown"))


def has_trait(op: str, trait: Trait) -> bool:
    return bool(operator_of(op).traits & trait)


def _with_rule(rule: str) -> frozenset[str]:
    """The names of all the operators whose axes follow this rule."""
    return frozenset(name for name, row in OPERATORS.items() if row.rule == rule)


ELEMENTWISE = _with_rule("elementwise")
RESHAPES = _with_rule("reshape")
# The recurrent operators of ONNX.
NATIVE_OPS = _with_rule("recurrent")
# Operators whose results are elements of their first input.
MOVES = frozenset(name for name in OPERATORS if has_trait(name, Trait.MOVES))
# Every spelling of a matrix product. `products.py` says which of its operands are the weights.
PRODUCTS = frozenset(name for name in OPERATORS if has_trait(name, Trait.PRODUCT))
# The spellings that the matcher evaluates. `prepare/products.py` writes an Einsum as one of these.
PLAIN_PRODUCTS = frozenset({"MatMul", "Gemm"})
CONVOLUTIONS = frozenset(name for name in _with_rule("window") if has_trait(name, Trait.WEIGHS))
# TensorFlow's cuDNN layers, which tf2onnx leaves in a model as they are. No ONNX runtime has them.
CUDNN_OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")

# Control flow that runs a body again and again.
LOOPS = frozenset({"Loop", "Scan"})
# Operators that read only the shape of their input, and none of its values.
SHAPE_READERS = frozenset({"Shape", "Size"})
# Operators that make a tensor from a few numbers, which are sizes as a rule.
TENSORS_FROM_SIZES = frozenset({"ConstantOfShape", "Range"})
# Control flow and shape arithmetic, which fixed sizes may make needless.
DECIDED_BY_SIZES = LOOPS | SHAPE_READERS | TENSORS_FROM_SIZES | {"If"}
# Operators that fail at run time whenever onnx's shape inference rejects the shapes of their inputs.
NEED_FITTING_SHAPES = (
    ELEMENTWISE - {"Clip"} | RESHAPES | PRODUCTS | NATIVE_OPS | _with_rule("window") | {"Concat", "Split", "Gather"}
)
# Operators that only change the type of their first input.
CASTS = frozenset({"Cast", "CastLike"})
# Operators whose result holds the values of their first input, perhaps in another order or type.
KEEPS_VALUES = MOVES | {"Cast", "ReverseSequence"}
# Operators that copy values from their inputs into their result, perhaps in another type.
COPIES = MOVES | {"Cast", "Concat"}
# Operators that turn strings into the ids that they stand for.
WORD_LOOKUPS = frozenset({"ai.onnx.ml.LabelEncoder", "ai.onnx.ml.CategoryMapper"})
# Operators that repeat their first input along some axes.
REPEATS = frozenset({"Expand", "Tile"})
# Operators that cut runs of positions out of their first input.
SLICES = frozenset({"Slice", "Split"})
# Operators that cut a part out of their first input, by bounds or by indices.
CUTS = SLICES | {"Gather"}
# Operators by which exporters take one step out of a sequence.
STEP_PICKERS = frozenset({"Gather", "Slice", "Squeeze"})
# Operators that the numbers of the steps go through on their way to a comparison with lengths.
POSITION_CARRIERS = RESHAPES | REPEATS | {"Cast", "Identity", "Transpose"}
# Operators that can add positions to an axis, and keep those that it has.
EXTENDERS = frozenset({"Pad", "Concat"})
# Operators that pad with their third input. For ConvInteger, that is the zero point of its data.
PADS_WITH_THIRD_INPUT = frozenset({"Pad", "ConvInteger"})
# Operators whose second input holds indices into the first.
GATHERS = frozenset({"Gather", "GatherElements", "GatherND"})
# ScatterElements, and its name before opset 11.
ELEMENT_SCATTERS = frozenset({"Scatter", "ScatterElements"})
# Operators that divide by their second input.
DIVISIONS = frozenset({"Div", "Mod"})
# Operators that give their input back if they have only one.
IDENTITIES_OF_ONE_INPUT = frozenset({"Concat", "Sum"})
# Operators that change nothing if their result has the shape of their first input.
IDENTITIES_IF_SAME_SHAPE = frozenset({"Reshape", "Flatten", "Expand", "Tile"})
# The reshapes that can merge axes or part them, and not only add or drop axes of size 1.
MERGING_RESHAPES = frozenset({"Reshape", "Flatten"})
# The reshapes that name the axes of size 1 which they add or drop.
UNIT_AXIS_RESHAPES = frozenset({"Squeeze", "Unsqueeze"})
# Operators that can swap two axes or reverse one, and keep the rank.
REORDERINGS = frozenset({"Transpose", "ReverseSequence", "Slice", "Gather"})
# Operators whose further inputs decide which elements of the first input move.
STEERED_MOVES = frozenset({"Gather", "Tile", "Slice"})
# Operators whose results are elements of any of their data inputs.
MOVES_AND_JOINS = MOVES | {"Concat", "Where"}
# Operators that round to a whole number in a fixed direction.
DIRECTED_ROUNDINGS = frozenset({"Ceil", "Floor"})
# Operators whose result is all zeros if any one operand is.
MULTIPLICATIONS = frozenset({"Mul", "MatMul"})
# Operators whose result is all zeros if every operand is.
ZERO_IF_ALL_ZERO = frozenset({"Add", "Concat"})
# Operators whose further outputs are indices or statistics, which count over all axes.
WITH_GLOBAL_OUTPUTS = frozenset({"MaxPool", "BatchNormalization"})
# Normalisations whose scale and bias broadcast like the operands of an elementwise node.
BROADCASTING_NORMS = frozenset({"LayerNormalization", "RMSNormalization"})
# Operators that, before opset 13, worked on all axes from the given one on.
SOFTMAXES = frozenset({"Softmax", "LogSoftmax", "Hardmax"})
# Reductions that give the position of an element, along one axis.
ARG_REDUCTIONS = frozenset({"ArgMax", "ArgMin"})
# Operators that slide a window over each channel on its own.
POOLINGS = _with_rule("window") - CONVOLUTIONS
# The index arithmetic that the builder works out itself, when all the operands are constant integers.
INDEX_ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Neg", "Max", "Min", "Clip", "Equal", "Greater", "Where", "Range", "Cast"}
    | {"Reshape", "Gather", "Concat", "Transpose", "Squeeze", "Unsqueeze", "ReduceProd"}
)
# Operators that can lower the rank, and keep all the elements in their order.
AXIS_REMOVERS = frozenset({"Squeeze", "Reshape"})
# Operators that scale their first input by their second.
SCALINGS = frozenset({"Mul", "Div"})
# With one more input, these raise their first input to at least that.
FLOORS = frozenset({"Max", "Clip"})
# The two elementwise operators by which exporters merge tensors. The order of their operands does not matter.
SUM_AND_PRODUCT = frozenset({"Add", "Mul"})
# The nodes that choose between a new state and an old one: `Where(m, new, old)`, or `m * new + (1 - m) * old`.
BLEND_PARTS = SUM_AND_PRODUCT | {"Where"}
# Operators that a mask of numbers goes through on its way from an input of the model to a step's blend.
MASK_CARRIERS = MOVES | {"Cast", "Sub", "Neg", "Add", "ReverseSequence", "SplitToSequence", "SequenceAt"}
# Operators that may be all or a part of a recurrent layer.
RECURRENT_PARTS = LOOPS | PRODUCTS | NATIVE_OPS | {"Sigmoid", "Tanh", *CUDNN_OPS}
# Operators that say which positions of an axis they take, and never how many they leave off.
PICKS_BY_PLACE = frozenset({"Gather", "Split"})
# Resize, and its name before opset 10.
RESIZES = frozenset({"Resize", "Upsample"})
# Operators whose float attributes became inputs at opset 11.
WITH_FLOAT_SETTINGS = frozenset({"Clip", "Pad"})

# Operators that add up all their operands.
PLAIN_SUMS = frozenset({"Add", "Sum"})
# Operators that add or subtract their operands.
SUMS_AND_DIFFERENCES = PLAIN_SUMS | {"Sub"}
# Operators by which a cell sums up the terms of a gate. A Gemm adds its third input.
GATE_SUMS = SUMS_AND_DIFFERENCES | {"Gemm"}
# Operators that may stand between a cell's matrix products and its activations.
BEFORE_ACTIVATIONS = MOVES | GATE_SUMS
# The four basic operations.
BASIC_ARITHMETIC = SCALINGS | {"Add", "Sub"}
# Operators that are an affine function of one operand if the others are constants.
AFFINE_IN_ONE_OPERAND = RESHAPES | BASIC_ARITHMETIC | SLICES | {"Transpose", "Neg", "Cast"}
# The two operators that take the largest or the smallest of their operands, element by element.
ELEMENTWISE_EXTREMES = frozenset({"Min", "Max"})
# Reductions that give the largest or the smallest element.
EXTREME_REDUCTIONS = frozenset({"ReduceMin", "ReduceMax"})
# Reductions that count the ones in a tensor of zeros and ones.
COUNTING_REDUCTIONS = frozenset({"ReduceSum", "ReduceL1"})
# Operators by which an unrolled step makes the factors of its blends from a mask.
STEP_FLAG_CARRIERS = AFFINE_IN_ONE_OPERAND | REPEATS | EXTREME_REDUCTIONS | {"Gather"}
# Activations that give a gate between 0 and 1.
SIGMOIDS = frozenset({"Sigmoid", "HardSigmoid"})
# The activations of the usual cells.
GATE_ACTIVATIONS = SIGMOIDS | {"Tanh"}
# Activations whose results stay within [-1, 1].
BOUNDED_ACTIVATIONS = GATE_ACTIVATIONS | {"Softsign"}
# Activations that no native recurrent op can apply.
FOREIGN_ACTIVATIONS = frozenset(
    {"Selu", "Celu", "Gelu", "Mish", "Swish", "HardSwish", "Softmax", "LogSoftmax", "PRelu"}
)
# Operators by which exporters write out a normalisation.
NORMALISATION_PARTS = frozenset({"ReduceMean", "GlobalAveragePool", "Sqrt", "Reciprocal"})
# Operators through which a step's input may enter a cell. A Concat joins it with the state, for one product.
CELL_ENTRIES = PLAIN_PRODUCTS | NATIVE_OPS | {"Concat"}
# Operators by which a GRU or a mask blends the old state into the new one.
OLD_STATE_READERS = frozenset({"Mul", "Sub", "Where"})
# Every operator that exporters use to write the step of an LSTM, a GRU or a simple RNN.
PLAIN_CELL_PARTS = (
    BEFORE_ACTIVATIONS
    | PLAIN_PRODUCTS
    | GATE_ACTIVATIONS
    | {"Einsum", "Mul", "Div", "Neg", "Concat", "Cast", "Where", "Min", "Max", "Clip"}
    | {"Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Softsign", "Softplus"}
)
# Operators that show that a step was quantised.
QUANTISED_STEP_OPS = frozenset({"MatMulInteger", "DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"})
# Operators by which an unrolled layer writes one step into a buffer.
STEP_WRITES = frozenset({"ScatterND", "ScatterElements"})
# Operators whose first output has the values of their first input, in another order or of another type.
MOVES_CASTS_AND_SORTS = MOVES | {"Cast", "ReverseSequence", "TopK"}
# Operators by which exporters turn a comparison or an input into a mask, or into lengths.
MASK_MAKERS = MOVES_CASTS_AND_SORTS | EXTREME_REDUCTIONS | {"Not", "Greater", "ReduceSum", "ReduceProd"}
# Operators that come from layers to which Keras gives a mask. It gives none to a maximum or a convolution.
MASKED_BY_KERAS = frozenset({"ReduceMean", "GlobalAveragePool", "Softmax"})

# Operators whose first result holds only elements of their first input, though the data may decide which.
PICKS = MOVES | GATHERS | {"Compress", "ReverseSequence", "MaxPool"}
# Sums, differences and products, whose results are bounded if their operands are.
POLYNOMIAL_ARITHMETIC = frozenset({"Add", "Sub", "Mul"})
# Operators that give only zeros and NaN if their first input is all zeros.
ZERO_KEEPERS = frozenset({"Div", "CumSum", "ReduceSum"})
# Operators that ONNX Runtime removes where they change nothing.
POSSIBLE_NO_OPS = frozenset({"Cast", "Identity", "Slice", "Expand", "Dropout"})
# Operators past which ONNX Runtime's optimiser moves a Transpose.
PASSED_BY_TRANSPOSES = ELEMENTWISE | {"Dropout", "Softmax", "Concat", "Pad", "Slice", "Squeeze"}

# Operators that give the values of their first input again, repeated or in another type.
REPEATS_AND_CAST = REPEATS | {"Cast"}
# Operators that take positions out of their first input by an index or by bounds.
INDEXED_PICKS = frozenset({"Gather", "Slice"})
# Operators that can take one entry out of a stack, such as one layer's state.
ENTRY_PICKS = SLICES | {"Gather"}
# Operators whose second input is the shape of their result.
WITH_TARGET_SHAPE = frozenset({"Reshape", "Expand"})
# Operators whose result has exactly the elements of all their inputs.
COPIES_AND_JOINS = frozenset({"Identity", "Concat"})
# Elementwise operators that give 0 for a first operand of 0, unless they divide by 0.
ZERO_AT_ZERO = frozenset({"Tanh", "Relu", "Div"})
# Operators that use a row's length to find a step.
STEP_FINDERS = frozenset(
    {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "OneHot", "ReverseSequence", "Slice"}
)
# TensorFlow's operations that Keras puts before a model's first layer, to fit an input to its declared shape.
TENSORFLOW_INPUT_FITTERS = frozenset({"Identity", "ExpandDims", "Squeeze"})
# ONNX Runtime's conversion to float16 leaves these in float32, and puts their Casts into the main graph.
LEFT_IN_FLOAT32 = ELEMENTWISE_EXTREMES | {"CumSum", "TopK"}
# Operators that compare two numbers.
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
# Operators whose results are polynomials in the sizes, if their operands are.
KEEP_POLYNOMIALS = MOVES_AND_JOINS | CASTS | CUTS | POLYNOMIAL_ARITHMETIC | {"Neg", "ReduceProd", "ReduceSum"}
