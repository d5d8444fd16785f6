"""OpenVINO, on its CPU device."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from maskfuse.runtime.protocol import LoadedModel, ModelFile, Settings

# Importing OpenVINO imports its converter, which reports that over the network. It does without one that is missing.
_REPORTING_MODULES: dict[str, Any] = {"openvino.tools.ovc": None, "openvino_telemetry": None}


class Backend:
    def __init__(self, settings: Settings) -> None:
        sys.modules.update(_REPORTING_MODULES)
        self.core = importlib.import_module("openvino").Core()
        # Left to itself, it computes in bfloat16 on a CPU that has it.
        precision = {"INFERENCE_PRECISION_HINT": "f32"} if settings.exact else {}
        self.config = {"INFERENCE_NUM_THREADS": settings.threads, **precision}

    def load(self, model: ModelFile) -> Session:
        return Session(self.core.compile_model(model.path, "CPU", self.config))


class Session(LoadedModel):
    def __init__(self, compiled: Any) -> None:
        self.compiled, self.request = compiled, compiled.create_infer_request()
        # It drops an input that nothing reads.
        self.inputs = {name for port in compiled.inputs for name in port.get_names()}

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        results = self.request.infer({name: array for name, array in feeds.items() if name in self.inputs})
        return [results[port] for port in self.compiled.outputs]
