import dataclasses
import importlib
from importlib.util import find_spec

import onnx
import pytest

import maskfuse
from maskfuse import MaskfuseError, ParityError
from maskfuse.keras import convert

from ..support import (
    IS_KERAS_3,
    assert_close,
    assert_native,
    definitions,
    export,
    interface,
    keras,
    keras_outputs,
    op_counts,
    opset_of,
    reference,
    run,
    tf,
    with_a_lookup_table,
)

KERASES = ["keras", *(["tf_keras"] if find_spec("tf_keras") else [])]
layers = keras.layers


@pytest.fixture(params=KERASES)
def any_keras(request):
    return importlib.import_module(request.param)


def assert_confirmed(result):
    assert_native(result.model)
    assert result.report.confirmed
    assert result.report.keras.status == "passed"


def test_a_sequential_model_keeps_its_names_and_dynamic_axes(any_keras):
    model = any_keras.Sequential(
        [
            any_keras.Input((None,), dtype="int32", name="tokens"),
            any_keras.layers.Embedding(definitions.VOCABULARY, 4, mask_zero=True),
            any_keras.layers.GRU(3, return_sequences=True, name="tags"),
        ]
    )
    result = maskfuse.from_keras(model)
    assert_confirmed(result)
    assert interface(result.model.graph.input) == [("tokens", [None, None])]
    assert interface(result.model.graph.output) == [("tags", [None, None, 3])]
    assert_close(run(result.model, definitions.tokens()), keras_outputs(model, definitions.tokens()))


def subclassed(keras):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru = keras.layers.GRU(3, return_sequences=True)

        def call(self, x, keep):
            tags = self.gru(x, mask=keep)
            return {"tags": tags, "best": tf.reduce_max(tags, axis=1)}

    return Tagger()


def test_a_subclassed_model_that_was_never_called(any_keras):
    model = subclassed(any_keras)
    signature = [tf.TensorSpec((None, None, 4), name="Readings"), tf.TensorSpec((None, None), tf.bool, name="keep")]
    result = maskfuse.from_keras(model, signature)
    assert_confirmed(result)
    assert interface(result.model.graph.input) == [("Readings", [None, None, 4]), ("keep", [None, None])]
    assert [value.name for value in result.model.graph.output] == ["best", "tags"]
    x, keep = definitions.floats(6, 7, 4), definitions.VALID
    wanted = model(tf.constant(x), tf.constant(keep))
    assert_close(run(result.model, {"Readings": x, "keep": keep}), [wanted["best"].numpy(), wanted["tags"].numpy()])


def test_a_signature_fixes_axes_and_is_matched_to_dictionary_inputs_by_name():
    x, keep = keras.Input((None, 4), name="x"), keras.Input((None,), dtype="bool", name="keep")
    model = keras.Model({"x": x, "keep": keep}, layers.SimpleRNN(3)(x, mask=keep))
    result = maskfuse.from_keras(model, [tf.TensorSpec((6, 7, 4), name="x"), tf.TensorSpec((6, 7), tf.bool, "keep")])
    assert dict(interface(result.model.graph.input)) == {"x": [6, 7, 4], "keep": [6, 7]}
    feeds = {"x": definitions.floats(6, 7, 4), "keep": definitions.VALID}
    assert_close(run(result.model, feeds), [model(feeds).numpy()])


def test_a_lookup_table_is_exported_and_compared_on_the_callers_inputs():
    model, feeds = with_a_lookup_table()
    result = maskfuse.from_keras(model, inputs=feeds)
    assert (op_counts(result.model)["GRU"], result.report.confirmed, result.report.keras.status) == (1, True, "passed")
    assert_close(run(result.model, feeds), keras_outputs(model, feeds))


def test_a_model_with_random_outputs_is_not_called_a_failure():
    inner, _ = reference("rnn_unmasked")
    noisy = layers.Lambda(lambda x: x + tf.random.uniform(tf.shape(x)), output_shape=lambda shape: shape)
    report = maskfuse.from_keras(keras.Model(inner.input, noisy(inner.output))).report
    assert (report.keras.status, report.confirmed) == ("not_run", False)
    assert "Keras draws random numbers" in report.keras.detail


def test_the_opset_is_the_one_asked_for_and_is_never_raised():
    model, _ = reference("report2_front_padding")
    assert opset_of(maskfuse.from_keras(model, opset=13, check=False).model) == 13
    result = maskfuse.from_keras(model, opset=10, check=False)
    assert opset_of(result.model) == 10
    assert [(layer.status, layer.reason_code) for layer in result.report.layers] == [("kept", "opset")]
    assert result.report.keras.status == "not_run"


def test_no_cudnn_node_is_emitted_where_there_is_a_gpu(request):
    model, _ = reference("cudnn_bidirectional")
    feeds = definitions.tokens()  # with holes, which cuDNN does not accept
    wanted = keras_outputs(model, feeds)
    request.getfixturevalue("gpu_host")
    result = maskfuse.from_keras(model)
    assert_confirmed(result)
    assert {layer.form for layer in result.report.layers} == {"loop"}
    assert_close(run(result.model, feeds), wanted)
    if IS_KERAS_3:  # the pretence works, and the layers have their setting back
        assert op_counts(export(model, feeds))["CudnnRNNV3"] == 2


def test_a_fault_of_the_export_is_named_as_one():
    class DiffersWhenTraced(layers.Layer):
        def call(self, x):
            return x if tf.executing_eagerly() else x + 1

    inner, _ = reference("report2_front_padding")
    model = keras.Model(inner.input, DiffersWhenTraced()(inner.output))
    with pytest.raises(ParityError, match="the export differs from Keras before any rewrite") as caught:
        maskfuse.from_keras(model)
    report = caught.value.report
    assert (report.parity.status, report.keras.status, report.confirmed) == ("passed", "failed", False)
    assert report.keras.max_difference == pytest.approx(1, abs=1e-4)


def test_a_fault_of_the_rewrite_is_named_as_one(monkeypatch):
    def fuse_wrongly(model, options):
        result = fuse_model(model, dataclasses.replace(options, check=False))
        [lstm] = [node for node in result.model.graph.node if node.op_type == "LSTM"]
        [weights] = [tensor for tensor in result.model.graph.initializer if tensor.name == lstm.input[1]]
        weights.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name))
        return result

    fuse_model = convert.fuse_model
    monkeypatch.setattr(convert, "fuse_model", fuse_wrongly)
    with pytest.raises(ParityError, match="the rewrite differs from Keras, though the export agrees"):
        maskfuse.from_keras(reference("report2_front_padding")[0])


def test_an_op_that_tf2onnx_lacks_is_named():
    x = keras.Input((3,))
    model = keras.Model(x, layers.Lambda(tf.math.digamma, output_shape=(3,))(x))
    with pytest.raises(MaskfuseError, match=r"tf2onnx cannot convert these ops at opset \d+: Digamma, in layer lambda"):
        maskfuse.from_keras(model)


def shouted(text):
    return tf.strings.regex_replace(text, "[.]", "!")


def spectrum(x):
    return tf.math.real(tf.signal.fft(tf.cast(x, tf.complex64)))


@pytest.mark.parametrize(
    ("dtype", "make", "remedy"),
    [
        ("string", lambda: layers.Lambda(shouted, output_shape=(1,), name="culprit"), "token ids outside the model"),
        ("float32", lambda: layers.Dense(2, dtype="mixed_bfloat16", name="culprit"), "the float32 dtype policy"),
        ("float32", lambda: layers.Lambda(spectrum, output_shape=(1,), name="culprit"), "spectrum outside the model"),
    ],
    ids=["text", "bfloat16", "fft"],
)
def test_what_cannot_be_exported_names_the_layer_and_the_next_step(dtype, make, remedy):
    layer = make()
    model = keras.Sequential([keras.Input((1,), dtype=dtype), layer])
    with pytest.raises(MaskfuseError, match=rf"in layer culprit \({type(layer).__name__}\): .*{remedy}"):
        maskfuse.from_keras(model)


@pytest.mark.parametrize("inner", [lambda: layers.Dense(2), lambda: layers.GRU(2)], ids=["dense", "gru"])
def test_time_distributed_over_dynamic_steps(inner):
    x, wrapper = keras.Input((None, 3, 2), name="x"), layers.TimeDistributed(inner())
    model = keras.Model(x, wrapper(layers.Masking()(x)))
    attributes = set(vars(wrapper))
    result = maskfuse.from_keras(model)
    assert result.report.keras.status == "passed"
    feeds = {"x": definitions.floats(4, 5, 3, 2) * (definitions.floats(4, 5, 3, 1, seed=1) > 0)}
    assert_close(run(result.model, feeds), keras_outputs(model, feeds))
    assert "call" not in set(vars(wrapper)) - attributes


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"model": "model.keras"}, "takes a Keras model, not str"),
        ({"opset": 8}, "opset must be a whole number from 9"),
        ({"opset": 99}, "opset must be a whole number from 9"),
        ({"target": "tpu"}, "target must be one of"),
        ({"input_signature": [(None, None, 4)]}, "must hold a tf.TensorSpec for each input"),
        ({"input_signature": [tf.TensorSpec((1, 2, 4))] * 2}, r"has 1 input\(s\), but input_signature has 2"),
        ({"input_signature": [tf.TensorSpec((1, 2, 9))]}, "Keras cannot trace the model .* incompatible"),
    ],
)
def test_bad_arguments_give_one_line(arguments, reason):
    with pytest.raises(MaskfuseError, match=reason) as caught:
        maskfuse.from_keras(**{"model": reference("rnn_masked")[0], **arguments})
    assert "\n" not in str(caught.value)


def test_a_subclassed_model_needs_a_signature():
    with pytest.raises(MaskfuseError, match="does not declare its inputs: pass, for example, input_signature="):
        maskfuse.from_keras(subclassed(keras))
