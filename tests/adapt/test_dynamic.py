"""`dynamic=True`, and `fix=` with other sizes than the source's. The oracle is the same model built at those sizes."""

import numpy as np
import pytest
from natives import FLOAT
from sized import WIDTH, Sized, feeds, window
from support import assert_close, ops, run

import maskfuse
from maskfuse.adapt.sizes.walk import Walk


def declared(model):
    return [dim.dim_param or dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]


def flattened(g, y):
    return g.dense(g("Reshape", y, [g.batch, g.steps * WIDTH]), g.steps * WIDTH)


def test_a_native_op_stays_the_op_that_it_was():
    result = maskfuse.fuse(window(), dynamic=True)
    assert declared(result.model) == ["batch", "steps", WIDTH]
    assert ops(result.model, {"LSTM", "Loop", "If", "Where"}) == ["LSTM"]
    assert len(result.model.graph.node) <= 16
    assert result.report.parity.status == "passed"
    assert result.report.time_axes == {"x": 1}
    assert_close(run(result.model, feeds(2, 30)), run(window(2, 30), feeds(2, 30)))


@pytest.mark.quick("sizes0")
@pytest.mark.parametrize("sizes", [(1, 12), (4, 30), (2, 1)])
def test_fix_takes_other_sizes(sizes):
    result = maskfuse.fuse(window(), fix={"x": (*sizes, WIDTH)})
    assert declared(result.model) == [*sizes, WIDTH]
    assert_close(run(result.model, feeds(*sizes)), run(window(*sizes), feeds(*sizes)))


def test_fix_leaves_an_axis_as_it_is():
    assert declared(maskfuse.fuse(window(), fix={"x": (1, -1, -1)}, check=False).model) == [1, 12, WIDTH]


@pytest.mark.quick("sizes1")
@pytest.mark.parametrize("sizes", [(4, 12), (1, 30)])
def test_given_inputs_may_have_the_old_sizes_or_the_new(sizes):
    result = maskfuse.fuse(window(), fix={"x": (1, 30, WIDTH)}, inputs=feeds(*sizes))
    assert result.report.parity.status == "passed"


def test_weights_for_each_step_keep_the_steps_and_free_the_batch():
    source = window(head=flattened)
    with pytest.raises(maskfuse.MaskfuseError, match=r"MatMul node .* has weights that depend on the number of steps"):
        maskfuse.fuse(source, fix={"x": (4, 30, WIDTH)})
    result = maskfuse.fuse(source, dynamic=True, check=False)
    assert declared(result.model) == ["batch", 12, WIDTH]
    (warning,) = result.report.warnings
    assert "the number of steps (axis 1 of 'x') stays 12, since the MatMul node" in warning
    assert_close(run(result.model, feeds(7, 12)), run(window(7, 12, flattened), feeds(7, 12)))


DOUBTFUL_HEADS = {
    "computes with 12": lambda g, y: g("Div", g.sum(y, 1), np.array(12.0)),
    "takes step 11 of 12": lambda g, y: g("Gather", y, 11, axis=1),
    r"takes the steps \[0:6\] of 12": lambda g, y: g("Slice", y, [0], [6], [1]),
    "has a value for each step": lambda g, y: g("Add", y, g.weights(12, WIDTH)),
    "has something repeated 12 times": lambda g, y: g("Tile", g.sum(y, 1, keepdims=1), [1, 12, 1]),
    "pads by 0 in front and 1 at the end": lambda g, y: g(
        "MaxPool", g("Transpose", y, perm=[0, 2, 1]), kernel_shape=[3], strides=[2], pads=[0, 1]
    ),
    "nothing is known of GatherElements": lambda g, y: g("GatherElements", y, np.zeros((4, 1, 1), np.int64), axis=1),
}


@pytest.mark.parametrize("reason", DOUBTFUL_HEADS)
def test_a_number_that_may_be_the_steps_is_not_guessed(reason):
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(window(head=DOUBTFUL_HEADS[reason]), fix={"x": (4, 30, WIDTH)}, check=False)


ROW_MIXERS = {
    "looks across the batch": lambda g, y: g("Softmax", y, axis=0),
    "has a value for each row": lambda g, y: g("Add", y, g.weights(4, 1, 1)),
    "counts the rows": lambda g, y: g("Div", y, g("Cast", g.measured(y, 0), to=FLOAT)),
}


@pytest.mark.parametrize("reason", ROW_MIXERS)
def test_a_batch_whose_rows_belong_together_stays(reason):
    result = maskfuse.fuse(window(head=ROW_MIXERS[reason]), dynamic=True, check=False)
    assert declared(result.model) == [4, "steps", WIDTH]
    (warning,) = result.report.warnings
    assert "the batch (axis 0 of 'x') stays 4" in warning
    assert reason in warning


def with_constant_lengths(batch, steps, declared=None):
    g = Sized(batch, steps, declared)
    return g.model(g.layer(g.x, direction="bidirectional", has_lengths=True))


def traced(batch, steps, declared=None):
    g = Sized(batch, steps, declared)
    return g.model(g.traced(g.x))


@pytest.mark.quick("window")
@pytest.mark.parametrize("build", [window, with_constant_lengths, traced])
def test_an_axis_that_is_dynamic_only_in_name(build):
    source = build(2, 7, declared=(2 if build is traced else "rows", "time"))
    warnings = maskfuse.fuse(source, check=False).report.warnings
    assert any("--dynamic" in warning and "axis 1 of the input 'x'" in warning for warning in warnings)
    result = maskfuse.fuse(source, dynamic=True)
    assert not result.report.faults
    assert declared(result.model)[1] == "time"
    assert_close(run(result.model, feeds(3, 10)), run(build(3, 10), feeds(3, 10)))


@pytest.mark.quick("with_constant_lengths")
@pytest.mark.parametrize("build", [with_constant_lengths, traced])
def test_fix_frees_an_axis_that_is_dynamic_only_in_name(build):
    result = maskfuse.fuse(build(2, 7, declared=(2, "time")), fix={"x": (2, 10, WIDTH)}, check=False)
    assert_close(run(result.model, feeds(2, 10)), run(build(2, 10), feeds(2, 10)))


def test_a_cell_that_may_divide_by_the_steps_keeps_them():
    g = Sized(2, 7)
    kernel = g("Identity", g.weights(WIDTH, WIDTH))
    state = np.zeros((2, WIDTH))
    for step in range(7):
        change = g("Tanh", g("MatMul", g("Add", g("Gather", g.x, step, axis=1), state), kernel))
        state = g("Add", state, g("Div", change, np.array(7.0)))
    with pytest.raises(maskfuse.MaskfuseError, match="may or may not follow from the number of steps"):
        maskfuse.fuse(g.model(state), fix={"x": (2, 10, WIDTH)}, time_axis={"x": 1}, check=False)


def test_a_traced_cell_becomes_a_loop_that_cpu_makes_lean():
    result = maskfuse.fuse(traced(2, 7), dynamic=True, target="cpu", time_axis={"x": 1}, check=False)
    assert [(layer.cell, layer.status) for layer in result.report.layers] == [("custom", "fused")]
    assert_close(run(result.model, feeds(3, 1)), run(traced(3, 1), feeds(3, 1)))


@pytest.mark.thorough
def test_two_traced_cells_become_two_loops():
    def build(batch, steps):
        g = Sized(batch, steps)
        return g.model(g.traced(g.traced(g.x), reverse=True))

    result = maskfuse.fuse(build(2, 5), dynamic=True, check=False)
    assert_close(run(result.model, feeds(3, 8)), run(build(3, 8), feeds(3, 8)))


@pytest.mark.parametrize("target", [[1, 7, 8], [7, 1, 8], [-1, 8]])
def test_a_transpose_that_was_left_out_for_a_batch_of_one(target):
    g = Sized(1, 7)
    weights = g.weights(2, WIDTH, WIDTH), g.weights(2, WIDTH, WIDTH)
    y, _ = g("RNN", g.swap(g.x), *weights, hidden_size=WIDTH, direction="bidirectional", outputs=2)
    source = g.model(g("Reshape", g.dense(g("Reshape", y, target), 8), [1, 7, WIDTH]))
    result = maskfuse.fuse(source, dynamic=True, check=False)
    x = feeds(3, 7)["x"]
    alone = [run(source, {"x": row[None]})[0] for row in x]
    assert_close(run(result.model, {"x": x}), [np.concatenate(alone)])


def test_without_a_layer_the_axis_of_time_must_be_named():
    g = Sized(4, 12)
    source = g.model(g.dense(g.x))
    with pytest.raises(maskfuse.MaskfuseError, match="--time-axis x:1"):
        maskfuse.fuse(source, dynamic=True)
    assert declared(maskfuse.fuse(source, dynamic=True, time_axis={"x": 1}, check=False).model)[1] == "steps"


def test_two_sequences_get_steps_of_their_own():
    def build(batch, steps, other_steps):
        g = Sized(batch, steps)
        summary = g.sum(g.layer(g.x), 1, keepdims=1)
        g.steps = other_steps
        return g.model(g("Add", g.layer(g.input("other", [batch, other_steps, WIDTH])), summary))

    result = maskfuse.fuse(build(2, 6, 6), dynamic=True, check=False)
    given = {**feeds(3, 5), "other": feeds(3, 8)["x"]}
    assert_close(run(result.model, given), run(build(3, 5, 8), given))


@pytest.mark.thorough
def test_the_check_finds_rows_that_depend_on_each_other(monkeypatch):
    monkeypatch.setattr(Walk, "_require_plain_use_of_sizes", lambda *_: None)
    with pytest.raises(maskfuse.ParityError, match=r"on one row alone|with more rows"):
        maskfuse.fuse(window(head=ROW_MIXERS["counts the rows"]), dynamic=True)
