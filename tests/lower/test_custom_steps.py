"""A custom cell is copied into new steps. It must not fail there on filler, nor lose the rows of what it reads."""

import numpy as np
import pytest
from natives import Sketch
from onnx import TensorProto, helper
from support import assert_close, fuse_all, run, session

import maskfuse

FLOAT, INT32, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
UNITS, STEPS = 16, 5
# The features are whole numbers from here on, so that filler of zeros is far out of any table's range.
FIRST_ID = 100.0


def typed(name, dtype, rank):
    return helper.make_tensor_value_info(name, dtype, [None] * rank)


def looped(step, masked=True, before=None):
    """A Loop around `step(graph, x, state, context)`. `before(graph, x)` makes the context."""
    g = Sketch(opset=17)
    x = g.input("x", ["batch", STEPS, 2])
    mask = g.input("mask", ["batch", STEPS], BOOL) if masked else None
    context = before(g, x) if before else None
    zeros = g("ConstantOfShape", g("Concat", g("Gather", g("Shape", x), [0]), [UNITS], axis=0))
    body = g.inner()
    body.weights = g.weights
    new = step(body, body("Gather", x, "step", axis=1), "state", context)
    if mask:
        new = body("Where", body("Unsqueeze", body("Gather", mask, "step", axis=1), [1]), new, "state")
    inputs = [typed("step", INT64, 0), typed("goes_on", BOOL, 0), typed("state", FLOAT, 2)]
    outputs = [
        typed(body("Identity", "goes_on"), BOOL, 0),
        typed(new, FLOAT, 2),
        typed(body("Identity", new), FLOAT, 2),
    ]
    graph = helper.make_graph(body.nodes, "body", inputs, outputs)
    _, sequence = g("Loop", STEPS, np.array(True), zeros, body=graph, outputs=2)
    return g.model(sequence)


def mixed_in(g, features, state):
    return g("Sin", g("Add", features, g("MatMul", state, g.weights(UNITS, UNITS) / 4)))


def looks_up(g, x, state, context, dtype=INT64):
    ids = g("Cast", g("Sub", g("Gather", x, 0, axis=1), FIRST_ID), to=dtype)
    return mixed_in(g, g("Gather", g.weights(5, UNITS), ids), state)


def looks_up_flat_ids(g, x, state, context):
    """The rows share an axis with the features."""
    ids = g("Cast", g("Reshape", g("Sub", x, FIRST_ID), [-1]), to=INT32)
    shape = g("Concat", g("Gather", g("Shape", x), [0]), [UNITS], axis=0)
    return mixed_in(g, g("Reshape", g("Gather", g.weights(5, UNITS // 2), ids), shape), state)


def divides(g, x, state, context):
    quotients = g("Cast", g("Div", 1000, g("Cast", x, to=INT64)), to=FLOAT)
    return mixed_in(g, g("MatMul", quotients, g.weights(2, UNITS)), state)


def looks_up_its_state(g, x, state, context):
    """The state falls by 100 for each step of filler, and otherwise stays near zero."""
    ids = g("Cast", g("ReduceMax", state, axes=[1], keepdims=0), to=INT64)
    rise = g("MatMul", g("Sub", x, FIRST_ID), np.full((2, UNITS), 0.5))
    return g("Add", g("Mul", g("Gather", g.weights(9, UNITS), ids), 0.1), rise)


def feeds_of(source, batch):
    rng = np.random.default_rng(batch)
    mask = rng.random((batch, STEPS)) < 0.6
    mask[:1] = False
    feeds = {"x": (FIRST_ID + rng.integers(0, 5, (batch, STEPS, 2))).astype(np.float32), "mask": mask}
    return {value.name: feeds[value.name] for value in source.graph.input}


def assert_same_for_each_way(fused, source):
    for batch in (1, 3, 7, 50):
        feeds = feeds_of(source, batch)
        assert_close(run(fused, feeds), run(source, feeds))


@pytest.mark.parametrize("target", ["cpu", "unrolled"])
@pytest.mark.parametrize("step", [looks_up, looks_up_flat_ids, divides, looks_up_its_state])
@pytest.mark.quick("looks_up-cpu", "divides-unrolled", "looks_up_its_state-cpu")
def test_a_step_that_checks_its_values_does_not_fail_on_filler(step, target):
    source = looped(step)
    assert_same_for_each_way(fuse_all(source, target=target), source)


@pytest.mark.parametrize("masked", [True, False])
def test_a_lookup_does_not_fail_on_the_dummy_row_of_an_empty_batch(masked):
    source = looped(looks_up, masked)
    (sequence,) = run(fuse_all(source, target="cpu"), feeds_of(source, 0))
    assert sequence.shape == (STEPS, 0, UNITS)


def test_an_id_out_of_range_in_a_valid_step_still_raises():
    source = looped(looks_up)
    feeds = feeds_of(source, 3)
    feeds["x"][1, 2], feeds["mask"][1, 2] = 0, True
    fused = session(fuse_all(source, target="cpu"))
    with pytest.raises(Exception, match="out of data bounds"):
        fused.run(None, feeds)


def test_a_table_of_integers_in_the_step():
    def step(g, x, state, context):
        new = mixed_in(g, g("MatMul", x, g.weights(2, UNITS) / 100), state)
        picks = np.arange(UNITS * 8).reshape(UNITS, 8) * 7 % UNITS
        return g("ReduceMean", g("Gather", new, picks, axis=1), axes=[2], keepdims=0)

    source = looped(step)
    assert_same_for_each_way(fuse_all(source, target="cpu"), source)


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_a_size_that_only_shows_at_run_time(target):
    """onnx 1.16 infers no sizes for an Einsum."""

    def step(g, x, state, context):
        product = g("Einsum", x, g.weights(2, UNITS) / 100, equation="bi,ij->bj")
        filtered = g("Conv", g("Reshape", product, [0, 1, -1]), g.weights(1, 1, 3), pads=[1, 1])
        return mixed_in(g, g("MatMul", g("Squeeze", filtered, [1]), g.weights(UNITS, UNITS)), state)

    source = looped(step)
    assert_same_for_each_way(fuse_all(source, target=target), source)


def test_a_context_keeps_its_rows_when_a_mask_is_added():
    """The context's own node is outside the step, and is not to be copied into it."""

    def before(g, x):
        first_step = g("Slice", g.swap(x), [0], [1], [0])
        return g("Squeeze", g("MatMul", first_step, g.weights(2, UNITS)), [0])

    def step(g, x, state, context):
        for _ in range(12):  # so that the reader of the context comes later in its graph than the context in its own
            state = g("Sin", state)
        return mixed_in(g, g("Add", g("MatMul", x, g.weights(2, UNITS) / 100), context), state)

    source = looped(step, masked=False, before=before)
    fused = maskfuse.fuse(source, add_mask="n", target="cpu", check=False).model
    feeds = feeds_of(source, 4)
    assert_close(run(fused, feeds | {"n": np.full(4, STEPS)}), run(source, feeds), tolerance=1e-4)
