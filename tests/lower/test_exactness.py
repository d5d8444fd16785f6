"""Where a native op or a runtime would differ from the source, the result is right all the same."""

import numpy as np
import pytest
from graphs import GATES, build, feeds_for
from natives import Sketch
from onnx import TensorProto, helper, numpy_helper
from samples import WIDE
from support import (
    BOTH,
    NATIVE,
    TARGETS,
    assert_close,
    assert_same,
    first,
    fuse_all,
    nodes,
    ops,
    refusal,
    run,
    session,
    written_as,
)

import maskfuse
from maskfuse.targets.cpu import LANES, LEAN_LOOP, Way

LOWERINGS = {
    **{target: lambda source, target=target: fuse_all(source, target=target) for target in (*TARGETS, "unrolled")},
    "lanes": lambda source: written_as(source, Way(LANES)),
    "lean": lambda source: written_as(source, Way(LEAN_LOOP)),
}
LAYERS = {
    "stack": {"layers": 2, "outputs": ("sequence", "last", "hidden")},
    "pair": {"cell": "gru", "directions": BOTH, "emit": "zero", "layers": 2, "outputs": ("sequence", "hidden")},
    "backward": {"directions": ("backward",), "given_state": True, "outputs": ("sequence", "cell")},
    "unmasked": {"cell": "rnn", "masking": None, "directions": BOTH, "merge": "Add"},
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.quick("*-stack", "generic-pair", "generic-backward", "generic-unmasked")
def test_nan_comes_out_where_the_source_gives_it(lowering, layer):
    source = build(**LAYERS[layer], steps=6)
    feeds = feeds_for(source)
    # Row 2 has holes: step 3 is valid. Row 0 is padded at the end, and one infinity only saturates the gates of row 4.
    feeds["x"][2, 3, 0] = feeds["x"][0, 5, 1] = np.nan
    feeds["x"][4, 1, 2] = np.inf
    want = run(source, feeds)
    assert np.isnan(want[0][2]).any() and not np.isnan(want[0][4]).any()
    for got, expected in zip(run(LOWERINGS[lowering](source), feeds), want, strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-5, rtol=2e-4)


def test_the_check_feeds_a_nan(monkeypatch):
    monkeypatch.setattr("maskfuse.lower.nans.NanMarks._of_input", lambda self: "")
    with pytest.raises(maskfuse.ParityError, match="not nan"):
        maskfuse.fuse(build())


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.quick("lstm")
def test_softplus_is_never_a_native_op(cell):
    source = build(cell=cell, activation="softplus", steps=3, scale=0.2)
    assert refusal(source).startswith("activation: softplus overflows")
    feeds = feeds_for(source, centre=900.0)
    for target in ("cpu", "cuda", "portable"):
        fused = fuse_all(source, target=target)
        assert not ops(fused, NATIVE)
        assert_close(run(fused, feeds), run(source, feeds), 1e-4)


@pytest.mark.parametrize("layer", [*LAYERS.values(), {"cell": "gru", "masking": None, "layers": 2}], ids=str)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.quick("generic-*'layers': 2, 'outputs': ('sequence', 'last'*", "cuda-*'directions': ('forward'*")
def test_later_runs_of_one_session(target, layer):
    """ONNX Runtime 1.18 lays its buffers out anew after the first run, and overlaps those that nothing reads."""
    source = build(**layer, batch=3, steps=6)
    fused = fuse_all(source, target=target)
    read = {name for node in nodes(fused.graph) for name in node.input} | {value.name for value in fused.graph.output}
    assert {name for node in nodes(fused.graph) if node.op_type in NATIVE for name in node.output if name} <= read
    loaded = session(fused)
    for seed in range(3):
        assert_close(loaded.run(None, feeds := feeds_for(source, seed=seed)), run(source, feeds))


@pytest.mark.parametrize("directions", [("forward",), ("backward",), BOTH])
@pytest.mark.parametrize("cell", ["gru", "gru_before", "lstm"])
@pytest.mark.quick("lstm-directions2", "gru-directions0")
def test_rows_in_one_lane_are_apart_to_the_last_bit(cell, directions):
    source = build(cell=cell, directions=directions, layers=2, **{**WIDE, "scale": 0.3})
    fused = written_as(source, Way(LANES, lanes=2))
    assert "TopK" in ops(fused)
    loaded, feeds = session(fused), feeds_for(source, 16, 9)
    other = feeds | {"x": np.concatenate([-3 * feeds["x"][:8], feeds["x"][8:]])}
    np.testing.assert_array_equal(loaded.run(None, other)[0][8:], loaded.run(None, feeds)[0][8:])
    assert_close(loaded.run(None, feeds), run(source, feeds), 1e-4)


@pytest.mark.parametrize("opset", range(9, 22))
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.quick("generic-9", "lanes-11", "lean-13", "portable-21")
def test_every_lowering_is_valid_at_every_opset(lowering, opset):
    """Below opset 11, the layers with a mask have it raised."""
    layers = [*LAYERS.values(), {"masking": None, "layers": 2, "given_state": True, "outputs": ("sequence", "cell")}]
    for layer in layers[3 if opset < 11 else 0 :]:
        forward = {"directions": ("forward",)} if opset < 10 else {}
        source = build(**{**layer, **forward}, opset=opset, steps=4)
        assert_same(LOWERINGS[lowering](source), source, sizes=[(7, 4)])


def test_thresholded_relu_without_alpha_is_left_as_it_is():
    g = Sketch()
    x, lengths = g.swap(g.input("x", ["batch", 6, 3])), g.input("lengths", ["batch"], TensorProto.INT32)
    source = g.model(g.native(x, lengths, "RNN", activations=["ThresholdedRelu"])[0])
    for target in ("cpu", "portable"):
        assert first(maskfuse.fuse(source, check=False, target=target).model, "RNN") == first(source, "RNN")


@pytest.mark.parametrize("target", TARGETS)
def test_an_int8_source_stays_as_small(target):
    source = build(**{**WIDE, "units": 96})
    for tensor in [tensor for tensor in source.graph.initializer if len(tensor.dims) == 2 and tensor.dims[0] > 1]:
        weights, names = numpy_helper.to_array(tensor), [f"{tensor.name}.{part}" for part in ("steps", "scale")]
        scale = np.abs(weights).max() / np.float32(127)
        parts = np.rint(weights / scale).astype(np.int8), scale
        source.graph.node.insert(0, helper.make_node("DequantizeLinear", names, [tensor.name]))
        source.graph.initializer.remove(tensor)
        source.graph.initializer.extend(map(numpy_helper.from_array, parts, names))
    fused = fuse_all(source, target=target)
    assert fused.ByteSize() < 1.35 * source.ByteSize()
    assert_same(fused, source)
