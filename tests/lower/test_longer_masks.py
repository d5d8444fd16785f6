"""A mask may have more steps than the data that it masks.

The check is off: it must not be what stands between these and a wrong model.
"""

import numpy as np
import pytest
from graphs import build, feeds_for
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from samples import value
from support import BOTH, TARGETS, assert_close, fuse_all, run


def with_a_mask_of_its_own_length(model):
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "mask_steps"
    return model


def longer_mask_feeds(model, steps):
    feeds = feeds_for(model, steps=steps + 3)
    return feeds | {"x": feeds["x"][:, :steps]}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("direction", BOTH)
@pytest.mark.quick("forward-cpu", "backward-generic", "backward-portable")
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
