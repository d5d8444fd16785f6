"""Sizes that a model declares for its inner tensors may be out of date, and are not believed."""

import pytest
from graphs import build, with_stale_sizes
from onnx import TensorProto, helper
from support import TARGETS, assert_same, first, fuse_all

import maskfuse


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
