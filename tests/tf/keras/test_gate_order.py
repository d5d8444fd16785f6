"""Keras orders a cuDNN node's gates for the build of TensorFlow that traces it."""

import importlib

import pytest

import maskfuse

from ..support import (
    IS_KERAS_3,
    assert_close,
    assert_native,
    definitions,
    function_of,
    keras_outputs,
    op_counts,
    reference,
    run,
    specs_of,
    tf,
    tf2onnx,
)

# isort: split
from maskfuse.rewriters import REWRITERS, Rewriter

needs_keras_3 = pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2's own layers leave no cuDNN node in an export")


@pytest.fixture
def pretend_build(gpu_host, monkeypatch):
    def pretend(build):
        info = {"is_cuda_build": build == "nvidia", "is_rocm_build": build == "rocm"}
        monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: info)

    return pretend


@pytest.fixture(scope="module")
def examples():
    """Each model, its inputs, and what Keras computes on the CPU."""
    models = {kind: reference(f"cudnn_{kind}") for kind in ("lstm", "gru")}
    return {kind: (model, feeds, keras_outputs(model, feeds)) for kind, (model, feeds) in models.items()}


@needs_keras_3
@pytest.mark.parametrize("build", ["nvidia", "rocm", "apple"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_saved_model_shows_its_order(kind, build, examples, pretend_build, monkeypatch, tmp_path, convert):
    model, feeds, wanted = examples[kind]
    pretend_build(build)
    model.export(str(tmp_path / "saved"))
    monkeypatch.undo()
    fused, report = convert(tmp_path / "saved")
    assert [layer["form"] for layer in report["layers"]] == ["cudnn"]
    assert_close(run(fused, feeds), wanted)


@needs_keras_3
def test_a_flag_must_agree_with_the_saved_model(examples, pretend_build, tmp_path, convert, refusal):
    model, feeds, wanted = examples["gru"]
    pretend_build("apple")
    model.export(str(tmp_path / "saved"))
    assert "the gate order of rocm or apple, not of nvidia" in refusal(tmp_path / "saved", "--traced-on", "nvidia")
    assert_close(run(convert(tmp_path / "saved", "--traced-on", "apple")[0], feeds), wanted)


@needs_keras_3
def test_the_plugin_goes_by_the_function_and_not_by_this_machine(examples, pretend_build, tmp_path):
    model, feeds, wanted = examples["lstm"]
    pretend_build("rocm")
    live, _ = tf2onnx.convert.from_keras(model, specs_of(model, feeds), custom_rewriter=REWRITERS)
    model.export(str(tmp_path / "saved"))
    pretend_build("nvidia")
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    from_elsewhere, _ = tf2onnx.convert.from_function(loaded.serve, specs_of(model, feeds), custom_rewriter=REWRITERS)
    for fused in (live, from_elsewhere):
        assert_native(fused)
        assert_close(run(fused, feeds), wanted)


@needs_keras_3
def test_a_frozen_graph_needs_the_users_word(examples, pretend_build, caplog, tmp_path, refusal):
    model, feeds, wanted = examples["gru"]
    pretend_build("apple")
    function = function_of(model).get_concrete_function(*specs_of(model, feeds))
    names = {"input_names": ["tokens:0"], "output_names": [function.outputs[0].name]}
    frozen = tf2onnx.tf_loader.from_function(function, *names.values())

    left, _ = tf2onnx.convert.from_graph_def(frozen, **names, custom_rewriter=REWRITERS)
    assert op_counts(left)["CudnnRNNV3"] == 1
    assert any("left the export as it was" in line and "traced_on=" in line for line in caplog.messages)
    fused, _ = tf2onnx.convert.from_graph_def(frozen, **names, custom_rewriter=[Rewriter(traced_on="apple")])
    assert_close(run(fused, {"tokens:0": feeds["tokens"]}), wanted)

    def serve(tokens):
        return tf.import_graph_def(frozen, {"tokens:0": tokens}, names["output_names"])[0]

    signature = tf.function(serve).get_concrete_function(*specs_of(model, feeds))
    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), signature)
    assert "name that with --traced-on" in refusal(tmp_path / "saved")


@needs_keras_3
def test_nodes_of_two_builds_are_left(examples, pretend_build, caplog):
    model, feeds, _ = examples["gru"]

    def on_both(tokens):
        outputs = []
        for build in ("nvidia", "apple"):
            pretend_build(build)
            outputs.append(model(tokens))
        return outputs

    left, _ = tf2onnx.convert.from_function(tf.function(on_both), specs_of(model, feeds), custom_rewriter=REWRITERS)
    assert op_counts(left)["CudnnRNNV3"] == 2
    assert any("different builds of TensorFlow" in line for line in caplog.messages)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_cudnn_layers_of_keras_2_do_not_show_the_build(kind, keras_2, tmp_path):
    x, feeds = keras_2.Input((None, definitions.FEATURES), name="x"), definitions.features()
    module = importlib.import_module(f"{keras_2.Model.__module__.split('.')[0]}.src.layers")
    old_layer = getattr(module, f"CuDNN{kind}")
    model, twin = (keras_2.Model(x, layer(3)(x)) for layer in (old_layer, getattr(keras_2.layers, kind)))
    # Keras converts such weights for its ordinary layer, which runs without a GPU.
    model.save_weights(str(tmp_path / "weights.h5"))
    twin.load_weights(str(tmp_path / "weights.h5"))
    with pytest.raises(maskfuse.MaskfuseError, match=r"depends on the build of TensorFlow .*traced_on="):
        maskfuse.from_keras(model)
    assert_close(run(maskfuse.from_keras(model, traced_on="nvidia").model, feeds), keras_outputs(twin, feeds))
