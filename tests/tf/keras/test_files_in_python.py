"""The functions take the Keras files that the commands take."""

import numpy as np
import onnx
import pytest

import maskfuse

from ..support import assert_close, keras, run


def test_fuse_inspect_and_check_take_a_keras_file(tmp_path):
    x = keras.Input(batch_shape=(2, 5, 3), name="x")
    model = keras.Model(x, keras.layers.GRU(4, stateful=True, name="gru")(x))
    path = tmp_path / "model.keras"
    model.save(path)

    assert [layer.cell for layer in maskfuse.inspect(path).layers] == ["GRU"]
    result = maskfuse.fuse(str(path), opset=14)
    assert result.report.ok and result.report.keras.status == "passed" and result.report.opset_after == 14
    added = [line for line in str(result.report).splitlines() if line.startswith(("added", "changed"))]
    assert added == ["added input gru_state_0: float32 [2, 4]", "added output gru_state_0_out: float32 [2, 4]"]
    result.save(tmp_path / "model.onnx")
    assert maskfuse.check(path, tmp_path / "model.onnx").passed
    feeds = {"x": np.ones((2, 5, 3), np.float32), "gru_state_0": np.zeros((2, 4), np.float32)}
    assert_close(run(onnx.load(tmp_path / "model.onnx"), feeds)[:1], [np.asarray(model(feeds["x"]))])

    with pytest.raises(maskfuse.MaskfuseError, match="is an input"):
        result.save(path)
    with pytest.raises(maskfuse.MaskfuseError, match="only the reference may be a Keras model"):
        maskfuse.check(result.model, path)
    with pytest.raises(maskfuse.MaskfuseError, match="from_keras"):
        maskfuse.fuse(model)


class Counting(keras.layers.GRU):
    """A recurrent layer that also assigns a variable of its own, which cannot be exposed."""

    def build(self, shape):
        super().build(shape)
        self.calls = self.add_weight(name="calls", shape=(), initializer="zeros", trainable=False)

    def call(self, sequences, initial_state=None):
        self.calls.assign_add(1.0)
        return super().call(sequences) + self.calls


def test_a_keras_model_is_not_told_to_convert_the_keras_file():
    x = keras.Input((5, 3))
    with pytest.raises(maskfuse.MaskfuseError, match="make that state an input") as raised:
        maskfuse.from_keras(keras.Model(x, Counting(4)(x)))
    assert ".keras" not in str(raised.value)
