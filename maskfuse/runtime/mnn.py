"""MNN, on its CPU backend. A model is converted to its own format first."""

from __future__ import annotations

from pathlib import Path
from typing import Any

# `_tools` is MNN's converter. Its wrapper in `MNN.tools` reports usage over the network.
import _tools
import numpy as np
from MNN import expr, nn

from maskfuse.runtime.protocol import LoadedModel, ModelFile, Settings


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.threads = settings.threads or 1
        self.precision = expr.PrecisionMode.High if settings.exact else expr.PrecisionMode.Normal

    def load(self, model: ModelFile) -> Session:
        """Converts an ONNX file to MNN's format, in a file beside it, and loads the result."""
        converted = f"{model.path}.mnn"
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", model.path, "--MNNModel", converted])
        if not Path(converted).exists():
            raise ValueError("its converter refused the model")
        module = nn.load_module_from_file(
            converted, list(model.inputs), list(model.outputs), thread_num=self.threads, precision_mode=self.precision
        )
        return Session(module, model)


class Session(LoadedModel):
    def __init__(self, module: Any, model: ModelFile) -> None:
        self.module = module
        self.model = model

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        results = self.module.forward([_variable(feeds[name]) for name in self.model.inputs])
        if len(results) != len(self.model.outputs):
            raise ValueError("it gave no outputs")
        return [np.array(expr.convert(result, expr.NCHW).read()) for result in results]


def _variable(array: Any) -> Any:
    """MNN holds every float as float32, and every integer or bool as int32."""
    shape = list(array.shape)
    if array.dtype.kind == "f":
        return expr.const(np.ascontiguousarray(array, np.float32), shape, expr.NCHW, expr.float)
    return expr.const(np.ascontiguousarray(array, np.int32), shape, expr.NCHW, expr.int)
