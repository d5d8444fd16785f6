"""The graphs of common layers stay small, and the short cuts that make them so stay exact."""

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from support import BOTH, ROOT, assert_close, assert_same, first, fuse_all, ops, run


@pytest.mark.parametrize(
    ("layer", "most_nodes"),
    [
        ({"vocabulary": 5, "outputs": ("last",)}, 23),
        ({"vocabulary": 5}, 28),
        ({"cell": "gru", "layers": 2, "outputs": ("last",), "vocabulary": 5}, 25),
        ({"cell": "gru", "masking": None}, 16),
    ],
    ids=str,
)
def test_a_common_layer_takes_few_nodes(layer, most_nodes):
    source = build(**layer)
    fused = fuse_all(source)
    assert len([op for op in ops(fused) if op != "Constant"]) <= most_nodes
    assert_same(fused, source)


@pytest.mark.parametrize(
    ("layer", "is_trimmed"), [({}, False), ({"features": 300}, True), ({"cell": "rnn"}, True)], ids=str
)
def test_the_padding_is_cut_off_where_it_would_take_time(layer, is_trimmed):
    source = build(**layer, vocabulary=5, directions=BOTH, emit="zero", outputs=("sequence", "hidden"))
    fused = fuse_all(source)
    assert ("ReduceMax" in ops(fused)) == is_trimmed
    feeds = {"x": np.int32([[0, 0, 3, 0, 1, 0], [0, 0, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]])}
    assert_close(run(fused, feeds), run(source, feeds))


@pytest.mark.parametrize("target", ["generic", "cpu", "portable", "cuda"])
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("layer", [{}, {"directions": BOTH}, {"vocabulary": 5}], ids=str)
@pytest.mark.quick("*-generic")
def test_an_unmasked_sequence_has_no_dummy_row_or_step(layer, shape, target):
    source = build(**layer, masking=None)
    (sequence,) = run(fuse_all(source, target=target), feeds_for(source, *shape))
    assert sequence.shape[:2] == shape


@pytest.mark.parametrize("target", ["generic", "cpu", "portable"])
@pytest.mark.quick("generic")
def test_the_dummy_row_fits_a_table_of_one_row(target):
    source = build(vocabulary=1, outputs=("last",))
    (last,) = run(fuse_all(source, target=target), {"x": np.zeros((0, 4), np.int32)})
    assert last.shape == (0, 4)


@pytest.mark.parametrize("target", ["generic", "cpu", "portable"])
@pytest.mark.quick("generic")
def test_keras_3_chooses_its_ids_by_one_where(target):
    source = ROOT / "models" / "keras3" / "lstm_embedding.onnx"
    fused = fuse_all(source, target=target)
    (is_negative,) = first(onnx.load(source), "Less").output
    assert [node.op_type for node in fused.graph.node if is_negative in node.input] == ["Where"]
    feeds = {"tokens": np.int32([[0, -1, 3, 0, -4], [-2, 0, 0, 1, 0]])}
    assert_close(run(fused, feeds), run(source, feeds))
