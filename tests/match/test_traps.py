"""Arithmetic that is equal on paper only, sizes that are equal by chance, and declarations that are stale.

The check is off throughout: it must not be what stands between these and a wrong model.
"""

import numpy as np
import pytest
from graphs import build, feeds_for, with_stale_sizes
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from support import BOTH, NATIVE, TARGETS, assert_close, assert_same, first, fuse_all, ops, refusal, run

import maskfuse
from match.test_forms import value

FORMS = ["loop", "scan", "unrolled"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS)
def test_centring_inside_the_step_is_done_before_the_native_op(form, target):
    source = build(form=form, steps=4, in_step="centred", centre=5e4)
    fused = fuse_all(source, target=target)
    feeds = feeds_for(source, centre=5e4)
    assert_close(run(fused, feeds), run(source, feeds))


def test_centring_in_float16():
    source = build(in_step="centred", centre=1000.0, dtype=np.float16)
    feeds = feeds_for(source, centre=1000.0)
    assert_close(run(fuse_all(source), feeds), run(source, feeds), tolerance=2e-3)


def test_a_small_shift_is_folded_into_the_bias():
    source = build(in_step="centred", centre=0.5, masking=None, steps=4, batch=2)
    fused = fuse_all(source)
    assert not ops(fused, {"Sub"})
    assert_same(fused, source)


@pytest.mark.parametrize("form", FORMS)
def test_a_difference_of_two_features_is_taken_before_the_native_op(form):
    source = build(form=form, steps=4, in_step="differences")
    feeds = feeds_for(source, centre=5e4)
    assert_close(run(fuse_all(source), feeds), run(source, feeds))


@pytest.mark.parametrize("form", FORMS)
def test_a_factor_for_each_feature_where_batch_equals_features(form):
    source = build(form=form, steps=4, batch=3, features=3, in_step="row")
    assert_same(fuse_all(source), source)


@pytest.mark.parametrize("form", ["loop", "scan"])
def test_a_factor_for_each_row_where_batch_equals_features(form):
    reason = refusal(build(form=form, batch=3, features=3, in_step="column"))
    assert reason.startswith("weights: the constant")
    assert reason.endswith("differs from one row of the batch to the next")


def with_a_mask_of_its_own_length(model):
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "mask_steps"
    return model


def longer_mask_feeds(model, steps):
    feeds = feeds_for(model, steps=steps + 3)
    return feeds | {"x": feeds["x"][:, :steps]}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("direction", BOTH)
def test_a_mask_that_is_longer_than_the_data_of_a_stack(direction, target):
    source = with_a_mask_of_its_own_length(build(directions=(direction,), layers=2, outputs=("sequence", "hidden")))
    fused = fuse_all(source, target=target)
    for steps in (1, 2, 5):
        feeds = longer_mask_feeds(source, steps)
        assert_close(run(fused, feeds), run(source, feeds))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("steps", [1, 4])
def test_a_longer_mask_is_an_error_where_two_directions_share_one_op(steps, target):
    source = with_a_mask_of_its_own_length(build(directions=BOTH))
    with pytest.raises((Fail, InvalidArgument, RuntimeException)):
        run(fuse_all(source, target=target), longer_mask_feeds(source, steps))


@pytest.mark.parametrize("target", TARGETS)
def test_a_bidirectional_layer_over_the_steps_that_a_limit_has_left(target):
    source = build(directions=BOTH)
    for node in source.graph.node:
        node.input[:] = ["cut" if name == "x" else name for name in node.input]
    bounds = [
        helper.make_node("Constant", [], [name], value_ints=[bound]) for name, bound in [("start", 0), ("axis", 1)]
    ]
    for node in (helper.make_node("Slice", ["x", "start", "limit", "axis"], ["cut"]), *bounds):
        source.graph.node.insert(0, node)
    feeds = feeds_for(source)
    source.graph.input.append(value("limit", [1], TensorProto.INT64))
    fused = fuse_all(source, target=target)
    for limit in (1, 4, 6):
        feeds["limit"] = np.array([limit])
        assert_close(run(fused, feeds), run(source, feeds))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("declared_steps", [3, 200])
def test_sizes_that_a_model_made_dynamic_by_hand_still_declares(declared_steps, target):
    # The limit keeps the source itself from asking for the stale length.
    honest = build(vocabulary=5, given_state=True, cell="gru", batch=1, emit="state")
    first(honest, "Shape").input[0] = "x"
    honest.graph.initializer.append(helper.make_tensor("time_axis", TensorProto.INT64, [], [1]))
    next(node for node in honest.graph.node if node.input[:1] == first(honest, "Shape").output).input[1] = "time_axis"
    stale = with_stale_sizes(honest, batch=1, steps=declared_steps, only={"Gather", "Transpose"})
    assert_same(fuse_all(stale, target=target), honest, sizes=[(1, 1), (1, 6), (1, 300)])


def test_pinning_a_model_that_declares_other_sizes():
    honest = build(vocabulary=5)
    result = maskfuse.fuse(with_stale_sizes(honest, batch=1, steps=200), fix={"x": (7, 6)})
    assert result.report.confirmed
    assert_same(result.model, honest, sizes=[(7, 6)])


@pytest.mark.parametrize("size", ["batch", "steps", "features", "units"])
@pytest.mark.parametrize("form", FORMS)
def test_a_size_of_one(form, size):
    sizes = {"batch": 3, "steps": 3, "features": 3, "units": 3, size: 1}
    source = build(form=form, given_state=True, directions=BOTH, outputs=("sequence", "cell"), **sizes)
    result = maskfuse.fuse(source, check=False)
    assert [layer.status for layer in result.report.layers] == ["fused"] * 2
    assert ops(result.model, NATIVE | {"Tanh"}) in (["LSTM"], ["LSTM"] * 2)
    assert_same(result.model, source)
