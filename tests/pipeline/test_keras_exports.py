"""Real Keras exports, against Keras' own outputs."""

import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException
from support import (
    CONTROL,
    EXPORTS,
    NATIVE,
    ROOT,
    TARGETS,
    assert_matches_stored,
    export_id,
    ops,
    run,
    stored,
)

import maskfuse

FUSABLE = [path for path in EXPORTS if not path.stem.startswith("keep_")]
REASONS = {
    "keep_softplus": "softplus overflows",
    "keep_swish": "activation swish has no native form",
    "keep_extra_term": "the cell state has a term that LSTM does not compute",
    "keep_conv_lstm": "the cell is convolutional",
    "keep_layer_norm": "the cell normalises its values",
}


@pytest.mark.parametrize("path", FUSABLE, ids=export_id)
@pytest.mark.quick(
    "keras2/bidirectional_stack",
    "keras2/gru_reset_before",
    "keras2/lstm_opset9",
    "keras3/lstm_embedding",
    "keras3/lstm_gru_cells",
    "keras3/unrolled_gru",
    "keras3/cudnn_bidirectional",
)
def test_fuses_to_what_keras_computes(path):
    source = onnx.load(path)
    untouched = source.SerializeToString()
    result = maskfuse.fuse(source, traced_on="nvidia")
    fused = result.model

    assert source.SerializeToString() == untouched
    assert ops(fused, NATIVE)
    assert not ops(fused, CONTROL | {"CudnnRNNV3", "Tanh"})
    assert_matches_stored(fused, path)
    onnx.checker.check_model(fused, full_check=True)
    assert (fused.graph.input, fused.graph.output) == (source.graph.input, source.graph.output)
    # A cuDNN node cannot be run, and a model that is native already needs no check.
    assert result.report.confirmed == (not path.stem.startswith("cudnn") and fused.graph != source.graph)
    assert maskfuse.fuse(source, check=False, traced_on="nvidia").model.SerializeToString() == fused.SerializeToString()
    assert maskfuse.fuse(fused, check=False).model.SerializeToString() == fused.SerializeToString()


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS[1:])
def test_every_target_matches_keras(target):
    for path in FUSABLE:
        result = maskfuse.fuse(path, check=False, target=target, traced_on="nvidia")
        kept = {layer.reason_code for layer in result.report.layers if layer.status == "kept"}
        assert kept <= ({"target"} if target == "portable" else set()), path
        assert_matches_stored(result.model, path)
    assert len(FUSABLE) > 20


@pytest.mark.parametrize("path", sorted(set(EXPORTS) - set(FUSABLE)), ids=export_id)
@pytest.mark.quick("keras3/*")
def test_keeps_what_has_no_native_form(path):
    result = maskfuse.fuse(path)
    (layer,) = result.report.layers
    assert layer.status == "kept"
    assert REASONS[path.stem] in layer.reason
    assert result.model == onnx.load(path)
    assert not result.report.confirmed


@pytest.mark.parametrize("path", [path for path in FUSABLE if path.stem.startswith("cudnn")], ids=export_id)
@pytest.mark.quick("keras3/cudnn_lstm")
def test_report_says_that_cudnn_was_not_compared(path):
    for layer in maskfuse.fuse(path, traced_on="nvidia").report.layers:
        assert (layer.form, layer.parity.status) == ("cudnn", "not_run")
        assert "not compared" in layer.parity.detail


def test_names_do_not_matter():
    path = ROOT / "models" / "keras2" / "lstm_embedding.onnx"
    model, renamed = onnx.load(path), {}
    public = {value.name for value in (*model.graph.input, *model.graph.output)} | {""}

    def rename(name):
        return name if name in public else renamed.setdefault(name, f"mf.{len(renamed)}")

    def scramble(graph):
        for item in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            item.name = rename(item.name)
        for node in graph.node:
            node.name, node.input[:], node.output[:] = "", map(rename, list(node.input)), map(rename, list(node.output))
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    scramble(attribute.g)

    scramble(model.graph)
    model.producer_name = ""
    fused = maskfuse.fuse(model, check=False).model
    assert not ops(fused, CONTROL)
    assert_matches_stored(fused, path)


def slimmed(path, tmp_path):
    return pytest.importorskip("onnxslim", reason="onnxslim is not installed").slim(onnx.load(path))


def optimised(path, tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 4
    onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


@pytest.mark.thorough
@pytest.mark.parametrize("optimiser", [slimmed, optimised])
def test_optimised_exports_fuse_as_well(optimiser, tmp_path):
    for path in FUSABLE:
        if not path.stem.startswith("cudnn"):
            fused = maskfuse.fuse(optimiser(path, tmp_path), check=False).model
            assert not ops(fused, CONTROL | {"Tanh"}), path
            assert_matches_stored(fused, path)


@pytest.mark.thorough
def test_an_empty_batch_gives_what_the_loop_gave():
    compared = 0
    for path in FUSABLE:
        source, feeds = onnx.load(path), {name: array[:0] for name, array in stored(path)[0].items()}
        is_dynamic = not source.graph.input[0].type.tensor_type.shape.dim[0].dim_value
        # A native node in the source aborts on an empty batch by itself, and there is no first row to take.
        if is_dynamic and not ops(source, NATIVE | {"CudnnRNNV3"}) and "first_row" not in path.stem:
            try:
                run(source, feeds)
            except (InvalidArgument, RuntimeException):
                continue  # in ONNX Runtime 1.18, the mask that Masking makes of no rows has the wrong shape
            got, keras = run(maskfuse.fuse(source, check=False).model, feeds), stored(path)[1]
            assert [array.shape for array in got] == [keras[value.name][:0].shape for value in source.graph.output]
            compared += 1
    assert compared >= 15
