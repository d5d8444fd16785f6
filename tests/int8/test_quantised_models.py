"""`int8=True`, and `check` on a quantised model."""

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from onnxruntime.quantization import quantize_dynamic
from support import TARGETS, fuse_all, nodes, ops, run, session

import maskfuse

LARGE = {"features": 64, "units": 128, "scale": 0.08}


@pytest.mark.parametrize("target", [*TARGETS, "unrolled"])
@pytest.mark.parametrize(
    "layer", [{}, {"vocabulary": 500}, {"cell": "gru", "vocabulary": 500}], ids=["features", "tokens", "gru"]
)
@pytest.mark.quick("features-generic", "tokens-cpu", "gru-portable", "gru-cuda", "tokens-unrolled")
def test_is_small_and_close(layer, target):
    source = build(**layer, **LARGE, steps=4)
    small = maskfuse.fuse(source, target=target, int8=True, check=False).model
    onnx.checker.check_model(small)
    assert small.ByteSize() <= 0.4 * source.ByteSize()
    # Only `cpu` may branch, so only it can run features of unknown range in int8.
    with_kernels = ("generic", "cpu") if "vocabulary" in layer else ("cpu",)
    has_kernels = target in with_kernels and "cell" not in layer
    assert {node.domain for node in nodes(small.graph)} == {"", *["com.microsoft"] * has_kernels}
    for rows in (1, 7, 70):
        feeds = feeds_for(source, rows, seed=4)
        (got,), (want,) = run(small, feeds), run(source, feeds)
        assert 0 < np.abs(got - want).max() < 0.1 * np.ptp(want)


def test_the_report_gives_each_outputs_error():
    source = build(**LARGE, outputs=("last", "cell"))
    feeds = feeds_for(source)
    result = maskfuse.fuse(source, int8=True, inputs=feeds)
    assert result.report.confirmed and result.report.parity.max_difference < 1e-5
    for output, got, want in zip(result.report.quantised, run(result.model, feeds), run(source, feeds), strict=True):
        assert output.error == pytest.approx(np.abs(got - want).max(), rel=0.2)
        assert (output.spread, output.labels) == (pytest.approx(np.ptp(want, axis=0).max(), rel=1e-3), 0)


def test_an_error_of_over_a_tenth_of_the_spread_fails():
    with pytest.raises(maskfuse.ParityError, match=r"for int8: .* over a tenth of its spread"):
        maskfuse.fuse(build(cell="rnn", features=32, units=32, scale=2.0, steps=6), int8=True)


def test_a_nan_stays_in_its_row():
    source = build(**LARGE)
    feeds = feeds_for(source)
    feeds["x"][4, 2, 0] = np.nan
    (got,), (want,) = run(maskfuse.fuse(source, int8=True, check=False).model, feeds), run(source, feeds)
    np.testing.assert_allclose(got, want, atol=0.05)


def test_check_judges_a_quantised_model_by_its_spread(tmp_path):
    source = build(**LARGE)
    onnx.save(fuse_all(source), tmp_path / "a.onnx")
    quantize_dynamic(tmp_path / "a.onnx", tmp_path / "b.onnx")
    result = maskfuse.check(source, tmp_path / "b.onnx")
    assert result.passed and 1e-4 < result.quantised[0].error < 0.1 * result.quantised[0].spread
    assert not maskfuse.check(build(**LARGE, seed=1), tmp_path / "b.onnx").passed
    assert not maskfuse.check(source, tmp_path / "b.onnx", atol=1e-5).passed


@pytest.mark.parametrize("layer", [{}, {"activation": "swish"}, {"cell": "gru", "vocabulary": 9}], ids=str)
def test_a_cpu_model_loads_in_silence_and_survives_quantize_dynamic(layer, tmp_path, capfd):
    import onnxruntime

    source = build(**layer, **LARGE)
    onnx.save(fused := fuse_all(source, target="cpu"), tmp_path / "a.onnx")
    onnxruntime.InferenceSession(tmp_path / "a.onnx", providers=["CPUExecutionProvider"])
    assert "If" in ops(fused) and "Implicit input" not in capfd.readouterr().err
    quantize_dynamic(tmp_path / "a.onnx", tmp_path / "b.onnx", extra_options={"EnableSubgraph": True})
    feeds = feeds_for(source)
    np.testing.assert_allclose(session(tmp_path / "b.onnx").run(None, feeds)[0], run(source, feeds)[0], atol=0.1)


@pytest.mark.parametrize("batch", [None, 16])
def test_lanes_over_a_faint_embedding_stay_in_float(batch):
    source = build(**LARGE, vocabulary=50, batch=batch)
    (table,) = (tensor for tensor in source.graph.initializer if tuple(tensor.dims) == (50, 64))
    table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table) / 100, table.name))
    result, feeds = maskfuse.fuse(source, target="cpu", int8=True, check=False), feeds_for(source, 16)
    assert "lanes" in result.report.layers[0].lowerings and ops(result.model, {"LSTM"}) == ["LSTM"]
    (got,), (want,) = run(result.model, feeds), run(source, feeds)
    assert np.abs(got - want).max() < 0.03 * np.ptp(want)
