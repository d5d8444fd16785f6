"""Drawn models with strides and look-ahead give, in ragged pushes, the first steps of one run of the source."""

import numpy as np
import onnx
import pytest
from delay_draws import WIDTH, Draw
from stream_runs import run

import maskfuse


def outcome(seed):
    """Gives "right", "invalid" for a source that ONNX Runtime does not run, or the reason for a refusal."""
    draw = Draw(seed)
    source = draw.model()
    rows = 3 if draw.rows == "n" else draw.rows
    x = draw.rng.normal(size=(rows, 144 if draw.steps == "t" else draw.steps, WIDTH)).astype(np.float32)
    try:
        (want,) = run(source, {"x": x})
    except Exception:  # ONNX Runtime's errors share no other base class
        return "invalid"
    try:
        result = maskfuse.fuse(source, stream=True, check=False)
    except maskfuse.MaskfuseError as error:
        assert str(error).startswith("cannot stream the model")
        return str(error)
    onnx.checker.check_model(result.model, full_check=True)
    live = maskfuse.Stream(result.model)
    cuts = np.cumsum(draw.rng.integers(0, 7, 20))
    parts = [part for chunk in np.split(x, cuts, axis=1) for part in live.push({"x": chunk}).values()]
    got = np.concatenate(parts, axis=1)
    assert 0 < got.shape[1] <= want.shape[1], draw.layers
    np.testing.assert_allclose(got, want[:, : got.shape[1]], rtol=1e-3, atol=1e-4, err_msg=str(draw.layers))
    return "right"


@pytest.mark.parametrize("first_seed", range(0, 160, 10))
@pytest.mark.quick("0")
def test_a_drawn_model_is_right_or_refused(first_seed):
    outcomes = [outcome(seed) for seed in range(first_seed, first_seed + 10)]
    assert outcomes.count("right") >= 6, outcomes
