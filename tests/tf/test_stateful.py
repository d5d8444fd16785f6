import numpy as np
import pytest

import maskfuse

from .support import assert_close, assert_native, definitions, keras, keras_outputs, reference, run

CHUNKS = [{"x": definitions.floats(2, 10, 8, seed=seed)} for seed in range(3)]


def test_an_export_freezes_the_state_and_says_so(tmp_path):
    model, _ = reference("report5_stateful")
    twin, _ = reference("report5_stateful")
    for each in (model, twin):
        keras_outputs(each, CHUNKS[0])
    with pytest.warns(UserWarning, match="layer gru is stateful.*expose_states=True") as caught:
        result = maskfuse.from_keras(model)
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
    result = maskfuse.from_keras(model, expose_states=True)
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
