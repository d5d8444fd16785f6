"""One row under the cpu target, and small batches of a source's own native ops."""

import numpy as np
import pytest
from graphs import build, feeds_for
from natives import FLOAT, INT32, Sketch
from support import BOTH, assert_close, attributes, first, fuse_all, ops, session

import maskfuse
from maskfuse.lower import one_row

INDEX_WORK = {"CumSum", "ScatterElements", "Range", "Mul", "ReduceMax"}
LAYERS = {
    "last": {"vocabulary": 5, "outputs": ("last",), "opset": 11},
    "zeros": {"cell": "gru", "directions": BOTH, "layers": 2, "emit": "zero", "outputs": ("sequence", "last")},
    "backward": {"directions": ("backward",), "vocabulary": 5, "outputs": ("sequence", "hidden", "cell")},
    "states": {"given_state": True, "emit": "state", "outputs": ("sequence", "hidden", "cell")},
    "unsteered": {"gate": "tanh", "masking": "lengths", "outputs": ("hidden", "cell"), "directions": BOTH},
    "mean": {"cell": "rnn", "directions": BOTH, "merge": "mean", "masking": "inverted"},
}


def assert_same_for_each_padding(fused, source, batch=1):
    sessions = session(fused), session(source, reference=True)
    for seed in range(6):
        feeds = feeds_for(source, batch, 7, seed=seed)
        assert_close(*(each.run(None, feeds) for each in sessions))


@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.quick("zeros-1", "states-None", "backward-1")
def test_one_row_is_exact_for_every_padding(layer, batch):
    source = build(**LAYERS[layer], batch=batch, units=32, scale=0.2)
    fused = fuse_all(source, target="cpu")
    assert "Compress" in ops(fused)
    assert_same_for_each_padding(fused, source)


@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize("layer", ["last", "zeros", "backward"])
@pytest.mark.quick("backward-1")
def test_one_row_may_have_no_steps(layer, batch):
    source = build(**LAYERS[layer] | {"outputs": ("hidden",)}, batch=batch, units=32)
    feeds = feeds_for(source, 1, 0)
    for state in session(fuse_all(source, target="cpu")).run(None, feeds):
        assert state.tolist() == [[0] * 32]


def test_a_nan_of_one_row_comes_out_only_from_a_valid_step():
    source = build(batch=1)
    feeds = feeds_for(source, 1, 6, seed=2)
    feeds["x"][0, [0, 3]] = np.nan
    (got,) = session(fuse_all(source, target="cpu")).run(None, feeds)
    assert np.isnan(got).all(axis=2).tolist() == [[False] * 3 + [True] * 3]


def test_one_row_needs_no_index_arithmetic():
    assert not ops(fuse_all(build(**LAYERS["last"], batch=1), target="cpu"), INDEX_WORK)


def test_the_check_catches_a_fault_in_the_branch_for_one_row(monkeypatch):
    source = build(vocabulary=5, units=32, directions=BOTH, scale=0.2)
    assert maskfuse.fuse(source, target="cpu").report.confirmed
    monkeypatch.setattr(one_row._OneRow, "_mirrored_input", one_row._OneRow.input)
    with pytest.raises(maskfuse.ParityError, match="then branch"):
        maskfuse.fuse(source, target="cpu")


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("has_lengths", [True, False])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.quick("bidirectional-True-True")
def test_a_small_batch_gets_the_native_op_of_the_source(direction, has_lengths, has_head):
    g = Sketch()
    x = g.swap(g.input("x", ["batch", "steps", 3], FLOAT))
    lengths = g.input("lengths", ["batch"], INT32) if has_lengths else ""
    y, finals = g.native(x, lengths, op="GRU", direction=direction)
    y = g.swap(y)
    if has_head:
        y = g("Softmax", g("MatMul", y, g.weights(4 if direction == "forward" else 8, 2)))
    source = g.model(y, *finals)
    result = maskfuse.fuse(source, target="cpu")
    assert result.report.confirmed
    assert not INDEX_WORK & {node.op_type for node in result.model.graph.node}
    for_small = attributes(first(result.model, "If"))["then_branch"]
    assert not INDEX_WORK & {node.op_type for node in for_small.node}
    sessions = session(result.model), session(source, reference=True)
    feeds = {"x": g.weights(3, 5, 3).astype(np.float32)}
    feeds["x"][0, 1] = np.nan
    if has_lengths:
        feeds["lengths"] = np.int32([4, 0, 5])
    assert_close(*(each.run(None, feeds) for each in sessions))
