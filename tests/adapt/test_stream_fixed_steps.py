"""Streams from sources of fixed steps, in which a count or a place in the run is a constant like any other."""

import numpy as np
import pytest
from natives import FEATURES, FLOAT, INT64, UNITS, Sketch
from stream_runs import in_chunks, run

import maskfuse
from maskfuse.errors import MaskfuseError

END = 2**63 - 1
STEPS = 12


def model_of(after, steps=STEPS):
    """A GRU and then `after`, which gets the sequence with its steps on the last axis."""
    g = Sketch(17)
    y, _ = g.native(g.swap(g.input("x", (2, steps, FEATURES))), op="GRU")
    return g.model(after(g, g("Transpose", y, perm=[1, 2, 0]), steps))


def count(g):
    return g("Gather", g("Shape", "x"), [1])


def conv(g, y, size=3, **attributes):
    return g("Conv", y, g.weights(UNITS, UNITS, size), **attributes)


def cut(g, y, start, end, step=1):
    return g("Slice", y, start, end, [2], [step])


def late_remainder(g, y, _):
    divisor = g("Cast", g("Add", g("Abs", y), 2.0), to=INT64)
    return g("Cast", g("Mod", g("Cast", conv(g, y, pads=[1, 1]), to=INT64), divisor), to=FLOAT)


def same_after_a_disputed_pooling(g, y, _):
    pooled = g("MaxPool", y, kernel_shape=[2], strides=[2], pads=[0, 1], ceil_mode=1)
    return conv(g, pooled, size=5, strides=[3], auto_pad="SAME_LOWER")


PLACE = "picks steps by their place in the whole run"
REFUSED = {
    "measured count": (lambda g, y, _: g("Div", y, g("Cast", count(g), to=FLOAT)), "computes with .*12"),
    "folded count": (lambda g, y, steps: g("Div", y, float(steps)), "computes with .*12"),
    "last four": (lambda g, y, _: cut(g, y, [-4], [END]), PLACE),
    "last four by the count": (lambda g, y, _: cut(g, y, g("Sub", count(g), [4]), [END]), PLACE),
    "first four": (lambda g, y, _: cut(g, y, [0], [4]), PLACE),
    "every other of the first six": (lambda g, y, _: cut(g, y, [0], [6], step=2), PLACE),
    "first four gathered": (lambda g, y, _: g("Gather", y, np.arange(4), axis=2), PLACE),
    "first four split off": (lambda g, y, _: g("Split", y, [4, 8], axis=2, outputs=2)[0], "the Split node"),
    "late remainder": (late_remainder, "divides by integers after a look-ahead"),
    "same after a disputed pooling": (same_after_a_disputed_pooling, "pads by the length of its input"),
}
STREAMED = {
    "padding cut to the steps": lambda g, y, steps: cut(g, conv(g, y, pads=[2, 2]), [0], [steps]),
    "padding cut off": lambda g, y, _: cut(g, conv(g, y, pads=[2, 2]), [0], [-2]),
    "skip cut to a convolution": lambda g, y, steps: g("Add", conv(g, y), cut(g, y, [0], [steps - 2])),
    "scaled": lambda g, y, _: g("Mul", y, 0.125),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_longer_run_may_do_otherwise_is_refused(name):
    after, reason = REFUSED[name]
    with pytest.raises(MaskfuseError, match=reason):
        maskfuse.fuse(model_of(after), stream=True, time_axis={"x": 1}, check=False)


@pytest.mark.parametrize("name", STREAMED)
def test_the_stream_is_that_of_a_longer_export(name):
    result = maskfuse.fuse(model_of(STREAMED[name]), stream=True, time_axis={"x": 1}, check=False)
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 30, FEATURES)).astype(np.float32)}
    (want,) = run(model_of(STREAMED[name], steps=30), feeds)
    got = in_chunks(result, feeds, rows=2)[result.model.graph.output[0].name]
    np.testing.assert_allclose(got, want, atol=1e-5)
