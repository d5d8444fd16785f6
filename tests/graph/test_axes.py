"""Each row of the operator table against ONNX Runtime: one index along an axis is changed, to see what moves."""

import numpy as np
import onnx
import pytest
from natives import Sketch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from support import session

from maskfuse.graph.axes import links_of
from maskfuse.graph.labels import STEPS
from maskfuse.graph.model import Model
from maskfuse.graph.operators import OPERATORS
from maskfuse.graph.view import NotKnown
from maskfuse.match.timeline import Timeline

RNG = np.random.default_rng(0)


class Fed:
    """An input of the model. Any other operand is a constant."""

    def __init__(self, *shape, dtype=np.float32, limit=4):
        self.shape, self.dtype, self.limit = shape, np.dtype(dtype), limit

    def draw(self):
        if self.dtype.kind == "f":
            return RNG.uniform(0.1, 0.9, self.shape).astype(self.dtype)
        return RNG.integers(0, 2 if self.dtype.kind == "b" else self.limit, self.shape).astype(self.dtype)


def floats(*shape):
    return RNG.uniform(0.5, 1, shape).astype(np.float32)


def each(names, *inputs, **attributes):
    return [(name, inputs, attributes) for name in names.split()]


X, ROW, FLAGS, INTS = Fed(3, 4, 5), Fed(4, 1), Fed(3, 4, 5, dtype=bool), Fed(3, 4, 5, dtype=np.uint32, limit=9)
LONG, BYTES, ONE = Fed(2, 3, 9), Fed(2, 3, 4, dtype=np.uint8, limit=200), np.float32(0.1)
UNARY = """Neg Abs Sqrt Reciprocal Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Tanh Relu LeakyRelu
    ThresholdedRelu Softsign HardSigmoid HardSwish Celu Gelu Mish Swish Shrink Sigmoid Softplus Elu Selu Erf Round Floor
    Ceil Sign IsNaN IsInf Identity Dropout Clip com.microsoft.Gelu com.microsoft.FastGelu"""
REDUCTIONS = " ".join(name for name in OPERATORS if name.startswith("Reduce"))
AS_TENSORFLOW = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "mode": "nearest", "nearest_mode": "floor"}
EXAMPLES = [
    *each(UNARY, X),
    *each("Add Sub Mul Div Pow Min Max Sum Mean PRelu Less Greater LessOrEqual GreaterOrEqual Equal", X, ROW),
    *each("Mod", X, ROW, fmod=1),
    *each("com.microsoft.BiasGelu", X, Fed(5)),
    *each("And Or Xor", FLAGS, Fed(5, dtype=bool)),
    *each("Not", FLAGS),
    *each("BitwiseAnd BitwiseOr BitwiseXor", INTS, INTS),
    *each("BitwiseNot", INTS),
    *each("BitShift", INTS, INTS, direction="LEFT"),
    *each("Where", FLAGS, ROW, X),
    *each("Cast", X, to=TensorProto.DOUBLE),
    *each("CastLike", X, np.zeros(2)),
    *each("ai.onnx.ml.LabelEncoder", Fed(3, 4, dtype=np.int64), keys_int64s=[0, 1, 2], values_floats=[3.0, 4.0, 5.0]),
    *each("DequantizeLinear", BYTES, Fed(3)),
    *each("QuantizeLinear", X, ONE),
    *each("DynamicQuantizeLinear", X),
    *each("BatchNormalization", X, *[Fed(4)] * 4),
    *each("Softmax LogSoftmax LpNormalization Hardmax", X),
    *each("Softmax LogSoftmax Hardmax", X, axis=1),
    *each("Softmax LogSoftmax Hardmax", X, axis=1, opset=11),
    *each("LRN", Fed(2, 5, 3, 4), size=3),
    *each("CumSum", X, np.int64(1)),
    *each("LayerNormalization RMSNormalization", X, floats(5)),
    *each("LayerNormalization", X, floats(4, 5), axis=1),
    *each("GroupNormalization", X, floats(4), floats(4), num_groups=2),
    *each("InstanceNormalization", X, floats(4), floats(4)),
    *each("GlobalAveragePool GlobalMaxPool GlobalLpPool", X),
    *each(REDUCTIONS, X, [1]),
    *each(REDUCTIONS, X, [0], keepdims=0),
    *each("ReduceMean", X, axes=[-2], keepdims=0, opset=13),
    *each("ReduceSum", X),
    *each("ArgMax ArgMin", X, axis=1, keepdims=0),
    *each("TopK", X, [2], axis=1, outputs=2),
    *each("Split", X, [1, 3], axis=1, outputs=2),
    *each("MaxPool AveragePool LpPool", LONG, kernel_shape=[3], pads=[2, 0]),
    *each("MaxPool", LONG, kernel_shape=[2], strides=[2]),
    *each("Conv", LONG, floats(4, 3, 1)),
    *each("Conv", LONG, floats(4, 3, 2), dilations=[3], pads=[1, 2]),
    *each("Conv", LONG, floats(4, 3, 4), auto_pad="SAME_UPPER"),
    *each("Conv", LONG, floats(4, 3, 4), auto_pad="SAME_LOWER"),
    *each("Conv", Fed(2, 2, 6, 7), floats(2, 1, 2, 3), group=2, strides=[1, 2], pads=[1, 0, 0, 0]),
    *each("ConvTranspose", LONG, floats(3, 2, 3), pads=[0, 2]),
    *each("ConvTranspose", LONG, floats(3, 2, 2), dilations=[2]),
    *each("ConvTranspose", LONG, floats(3, 2, 2), strides=[2]),
    *each("ConvTranspose", LONG, floats(3, 2, 3), output_shape=[11]),
    *each("ConvTranspose", LONG, floats(3, 2, 4), output_shape=[9]),
    *each("ConvTranspose", LONG, floats(3, 2, 4), output_shape=[9], auto_pad="SAME_UPPER"),
    *each("ConvInteger", BYTES, np.ones((2, 3, 2), np.uint8)),
    *each("MatMul", X, Fed(5, 2)),
    *each("MatMul", X, Fed(5)),
    *each("MatMul", Fed(4), X),
    *each("MatMul", Fed(2, 1, 3, 4), X),
    *each("MatMulInteger", BYTES, Fed(4, 2, dtype=np.uint8)),
    *each("Gemm", Fed(3, 4), Fed(4, 5), Fed(5)),
    *each("Gemm", Fed(4, 3), Fed(5, 4), Fed(3, 1), transA=1, transB=1),
    *each("Einsum", X, Fed(5, 2), equation="...c,cd->d..."),
    *each("Einsum", X, X, equation="btc,bsc->bts"),
    *each("Einsum", Fed(4, 4, 3), equation="iij->ji"),
    *each("LSTM", X, floats(1, 8, 5), floats(1, 8, 2), hidden_size=2, outputs=3),
    *each("GRU", X, floats(2, 6, 5), floats(2, 6, 2), hidden_size=2, direction="bidirectional", outputs=2),
    *each("RNN", X, floats(1, 2, 5) / 9, floats(1, 2, 2), hidden_size=2, outputs=2),
    *each("Reshape", X, [3, 2, 2, 5]),
    *each("Reshape", X, [4, 3, 5]),
    *each("Reshape", Fed(2, 4, 6), [3, 4, 4]),
    *each("Flatten", X, axis=2),
    *each("Squeeze", Fed(3, 1, 4), [1]),
    *each("Unsqueeze", X, [1, -1]),
    *each("Expand", Fed(3, 1), [2, 1, 4]),
    *each("Tile", X, [1, 2, 1]),
    *each("Transpose", X, perm=[2, 0, 1]),
    *each("Transpose", X),
    *each("Gather", X, Fed(2, 3, dtype=np.int64), axis=1),
    *each("Gather", X, [3, 2, 1, 0], axis=1),
    *each("Gather", X, [0, 1, 2, 3], axis=1),
    *each("Gather", X, [1, 0, 2, 3], axis=1),
    *each("Gather", X, np.int64(1)),
    *each("Slice", X, [1], [-1], [2]),
    *each("Slice", X, [-1], [-99], [1], [-1]),
    *each("Slice", X, [0], [99], [2], [2]),
    *each("Concat", X, Fed(3, 2, 5), axis=1),
    *each("Concat", np.ones((3, 2, 5), np.float32), X, axis=1),
    *each("Pad", X, [0, 2, 0, 0, 1, 0]),
    *each("Pad", X, [0, 2, 0, 0, 0, 0], mode="reflect"),
    *each("Pad", X, [-1, 2], ONE, [2]),
    *each("Resize", X, "", np.array([1, 1, 2], np.float32)),
    *each("Resize", X, "", "", [3, 4, 8], mode="linear"),
    *each("Resize", X, "", "", [3, 4, 10], opset=13, **AS_TENSORFLOW),
    *each("OneHot", Fed(2, 3, dtype=np.int64), np.int64(4), np.array([0, 1], np.float32), axis=1),
    *each("ReverseSequence", X, np.array([1, 2, 3, 2])),
    *each("ReverseSequence", X, np.full(4, 3)),
    *each("Trilu", X),
    *each("DFT", Fed(2, 3, 8, 1), axis=2),
    *each("STFT", Fed(2, 16, 1), np.int64(4), floats(8)),
    *each("Attention", Fed(2, 3, 4, 5), Fed(2, 3, 6, 5), Fed(2, 3, 6, 5), Fed(2, 1, 4, 6)),
    *each("Attention", Fed(2, 3, 4), Fed(2, 5, 4), Fed(2, 5, 4), q_num_heads=2, kv_num_heads=2),
]
LATER = {"GroupNormalization": 21, "Gelu": 20, "RMSNormalization": 23, "Swish": 24, "Attention": 23}


def model_of(name, inputs, attributes):
    (domain, _, op), attributes = name.rpartition("."), dict(attributes)
    opset, outputs = attributes.pop("opset", LATER.get(name, 18)), attributes.pop("outputs", 1)
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"needs opset {opset}")
    outputs = [f"y{at}" for at in range(3 if op == "DynamicQuantizeLinear" else outputs)]
    names = ["" if isinstance(value, str) else f"x{at}" for at, value in enumerate(inputs)]
    named = dict(zip(names, inputs, strict=True))
    fed = {key: value for key, value in named.items() if isinstance(value, Fed)}
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **attributes)],
        "one",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in fed.items()],
        [onnx.ValueInfoProto(name=output) for output in outputs],
        [numpy_helper.from_array(np.asarray(v), k) for k, v in named.items() if k and k not in fed],
    )
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1 + ("ml" in domain))] * bool(domain)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets), fed


def may_move(link, index, size):
    """The positions of the result that a link lets an index reach."""
    if link.mirrored:
        return {size - 1 - index}
    return {index + link.front - back for back in range(link.reach + 1)}


@pytest.mark.parametrize(("name", "inputs", "attributes"), EXAMPLES, ids=[example[0] for example in EXAMPLES])
def test_nothing_moves_where_the_map_says_that_it_cannot(name, inputs, attributes):
    model, fed = model_of(name, inputs, attributes)
    try:
        loaded = session(model)
    except (Fail, InvalidGraph, NoKernel):
        assert name in LATER or name == "GlobalLpPool"
        pytest.skip("this ONNX Runtime lacks the operator")
    (node,), feeds = Model.of(model).scope.nodes, {key: value.draw() for key, value in fed.items()}
    for output, before in enumerate(loaded.run(None, feeds)[: 1 if "Dynamic" in name else None]):
        links = links_of(node, output)
        for key, value in fed.items():
            assert len(links[int(key[1:])]) == len(value.shape)
            for axis, link in enumerate(links[int(key[1:])]):
                if link and link.is_kept and value.shape[axis] > 1:
                    assert before.shape[link.axis] == value.shape[axis]
                for index in range(value.shape[axis]) if link and not link.mixes and value.shape[axis] > 1 else ():
                    changed, place = feeds[key].copy(), (slice(None),) * axis + (index,)
                    changed[place] = value.draw()[place]
                    after = loaded.run(None, feeds | {key: changed})[output]
                    moved = set(np.nonzero(~np.isclose(after, before, 1e-6, 1e-7, True))[link.axis].tolist())
                    assert moved <= may_move(link, index, value.shape[axis])


def test_every_row_of_the_table_has_an_example():
    known = {name for name, row in OPERATORS.items() if row.rule != "unknown"}
    # ConstantOfShape reads no values.
    assert known - {example[0] for example in EXAMPLES} == {"ConstantOfShape"}


@pytest.mark.parametrize("name", ["EyeLike", "RandomNormalLike", "com.example.Relu"])
def test_an_unknown_operator_is_not_taken_for_harmless(name):
    (node,) = Model.of(model_of(name, [X], {})[0]).scope.nodes
    with pytest.raises(NotKnown, match="nothing is known"):
        links_of(node)


def test_a_step_that_is_cut_out_does_not_lend_its_label_to_the_batch():
    """Keras takes the first step, to learn the shape of a layer's output."""
    g = Sketch()
    x = g.input("x", [7, "batch", 3])
    first, rows = g("Squeeze", g("Slice", x, [0], [1], [0]), [0]), g("Reshape", x, [-1, 3])
    scope = Model.of(g.model(first, rows)).scope
    assert Timeline(scope, [], {scope.tensors[x]: 0}).layout(scope.outputs[1]).labels == [STEPS]
