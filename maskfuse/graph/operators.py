"""The one table of what each operator is. One that is not in it is unknown, and is never taken for harmless."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple


class Trait(enum.Flag):
    NONE = 0
    # Its results are elements of its first input.
    MOVES = enum.auto()
    BOOLEAN = enum.auto()
    # A last-digit difference in its input can change its result altogether.
    DECIDES = enum.auto()
    # Runtimes compute it to a fixed number of decimals, however small the result.
    SQUASHES = enum.auto()
    # It multiplies its first input by weights.
    WEIGHS = enum.auto()
    RANDOM = enum.auto()
    # It multiplies its first two inputs as matrices.
    PRODUCT = enum.auto()
    # It divides by the number of the elements that it takes in.
    AVERAGES = enum.auto()


class Operator(NamedTuple):
    # The rule in `axes.py` that says where its axes go.
    rule: str
    traits: Trait = Trait.NONE
    # For a rule that takes an `axis` attribute: the default.
    axis: int = 0
    # For one that takes in several elements: the value of an element that adds nothing to the result.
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
    return OPERATORS.get(op, Operator("unknown"))


def has_trait(op: str, trait: Trait) -> bool:
    return bool(operator_of(op).traits & trait)


def _with_rule(rule: str) -> frozenset[str]:
    return frozenset(name for name, row in OPERATORS.items() if row.rule == rule)


ELEMENTWISE, RESHAPES, NATIVE_OPS = map(_with_rule, ("elementwise", "reshape", "recurrent"))
MOVES = frozenset(name for name in OPERATORS if has_trait(name, Trait.MOVES))
# Every spelling of a matrix product. `products.py` says which of its operands are the weights.
PRODUCTS = frozenset(name for name in OPERATORS if has_trait(name, Trait.PRODUCT))
# The spellings that the matcher evaluates. `prepare/products.py` writes an Einsum as one of these.
PLAIN_PRODUCTS = frozenset({"MatMul", "Gemm"})
CONVOLUTIONS = frozenset(name for name in _with_rule("window") if has_trait(name, Trait.WEIGHS))
# TensorFlow's cuDNN layers, which tf2onnx leaves in a model as they are. No ONNX runtime has them.
CUDNN_OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
