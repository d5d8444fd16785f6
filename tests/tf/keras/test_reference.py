"""A saved Keras model as the reference of a check."""

import numpy as np
import pytest
from graphs import Graph, Spec
from onnx import TensorProto
from samples import model_of, value
from support import skip_if_no_reference

import maskfuse
from maskfuse.keras.reference import check_saved
from maskfuse.options import Options

from ..support import keras, keras_outputs, run, save_folder


def keras_model(mask_zero=True):
    ids = keras.Input((6,), dtype="int32", name="ids")
    return keras.Model(ids, keras.layers.SimpleRNN(3)(keras.layers.Embedding(9, 4, mask_zero=mask_zero)(ids)))


def native(model, with_lengths):
    """As keras2onnx wrote it: float ids under another name, and the sum of the mask for the lengths."""
    table, kernel, recurrent, _ = model.get_weights()
    g = Graph(Spec())
    steps = g("Transpose", g("Gather", table, g("Cast", "input_1", to=TensorProto.INT32)), perm=[1, 0, 2])
    lengths = g("ReduceSum", g("Cast", g("Not", g("Equal", "input_1", 0.0)), to=TensorProto.INT32), [1], keepdims=0)
    extra = ["", lengths] if with_lengths else []
    _, hidden = g("RNN", steps, kernel.T[None], recurrent.T[None], *extra, hidden_size=3, outputs=2)
    return model_of(g, [value("input_1", ["N", 6])], [value(g("Squeeze", hidden, [0]), ["N", 3])])


def test_the_sum_of_the_mask_fails_with_inputs_that_replay_it(tmp_path):
    skip_if_no_reference("RNN")
    model = keras_model()
    model.save(tmp_path / "model.keras")
    wrong = native(model, with_lengths=True)
    result = check_saved(tmp_path / "model.keras", wrong, Options())
    passed = {entry.pattern: entry.passed for entry in result.grid}
    assert [passed[pattern] for pattern in ("end", "full", "front", "holes")] == [True, True, False, False]
    feeds = result.failure.inputs
    want = keras_outputs(model, {"ids": feeds["input_1"].astype(np.int32)})[0]
    assert np.abs(run(wrong, feeds)[0] - want).max() > 1e-3
    with pytest.raises(maskfuse.MaskfuseError, match="different outputs"):
        wrong.graph.output.append(wrong.graph.input[0])
        check_saved(tmp_path / "model.keras", wrong, Options())


def test_a_right_model_passes_against_a_saved_model(tmp_path):
    model = keras_model(mask_zero=False)
    save_folder(model, tmp_path / "saved")
    assert check_saved(tmp_path / "saved", native(model, with_lengths=False), Options()).passed
