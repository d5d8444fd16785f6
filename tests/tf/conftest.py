import pytest


@pytest.fixture
def gpu_host(monkeypatch):
    """TensorFlow lists a GPU, which is all it takes for Keras 3 to trace cuDNN nodes."""
    from .support import tf

    real = tf.config.list_logical_devices
    gpus = [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: gpus if kind == "GPU" else real(kind))
