"""A native op of the source says what is right, also once it is streamed or masked."""

import numpy as np
import pytest
from graphs import build
from natives import FEATURES, UNITS, Sketch, with_lengths
from onnx import TensorProto
from support import assert_close, ops, run, skip_if_no_reference

import maskfuse

STEPS = 6


def stack(op, direction="forward", has_mask=False):
    g, usual = Sketch(), {"linear_before_reset": 1} if op == "GRU" else {}
    y, _ = g.native(g.swap(g.input("x", ["batch", "steps", FEATURES])), op=op, **usual)
    y, _ = g.native(y, op=op, width=UNITS, direction=direction, **usual)
    if has_mask:
        g.input("mask", ["batch", "steps"], TensorProto.BOOL)
    return g.model(g.swap(y))


def signal(rows):
    return np.random.default_rng(0).standard_normal((rows, STEPS, FEATURES)).astype(np.float32)


def frame_by_frame(result, x):
    names = [value.name for value in result.model.graph.output]
    states = {name: np.zeros((len(x), UNITS), np.float32) for name in result.report.states}
    frames = []
    for step in range(STEPS):
        outputs = dict(zip(names, run(result.model, {"x": x[:, step : step + 1], **states}), strict=True))
        states = {name: outputs[f"{name}_out"] for name in states}
        frames.append(outputs[names[0]])
    return np.concatenate(frames, 1)


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
@pytest.mark.parametrize("target", ["generic", "cpu", "portable"])
@pytest.mark.parametrize("fix", [None, {"x": [2, 1, FEATURES]}], ids=["dynamic", "fixed"])
@pytest.mark.quick("dynamic-generic-GRU", "fixed-generic-LSTM")
def test_a_stream_recovers_from_a_nan_as_its_source_does(op, target, fix):
    source, x = stack(op), signal(2)
    x[0, 2, 1] = np.nan
    result = maskfuse.fuse(source, stream=True, target=target, fix=fix, check=False)
    (want,) = run(source, {"x": x})
    np.testing.assert_allclose(frame_by_frame(result, x), want, atol=1e-5)


def test_a_streamed_loop_keeps_its_nan():
    source, x = build(cell="gru", masking=None), signal(2)
    x[0, 2, 1] = np.nan
    got = frame_by_frame(maskfuse.fuse(source, stream=True, check=False), x)
    assert np.isnan(got[0, 2:]).all() and not np.isnan(got[1]).any()


def test_a_streamed_op_only_gains_its_states():
    result = maskfuse.fuse(stack("LSTM"), stream=True)
    assert result.report.confirmed
    written = {node.op_type for node in result.model.graph.node}
    assert written <= {"LSTM", "Transpose", "Squeeze", "Unsqueeze"}
    assert len(result.model.graph.node) == len(stack("LSTM").graph.node) + 2 * len(result.report.states)


def test_a_stream_with_lengths_is_confirmed():
    skip_if_no_reference("GRU")
    assert maskfuse.fuse(with_lengths("GRU", given_state=True), stream=True).report.confirmed


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
@pytest.mark.parametrize("target", ["generic", "portable"])
@pytest.mark.quick("generic-LSTM")
def test_each_masked_row_is_the_source_on_its_valid_steps(op, target):
    source, x = stack(op, "bidirectional", has_mask=True), signal(4)
    valid = np.array([[1, 0, 1, 1, 0, 1], [0] * STEPS, [1] * STEPS, [0, 0, 1, 1, 1, 0]], bool)
    x[~valid] = np.nan
    x[0, 2, 0] = np.nan
    result = maskfuse.fuse(source, add_mask="mask", target=target, check=False)
    (got,) = run(result.model, {"x": x, "mask": valid})
    assert not ops(result.model, {"Div"}) and not got[~valid].any()
    for row in (0, 2, 3):
        (want,) = run(source, {"x": x[row, valid[row]][None], "mask": valid[row, valid[row]][None]})
        np.testing.assert_allclose(got[row, valid[row]], want[0], atol=1e-5)


@pytest.mark.parametrize("target", ["generic", "cpu", "cuda", "portable"])
@pytest.mark.quick("generic")
def test_a_batch_without_any_valid_step(target):
    result = maskfuse.fuse(stack("LSTM", has_mask=True), add_mask="mask", target=target, check=False)
    got = run(result.model, {"x": signal(2), "mask": np.zeros((2, STEPS), bool)})
    assert_close(got, [np.zeros((2, STEPS, UNITS), np.float32)])
