"""Cuts, windows, padding and tables in a source of fixed steps. What is right is the source built at other steps."""

import numpy as np
import pytest
from natives import FLOAT
from onnx import helper
from sized import WIDTH, Sized, feeds, window
from stream_runs import in_chunks
from support import assert_close, run

import maskfuse

BATCH = 2
END = 2**63 - 1
DOUBT = "may or may not follow from the number of steps; export the model with dynamic steps"
OPTIONS = {
    "fix": {"fix": {"x": (BATCH, 30, WIDTH)}},
    "stream": {"stream": True},
    "mask": {"add_mask": "lengths"},
}


def converted(source, way):
    return maskfuse.fuse(source, time_axis={"x": 1}, check=False, **OPTIONS[way])


def cut(g, y, start, end=END):
    return g("Slice", y, [start], [end], [1])


def along_time(g, op, y, *weights, **settings):
    return g("Transpose", g(op, g("Transpose", y, perm=[0, 2, 1]), *weights, **settings), perm=[0, 2, 1])


def pooled(g, y, size):
    return along_time(g, "AveragePool", y, kernel_shape=[size], strides=[size])


def padded(g, y, front, end):
    return g("Pad", y, [0, front, 0, 0, end, 0])


def weighted(weights):
    return lambda g, y: g("Mul", y, np.asarray(weights, np.float32)[:, None])


def convolved(g, y, size):
    return along_time(g, "Conv", y, g.weights(WIDTH, WIDTH, size))


def filled_after_a_convolution(g, y):
    return padded(g, convolved(g, y, 5), 0, 4)


def last_half_after_a_convolution(g, y):
    return cut(g, convolved(g, y, 5), -10)


ALL = tuple(OPTIONS)
# The steps of the export, the head, the reason, and the options that refuse it so.
REFUSED = {
    "a third": (12, lambda g, y: cut(g, y, 4), r"takes the steps \[4:\] of 12", ALL),
    "a third of six": (6, lambda g, y: cut(g, y, 2), r"takes the steps \[2:\] of 6", ALL),
    "the last four": (12, lambda g, y: cut(g, y, 8), r"takes the steps \[8:\] of 12", ALL),
    "all but a quarter": (20, lambda g, y: cut(g, y, 0, -5), r"takes the steps \[0:-5\] of 20", ALL),
    "the last third": (12, lambda g, y: cut(g, y, -4), r"takes the steps \[-4:\] of 12", ["fix"]),
    "both of two": (2, lambda g, y: g("Gather", y, [0, 1], axis=1), "takes a list of 2 steps", ALL),
    "the first two of two": (2, lambda g, y: cut(g, y, 0, 2), r"takes the steps \[0:2\] of 2", ["fix", "stream"]),
    "two parts": (12, lambda g, y: pooled(g, y, 6), "has a window of 6", ALL),
    "as many parts as steps": (12, lambda g, y: pooled(g, y, 1), "has a window of 1", ALL),
    "filled by one": (15, lambda g, y: padded(g, y, 0, 1), "changes the length of the steps by 1", ["fix"]),
    "filled by four": (12, lambda g, y: padded(g, y, 0, 4), "changes the length of the steps by 4", ["fix", "mask"]),
    "filled after a window": (16, filled_after_a_convolution, "changes the length of the steps by 4", ["fix", "mask"]),
    "rounded up": (10, lambda g, y: pooled(g, padded(g, y, 2, 0), 3), "fills the steps up to a multiple of 3", ALL),
    "the last half after a window": (20, last_half_after_a_convolution, r"takes the steps \[-10:\] of 16", ["fix"]),
    "a ramp": (12, weighted(np.linspace(0, 1, 12)), "a ramp or a window of 12 weights", ["mask"]),
    "a decay from the end": (12, weighted(0.9 ** np.arange(12)[::-1]), "a ramp or a window", ["mask"]),
    "a Hann window": (12, weighted(np.hanning(12)), "a ramp or a window", ["mask"]),
    "a periodic window": (12, weighted(np.hanning(13)[:-1]), "a ramp or a window", ["mask"]),
    "shares of one": (4, weighted([0.1, 0.4, 0.2, 0.3]), "a ramp or a window", ["mask"]),
}


@pytest.mark.parametrize(("name", "way"), [(name, way) for name, case in REFUSED.items() for way in case[-1]])
@pytest.mark.quick("a third-*", "rounded up-fix", "filled after a window-fix", "a ramp-mask")
def test_what_other_steps_may_do_otherwise_is_refused(name, way):
    steps, head, reason, _ = REFUSED[name]
    with pytest.raises(maskfuse.MaskfuseError, match=f"{reason}.*{DOUBT}"):
        converted(window(BATCH, steps, head), way)


def skip_around_a_convolution(g, y):
    return g("Add", cut(g, y, 4), convolved(g, y, 5))


ORDINARY = {
    "without the first": lambda g, y: cut(g, y, 1),
    "without the first two": lambda g, y: cut(g, y, 2),
    "a lag": lambda g, y: g("Sub", cut(g, y, 3), cut(g, y, 0, -3)),
    "a shift": lambda g, y: cut(g, padded(g, y, 4, 0), 0, -4),
    "a shift that cuts first": lambda g, y: padded(g, cut(g, y, 0, -1), 1, 0),
    "a long shift that cuts first": lambda g, y: padded(g, cut(g, y, 0, -3), 3, 0),
    "padding for two windows": lambda g, y: convolved(g, g("Relu", convolved(g, padded(g, y, 4, 0), 3)), 3),
    "a skip": skip_around_a_convolution,
    "a pooling": lambda g, y: pooled(g, y, 3),
}


@pytest.mark.parametrize("way", OPTIONS)
@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.quick("a skip-fix", "a lag-mask", "a shift-stream")
def test_an_ordinary_head_takes_other_steps(name, way):
    result = converted(window(BATCH, 12, ORDINARY[name]), way)
    steps = 9 if way == "mask" else 30
    x = feeds(BATCH, 30)["x"]
    (want,) = run(window(BATCH, steps, ORDINARY[name]), {"x": x[:, :steps]})
    if way == "stream":
        got = in_chunks(result, {"x": x}, rows=BATCH)[result.model.graph.output[0].name]
    elif way == "mask":
        got = run(result.model, {"x": x[:, :12], "lengths": np.full(BATCH, steps)})[0][:, : want.shape[1]]
    else:
        (got,) = run(result.model, {"x": x})
    assert_close([got], [want])


TABLES = {
    "learned": np.random.default_rng(0).normal(size=12),
    "sinusoid": np.sin(np.arange(12)),
    "step numbers": np.arange(12),
    "of a running mean": 1 / np.arange(1, 13),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_shorter_row_reads_the_beginning_of_a_table(name):
    result = converted(window(BATCH, 12, weighted(TABLES[name])), "mask")
    x = feeds(BATCH, 12)["x"]
    (got,) = run(result.model, {"x": x, "lengths": np.full(BATCH, 7)})
    assert_close([got[:, :7]], run(window(BATCH, 7, weighted(TABLES[name][:7])), {"x": x[:, :7]}))


def scanned(g, factor):
    """A Scan whose cell is `h + tanh(x + h W) * factor`."""
    inner = g.inner()
    update = inner("Tanh", inner("Add", "step", inner("MatMul", "h", g.weights(WIDTH, WIDTH))))
    new = inner("Add", "h", inner("Mul", update, np.float32(factor)))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, FLOAT, [BATCH, WIDTH]) for name in names]
        for names in (("h", "step"), (new, inner("Identity", new)))
    )
    body = helper.make_graph(inner.nodes, "body", inputs, outputs)
    _, y = g("Scan", np.zeros((BATCH, WIDTH)), g.swap(g.x), body=body, num_scan_inputs=1, outputs=2)
    return g.model(g.swap(y))


@pytest.mark.parametrize("way", OPTIONS)
def test_a_count_inside_a_cell_is_refused(way):
    converted(scanned(Sized(BATCH, 12), 0.3), way)
    with pytest.raises(maskfuse.MaskfuseError, match=f"computes with 0.083.*{DOUBT}"):
        converted(scanned(Sized(BATCH, 12), 1 / 12), way)


def test_one_more_step_after_an_even_number_is_taken_as_written():
    def head(g, y):
        return padded(g, y, 0, 1)

    given = feeds(BATCH, 30)
    assert_close(run(converted(window(BATCH, 12, head), "fix").model, given), run(window(BATCH, 30, head), given))


def test_a_doubt_before_the_layer_is_named_without_asking_for_the_axis():
    g = Sized(BATCH, 10)
    x = pooled(g, padded(g, g.x, 0, 5), 5)
    g.steps = 3
    with pytest.raises(maskfuse.MaskfuseError, match=f"changes the length of the steps by 5.*{DOUBT}"):
        maskfuse.fuse(g.model(g.layer(x)), check=False, **OPTIONS["fix"])
