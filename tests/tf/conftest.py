import json

import onnx
import pytest

from maskfuse.cli import main


@pytest.fixture
def gpu_host(monkeypatch):
    """TensorFlow lists a GPU, which is all it takes for Keras 3 to trace cuDNN nodes."""
    from .support import tf

    real = tf.config.list_logical_devices
    gpus = [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: gpus if kind == "GPU" else real(kind))


@pytest.fixture
def keras_2():
    from .support import IS_KERAS_3, keras

    return pytest.importorskip("tf_keras") if IS_KERAS_3 else keras


@pytest.fixture
def convert(capfd, tmp_path):
    def converted(path, *arguments):
        capfd.readouterr()
        assert main(["convert", str(path), "-o", str(tmp_path / "out.onnx"), "--json", *arguments]) == 0
        return onnx.load(tmp_path / "out.onnx"), json.loads(capfd.readouterr().out)

    return converted


@pytest.fixture
def refusal(capfd, tmp_path):
    def refused(path, *arguments):
        capfd.readouterr()
        assert main(["convert", str(path), "-o", str(tmp_path / "out.onnx"), *arguments]) == 2
        assert not (tmp_path / "out.onnx").exists()
        return capfd.readouterr().err.splitlines()[-1]

    return refused
