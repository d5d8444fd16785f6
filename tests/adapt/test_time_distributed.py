"""From 3.14 on, Keras traces a TimeDistributed over as many steps as the batch has rows."""

import numpy as np
import pytest
from natives import FLOAT, INT64, Sketch
from onnx import TensorProto, helper
from support import assert_close, ops, run

import maskfuse

SIZES = [(3, 5), (5, 3), (2, 4), (1, 6)]


def slices(g, sequence, positions, count):
    """A Loop that stacks `sequence[positions[i]]`, or without positions `sequence[i]`, for each i below the count."""
    inner = g.inner()
    position = inner("Gather", positions, "i") if positions else "i"
    inputs = [("i", INT64, []), ("on", TensorProto.BOOL, [])]
    outputs = [(inner("Identity", "on"), TensorProto.BOOL, []), (inner("Gather", sequence, position), FLOAT, None)]
    body = helper.make_graph(
        inner.nodes,
        "body",
        [helper.make_tensor_value_info(*value) for value in inputs],
        [helper.make_tensor_value_info(*value) for value in outputs],
    )
    return g("Loop", count, np.array(True), body=body)


def size(g, tensor, axis):
    return g("Gather", g("Shape", tensor), axis)


def positions_up_to(g, limit):
    """The positions and their count, as TensorFlow's vectorized_map writes them."""
    numbers = g("Range", 0, limit, 1)
    count = size(g, numbers, 0)
    return g("Gather", numbers, g("Range", 0, count, 1)), count


def doubled(g, sequence, count):
    """A wrapped layer that merges steps and rows, and parts them again by the count."""
    rows = g("Mul", g("Reshape", sequence, [-1, 3]), np.float32(2))
    return g("Reshape", rows, g("Concat", g("Unsqueeze", count, [0]), [-1, 3], axis=0))


def time_distributed(g, x):
    positions, count = positions_up_to(g, size(g, x, 0))
    return g.swap(doubled(g, slices(g, g.swap(x), positions, count), count))


def model_of(compute, shape=("batch", "steps", 3)):
    g = Sketch()
    return g.model(compute(g, g.input("x", shape)))


def sample(*sizes):
    return np.random.default_rng(0).normal(size=(*sizes, 3)).astype(np.float32)


MENDED = {
    "one": (time_distributed, lambda x: 2 * x),
    "two in a row": (lambda g, x: time_distributed(g, time_distributed(g, x)), lambda x: 4 * x),
    "on more steps than the input has": (
        lambda g, x: time_distributed(g, g("Concat", x, x, axis=1)),
        lambda x: 2 * np.concatenate([x, x], 1),
    ),
    "without positions": (lambda g, x: g.swap(slices(g, g.swap(x), None, size(g, x, 0))), lambda x: x),
}


@pytest.mark.parametrize("name", MENDED)
@pytest.mark.quick("one", "two in a row")
def test_it_is_mended_by_default(name):
    compute, expected = MENDED[name]
    result = maskfuse.fuse(model_of(compute))
    assert result.report.confirmed
    assert result.report.repaired
    assert "Loop" not in ops(result.model)
    for sizes in SIZES:
        x = sample(*sizes)
        assert_close(run(result.model, {"x": x}), [expected(x)])


def test_the_users_shapes_do_not_fail_its_check():
    assert maskfuse.fuse(model_of(time_distributed), shapes={"x": (2, 5, 3)}).report.confirmed


def over_the_rows(g, x):
    positions, count = positions_up_to(g, size(g, x, 0))
    return doubled(g, slices(g, x, positions, count), count)


def beside_a_map_over_the_rows(g, x):
    """An optimiser has merged the positions of the two."""
    positions, count = positions_up_to(g, size(g, x, 0))
    steps = g.swap(doubled(g, slices(g, g.swap(x), positions, count), count))
    return g("Concat", steps, g("Gather", x, positions), axis=1)


def with_the_batch_size_built_in(g, x):
    batch = size(g, x, 0)
    return g.swap(doubled(g, slices(g, g.swap(x), None, batch), batch))


def first_two_steps(g, x):
    return g.swap(slices(g, g.swap(x), None, np.int64(2)))


UNCHANGED = {
    "a loop over the rows": (over_the_rows, ("batch", "steps", 3)),
    "a count that is no batch": (lambda g, x: slices(g, x, None, size(g, x, 1)), ("long", "short", 3)),
    "fixed steps": (time_distributed, ("batch", 5, 3)),
    "a number that equals a fixed batch": (first_two_steps, (2, "steps", 3)),
    "shared positions": (beside_a_map_over_the_rows, ("batch", "steps", 3)),
    "the batch size built in": (with_the_batch_size_built_in, ("batch", "steps", 3)),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_what_is_not_proved_keeps_its_results(name):
    compute, shape = UNCHANGED[name]
    source = model_of(compute, shape)
    result = maskfuse.fuse(source, check=False)
    assert not result.report.repaired
    feeds = {"x": sample(5, 2) if shape[0] == "long" else sample(2, 5)}
    assert_close(run(result.model, feeds), run(source, feeds))


def test_repair_mends_a_fixed_batch_too():
    result = maskfuse.fuse(model_of(first_two_steps, (2, "steps", 3)), repair=True)
    assert result.report.confirmed
    assert_close(run(result.model, {"x": sample(2, 5)}), [sample(2, 5)])


@pytest.mark.parametrize(
    ("compute", "batch", "remedy"),
    [
        (time_distributed, "batch", "convert mends that"),
        (first_two_steps, 2, "--repair gives all the steps"),
        (with_the_batch_size_built_in, "batch", "convert the .keras file"),
    ],
)
def test_inspect_names_the_remedy(compute, batch, remedy):
    (fault,) = maskfuse.inspect(model_of(compute, (batch, "steps", 3))).faults
    assert fault.code == "steps-over-batch"
    assert remedy in fault.message


def first_step(g, x):
    return g("Mul", g("Squeeze", g("Slice", x, [0], [1], [1]), [1]), np.float32(2))


@pytest.mark.parametrize(
    ("compute", "batch", "codes"),
    [
        (lambda g, x: g("Unsqueeze", first_step(g, x), [0]), 1, ["steps-over-batch"]),
        (lambda g, x: g("Unsqueeze", first_step(g, x), [0]), 2, []),
        (lambda g, x: g("Add", x, g("Unsqueeze", first_step(g, x), [0])), 1, []),
        (first_step, 1, []),
    ],
)
def test_over_one_row_only_the_first_step_is_left(compute, batch, codes):
    assert [fault.code for fault in maskfuse.inspect(model_of(compute, (batch, "steps", 3))).faults] == codes
