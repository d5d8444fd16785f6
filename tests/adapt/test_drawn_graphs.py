"""Seeded graphs from the operator table around a layer. Each is refused, or streamed or repaired rightly."""

import random

import numpy as np
import pytest
from graphs import feeds_for
from natives import COUNTS, FLOAT, INT64, Sketch
from stream_runs import output_time_axes
from support import assert_close, run, session

import maskfuse
from maskfuse.graph.operators import OPERATORS

# Batch, steps and features are all of one size, so that no axis can be told from another by that.
SIZE = 4
RULES = {row.rule: [name for name in OPERATORS if OPERATORS[name].rule == row.rule] for row in OPERATORS.values()}
UNARY = ["Tanh", "Sigmoid", "Abs", "Neg", "Softplus", "Sin", "Erf", "Relu", "Elu"]


def along_last(g, x, rng, work):
    """`work` is for channels first, and slides along either the steps or the features."""
    order = rng.choice([[0, 2, 1], [0, 2, 1], [0, 1, 2]])
    return g("Transpose", work(g("Transpose", x, perm=order)), perm=order)


def window(g, x, rng):
    size, op = rng.choice([1, 2, 3]), rng.choice(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"])
    dilation = rng.choice([1, 2]) if "Conv" in op else 1
    reach = (size - 1) * dilation
    front = rng.choice([reach, reach, reach // 2, 0])
    operands = [g.weights(SIZE, SIZE, size)] if "Conv" in op else []
    settings = {"kernel_shape": [size], **({"dilations": [dilation]} if "Conv" in op else {})}

    def work(x):
        if op == "ConvTranspose":
            return g(op, x, *operands, pads=[reach - front, front], **settings)
        spelling = rng.choice(["attribute", "pad", "chomp", "join", "tail"])
        if spelling == "join" and front:
            sizes = g("Concat", g("Gather", g("Shape", x), [0, 1]), [front], axis=0)
            block = g("Expand", rng.choice([0.0, 0.5]), sizes)
            return g(op, g("Concat", block, x, axis=2), *operands, pads=[0, reach - front], **settings)
        if spelling == "tail":
            wide = g(op, g("Pad", x, [0, 0, front + 2, 0, 0, reach - front]), *operands, **settings)
            return g("Slice", wide, g("Neg", g("Gather", g("Shape", x), [2])), [2**62], [2])
        if spelling == "pad":
            fill = rng.choice([0.0, 0.0, 0.5])
            return g(op, g("Pad", x, [0, 0, front, 0, 0, reach - front], fill), *operands, **settings)
        if spelling == "chomp" and reach:
            return g("Slice", g(op, x, *operands, pads=[reach, reach], **settings), [0], [-reach], [2])
        return g(op, x, *operands, pads=[front, reach - front], **settings)

    return along_last(g, x, rng, work)


def reduction(g, x, rng):
    op, axis = rng.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceProd"]), rng.choice([0, 1, 2, 2])
    assert op in RULES["reduction"]
    return g("Add", x, g(op, g("Tanh", x), axes=[axis]))


def shifted(g, x, rng):
    axis, pads = rng.choice([1, 1, 2]), [0] * 6
    pads[axis], pads[axis + 3] = rng.choice([(1, 0), (3, 0), (2, 1), (0, 1)])
    start = rng.randint(0, sum(pads))
    end = rng.choice([[start - sum(pads) or 2**62], g("Add", g("Gather", g("Shape", x), [axis]), [start])])
    return g("Slice", g("Pad", x, pads, rng.choice([0.0, 0.5])), [start], end, [axis])


def regrouped(g, x, rng):
    shape, axis = rng.choice([([0, 0, 2, 2], 3), ([0, 0, 2, 2], 2), ([0, -1], 1), ([-1, SIZE], 1), ([-1, SIZE], 0)])
    return g("Reshape", g("Softmax", g("Reshape", x, shape), axis=axis), g("Shape", x))


def position(g, x, rng):
    size = g("Gather", g("Shape", x), rng.choice([1, 2]))
    return g("Add", x, g("Cast", rng.choice([size, g("Unsqueeze", g("Range", 0, size, 1), [1])]), to=FLOAT))


STEPS = [
    lambda g, x, rng: g(rng.choice([name for name in RULES["elementwise"] if name in UNARY]), x),
    lambda g, x, rng: g(rng.choice(["Add", "Mul", "Max"]), x, g.weights(*rng.choice([[SIZE], [SIZE], [SIZE, 1]]))),
    lambda g, x, rng: g("MatMul", *rng.choice([[x, g.weights(SIZE, SIZE)]] * 3 + [[g.weights(SIZE, SIZE), x]])),
    lambda g, x, rng: g(rng.choice(["Softmax", "LogSoftmax", "LpNormalization"]), x, axis=rng.choice([1, 2, 2])),
    lambda g, x, rng: g("LayerNormalization", x, g.weights(SIZE), axis=-1),
    lambda g, x, rng: g("CumSum", x, rng.choice([1, 2])),
    lambda g, x, rng: g("Transpose", x, perm=rng.choice([[0, 2, 1], [1, 0, 2]])),
    lambda g, x, rng: g("Slice", x, [-1], [-(2**62)], [rng.choice([1, 2])], [-1]),
    lambda g, x, rng: g("Gather", x, rng.choice([[3, 2, 1, 0], [1, 2, 3, 0]]), axis=rng.choice([1, 2])),
    lambda g, x, rng: g("Einsum", x, g.weights(SIZE, SIZE), equation=rng.choice(["btc,cd->btd", "btc,ts->bsc"])),
    lambda g, x, rng: g("InstanceNormalization", x, g.weights(SIZE), g.weights(SIZE)),
    lambda g, x, rng: g("BatchNormalization", x, *[np.abs(g.weights(SIZE)) + 0.5] * 4),
    *[window] * 5,
    reduction,
    *[shifted] * 2,
    regrouped,
    position,
]


def drawn(g, x, rng, most):
    for _ in range(rng.randint(0, most)):
        step = rng.choice(STEPS)(g, x, rng)
        x = g("Add", x, step) if rng.random() < 0.2 else step
    return x


def sizes_for(rng):
    return rng.choice([["batch", "steps"], ["batch", "steps"], ["batch", SIZE], [SIZE, SIZE]])


def stream_or_refuse(seed):
    rng, g = random.Random(seed), Sketch(17, seed)
    x = drawn(g, g.input("x", [*sizes_for(rng), SIZE]), rng, 2)
    y, _ = g.native(g.swap(x), op=rng.choice(["GRU", "LSTM"]), width=SIZE)
    source = g.model(drawn(g, g.swap(y), rng, 2))
    try:
        result = maskfuse.fuse(source, stream=True, check=False)
    except maskfuse.MaskfuseError as error:
        assert str(error).startswith("cannot stream the model")
        return False
    # The steps are whichever axis the layer runs along.
    axis = [dim.dim_param for dim in result.model.graph.input[0].type.tensor_type.shape.dim].index("steps")
    feeds = feeds_for(source, SIZE, SIZE)
    (want,) = run(source, feeds)
    live = maskfuse.Stream(result.model)
    parts = [part for chunk in np.split(feeds["x"], [1, 3], axis) for part in live.push({"x": chunk}).values()]
    (output_axis,) = output_time_axes(result).values()
    got = np.concatenate(parts, output_axis)
    (delay,) = result.report.delays.values()
    assert got.shape[output_axis] >= SIZE // result.report.hop - delay
    if got.size:
        assert_close([got], [want.take(range(got.shape[output_axis]), output_axis)], 1e-4)
    return True


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.quick("0", "1")
def test_streams_give_in_ragged_chunks_what_the_source_gives_whole(seed):
    assert sum(stream_or_refuse(12 * seed + each) for each in range(12))


def repair_or_refuse(seed):
    """The old model's final state for a row's valid steps alone, where the layer's input is worked out step by step."""
    rng, g = random.Random(seed), Sketch(17, seed)
    ids = g.input("x", sizes_for(rng), INT64)
    x, valid = drawn(g, g("Gather", g.weights(5, SIZE), ids), rng, 2), g("Not", g("Equal", ids, 0))
    lengths = COUNTS[rng.choice(list(COUNTS))](g, valid)
    if (change := rng.choice([None, None, None, "Min", "Add"])) is not None:
        lengths = g("Min", g(change, lengths, np.int32(2)), np.int32(SIZE - (change == "Min")))
    source = g.model(g.native(g.swap(x), lengths, "GRU", width=SIZE)[1][0], x)
    try:
        result = maskfuse.fuse(source, repair=True, masked_steps="previous", check=False)
    except maskfuse.MaskfuseError as error:
        assert str(error).startswith("cannot repair layer")
        return False
    assert change is None
    # Each valid id shows in the layer's input at its own step, or at the mirrored one.
    feeds = feeds_for(source, SIZE, SIZE)
    (final, x), layer = run(result.model, feeds), g.nodes[[node.op_type for node in g.nodes].index("GRU")]
    alone = Sketch(17)
    alone.names = g.names
    alone.stored = g.stored
    bare = session(alone.model(alone("GRU", alone.input("x", [None, 1, SIZE]), *layer.input[1:4], hidden_size=SIZE)))

    def agrees(order):
        rows = [x[row][valid[::order]] for row, valid in enumerate(feeds["x"] != 0)]
        want = [bare.run(None, {"x": row[:, None]})[0][-1, 0, 0] if len(row) else np.zeros(SIZE) for row in rows]
        return np.allclose(final[0], want, atol=1e-4)

    assert agrees(-1 if is_mirrored(g) else 1)
    return True


def is_mirrored(g):
    """Whether the drawn nodes turn the steps round an odd number of times."""
    constants = {tensor.name: tensor for tensor in g.stored}
    time, turns = 1, 0
    for node in g.nodes[: [node.op_type for node in g.nodes].index("GRU") - 1]:
        settings = {entry.name: entry for entry in node.attribute}
        if node.op_type == "Transpose":
            time = list(settings["perm"].ints).index(time)
        elif node.op_type == "Slice" and len(node.input) == 5:
            turns += np.frombuffer(constants[node.input[3]].raw_data, np.int64)[0] == time
        elif node.op_type == "Gather" and "axis" in settings:
            turns += settings["axis"].i == time
    return turns % 2 == 1


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.quick("0", "1")
def test_repairs_run_each_rows_valid_steps_alone(seed):
    assert sum(repair_or_refuse(12 * seed + each) for each in range(12))
