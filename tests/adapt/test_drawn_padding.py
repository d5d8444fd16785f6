"""`add_mask=` on drawn front ends and heads. Each row must give what the source gives on its valid steps alone.

The oracle is the source in ONNX Runtime. For a source of fixed steps it is the same draw with dynamic ones.
"""

import random

import numpy as np
import pytest
from natives import FLOAT, INT64, UNITS, Sketch
from onnx import TensorProto
from support import assert_close, run, session

import maskfuse
from maskfuse.graph.operators import OPERATORS

WIDTH = UNITS
STEPS = 9
ROWS = np.array(
    [
        [1, 1, 1, 1, 1, 1, 0, 0, 0],
        [0, 0, 0, 0, 1, 1, 1, 1, 1],
        [1, 0, 1, 1, 0, 1, 1, 0, 1],
        [1, 1, 1, 1, 1, 1, 1, 1, 1],
        [0, 0, 0, 0, 0, 0, 0, 0, 0],
    ],
    bool,
)


def of_kind(rule):
    return [name for name, row in OPERATORS.items() if row.rule == rule]


def channels_first(g, x):
    return g("Transpose", x, perm=[0, 2, 1])


def number_of_steps(g, x):
    return g("Gather", g("Shape", x), 1)


# Each of these takes and gives [batch, steps, WIDTH].


def window(g, x, rng):
    op = rng.choice([name for name in of_kind("window") if name != "ConvInteger"])
    size = rng.choice([2, 3])
    settings = {"kernel_shape": [size], "pads": rng.choice([[1, 1], [size - 1, 0], [0, 0], [0, 1]])}
    settings["strides"] = [rng.choice([1, 1, 2])]
    if op == "AveragePool":
        settings["count_include_pad"] = rng.choice([0, 1])
    weights = [g.weights(WIDTH, WIDTH, size), g.weights(WIDTH)] if "Conv" in op else []
    return channels_first(g, g(op, channels_first(g, x), *weights, **settings))


def along_the_steps(g, x, rng):
    op = rng.choice([name for name in of_kind("along_axis") if name not in ("LRN", "Hardmax")])
    if op == "CumSum":
        return g(op, x, 1, reverse=rng.choice([0, 1]))
    return g(op, x, axis=1)


def padded(g, x, rng):
    return g("Pad", x, [0, rng.choice([0, 2]), 0, 0, rng.choice([0, 1]), 0], rng.choice([0.0, 0.5]))


def sliced(g, x, rng):
    start, end, stride = rng.choice([(1, 2**62, 1), (0, -1, 1), (0, 2**62, 2), (-1, -(2**62), -1)])
    return g("Slice", x, [start], [end], [1], [stride])


def with_positions(g, x, rng):
    table = g.weights(99, WIDTH)
    if rng.random() < 0.5:
        return g("Add", x, g("Gather", table, g("Range", 0, number_of_steps(g, x), 1)))
    return g("Add", x, g("Slice", table, [0], g("Unsqueeze", number_of_steps(g, x), [0]), [0]))


def centred(g, x, rng):
    return g("Sub", x, g(rng.choice(["ReduceMean", "ReduceMax"]), x, axes=[1]))


def self_attention(g, x, rng):
    queries = g("MatMul", x, g.weights(WIDTH, WIDTH))
    if rng.random() < 0.5:
        return g("MatMul", g("Softmax", g("MatMul", queries, channels_first(g, x))), x)
    weights = g("Softmax", g("Einsum", queries, x, equation="bqc,bkc->bqk"))
    return g("Einsum", weights, x, equation="bqk,bkc->bqc")


def flattened(g, x, rng):
    rows = g("Tanh", g("Gemm", g("Reshape", x, [-1, WIDTH]), g.weights(WIDTH, WIDTH), g.weights(WIDTH)))
    return g("Reshape", rows, g("Shape", x))


def normalised(g, x, rng):
    return channels_first(g, g("InstanceNormalization", channels_first(g, x), g.weights(WIDTH), g.weights(WIDTH)))


def skipped(g, x, rng):
    return g("Add", x, rng.choice([along_the_steps, self_attention, with_positions])(g, x, rng))


BODIES = [window, window, along_the_steps, padded, sliced, with_positions, centred, self_attention, flattened, skipped]
BODIES += [normalised]

# Each of these takes [batch, steps, WIDTH], and gives something without steps.


def reduced(g, x, rng):
    op = rng.choice(of_kind("reduction"))
    x = g("Sigmoid", x) if op == "ReduceLogSum" else x
    if op.startswith("Arg"):
        return g("Cast", g(op, g("Add", x, with_positions(g, x, rng)), axis=1, keepdims=0), to=FLOAT)
    axes = rng.choice([[1], [1, 2]])
    return g(op, x, axes) if op == "ReduceSum" else g(op, x, axes=axes, keepdims=rng.choice([0, 1]))


def pooled(g, x, rng):
    return g(rng.choice(["GlobalAveragePool", "GlobalMaxPool"]), channels_first(g, x))


def one_step(g, x, rng):
    last = g("Sub", number_of_steps(g, x), 1)
    if rng.random() < 0.25:
        return g("Slice", x, [-1], [2**62], [1])
    return g("Gather", x, rng.choice([0, -1, last]), axis=1)


def over_the_count(g, x, rng):
    count = g("Cast", number_of_steps(g, x), to=FLOAT)
    return g("Div", g.sum(x, 1), rng.choice([count, g("Sqrt", count)]))


def attended(g, x, rng):
    weights = g("Softmax", g("MatMul", x, g.weights(WIDTH, 1)), axis=1)
    return g("MatMul", channels_first(g, weights), x) if rng.random() < 0.5 else g.sum(g("Mul", weights, x), 1)


HEADS = [reduced, reduced, pooled, one_step, one_step, over_the_count, attended]


def drawn(seed, sizes):
    """The source, and the name of its mask. Its outputs are a head's, and a sequence."""
    rng = random.Random(seed)
    g = Sketch(17, seed)
    mask = rng.choice(["ids", "mask", "lengths"])
    if mask == "ids":
        x = g("Gather", g.weights(30, WIDTH), g.input("ids", sizes, INT64))
    elif rng.random() < 0.3:
        x = g.swap(g.input("time_major", [*sizes[::-1], WIDTH]))
    else:
        x = g.input("x", [*sizes, WIDTH])
    if mask == "mask":
        g.input("mask", sizes, TensorProto.BOOL)
    for _ in range(rng.randint(0, 1)):
        x = rng.choice(BODIES)(g, x, rng)
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    y, _ = g.native(g.swap(x), op=rng.choice(["GRU", "LSTM"]), direction=direction, width=WIDTH)
    y = g("MatMul", g.swap(y), g.weights(2 * UNITS if direction == "bidirectional" else UNITS, WIDTH))
    for _ in range(rng.randint(0, 1)):
        y = rng.choice(BODIES)(g, y, rng)
    return g.model(rng.choice(HEADS)(g, y, rng), y), mask


def is_right_or_refused(seed, check=False):
    """False if it is refused."""
    rng = random.Random(-seed)
    sizes = rng.choice([["batch", "steps"]] * 3 + [["batch", STEPS], [len(ROWS), STEPS]])
    source, mask = drawn(seed, sizes)
    target = rng.choice(["generic", "cpu", "portable", "cuda"])
    try:
        result = maskfuse.fuse(source, add_mask=mask, target=target, check=check)
    except maskfuse.MaskfuseError as error:
        assert str(error).startswith("cannot add a mask: the ") and " node " in str(error)
        return False
    assert result.report.confirmed or not check
    valid = np.sort(ROWS)[:, ::-1] if mask == "lengths" else ROWS
    random_values = np.random.default_rng(seed)
    x = np.where(valid[..., None], random_values.normal(size=(*valid.shape, WIDTH)), np.nan).astype(np.float32)
    ids = np.array([random_values.permutation(29)[:STEPS] + 1 for _ in valid]) * valid
    head, sequence = run(result.model, inputs_of(result.model, x, ids, valid))
    oracle, _ = drawn(seed, ["batch", "steps"])
    loaded = session(oracle)
    for row in np.flatnonzero(valid.any(axis=1)):
        x_alone, ids_alone, all_valid = (each[[row]][:, valid[row]] for each in (x, ids, valid))
        want_head, want = loaded.run(None, inputs_of(oracle, x_alone, ids_alone, all_valid))
        # A sequence of another length than the input's has its valid steps first.
        keeps_its_length = sequence.shape[1] == STEPS and want.shape[1] == valid[row].sum()
        places = np.flatnonzero(valid[row]) if keeps_its_length else np.arange(want.shape[1])
        assert_close([head[[row]], sequence[[row]][:, places]], [want_head, want], 1e-4)
    return True


def inputs_of(model, x, ids, valid):
    known = {"x": x, "time_major": x.swapaxes(0, 1), "ids": ids, "mask": valid, "lengths": valid.sum(axis=1)}
    return {value.name: known[value.name] for value in model.graph.input}


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.quick("0", "1")
def test_each_row_gives_what_its_valid_steps_give_alone(seed):
    assert sum(is_right_or_refused(8 * seed + each) for each in range(8)) >= 4


@pytest.mark.parametrize("seed", range(1000, 1016))
@pytest.mark.quick("1000")
def test_the_check_confirms_what_is_right(seed):
    assert any(is_right_or_refused(seed + 100 * attempt, check=True) for attempt in range(4))
