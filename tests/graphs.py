"""Builds recurrent layers in ONNX by hand, in many spellings. It shares no code with maskfuse."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

GATES = {"lstm": 4, "gru": 3, "gru_before": 3, "rnn": 1}


@dataclass(frozen=True)
class Spec:
    cell: str = "lstm"
    form: str = "loop"  # loop, scan, unrolled
    masking: str | None = "where"  # where, blend, inverted, lengths, None
    emit: str = "previous"  # previous, zero, state
    directions: tuple = ("forward",)  # forward, backward, or both
    merge: str = "Concat"  # Concat, Add, Mul, mean
    layers: int = 1
    outputs: tuple = ("sequence",)  # sequence, last, hidden, cell
    given_state: bool = False
    features: int = 3
    units: int = 4
    batch: int | None = None
    steps: int | None = None
    vocabulary: int = 0
    product: str = "split"  # split, per_gate, gemm, joined, hoisted
    # What the first layer does to each step's input: centred, differences, or a factor as a row or as a column.
    in_step: str | None = None
    centre: float = 0.0
    # A key of TWISTS, or projection, or context.
    twist: str | None = None
    gate: str = "sigmoid"
    activation: str = "tanh"
    bias: bool = True
    peepholes: bool = False
    coupled: bool = False
    forget_bias: float = 0.0
    scale: float = 0.5
    dtype: type = np.float32
    opset: int = 15
    seed: int = 0


class Graph:
    def __init__(self, spec, names=None, stored=None):
        self.spec, self.nodes = spec, []
        self.names = names or (f"t{number}" for number in itertools.count())
        self.stored = [] if stored is None else stored

    def inner(self):
        return Graph(self.spec, self.names, self.stored)

    def name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self.spec.dtype) if array.dtype.kind == "f" else array
        self.stored.append(numpy_helper.from_array(array, next(self.names)))
        return self.stored[-1].name

    def __call__(self, op, *inputs, outputs=None, **attributes):
        if op in ("Squeeze", "Unsqueeze") and self.spec.opset < 13:
            inputs, attributes = inputs[:1], {"axes": inputs[1]}
        names = [next(self.names) for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(op, [self.name(value) for value in inputs], names, names[0], **attributes))
        return names if outputs else names[0]


ACTIVATIONS = {
    "sigmoid": lambda g, v: g("Sigmoid", v),
    "tanh": lambda g, v: g("Tanh", v),
    "relu": lambda g, v: g("Relu", v),
    "linear": lambda g, v: v,
    "hard_sigmoid2": lambda g, v: g("Max", g("Min", g("Add", g("Mul", v, 0.2), 0.5), 1.0), 0.0),
    "hard_sigmoid3": lambda g, v: g("Mul", g("Clip", g("Add", v, 3.0), 0.0, 6.0), 1 / 6),
    "hard_sigmoid_op": lambda g, v: g("HardSigmoid", v, alpha=0.3, beta=0.4),
    "leaky_relu": lambda g, v: g("LeakyRelu", v, alpha=0.2),
    "thresholded_relu": lambda g, v: g("ThresholdedRelu", v, alpha=0.1),
    "elu": lambda g, v: g("Elu", v, alpha=0.7),
    "softsign": lambda g, v: g("Softsign", v),
    "softplus": lambda g, v: g("Softplus", v),
    "scaled_tanh": lambda g, v: g("Mul", g("Tanh", g("Mul", v, 0.66)), 1.7),
    # These have no native form.
    "swish": lambda g, v: g("Mul", v, g("Sigmoid", v)),
    "relu6": lambda g, v: g("Clip", v, 0.0, 6.0),
    "selu": lambda g, v: g("Selu", v),
}


def mean(g, value, axis):
    return g("ReduceMean", value, [axis]) if g.spec.opset >= 18 else g("ReduceMean", value, axes=[axis])


def normalised(g, value, axis=1):
    centred = g("Sub", value, mean(g, value, axis))
    return g("Div", centred, g("Sqrt", g("Add", mean(g, g("Mul", centred, centred), axis), 0.1)))


# What a cell does to the sum of each gate.
TWISTS = {
    "layer_norm": normalised,
    "softmax": lambda g, v: g("Softmax", v, axis=1),
    "reshaped": lambda g, v: g("Flatten", g("Sin", g("Reshape", v, [-1, 1, g.spec.units]))),
    # These mix the rows.
    "batch_norm": lambda g, v: normalised(g, v, 0),
    "running_sum": lambda g, v: g("CumSum", v, 0),
    "first_row": lambda g, v: g("Add", v, g("Gather", v, [0])),
    "row_count": lambda g, v: g("Div", v, g("Cast", g("Gather", g("Shape", v), 0), to=TensorProto.FLOAT)),
    "similarity": lambda g, v: g("MatMul", g("Tanh", g("MatMul", v, g("Transpose", v))), v),
}
ROW_WISE, ROW_MIXING = list(TWISTS)[:3], list(TWISTS)[3:]


class Cell:
    def __init__(self, g, spec, width, rng, in_step=None):
        self.spec, self.in_step, count, units = spec, in_step, GATES[spec.cell], spec.units
        self.order = rng.permutation(count)

        def weights(*shape):
            return rng.normal(size=shape) * spec.scale

        self.w, self.r, self.b = weights(width, count * units), weights(units, count * units), weights(2, count * units)
        self.peepholes = [g.name(weights(units)) for _ in range(3 * spec.peepholes)]
        self.known = {}

    def constant(self, g, key, array):
        """One initializer for all steps."""
        if key not in self.known:
            self.known[key] = g.name(array)
        return self.known[key]

    def project(self, g, x):
        """For the hoisted spelling, on the whole sequence."""
        return g("Add", g("MatMul", x, self.w), self.b[0] * self.spec.bias)

    def affine(self, g, value, side, gates):
        """The products for some gates, in the order asked for."""
        spec, matrix = self.spec, (self.w, self.r)[side]
        columns = [slice(self.order[gate] * spec.units, (self.order[gate] + 1) * spec.units) for gate in gates]

        def product(part):
            key = (side, part.start)
            weights, bias = matrix[:, part], self.constant(g, (*key, "b"), self.b[side, part] * spec.bias)
            if spec.product == "gemm":
                return g("Gemm", value, self.constant(g, key, weights.T), bias, transB=1)
            result = g("MatMul", value, self.constant(g, key, weights))
            return g("Add", result, bias) if spec.bias else result

        if spec.product == "per_gate":
            return [product(part) for part in columns]
        whole = value if spec.product == "hoisted" and not side else product(slice(None))
        parts = g(
            "Split",
            whole,
            axis=1,
            outputs=len(self.order),
            **({"num_outputs": len(self.order)} if spec.opset >= 18 else {}),
        )
        return [parts[self.order[gate]] for gate in gates]

    def sums(self, g, x, h, gates):
        sums = self.plain_sums(g, x, h, gates)
        if self.spec.twist == "context":
            return [g("Add", value, "context") for value in sums]
        return [TWISTS.get(self.spec.twist, lambda g, v: v)(g, value) for value in sums]

    def plain_sums(self, g, x, h, gates):
        if self.spec.product == "joined":
            whole = g("MatMul", g("Concat", x, h, axis=1), self.constant(g, "joined", np.concatenate([self.w, self.r])))
            units = self.spec.units
            return [g("Slice", whole, [self.order[i] * units], [(self.order[i] + 1) * units], [1]) for i in gates]
        return [g("Add", a, b) for a, b in zip(self.affine(g, x, 0, gates), self.affine(g, h, 1, gates), strict=True)]

    def prepared(self, g, x):
        factors = self.constant(g, "factors", np.arange(self.spec.features) / 2 + 0.7)
        if self.in_step == "centred":
            return g("Div", g("Sub", x, self.constant(g, "mean", np.full(len(self.w), self.spec.centre))), factors)
        if self.in_step == "differences":
            return g("Sub", *(g("Slice", x, [start], [start + len(self.w)], [1]) for start in (1, 0)))
        return g("Mul", x, g("Unsqueeze", factors, [int(self.in_step == "column")]))

    def step(self, g, x, h, c=None):
        spec, x = self.spec, self.prepared(g, x) if self.in_step else x
        gate, act = (lambda v, name=name: ACTIVATIONS[name](g, v) for name in (spec.gate, spec.activation))
        if spec.cell == "rnn":
            return [act(*self.sums(g, x, h, [0]))]
        if spec.cell == "lstm":
            i, f, n, o = self.sums(g, x, h, range(4))

            def peep(value, state, index):
                return g("Add", value, g("Mul", state, self.peepholes[index])) if spec.peepholes else value

            f = gate(peep(g("Add", f, spec.forget_bias) if spec.forget_bias else f, c, 1))
            i = g("Sub", 1.0, f) if spec.coupled else gate(peep(i, c, 0))
            c = g("Add", g("Mul", f, c), g("Mul", i, act(n)))
            h = g("Mul", gate(peep(o, c, 2)), act(c))
            if spec.twist == "projection":
                h = g("MatMul", h, self.constant(g, "projection", self.r[:, : spec.units][::-1]))
            return [h, c]
        z, r = map(gate, self.sums(g, x, h, range(2)))
        if spec.cell == "gru":
            remembered = g("Mul", r, *self.affine(g, h, 1, [2]))
        else:
            (remembered,) = self.affine(g, g("Mul", r, h), 1, [2])
        n = act(g("Add", *self.affine(g, x, 0, [2]), remembered))
        # Some cells call the complement of z the update gate.
        kept, renewed = (g("Sub", 1.0, z), z) if spec.coupled else (z, g("Sub", 1.0, z))
        return [g("Add", g("Mul", kept, h), g("Mul", renewed, n))]


def masked_step(g, cell, x, mask, carried):
    """`carried` is the previous output and the states. Returns the same after one step."""
    spec, new = g.spec, cell.step(g, x, *carried[1:])
    if not spec.masking:
        return [g("Identity", new[0]), *new]

    def select(valid, masked):
        if spec.masking == "blend":
            to = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
            return g("Add", g("Mul", g("Cast", mask, to=to), valid), g("Mul", masked, g("Cast", g("Not", mask), to=to)))
        return g("Where", mask, masked, valid) if spec.masking == "inverted" else g("Where", mask, valid, masked)

    other = {"previous": carried[0], "state": carried[1], "zero": np.zeros((1, spec.units))}[spec.emit]
    return [select(new[0], other), *(select(*pair) for pair in zip(new, carried[1:], strict=True))]


def flip(g, sequence):
    return g("Slice", sequence, [-1], [-(2**62)], [0], [-1])


def direction(g, cell, x, mask, states, backward):
    """One direction over time-major x. Returns the outputs in the order they ran, and the final states."""
    spec = g.spec
    x = cell.project(g, x) if spec.product == "hoisted" else x
    if backward:
        x, mask = flip(g, x), mask and flip(g, mask)
    steps = g("Gather", g("Shape", x), 0)
    zeros = g("Expand", 0.0, g("Concat", g("Gather", g("Shape", x), [1]), [spec.units], axis=0))
    carried = [zeros, *(state or zeros for state in states)]

    def mask_at(graph, index):
        if spec.masking != "lengths":
            return mask and graph("Gather", mask, index)
        if backward:
            index = graph("Sub", graph("Sub", steps, 1), index)
        return graph("Less", index, graph("Unsqueeze", "lengths", [1]))

    if spec.form == "unrolled":
        outputs = []
        for index in range(spec.steps):
            carried = masked_step(g, cell, g("Gather", x, index), mask_at(g, index), carried)
            outputs.append(g("Unsqueeze", carried[0], [0]))
        return g("Concat", *outputs, axis=0), carried[1:]

    body, floats = g.inner(), helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
    index, second, *inside = (next(g.names) for _ in range(2 + len(carried)))

    def typed(names, dtype, rank):
        return [helper.make_tensor_value_info(name, dtype, [None] * rank) for name in names]

    step = second if spec.form == "scan" else body("Gather", x, index)
    after = masked_step(body, cell, step, mask_at(body, index), inside)
    results = typed([*after, body("Identity", after[0])], floats, 2)
    counter = typed([index], TensorProto.INT64, 0)
    if spec.form == "scan":
        results = [*typed([body("Add", index, 1)], TensorProto.INT64, 0), *results]
        graph = helper.make_graph(body.nodes, "body", [*counter, *typed([*inside, second], floats, 2)], results)
        _, _, *final, sequence = g("Scan", 0, *carried, x, body=graph, num_scan_inputs=1, outputs=len(results))
    else:
        ends = [typed([name], TensorProto.BOOL, 0) for name in (second, body("Identity", second))]
        graph = helper.make_graph(
            body.nodes, "body", [*counter, *ends[0], *typed(inside, floats, 2)], ends[1] + results
        )
        _, *final, sequence = g("Loop", steps, np.array(True), *carried, body=graph, outputs=len(results))
    return sequence, final


def build(spec=None, **changes):
    spec = spec or Spec(**changes)
    g, rng, floats = (
        Graph(spec),
        np.random.default_rng(spec.seed),
        helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)),
    )
    sizes = [spec.batch or "batch", spec.steps or "steps"]
    if spec.vocabulary:
        inputs = [helper.make_tensor_value_info("x", TensorProto.INT32, sizes)]
        x = g("Gather", rng.normal(size=(spec.vocabulary, spec.features)), "x")
    else:
        x, inputs = "x", [helper.make_tensor_value_info("x", floats, [*sizes, spec.features])]
    x, mask, width = g("Transpose", x, perm=[1, 0, 2]), None, spec.features - (spec.in_step == "differences")
    if spec.masking == "lengths":
        inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT64, sizes[:1]))
    elif spec.masking:
        if not spec.vocabulary:
            inputs.append(helper.make_tensor_value_info("mask", TensorProto.BOOL, sizes))
        mask = g("Not", g("Equal", "x", np.int32(0))) if spec.vocabulary else "mask"
        mask = g(
            "Transpose", g("Unsqueeze", g("Not", mask) if spec.masking == "inverted" else mask, [2]), perm=[1, 0, 2]
        )

    if spec.twist == "context":
        inputs.append(helper.make_tensor_value_info("context", floats, [sizes[0], spec.units]))

    results = []
    for layer in range(spec.layers):
        sequences = []
        for way in spec.directions:
            states = [spec.given_state and f"state{layer}_{way}_{kind}" for kind in "hc"[: 1 + (spec.cell == "lstm")]]
            inputs += [helper.make_tensor_value_info(name, floats, [sizes[0], spec.units]) for name in states if name]
            cell = Cell(g, spec, width, rng, None if layer else spec.in_step)
            sequence, final = direction(g, cell, x, mask, states, way == "backward")
            sequences.append(flip(g, sequence) if way == "backward" and len(spec.directions) == 2 else sequence)
            if "last" in spec.outputs and layer == spec.layers - 1:
                results.append((g("Squeeze", g("Slice", sequence, [-1], [2**31 - 1], [0]), [0]), 2))
            results += [
                (state, 2) for kind, state in zip(("hidden", "cell"), final, strict=False) if kind in spec.outputs
            ]
        x, width = sequences[0], spec.units
        if len(sequences) == 2 and spec.merge == "Concat":
            x, width = g("Concat", *sequences, axis=2), 2 * width
        elif len(sequences) == 2:
            x = g("Div", g("Add", *sequences), 2.0) if spec.merge == "mean" else g(spec.merge, *sequences)
    if "sequence" in spec.outputs or not results:
        results.append((g("Transpose", x, perm=[1, 0, 2]), 3))
    outputs = [helper.make_tensor_value_info(name, floats, [None] * rank) for name, rank in results]
    graph = helper.make_graph(g.nodes, "layers", inputs, outputs, g.stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", spec.opset)], ir_version=8)
    onnx.checker.check_model(model)
    return model


def side_by_side(*models):
    """One model with the layers of them all, on the same inputs."""
    joined = copy.deepcopy(models[0])
    for number, model in enumerate(models[1:]):
        model, prefix = copy.deepcopy(model), f"m{number}_"
        inputs = {value.name for value in model.graph.input}
        graphs = [model.graph, *(a.g for node in model.graph.node for a in node.attribute if a.HasField("g"))]
        for graph in graphs:
            for item in (*graph.initializer, *graph.input, *graph.output, *graph.node):
                item.name = item.name if item.name in inputs else prefix + item.name
            for names in (names for node in graph.node for names in (node.input, node.output)):
                names[:] = [name if name in inputs else prefix + name for name in names]
        for field in ("node", "initializer", "output"):
            getattr(joined.graph, field).extend(getattr(model.graph, field))
    return joined


def with_stale_sizes(model, batch, steps, only=None):
    """A copy whose inner tensors declare the sizes that they had before someone made its inputs dynamic."""
    pinned, stale = copy.deepcopy(model), copy.deepcopy(model)
    for value in pinned.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_value = dim.dim_value or {"batch": batch, "steps": steps}[dim.dim_param]
    chosen = {name for node in model.graph.node if not only or node.op_type in only for name in node.output}
    inferred = onnx.shape_inference.infer_shapes(pinned).graph.value_info
    stale.graph.value_info.extend(value for value in inferred if value.name in chosen)
    return stale


def feeds_for(model, batch=7, steps=6, seed=0, centre=0.0):
    """Rows padded at the end, at the front, with holes, wholly, not at all and to one step, then at random."""
    rng, sizes = np.random.default_rng(seed), model.graph.input[0].type.tensor_type.shape.dim
    batch, steps = sizes[0].dim_value or batch, sizes[1].dim_value or steps
    valid, time = rng.random((batch, steps)) < rng.random((batch, 1)), np.arange(steps)
    rows = [time < steps // 2, time >= steps // 2, time % 2 == 1, time < 0, time >= 0, time == steps // 2]
    for row in range(min(batch, 6)):
        valid[row] = rows[(row + seed) % 6]
    feeds = {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = [dim.dim_value or (steps if axis else batch) for axis, dim in enumerate(kind.shape.dim)]
        if value.name in ("mask", "lengths"):
            feeds[value.name] = valid.copy() if value.name == "mask" else valid.sum(axis=1)
        elif dtype.kind == "i":
            feeds[value.name] = (rng.integers(1, 5, shape) * valid).astype(dtype)
        else:
            feeds[value.name] = rng.normal(centre if value.name == "x" else 0.0, size=shape).astype(dtype)
    return feeds
