"""Models around native LSTM, GRU and RNN nodes, as keras2onnx, PyTorch and people with an editor write them."""

import numpy as np
import onnx
from graphs import Graph, Spec
from onnx import TensorProto, helper

FEATURES, UNITS = 3, 4
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64


class Sketch(Graph):
    def __init__(self, opset=15, seed=0):
        super().__init__(Spec(opset=opset))
        self.rng, self.inputs = np.random.default_rng(seed), []

    def input(self, name, shape, dtype=FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def weights(self, *shape):
        return self.rng.normal(size=shape) / 2

    def sum(self, data, axis, keepdims=0):
        if self.spec.opset < 13:
            return self("ReduceSum", data, axes=[axis], keepdims=keepdims)
        return self("ReduceSum", data, [axis], keepdims=keepdims)

    def swap(self, sequence):
        return self("Transpose", sequence, perm=[1, 0, 2])

    def embedded(self, sizes=("batch", "steps")):
        """Time-major features of the token ids `x`, and where those are not padding."""
        ids = self.input("x", sizes, INT32)
        return self.swap(self("Gather", self.weights(5, FEATURES), ids)), self("Not", self("Equal", ids, np.int32(0)))

    def native(self, x, lengths="", op="LSTM", direction="forward", width=FEATURES, states=(), **attributes):
        """The time-major sequence with its directions side by side, and the final states."""
        ways, rows = 1 + (direction == "bidirectional"), GATES[op] * UNITS
        weights = self.weights(ways, rows, width), self.weights(ways, rows, UNITS), self.weights(ways, 2 * rows)
        attributes |= {"hidden_size": UNITS, "direction": direction, "outputs": 2 + (op == "LSTM")}
        y, *finals = self(op, x, *weights, lengths, *states, **attributes)
        if ways == 1:
            return self("Squeeze", y, [1]), finals
        return self("Reshape", self("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]), finals

    def model(self, *outputs):
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, [], self.stored)
        graph.output.extend(helper.make_tensor_value_info(name, FLOAT, None) for name in outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.spec.opset)], ir_version=8)
        for value, inferred in zip(graph.output, onnx.shape_inference.infer_shapes(model).graph.output, strict=True):
            rank = len(inferred.type.tensor_type.shape.dim) or 3
            value.CopyFrom(helper.make_tensor_value_info(value.name, FLOAT, [None] * rank))
        model.graph.CopyFrom(graph)
        return model


COUNTS = {
    "plain": lambda g, valid: g.sum(g("Cast", valid, to=INT32), -1),
    "floats": lambda g, valid: g("Cast", g.sum(g("Cast", valid, to=FLOAT), 1), to=INT32),
    "guarded": lambda g, valid: g("Max", COUNTS["plain"](g, valid), np.int32(1)),
    "column": lambda g, valid: g("Reshape", g.sum(g("Cast", valid, to=INT32), 1, keepdims=1), [-1]),
    "complement": lambda g, valid: g(
        "Sub",
        g("Cast", g("Gather", g("Shape", valid), 1), to=INT32),
        COUNTS["plain"](g, g("Not", valid)),
    ),
}


def summed(op="LSTM", direction="forward", layers=1, count="plain", sizes=("batch", "steps"), opset=15, **attributes):
    """With `sequence_lens = sum(mask)`. Its outputs are the batch-major sequence and the last layer's final states."""
    g = Sketch(opset)
    x, valid = g.embedded(sizes)
    lengths, width = COUNTS[count](g, valid), FEATURES
    for _ in range(layers):
        x, finals = g.native(x, lengths, op, direction, width, **attributes)
        width = UNITS * (1 + (direction == "bidirectional"))
    return g.model(g.swap(x), *finals)


def with_lengths(op="LSTM", direction="forward", given_state=False, steps="steps"):
    g = Sketch()
    x, lengths = g.input("x", ["batch", steps, FEATURES]), g.input("lengths", ["batch"], INT64)
    ways, kinds = 1 + (direction == "bidirectional"), "hc"[: given_state * (1 + (op == "LSTM"))]
    states = [g.swap(g.input(kind, ["batch", ways, UNITS])) for kind in kinds]
    y, finals = g.native(g.swap(x), g("Cast", lengths, to=INT32), op, direction, states=states)
    return g.model(g.swap(y), *finals)


def packed(head=lambda g, y, counts: y):
    """As PyTorch exports pack_padded_sequence: the rows are sorted by length, and put back afterwards."""
    g = Sketch()
    x, valid = g.embedded()
    counts = g.sum(g("Cast", valid, to=INT64), 1)
    lengths, order = g("TopK", counts, g("Shape", counts), outputs=2)
    y, _ = g.native(g("Gather", x, order, axis=1), g("Cast", lengths, to=INT32), direction="bidirectional")
    places = g("Range", 0, g("Size", order), 1)
    return g.model(head(g, g("Gather", g.swap(y), g("ScatterElements", order, order, places)), counts))


def sorted_by_lengths(batch="batch", back="scatter", beside=False):
    """A packed forward GRU whose lengths are an input. `back` is how its rows return to their order, if they do."""
    g = Sketch()
    x, given = g.input("x", [batch, "steps", FEATURES]), g.input("lengths", [batch], INT64)
    lengths, order = g("TopK", given, g("Shape", given), outputs=2)
    y = g.swap(g.native(g.swap(g("Gather", x, order)), g("Cast", lengths, to=INT32), "GRU")[0])
    y = g("Concat", y, x, axis=2) if beside else y
    if back == "scatter":
        y = g("Gather", y, g("ScatterElements", order, order, g("Range", 0, g("Size", order), 1)))
    elif back == "sort":
        y = g("Gather", y, g("TopK", order, g("Shape", order), largest=0, outputs=2)[1])
    elif back == "wrongly":
        y = g("Gather", y, order)
    return g.model(y)
