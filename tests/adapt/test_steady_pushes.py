"""Pushes of one size go straight to the model. A stream must notice each way in which a push differs from those."""

import numpy as np
import pytest
from natives import FEATURES
from stream_runs import run
from test_live_streams import ANY, gru, model_of, same_and_strided, signal

import maskfuse

X = signal(ANY)


@pytest.fixture(scope="module", params=[gru, same_and_strided])
def models(request):
    source = model_of(request.param, ANY)
    return source, maskfuse.fuse(source, stream=True, check=False).model


def joined(live, chunks):
    return np.concatenate([output for chunk in chunks for output in live.push({"x": chunk}).values()], axis=1)


def assert_starts_whole_run(got, source):
    want = run(source, {"x": X})[0]
    assert want.shape[1] - 2 <= got.shape[1]
    np.testing.assert_allclose(got, want[:, : got.shape[1]], atol=1e-5)


@pytest.mark.parametrize("sizes", [[2] * 27, [2] * 5 + [1] + [2] * 5 + [1] + [4] * 5, [4] * 4 + [0] * 2 + [3] * 8])
def test_runs_of_equal_pushes(models, sizes):
    source, streamed = models
    assert_starts_whole_run(joined(maskfuse.Stream(streamed), np.split(X, np.cumsum(sizes), axis=1)), source)


def test_other_types_among_equal_pushes(models):
    source, streamed = models
    chunks = np.split(X, 28, axis=1)
    chunks[5:10] = [chunk.astype(np.float64) for chunk in chunks[5:10]]
    chunks[15] = chunks[15].tolist()
    assert_starts_whole_run(joined(maskfuse.Stream(streamed), chunks), source)


def test_a_reset_after_equal_pushes(models):
    source, streamed = models
    live = maskfuse.Stream(streamed)
    joined(live, np.split(X, 28, axis=1))
    live.reset()
    assert_starts_whole_run(joined(live, np.split(X, 28, axis=1)), source)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"y": X[:, :2]}, "a dictionary with the inputs"),
        ({"x": X[:, :2], "y": X[:, :2]}, "a dictionary with the inputs"),
        ({"x": X[:, :2].astype(complex)}, "must be an array of float32"),
        ({"x": np.zeros((len(X), 2, FEATURES + 1), np.float32)}, "has the shape"),
    ],
)
def test_a_bad_push_among_equal_ones_is_refused_and_changes_nothing(models, bad, reason):
    source, streamed = models
    live = maskfuse.Stream(streamed)
    chunks = np.split(X, 28, axis=1)
    first = joined(live, chunks[:9])
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        live.push(bad)
    assert_starts_whole_run(np.concatenate([first, joined(live, chunks[9:])], axis=1), source)
