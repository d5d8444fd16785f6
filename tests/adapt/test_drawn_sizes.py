"""`dynamic=True` on drawn models. The oracle is the same draw, built at other sizes."""

import random

import numpy as np
import pytest
from natives import FLOAT
from sized import WIDTH, Sized, feeds
from support import assert_close, run

import maskfuse

END = 2**63 - 1


# Each of these takes and gives [batch, steps, WIDTH].


def native(g, x, rng):
    op = rng.choice(["LSTM", "GRU", "RNN"])
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    return g.layer(x, op, direction, state=rng.choice([0.0, 0.5]), has_lengths=rng.random() < 0.3)


def traced(g, x, rng):
    return g.traced(x, is_plain=rng.random() < 0.5, reverse=rng.random() < 0.5)


def flat_dense(g, x, rng):
    rows = g("Reshape", x, [rng.choice([-1, g.batch * g.steps]), WIDTH])
    return g("Reshape", g.dense(rows), [g.batch, g.steps, WIDTH])


def window(g, x, rng):
    op = rng.choice(["Conv", "MaxPool", "AveragePool"])
    pads = rng.choice([[1, 1], [2, 0], [0, 0]])
    stride = rng.choice([1, 1, 2]) if g.may_stride else 1
    g.may_stride = False
    weights = [g.weights(WIDTH, WIDTH, 3)] if op == "Conv" else []
    y = g(op, g("Transpose", x, perm=[0, 2, 1]), *weights, kernel_shape=[3], pads=pads, strides=[stride])
    g.steps = (g.steps + sum(pads) - 3) // stride + 1
    return g("Transpose", y, perm=[0, 2, 1])


def causal_residual(g, x, rng):
    y = g("Conv", g("Transpose", x, perm=[0, 2, 1]), g.weights(WIDTH, WIDTH, 3), pads=[2, 2])
    end = rng.choice([[-2], [g.steps], g.measured(x, 1)])
    return g("Add", x, g("Transpose", g("Slice", y, [0], end, [2]), perm=[0, 2, 1]))


def self_attention(g, x, rng):
    heads = g("Transpose", g("Reshape", x, [g.batch, g.steps, 2, WIDTH // 2]), perm=[0, 2, 1, 3])
    scores = g("Softmax", g("MatMul", heads, g("Transpose", heads, perm=[0, 1, 3, 2])), axis=-1)
    return g("Reshape", g("Transpose", g("MatMul", scores, heads), perm=[0, 2, 1, 3]), [g.batch, g.steps, WIDTH])


def time_major_attention(g, x, rng):
    """As PyTorch's MultiheadAttention, which merges the heads with the batch."""
    heads = g.swap(g("Reshape", g.swap(x), [g.steps, g.batch * 2, WIDTH // 2]))
    scores = g("Softmax", g("MatMul", heads, g("Transpose", heads, perm=[0, 2, 1])), axis=-1)
    rows = g("Reshape", g.swap(g("MatMul", scores, heads)), [g.steps * g.batch, WIDTH])
    return g.swap(g("Reshape", g.dense(rows), [g.steps, g.batch, WIDTH]))


def backwards(g, x, rng):
    way = rng.choice(["gather", "slice", "sequence"])
    if way == "gather":
        return g("Gather", x, list(range(g.steps))[::-1], axis=1)
    if way == "slice":
        return g("Slice", x, [-1], [-END], [1], [-1])
    return g("ReverseSequence", x, [g.steps] * g.batch, batch_axis=0, time_axis=1)


def start_token(g, x, rng):
    token = np.tile(g.weights(1, 1, WIDTH), (g.batch, 1, 1))
    g.steps += 1
    return g("Concat", token, x, axis=1)


def positions(g, x, rng):
    table = g.weights(40, WIDTH)
    if rng.random() < 0.5:
        return g("Add", x, g("Slice", table, [0], g.measured(x, 1), [0]))
    return g("Add", x, g("Gather", table, g("Range", 0, g("Squeeze", g.measured(x, 1), [0]), 1)))


def centred(g, x, rng):
    mean = g("ReduceMean", x, axes=[1])
    return g("Sub", x, g("Expand", mean, [g.batch, g.steps, WIDTH]))


BODIES = [native, traced, flat_dense, window, causal_residual, backwards, start_token, positions, centred]
BODIES += [self_attention, time_major_attention]
HEADS = [
    lambda g, y: y,
    lambda g, y: g("Gather", y, -1, axis=1),
    lambda g, y: g("Gather", y, g("Sub", g.measured(y, 1), [1]), axis=1),
    lambda g, y: g("Reshape", g("Slice", y, [-1], [END], [1]), [g.batch, WIDTH]),
    lambda g, y: g("Slice", y, [1], [-1], [1]),
    lambda g, y: g("ReduceMax", y, axes=[1], keepdims=0),
    lambda g, y: g("Div", g.sum(y, 1), g("Cast", g.measured(y, 1), to=FLOAT)),
    lambda g, y: g.sum(g("Mul", g("Softmax", y, axis=1), y), 1),
    lambda g, y: g("MaxPool", g("Transpose", y, perm=[0, 2, 1]), kernel_shape=[g.steps]),
]


def drawn(seed, batch, steps):
    rng = random.Random(seed)
    g = Sized(batch, steps)
    g.may_stride = True
    parts = [native, *rng.sample(BODIES, 3)]
    rng.shuffle(parts)
    y = g.x
    for part in parts:
        y = part(g, y, rng)
    return g.model(rng.choice(HEADS)(g, y))


@pytest.mark.quick("0", "1", "2", "3")
@pytest.mark.parametrize("seed", range(60))
def test_the_result_is_the_model_built_at_other_sizes(seed):
    # A batch of 1 hides its axis, and the others can be taken for the width or for the steps.
    batch, steps = [(1, 11), (WIDTH, 12), (11, 11)][seed % 3]
    result = maskfuse.fuse(drawn(seed, batch, steps), dynamic=True, time_axis={"x": 1}, check=seed % 10 == 0)
    assert [warning for warning in result.report.warnings if "stays" in warning] == []
    for sizes in ((batch, steps), (3, 16), (1, 9)):
        assert_close(run(result.model, feeds(*sizes)), run(drawn(seed, *sizes), feeds(*sizes)))
