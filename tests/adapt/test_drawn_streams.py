"""Each drawn model is refused, or gives in ragged chunks what its source gives in one run in ONNX Runtime."""

import onnx
import onnxruntime
import pytest
from stream_draws import drawn
from stream_runs import assert_right, axes_named, run

import maskfuse

# ONNX Runtime 1.N runs opset N + 1, as far as the last one that is known to exist.
RUNTIME_RELEASE = int(onnxruntime.__version__.split(".")[1])
OPSETS = range(9, min(onnx.defs.onnx_opset_version(), RUNTIME_RELEASE + 1, 24) + 1)


def streamed(g):
    """The axis of time is named only where maskfuse asks for it."""
    try:
        return maskfuse.fuse(g.model(), stream=True, check=False)
    except maskfuse.MaskfuseError as error:
        if "--time-axis" not in str(error):
            raise
    return maskfuse.fuse(g.model(), stream=True, check=False, time_axis={"x": g.time_axis})


def outcome(seed):
    """Gives "right", "invalid" for a source that ONNX Runtime does not run, or the reason for a refusal."""
    g = drawn(seed, OPSETS)
    try:
        run(g.model(), g.feeds())
    except Exception:  # ONNX Runtime's errors share no other base class
        return "invalid"
    try:
        result = streamed(g)
    except maskfuse.MaskfuseError as error:
        assert str(error).startswith("cannot stream the model")
        return str(error)
    for name, axis in axes_named(result.model.graph.input, "steps").items():
        assert axis == g.orders.get(name, [0, 1]).index(1), f"this is not the axis of time of {name}"
    assert_right(g, result)
    return "right"


@pytest.mark.parametrize("first_seed", range(0, 240, 20))
@pytest.mark.quick("0")
def test_a_drawn_model_is_right_or_refused(first_seed):
    outcomes = [outcome(seed) for seed in range(first_seed, first_seed + 20)]
    assert "right" in outcomes
