import numpy as np
import pytest

import maskfuse

from ..support import assert_close, assert_native, definitions, keras, keras_outputs, reference, run, save_folder, tf

CHUNKS = [{"x": definitions.floats(2, 10, 8, seed=seed)} for seed in range(3)]


def test_the_state_is_frozen_on_request(tmp_path):
    model, _ = reference("report5_stateful")
    twin, _ = reference("report5_stateful")
    for each in (model, twin):
        keras_outputs(each, CHUNKS[0])
    with pytest.warns(UserWarning, match="is stateful.*every run starts from") as caught:
        result = maskfuse.from_keras(model, expose_states=False)
    [warning] = [warning for warning in caught if "stateful" in str(warning.message)]
    assert warning.filename == __file__
    assert str(warning.message) in result.report.warnings

    wanted = keras_outputs(twin, CHUNKS[1])
    assert_close(run(result.model, CHUNKS[1]), wanted)
    # The export and the comparison left the model as it was: it still steps, and saves, like its twin.
    assert_close(keras_outputs(model, CHUNKS[1]), wanted)
    assert_close(keras_outputs(model, CHUNKS[2]), keras_outputs(twin, CHUNKS[2]))
    assert len(model.weights) == len(twin.weights)
    model.save(tmp_path / "model.keras")


def masked_stack():
    x = keras.Input(batch_shape=(2, 10, 8), name="x")
    layers = keras.layers
    first = layers.LSTM(4, stateful=True, return_sequences=True, name="lstm")
    return keras.Model(
        x, definitions.applied(keras, [layers.Masking(), first, layers.GRU(3, stateful=True, name="gru")], x)
    )


@pytest.mark.parametrize(
    ("build", "states"),
    [
        (lambda: reference("report5_stateful")[0], {"gru_state_0": 3}),
        (masked_stack, {"lstm_state_0": 4, "lstm_state_1": 4, "gru_state_0": 3}),
    ],
    ids=["report5", "masked_stack"],
)
def test_chunks_with_exposed_states_match_keras(build, states):
    model = build()
    result = maskfuse.from_keras(model)
    assert_native(result.model)
    assert (result.report.confirmed, result.report.keras.status, result.report.warnings) == (True, "passed", ())
    assert [value.name for value in result.model.graph.input] == ["x", *states]
    assert [value.name for value in result.model.graph.output[1:]] == [f"{name}_out" for name in states]

    carried = [np.zeros((2, units), np.float32) for units in states.values()]
    for chunk, valid in zip(CHUNKS, ([10, 4], [0, 7], [3, 10]), strict=True):
        padded = {"x": chunk["x"] * (np.arange(10) < np.array(valid)[:, None])[..., None]}
        output, *carried = run(result.model, padded | dict(zip(states, carried, strict=True)))
        assert_close([output], keras_outputs(model, padded))


def test_a_model_with_no_state_to_expose_is_pointed_to_stream():
    with pytest.warns(UserWarning, match="found nothing to expose.*--stream"):
        result = maskfuse.from_keras(reference("rnn_unmasked")[0], expose_states=True, check=False)
    assert len(result.model.graph.input) == 1


def assert_chunks_match_keras(fused, model):
    state = np.zeros((2, definitions.UNITS), np.float32)
    for chunk in CHUNKS:
        output, state = run(fused, chunk | {"gru_state_0": state})
        assert_close([output], keras_outputs(model, chunk))


@pytest.mark.parametrize("flags", [[], ["--expose-states"], ["--stream"]], ids=str)
def test_a_file_has_its_states_exposed(flags, tmp_path, convert):
    model, _ = reference("report5_stateful")
    model.save(tmp_path / "model.keras")
    fused, report = convert(tmp_path / "model.keras", *flags)
    assert not any("stateful" in warning for warning in report["warnings"])
    assert_chunks_match_keras(fused, model)


@pytest.mark.parametrize("flags", [[], ["--no-expose-states"]], ids=str)
def test_a_file_is_the_reference_of_either_export(flags, tmp_path, convert):
    masked_stack().save(tmp_path / "model.keras")
    fused, _ = convert(tmp_path / "model.keras", "--no-check", *flags)
    assert len(fused.graph.input) == (1 if flags else 4)
    result = maskfuse.check(tmp_path / "model.keras", fused)
    assert result.passed
    assert any("every run starts from" in warning for warning in result.warnings) == bool(flags)


def test_a_saved_model_is_streamed_or_frozen_but_only_on_request(tmp_path, convert, refusal):
    model, _ = reference("report5_stateful")
    save_folder(model, tmp_path / "saved")
    message = refusal(tmp_path / "saved")
    assert "a state that cannot be exposed" in message and "--stream" in message and "--no-expose-states" in message
    assert "--expose-states needs a .keras file" in refusal(tmp_path / "saved", "--expose-states")
    frozen, report = convert(tmp_path / "saved", "--no-expose-states")
    assert report["keras"]["status"] == "passed"
    assert_close(run(frozen, CHUNKS[0]), keras_outputs(reference("report5_stateful")[0], CHUNKS[0]))
    assert_chunks_match_keras(convert(tmp_path / "saved", "--stream", "--shape", "x:2,10,8")[0], model)


def test_the_seeds_of_dropout_are_no_state(tmp_path, convert):
    x = keras.Input((None, definitions.FEATURES), name="x")
    model, feeds = keras.Model(x, keras.layers.GRU(3, dropout=0.2)(x)), definitions.features()
    save_folder(model, tmp_path / "saved")
    assert_close(run(convert(tmp_path / "saved", "--no-check")[0], feeds), keras_outputs(model, feeds))


class Counting(keras.layers.Layer):
    """Adds the number of earlier calls to its input."""

    def __init__(self, count_as):
        super().__init__()
        self.calls = self.add_weight(name="calls", shape=(), dtype=count_as, initializer="zeros", trainable=False)

    def call(self, x):
        counted = x + tf.cast(self.calls, x.dtype)
        self.calls.assign(self.calls + 1)
        return counted


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_the_state_of_a_custom_layer_cannot_be_exposed(dtype, tmp_path, refusal):
    x = keras.Input((None, 8), name="x")
    model = keras.Model(x, keras.layers.GRU(3)(Counting(dtype)(x)))
    with pytest.raises(maskfuse.MaskfuseError, match=r"a state that cannot be exposed .*counting.*expose_states=False"):
        maskfuse.from_keras(model)
    save_folder(model, tmp_path / "saved")
    assert "make that state an input and an output" in refusal(tmp_path / "saved", "--stream")
    with pytest.warns(UserWarning, match="every run starts from"):
        frozen = maskfuse.from_keras(model, expose_states=False).model
    assert_close(run(frozen, CHUNKS[0]), keras_outputs(model, CHUNKS[0]))
