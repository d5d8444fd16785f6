"""Small models, and lists of layers, that the tests of several folders share."""

import random

import numpy as np
from graphs import GATES, Graph, Spec, build
from natives import FEATURES, INT64, UNITS, Sketch
from onnx import TensorProto, helper, numpy_helper
from support import BOTH, first


def value(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model_of(g, inputs, outputs, **extra):
    graph = helper.make_graph(g.nodes, "test", inputs, outputs, g.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8, **extra)


def matrices(model):
    return [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2 and tensor.dims[0] > 1]


def sum_of_mask(fused):
    """The known workaround: the same native node on the steps as they come, with `sequence_lens = sum(mask)`."""
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in fused.graph.initializer}
    lookup, g = (
        next(node for node in fused.graph.node if node.output[0] == first(fused, "LSTM").input[0]),
        Graph(Spec()),
    )
    lengths = g("ReduceSum", g("Cast", g("Cast", "x", to=TensorProto.BOOL), to=TensorProto.INT32), [1], keepdims=0)
    x = g("Gather", weights[lookup.input[0]], g("Transpose", "x"))
    y = g("LSTM", x, *(weights[name] for name in first(fused, "LSTM").input[1:4]), lengths, hidden_size=4)
    return model_of(g, fused.graph.input, [value(g("Transpose", g("Squeeze", y, [1]), perm=[1, 0, 2]), [None] * 3)])


def in_front_of(source, *made, inputs=None):
    """Puts nodes between the model's input and the layer, which now reads `inner`."""
    for node in source.graph.node:
        node.input[:] = ["inner" if name == "x" else name for name in node.input]
    for node in reversed(made):
        source.graph.node.insert(0, node)
    if inputs:
        source.graph.input[0].CopyFrom(inputs)
    return source


def with_strings():
    lookup = helper.make_node(
        "LabelEncoder",
        ["x"],
        ["ids"],
        domain="ai.onnx.ml",
        keys_strings=list("abcd"),
        values_int64s=[1, 2, 3, 4],
        default_int64=0,
    )
    cast = helper.make_node("Cast", ["ids"], ["inner"], to=TensorProto.INT32)
    source = in_front_of(build(vocabulary=5), lookup, cast, inputs=value("x", ["batch", "steps"], TensorProto.STRING))
    source.opset_import.add(domain="ai.onnx.ml", version=2)
    return source


def with_custom_operator(**layer):
    source = in_front_of(build(**layer), helper.make_node("Mystery", ["x"], ["inner"], domain="example"))
    source.opset_import.add(domain="example", version=1)
    return source


def sampling(model, keeps_outputs=True):
    """The model with a first output that is its former first one plus noise."""
    others = list(model.graph.output)
    model.graph.node.append(helper.make_node("RandomNormal", [], ["noise"], shape=[1]))
    model.graph.node.append(helper.make_node("Add", [others[0].name, "noise"], ["action"]))
    del model.graph.output[:]
    model.graph.output.append(helper.make_value_info("action", others[0].type))
    model.graph.output.extend(others if keeps_outputs else [])
    return model


def native_stack(direction):
    """As tf2onnx writes unmasked layers, with the lower one's sequence returned too."""
    g, ways = Sketch(), 1 + (direction == "bidirectional")
    x, zeros = g.swap(g.input("x", [7, 6, 3])), [np.zeros((ways, 7, UNITS), np.float32)] * 2
    x = g("ReverseSequence", x, np.full(7, 6)) if direction == "backward" else x
    attributes = {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh", "Tanh"] * 2} if ways == 2 else {}
    lower, _ = g.native(x, "", states=zeros, **attributes)
    upper, _ = g.native(lower, "", width=ways * UNITS, states=[zeros[0][:1]] * 2)
    return g.model(g.swap(lower), g.swap(upper))


def unmasked(extra=None, head=lambda g, y: y, op="LSTM", direction="bidirectional", ids=False, sizes=None):
    g = Sketch()
    x = g.embedded()[0] if ids else g.swap(g.input("x", [*(sizes or ["batch", "steps"]), FEATURES]))
    if extra:
        g.input(extra, *((["batch"], INT64) if extra == "lengths" else (["batch", "steps"], TensorProto.BOOL)))
    y, _ = g.native(x, op=op, direction=direction)
    y, finals = g.native(y, op=op, direction=direction, width=UNITS * (1 + (direction == "bidirectional")))
    return g.model(head(g, g.swap(y)), *finals)


# Large enough for the target to have a choice.
WIDE = {"features": 40, "units": 64, "scale": 0.1}


USUAL = [
    {"cell": "lstm", "vocabulary": 5, "outputs": ("last",)},
    {"cell": "lstm", "directions": BOTH, "emit": "zero", "layers": 2},
    {"cell": "lstm", "directions": BOTH, "outputs": ("sequence", "hidden", "cell")},
    {"cell": "gru", "directions": ("backward",), "given_state": True, "outputs": ("sequence", "hidden")},
    {"cell": "gru", "masking": "lengths", "features": 1},
    {"cell": "rnn", "emit": "zero", "outputs": ("sequence", "last")},
    {"cell": "gru", "masking": None, "directions": BOTH},
    {"cell": "lstm", "masking": None, "directions": ("backward",), "outputs": ("sequence", "cell")},
]


UNUSUAL = [
    {"cell": "gru_before"},
    {"cell": "lstm", "gate": "hard_sigmoid2", "masking": None},
    {"cell": "gru", "activation": "relu", "directions": BOTH},
    {"cell": "lstm", "peepholes": True, "outputs": ("sequence", "cell")},
    {"cell": "lstm", "gate": "tanh", "outputs": ("cell",)},
]


SQUASHES = ["tanh", "tanh", "relu", "linear", "softsign", "elu", "hard_sigmoid2", "scaled_tanh", "sigmoid"]


def random_spec(seed):
    rng = random.Random(seed)
    form, cell = rng.choice(["loop", "loop", "scan", "unrolled"]), rng.choice(list(GATES))
    product = rng.choice(["split", "per_gate", "gemm", "hoisted", *(["joined"] if cell in ("lstm", "rnn") else [])])
    return Spec(
        cell=cell,
        form=form,
        masking=rng.choice(["where", "blend", "inverted", "lengths", None]),
        emit=rng.choice(["previous", "zero", "state"]),
        directions=rng.choice([("forward",), ("backward",), ("forward", "backward"), ("backward", "forward")]),
        merge=rng.choice(["Concat", "Add", "Mul", "mean"]),
        layers=rng.choice([1, 1, 2]),
        outputs=tuple(rng.sample(["sequence", "last", "hidden", "cell"], rng.randint(1, 4))),
        given_state=rng.random() < 0.4,
        features=rng.choice([1, 3, 4]),
        units=rng.choice([1, 3, 4]),
        batch=rng.choice([None, None, 1, 4]),
        steps=rng.choice([2, 4]) if form == "unrolled" else rng.choice([None, None, 1, 4]),
        vocabulary=rng.choice([0, 0, 5]),
        product=product,
        gate=rng.choice(["sigmoid", "sigmoid", "hard_sigmoid2", "hard_sigmoid3", "hard_sigmoid_op"]),
        activation=rng.choice(SQUASHES),
        bias=rng.random() < 0.8,
        peepholes=rng.random() < 0.2,
        coupled=rng.random() < 0.2,
        forget_bias=rng.choice([0.0, 0.0, 1.0]),
        opset=rng.choice([11, 12, 13, 15, 18]),
        seed=seed,
    )
