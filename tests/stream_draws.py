"""Draws models to stream: recurrent layers between operators that have sizes built in. It shares no code with maskfuse.

Each piece takes and gives a sequence as [batch, steps, WIDTH], and may move its axes about in between.
"""

import random

import numpy as np
from graphs import Graph, Spec
from onnx import TensorProto, helper, numpy_helper

WIDTH = 4
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
END = 2**62
# The opset from which an operator takes as inputs what were attributes.
INPUTS_SINCE = {"Slice": 10, "TopK": 10, "Pad": 11, "Split": 13, "ReduceSum": 13, "ReduceMean": 18, "ReduceMax": 18}


class Draw(Graph):
    """One model, with the feeds for one whole run of it."""

    def __init__(self, seed, opset=17, dtype=np.float32, rows=2, steps=6, is_fixed=(False, False)):
        super().__init__(Spec(opset=opset, dtype=dtype))
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = opset
        self.float = element_type(dtype)
        self.rows = rows
        self.steps = steps
        self.batch_dim = rows if is_fixed[0] else "n"
        self.steps_dim = steps if is_fixed[1] else "t"
        self.inputs = []
        # For each input, a function that gives new values for it.
        self.makers = {}
        self.outputs = []
        self.orders = {}
        self.time_axis = 1

    def pick(self, *choices):
        return self.random.choice(choices)

    def weights(self, *shape):
        return self.numbers.normal(size=shape) / 2

    def input(self, name, dims, make=None):
        sizes = [{"n": self.rows, "t": self.steps, "s": self.steps + 3}.get(dim, dim) for dim in dims]
        make = make or (lambda shape: self.weights(*shape).astype(self.spec.dtype))
        if name not in self.makers:
            self.makers[name] = lambda: make(sizes)
            self.inputs.append(helper.make_tensor_value_info(name, element_type(make(sizes).dtype), dims))
        return name

    def sequence(self, name, order, steps_dim=None):
        """An input whose axes are batch, steps and features, in this order unless it has one already."""
        order = self.orders.setdefault(name, order)
        dims = [self.batch_dim, steps_dim or self.steps_dim, WIDTH]
        return self.turned_back(self.input(name, [dims[axis] for axis in order]), order)

    def feeds(self):
        return {name: make() for name, make in self.makers.items()}

    def model(self):
        outputs = [helper.make_tensor_value_info(name, self.float, [None] * rank) for name, rank in self.outputs]
        graph = helper.make_graph(self.nodes, "drawn", self.inputs, outputs, self.stored)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8 if self.opset < 19 else 10)

    def set(self, op, x, outputs=None, attributes=None, **settings):
        """A node with settings that are attributes in early opsets, and inputs in this order in later ones."""
        attributes = attributes or {}
        if self.opset < INPUTS_SINCE[op]:
            return self(op, x, outputs=outputs, **settings, **attributes)
        return self(op, x, *settings.values(), outputs=outputs, **attributes)

    def cut(self, x, start, end, axis):
        return self.set("Slice", x, starts=[start], ends=[end], axes=[axis])

    def reduce(self, op, x, axis, keepdims=1):
        return self.set(op, x, attributes={"keepdims": keepdims}, axes=[axis])

    def turned(self, x, order):
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def turned_back(self, x, order):
        return self.turned(x, np.argsort(order).tolist())

    def size(self, x, axis):
        """The batch or the steps of a sequence, as a vector. An exporter may have built a fixed size in."""
        dim = (self.batch_dim, self.steps_dim)[axis]
        if isinstance(dim, int) and self.pick(True, True, False):
            return self.name([dim])
        return self("Gather", self("Shape", x), [axis])

    def shape(self, *parts):
        return self("Concat", *parts, axis=0)

    def count(self, x):
        """The number of steps, as a scalar."""
        return self("Squeeze", self.size(x, 1), [0])

    def as_float(self, x):
        return self("Cast", x, to=self.float)

    def filled(self, shape, value):
        return self("ConstantOfShape", shape, value=numpy_helper.from_array(np.array([value], self.spec.dtype)))

    def any_order(self):
        return self.random.sample(range(3), 3)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


# Pieces that look at no later step.


def dense(g, x):
    spelling = g.pick("matmul", "gemm", "einsum", "conv")
    if spelling == "gemm":
        bias = g.pick(g.weights(WIDTH), np.tile(g.weights(WIDTH), (g.rows * g.steps, 1)))
        rows = g("Gemm", g("Reshape", x, [-1, WIDTH]), g.weights(WIDTH, WIDTH), bias)
        return g("Reshape", rows, g.shape(g.pick([-1], g.size(x, 0)), g.size(x, 1), [WIDTH]))
    if spelling == "einsum" and g.opset >= 12:
        return g("Einsum", x, np.tile(g.weights(WIDTH, WIDTH), (g.steps, 1, 1)), equation="btc,tcd->btd")
    if spelling == "conv":
        return g.turned(g("Conv", g.turned(x, [0, 2, 1]), g.weights(WIDTH, WIDTH, 1)), [0, 2, 1])
    return g("MatMul", x, g.weights(WIDTH, WIDTH))


def all_positions(g, x):
    """Takes every position of the steps or of the batch, by a node that spells out how many there are."""
    axis = g.pick(0, 1, 1)
    size = (g.rows, g.steps)[axis]
    spelling = g.pick("gather", "gather", "slice", "expand", "tile", "reshape", "twice mirrored")
    if spelling == "gather":
        return g("Gather", x, np.arange(size), axis=g.pick(axis, axis - 3))
    if spelling == "slice":
        return g.cut(x, 0, g.pick(size, size + 2, END), axis)
    if spelling == "expand":
        return g("Expand", x, g.shape(g.size(x, 0), g.size(x, 1), [WIDTH]))
    if spelling == "tile":
        return g.cut(g("Tile", x, [1, 1, 2]), 1, 1 + WIDTH, 2)
    if spelling == "reshape":
        heads = g("Reshape", x, g.shape(g.size(x, 0), g.pick([-1], [0], g.size(x, 1)), [2, 2]))
        return g("Reshape", g("Softmax", heads, axis=3), g.shape([0], g.size(x, 1), [WIDTH]))
    backwards = np.arange(size)[::-1]
    return g("Gather", g("Gather", x, backwards, axis=axis), backwards, axis=axis)


def repeated_constant(g, x):
    """Meets a tensor that is alike at every step, and as long as the run."""
    row = g.weights(1, 1, WIDTH)
    full = g.shape(g.size(x, 0), g.size(x, 1), [WIDTH])
    spelling = g.pick("stored", "expand", "tile", "fill", "context")
    if spelling == "stored":
        other = np.tile(row, (g.rows, g.steps, 1))
    elif spelling == "expand":
        other = g("Expand", row, full)
    elif spelling == "tile":
        other = g("Tile", row, g.shape(g.size(x, 0), g.size(x, 1), [1]))
    elif spelling == "fill":
        other = g.filled(full, 0.5)
    else:
        context = g("Unsqueeze", g.input("context", [g.batch_dim, WIDTH]), [1])
        other = g("Tile", context, g.shape([1], g.size(x, 1), [1]))
    if g.pick(True, False):
        return g(g.pick("Add", "Mul", "Max"), x, other)
    return g("MatMul", g("Concat", *g.pick((x, other), (other, x)), axis=2), g.weights(2 * WIDTH, WIDTH))


def normalised(g, x):
    spelling = g.pick("layer", "batch", "instance", "mean")
    if spelling == "layer" and g.opset >= 17:
        scale = np.tile(g.weights(WIDTH), g.pick((1,), (1, 1, 1), (g.steps, 1)))
        return g("LayerNormalization", x, scale, axis=-1, epsilon=0.1)
    if spelling == "batch":
        return g("BatchNormalization", x, *[np.full(g.steps, 0.7)] * 4)
    if spelling == "instance":
        return g("InstanceNormalization", x, np.full(g.steps, 0.7), np.zeros(g.steps), epsilon=0.1)
    return g("Sub", x, g.reduce("ReduceMean", x, 2))


def resized(g, x):
    if g.opset < 13:
        return g("Tanh", x)
    mode = g.pick("nearest", "linear")
    if g.pick(True, False):
        wide = g("Resize", x, "", "", g.shape(g.size(x, 0), g.size(x, 1), [2 * WIDTH]), mode=mode)
    else:
        wide = g("Resize", x, "", g("Cast", [1, 1, 2], to=TensorProto.FLOAT), mode=mode)
    return g.cut(wide, 1, 1 + WIDTH, 2)


def padded(g, x, front, end, axis, fill):
    pads = [0] * 6
    pads[axis] = front
    pads[axis + 3] = end
    return g.set("Pad", x, pads=pads, value=fill)


def delayed(g, x):
    """Shifts the steps by padding and cutting them, as floats or as another type."""
    order = g.any_order()
    axis = order.index(1)
    count = g.pick(1, 2, g.steps + 1)
    dtype = g.pick(None, None, np.bool_, np.uint8, np.int8, np.int32) if g.opset >= 13 else None
    y = g.turned(x, order)
    fill = g.pick(0.0, 0.5)
    if dtype:
        y = g("Cast", g("Greater", y, 0.0), to=element_type(dtype))
        fill = np.array(g.pick(0, 1, 3), dtype)
    extra = g.pick(0, 0, 2)
    y = padded(g, y, count, extra, axis, fill)
    y = g.cut(y, 0, g.pick(-count - extra, g.steps), axis)
    y = g.turned_back(y, order)
    return g("Add", x, g.as_float(y) if dtype else y)


def after_a_block(g, x):
    """A causal convolution whose padding is joined on, or two that share one padding."""
    y = g.turned(x, [0, 2, 1])
    reaches = g.pick([1], [2], [1, 2])
    block = g.filled(g.shape(g.size(x, 0), [WIDTH, sum(reaches)]), g.pick(0, 0.5))
    y = g("Concat", block, y, axis=2)
    for reach in reaches:
        y = g("Tanh", g("Conv", y, g.weights(WIDTH, WIDTH, reach + 1), g.weights(WIDTH)))
        if g.pick(True, False, False):
            y = g("AveragePool", y, kernel_shape=[2], pads=[1, 0])
    return g.turned(y, [0, 2, 1])


def each_step_in_turn(g, x):
    """As Keras 3 writes a TimeDistributed over fixed steps."""
    if g.steps_dim != g.steps:
        return x
    y = g.turned(x, [1, 0, 2])
    kernel = g.name(g.weights(WIDTH, WIDTH))
    term = g.pick(g.weights(WIDTH), g.input("context", [g.batch_dim, WIDTH]), g("Gather", y, -1))
    steps = [g("Add", g("MatMul", g("Gather", y, step), kernel), term) for step in range(g.steps)]
    return g.turned(g("Concat", *(g("Unsqueeze", step, [0]) for step in steps), axis=0), [1, 0, 2])


def looked_up(g, x):
    """Goes through indices."""
    ids = g("ArgMax", x, axis=2, keepdims=0) if g.spec.dtype == np.float32 else None
    if ids is None:
        return x
    if g.pick(True, False):
        return g("Gather", g.weights(WIDTH, WIDTH), ids)
    return g("Add", x, g("OneHot", ids, WIDTH, [0.0, 1.0]))


def split_and_joined(g, x):
    order = g.any_order()
    axis = order.index(2)
    first, second = g.set("Split", g.turned(x, order), outputs=2, attributes={"axis": axis}, split=[1, WIDTH - 1])
    return g.turned_back(g("Concat", second, first, axis=axis), order)


def flattened(g, x):
    """Works on the steps and the rows as one axis, in either order."""
    order = g.pick([0, 1, 2], [1, 0, 2])
    y = g.turned(x, order)
    rows = g("Softmax", g("Flatten", y, axis=2), axis=1)
    sizes = [g.size(x, axis) for axis in order[:2]]
    return g.turned(g("Reshape", rows, g.pick(g("Shape", y), g.shape(*sizes, [-1]))), order)


def window(g, x):
    """A convolution or a pooling over the steps and the features, which are the two spatial axes in either order."""
    op = g.pick("Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
    size = g.pick(1, 2, 2, 3)
    dilation = g.pick(1, 2) if op.startswith("Conv") or (op == "MaxPool" and g.opset >= 10) else 1
    reach = (size - 1) * dilation
    across = g.pick(1, 2, 3)
    stride = g.pick(1, 1, 2, 3, 4)
    order = g.pick([0, 1, 2], [0, 2, 1])

    def spatial(along_steps, along_features):
        return [along_steps, along_features] if order[1] == 1 else [along_features, along_steps]

    settings = {"kernel_shape": spatial(size, across), "strides": spatial(1, stride)}
    if dilation > 1:
        settings["dilations"] = spatial(dilation, 1)
    if op == "AveragePool":
        settings["count_include_pad"] = g.pick(0, 1)
    if op in ("MaxPool", "AveragePool") and g.opset >= 10:
        settings["ceil_mode"] = g.pick(0, 0, 1)
    weights = [g.weights(1, 1, *spatial(size, across))] if op.startswith("Conv") else []

    y = g.turned(x, order)
    spelling = g.pick("pads", "chomp", "same", "padded")
    surplus = 0
    if op == "ConvTranspose" and spelling == "same":
        settings["output_shape"] = spatial(g.steps + reach, (WIDTH - 1) * stride + across)
        surplus = reach
    elif op == "ConvTranspose":
        settings["pads"] = [0, 0, *spatial(reach, 0)]
    elif spelling == "same":
        settings["auto_pad"] = g.pick("SAME_LOWER", "SAME_LOWER", "SAME_UPPER")
    elif spelling == "padded":
        y = padded(g, y, reach, 0, order.index(1), g.pick(0.0, -0.5))
        settings["auto_pad"] = g.pick("NOTSET", "VALID")
    else:
        surplus = reach if spelling == "chomp" else 0
        settings["pads"] = [*spatial(reach, across - 1), *spatial(surplus, 0)]

    y = g("Unsqueeze", y, [1])
    if op == "MaxPool" and g.opset >= 12 and g.pick(True, False):
        signs = g("Sub", g.as_float(g("Greater", y, 0.0)), g.pick(0.0, 2.0))
        y = g.as_float(g(op, g("Cast", signs, to=TensorProto.INT8), **settings))
    else:
        y = g(op, y, *weights, **settings)
    y = g.turned_back(g("Squeeze", y, [1]), order)
    if surplus:
        y = g.cut(y, 0, -surplus, 1)
    return g("Add", x, g.reduce("ReduceMean", y, 2))


def lengths(g):
    """Each row's number of valid steps. As floats they may have a fraction."""
    dtype = g.pick(np.int64, np.int32, np.float32)

    def make(shape):
        return (g.numbers.integers(0, 2 * g.steps + 1, shape) / 2).astype(dtype)

    return g.input("lengths", [g.batch_dim], make)


def is_below_lengths(g, position):
    dtype = g.pick(TensorProto.FLOAT, TensorProto.INT64)
    return g("Less", g("Cast", position, to=dtype), g("Cast", "lengths", to=dtype))


def zeroed_after_lengths(g, x):
    if g.opset < 11:
        return x
    lengths(g)
    positions = g("Unsqueeze", g("Range", 0, g.count(x), 1), [1])
    valid = g.turned(is_below_lengths(g, positions), [1, 0])
    return g("Mul", x, g("Unsqueeze", g.as_float(valid), [2]))


def with_other_input(g, x):
    """A second input that has the same steps."""
    return g("Add", x, g.sequence("beside", g.any_order()))


def other_sequence(g):
    """One vector for each row, from a sequence that is longer than the one to stream."""
    other = g.sequence("other", g.any_order(), g.pick("s", g.steps + 3))
    if g.pick(True, False):
        return g.reduce("ReduceMean", other, 1, keepdims=0)
    _, final = native(g, g.turned(other, [1, 0, 2]), "GRU")
    return final


def with_other_sequence(g, x):
    return g("Add", x, g("Unsqueeze", other_sequence(g), [1]))


# What a chunk cannot know.


def of_the_whole_run(g, x):
    """One vector for each row."""
    spelling = g.pick("last", "first", "mean", "count", "counts", "final", "branch", "bound")
    zeros = g.filled(g.shape(g.size(x, 0), [WIDTH]), 0)
    last = g("Gather", x, -1, axis=1)
    if spelling == "first":
        return g("Gather", x, 0, axis=1)
    if spelling == "mean":
        return g.reduce("ReduceMean", x, 1, keepdims=0)
    if spelling == "count":
        return g("Add", zeros, g("Div", 1.0, g.as_float(g.count(x))))
    if spelling == "counts":
        return g("Div", 1.0, g.as_float(g("Expand", g.count(x), g.shape(g.size(x, 0), [WIDTH]))))
    if spelling == "final":
        return native(g, g.turned(x, [1, 0, 2]), "GRU")[1]
    if spelling == "branch":
        branches = {}
        for name, op in (("then_branch", "Tanh"), ("else_branch", "Neg")):
            inner = g.inner()
            result = helper.make_tensor_value_info(inner(op, last), g.float, [None, WIDTH])
            branches[name] = helper.make_graph(inner.nodes, name, [], [result])
        return g("If", g.input("switch", [], lambda shape: np.array(True)), **branches)
    if spelling == "bound" and g.opset >= 10:
        start = g("ArgMax", g("Gather", last, 0), axis=0)
        part = g("Slice", g.weights(2 * WIDTH), start, g("Add", start, [WIDTH]))
        return g("Add", zeros, g("Reshape", part, [WIDTH]))
    return last


def across_time(g, x):
    spelling = g.pick("spread", "spread", "spread", "table", "scale", "mirror", "ahead", "position")
    if spelling == "table":
        return g("Add", x, g.weights(g.steps, WIDTH))
    if spelling == "scale" and g.opset >= 17:
        return g("LayerNormalization", x, g.weights(g.steps, WIDTH), axis=-1, epsilon=0.1)
    if spelling == "mirror":
        return g("Gather", x, np.arange(g.steps)[::-1], axis=1)
    if spelling == "ahead":
        return g.cut(padded(g, x, 0, 1, 1, 0.0), 1, END, 1)
    if spelling == "position" and g.opset >= 11:
        lengths(g)
        is_later = g("Cast", g("Range", 0, g.count(x), 1), to=TensorProto.BOOL)
        valid = g.turned(is_below_lengths(g, g("Unsqueeze", is_later, [1])), [1, 0])
        return g("Mul", x, g("Unsqueeze", g.as_float(valid), [2]))
    return g("Add", x, g("Unsqueeze", of_the_whole_run(g, x), [1]))


# Layers.


def native(g, x, op, lens="", states=()):
    """For a time-major sequence: the outputs at all steps, and at the last one."""
    rows = GATES[op] * WIDTH
    weights = [g.weights(1, rows, WIDTH), g.weights(1, rows, WIDTH), g.weights(1, 2 * rows)]
    y, final = g(op, x, *weights, lens, *states, hidden_size=WIDTH, outputs=2)
    return g("Squeeze", y, [1]), g("Squeeze", final, [0])


def initial_state(g, x):
    shape = g.shape(g.size(x, 0), [WIDTH])
    spelling = g.pick("zeros", "zeros", "fed", "fed", "stacked", "learned", "one row", "computed", "other", "whole")
    name = f"h{len(g.inputs)}"
    if spelling == "fed":
        return g.input(name, [g.batch_dim, WIDTH])
    if spelling == "stacked":
        return g("Gather", g.input("stacked", [2, g.batch_dim, WIDTH]), g.pick(0, 1))
    if spelling == "learned":
        return g("Expand", g.weights(1, WIDTH), shape)
    if spelling == "one row":
        return g("Expand", g.input(name, [1, WIDTH]), shape)
    if spelling == "computed":
        return g("Tanh", g.input(name, [g.batch_dim, WIDTH]))
    if spelling == "other":
        return other_sequence(g)
    if spelling == "whole" and g.pick(True, False):
        return of_the_whole_run(g, x)
    return g.filled(shape, 0)


def native_layer(g, x):
    op = g.pick("LSTM", "GRU", "RNN")
    count = g.pick(0, 2 if op == "LSTM" else 1)
    states = [g("Unsqueeze", initial_state(g, x), [0]) for _ in range(count)]
    # The RNN of ONNX Runtime 1.18 leaves the last output of an empty row unwritten.
    has_lengths = g.pick(True, False, False) and op != "RNN"
    lens = g("Cast", lengths(g), to=TensorProto.INT32) if has_lengths else ""
    y, final = native(g, g.turned(x, [1, 0, 2]), op, lens, states)
    return g.turned(y, [1, 0, 2]), final


def stacked_layers(g, x):
    """Two layers whose states are one input, as PyTorch exports them."""
    states = g.input(f"h{len(g.inputs)}", [2, g.batch_dim, WIDTH])
    y = g.turned(x, [1, 0, 2])
    for layer in range(2):
        state = g.pick(g.cut(states, layer, layer + 1, 0), g("Gather", states, [layer]))
        y, final = native(g, y, "GRU", states=[state])
    return g.turned(y, [1, 0, 2]), final


def unrolled_layer(g, x):
    if g.steps_dim != g.steps:
        return native_layer(g, x)
    kernel, recurrent = (g.name(g.weights(WIDTH, WIDTH)) for _ in range(2))
    state = initial_state(g, x)
    steps = []
    for step in range(g.steps):
        state = g("Tanh", g("Add", g("MatMul", g("Gather", x, step, axis=1), kernel), g("MatMul", state, recurrent)))
        steps.append(g("Unsqueeze", state, [1]))
    return g("Concat", *steps, axis=1), state


def within_each_frame(g, x):
    """A layer that runs along the features of each step, as in a dual-path model."""
    frames = g.turned(g("Reshape", g("Tile", x, [1, 1, 3]), [-1, 3, WIDTH]), [1, 0, 2])
    _, final = native(g, frames, "GRU")
    return g("Reshape", final, g.shape(g.size(x, 0), g.size(x, 1), [WIDTH]))


def loop(g, x, initial, advance, is_valid=None):
    """`advance(body, step, state)` gives the next state, and `is_valid(body, index)` a flag for each row."""
    body = g.inner()
    index, going, state = (next(g.names) for _ in range(3))
    new = advance(body, body("Gather", x, index, axis=1), state)
    shown = new
    if is_valid:
        valid = body("Unsqueeze", is_valid(body, index), [1])
        zeroed = body("Where", valid, new, 0.0)
        new = body("Where", valid, new, state)
        shown = g.pick(new, zeroed)
    scalars = [(index, TensorProto.INT64, []), (going, TensorProto.BOOL, [])]
    inputs = [*scalars, (state, g.float, [None, WIDTH])]
    outputs = [(body("Identity", going), TensorProto.BOOL, [])]
    outputs += [(body("Identity", value), g.float, [None, WIDTH]) for value in (new, shown)]
    declared = [[helper.make_tensor_value_info(*value) for value in values] for values in (inputs, outputs)]
    final, y = g("Loop", g.count(x), True, initial, body=helper.make_graph(body.nodes, "step", *declared), outputs=2)
    return g.turned(y, [1, 0, 2]), final


def captured(g, x):
    """A function that gives a step something from outside it."""
    spelling = g.pick(*["nothing"] * 5, "context", "other", "whole", "whole", "count", "ones", "last")
    if spelling == "context":
        return lambda body: g.input("context", [g.batch_dim, WIDTH])
    if spelling in ("other", "whole"):
        vector = other_sequence(g) if spelling == "other" else of_the_whole_run(g, x)
        return lambda body: vector
    if spelling == "count":
        count = g.count(x)
        return lambda body: body("Div", 1.0, body("Cast", count, to=g.float))
    if spelling == "ones":
        size = g.size(x, 1)
        return lambda body: body("Sin", body("MatMul", *[body("Expand", 1.0, size)] * 2))
    if spelling == "last":
        return lambda body: body("Gather", x, -1, axis=1)
    return lambda body: g.weights(WIDTH)


def validity(g):
    spelling = g.pick("none", "lengths", "mask")
    if spelling == "lengths":
        lengths(g)
        dtype = g.pick(TensorProto.FLOAT, TensorProto.INT64)
        cast = g("Cast", "lengths", to=dtype)
        return lambda body, index: body("Less", body("Cast", index, to=dtype), cast)
    if spelling == "mask":
        mask = g.input("mask", [g.batch_dim, g.steps_dim], lambda shape: g.numbers.random(shape) < 0.6)
        return lambda body, index: body("Gather", mask, index, axis=1)
    return None


def loop_layer(g, x):
    """A plain RNN, a cell that no native op computes, or a running maximum."""
    kind = g.pick("plain", "custom", "custom", "maximum")
    outside = captured(g, x)
    initial = initial_state(g, x)
    if kind == "maximum":
        lowest = g.pick(-np.inf, float(np.finfo(g.spec.dtype).min) / 2)
        initial = g.filled(g.shape(g.size(x, 0), [WIDTH]), lowest)

    def advance(body, step, state):
        of_input = body("Add", body("MatMul", step, g.weights(WIDTH, WIDTH)), outside(body))
        if kind == "maximum":
            return body("Max", of_input, state)
        total = body("Add", of_input, body("MatMul", state, g.weights(WIDTH, WIDTH)))
        return body("Tanh" if kind == "plain" else "Sin", total)

    return loop(g, x, initial, advance, None if kind == "maximum" else validity(g))


PIECES = [
    *[window] * 4,
    *[all_positions, delayed, repeated_constant] * 2,
    after_a_block,
    each_step_in_turn,
    looked_up,
    split_and_joined,
    flattened,
    dense,
    normalised,
    resized,
    zeroed_after_lengths,
    with_other_input,
    with_other_sequence,
    within_each_frame,
    across_time,
]
LAYERS = [*[native_layer, loop_layer] * 3, stacked_layers, unrolled_layer]


def drawn(seed, opsets):
    choices = random.Random(-seed)
    opset = choices.choice(opsets)
    dtype = choices.choice([np.float32] * 3 + [np.float16])
    is_fixed = (choices.random() < 0.4, choices.random() < 0.6)
    # Sizes often equal WIDTH, so that they do not tell one axis from another.
    g = Draw(seed, opset, dtype, choices.choice([1, 2, WIDTH]), choices.choice([2, WIDTH, 7]), is_fixed)
    order = g.pick([0, 1, 2], [1, 0, 2], [0, 2, 1], g.any_order())
    g.time_axis = order.index(1)
    x = g.sequence("x", order)
    for _ in range(g.pick(1, 1, 2)):
        for _ in range(g.pick(0, 1, 1, 2)):
            x = g.pick(*PIECES)(g, x)
        x, final = g.pick(*LAYERS)(g, x)
    if g.pick(True, False):
        x = g.pick(*PIECES)(g, x)
    g.outputs.append((g("Identity", g.turned(x, g.any_order())), 3))
    if g.pick(True, False):
        g.outputs.append((g("Identity", g.pick(final, g("Gather", x, g.pick(-1, g.steps - 1), axis=1))), 2))
    return g
