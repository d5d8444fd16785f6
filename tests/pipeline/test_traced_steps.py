"""The warning for a loop that was traced along a dynamic axis. `--strict` fails on it, so a right model gets none."""

import itertools

import numpy as np
import pytest
from natives import Sketch

import maskfuse

END = 2**63 - 1


def warnings(model):
    return [fault.message for fault in maskfuse.inspect(model).faults if fault.code == "traced-steps"]


def cut(g, x, positions, axis=1):
    return [g("Gather", x, position, axis=axis) for position in positions]


def viterbi(g, steps):
    transitions = g.name(g.weights(4, 4))
    score = steps[0]
    for step in steps[1:]:
        paths = g("Add", g("Unsqueeze", score, [2]), transitions)
        score = g("Add", g("ReduceMax", paths, axes=[1], keepdims=0), step)
    return score


def moving_average(g, steps):
    average = steps[0]
    for step in steps[1:]:
        average = g("Add", g("Mul", average, 0.9), step)
    return average


def each_alone(g, steps):
    return g("Concat", *(g("Unsqueeze", g("Sin", g("Neg", step)), [1]) for step in steps), axis=1)


def embedded_cell(g, steps):
    table, recurrent = g.name(g.weights(9, 4)), g.name(g.weights(4, 4))
    state = g.input("h", ["batch", 4])
    for step in steps:
        word = g("Gather", table, g("ArgMax", step, axis=1, keepdims=0))
        state = g("Tanh", g("Add", word, g("MatMul", state, recurrent)))
    return state


LOOPS = [viterbi, moving_average, each_alone, embedded_cell]


@pytest.mark.parametrize(("loop", "count", "way"), list(itertools.product(LOOPS, [3, 6], [1, -1])))
def test_any_traced_loop_is_warned_of(loop, count, way):
    g = Sketch()
    steps = cut(g, g.input("x", ["batch", "steps", 4]), range(count)[::way])
    (warning,) = warnings(g.model(loop(g, steps)))
    assert f"traced at {count} steps" in warning
    assert "axis 1 of the input 'x'" in warning


@pytest.mark.parametrize("loop", LOOPS)
def test_a_fixed_axis_is_not(loop):
    g = Sketch()
    assert warnings(g.model(loop(g, cut(g, g.input("x", ["batch", 6, 4]), range(6))))) == []


def test_the_last_axis_after_a_strided_convolution():
    g = Sketch()
    frames = g("Conv", g.input("x", ["batch", 2, "samples"]), g.weights(4, 2, 3), strides=[2])
    (warning,) = warnings(g.model(viterbi(g, cut(g, frames, range(5), axis=2))))
    assert "axis 2 of the input 'x'" in warning


def with_the_rest(g, x):
    rest = g("Slice", x, [6], [END], [1])
    return g("Concat", each_alone(g, cut(g, x, range(6))), rest, axis=1)


def weighted_channels(g, x):
    red, green, blue = (
        g("Mul", each, factor) for each, factor in zip(cut(g, x, range(3)), (0.3, 0.6, 0.1), strict=True)
    )
    return g("Add", g("Add", red, green), blue)


def regrouped(g, x):
    """The view does not know the size 6 that this Reshape gives."""
    rows = g("Reshape", g("Tile", g("Gather", x, 0, axis=1), [6, 1]), [-1, 4])
    shape = g("Concat", g("Gather", g("Shape", x), [0]), np.array([-1, 4]), axis=0)
    return viterbi(g, cut(g, g("Reshape", rows, shape), range(6)))


RIGHT = {
    "first and last": lambda g, x: g("Add", *cut(g, x, [0, -1])),
    "first two": lambda g, x: g("Sub", *cut(g, x, [0, 1])),
    "first three side by side": lambda g, x: g("Concat", *cut(g, x, range(3)), axis=1),
    "last five": lambda g, x: viterbi(g, cut(g, x, range(-5, 0))),
    "a window at the start": lambda g, x: moving_average(g, cut(g, g("Slice", x, [0], [6], [1]), range(6))),
    "a window at the end": lambda g, x: moving_average(g, cut(g, g("Slice", x, [-6], [END], [1]), range(6))),
    "the rest is read too": with_the_rest,
    "weighted channels": weighted_channels,
    "a size that is fixed in truth": regrouped,
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_that_picks_steps_is_not(name):
    g = Sketch()
    assert warnings(g.model(RIGHT[name](g, g.input("x", ["batch", "steps", 4])))) == []
