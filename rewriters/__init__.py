"""The tf2onnx plugin: `tf2onnx.convert.from_keras(model, spec, custom_rewriter=REWRITERS)`."""

from importlib.util import find_spec

if not (find_spec("tensorflow") and find_spec("tf2onnx")):
    raise ModuleNotFoundError(
        'maskfuse.rewriters needs TensorFlow and tf2onnx: run pip install ".[tf]" in a checkout of maskfuse',
        name="tf2onnx",
    )

from ._plugin import REWRITERS, Rewriter

__all__ = ["REWRITERS", "Rewriter"]
