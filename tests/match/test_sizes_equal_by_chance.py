"""Axes are told apart even where they have the same size.

The check is off: it must not be what stands between these and a wrong model.
"""

import pytest
from graphs import build
from support import BOTH, NATIVE, assert_same, fuse_all, ops, refusal

import maskfuse

FORMS = ["loop", "scan", "unrolled"]


@pytest.mark.parametrize("form", FORMS)
def test_a_factor_for_each_feature_where_batch_equals_features(form):
    source = build(form=form, steps=4, batch=3, features=3, in_step="row")
    assert_same(fuse_all(source), source)


@pytest.mark.parametrize("form", ["loop", "scan"])
def test_a_factor_for_each_row_where_batch_equals_features(form):
    reason = refusal(build(form=form, batch=3, features=3, in_step="column"))
    assert reason.startswith("weights: the constant")
    assert reason.endswith("differs from one row of the batch to the next")


@pytest.mark.parametrize("size", ["batch", "steps", "features", "units"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.quick("loop-batch", "scan-steps", "unrolled-features", "loop-units")
def test_a_size_of_one(form, size):
    sizes = {"batch": 3, "steps": 3, "features": 3, "units": 3, size: 1}
    source = build(form=form, given_state=True, directions=BOTH, outputs=("sequence", "cell"), **sizes)
    result = maskfuse.fuse(source, check=False)
    assert [layer.status for layer in result.report.layers] == ["fused"] * 2
    assert ops(result.model, NATIVE | {"Tanh"}) in (["LSTM"], ["LSTM"] * 2)
    assert_same(result.model, source)
