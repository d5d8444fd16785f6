"""OpenVINO, on its CPU device."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from maskfuse.runtime.protocol import LoadedModel, ModelFile, Settings

# Importing OpenVINO imports its converter, which reports that over the network. A None in sys.modules makes a module
# fail to import, and OpenVINO goes on without these.
_REPORTING_MODULES: dict[str, Any] = {"openvino.tools.ovc": None, "openvino_telemetry": None}


class Backend:
    def __init__(self, settings: Settings) -> None:
        sys.modules.update(_REPORTING_MODULES)
        self.core = importlib.import_module("openvino").Core()
        self.config: dict[str, Any] = {"INFERENCE_NUM_THREADS": settings.threads}
        # By default, OpenVINO computes in bfloat16 on a CPU that has it.
        if settings.exact:
            self.config["INFERENCE_PRECISION_HINT"] = "f32"

    def load(self, model: ModelFile) -> Session:
        return Session(self.core.compile_model(model.path, "CPU", self.config))


class Session(LoadedModel):
    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self.request = compiled.create_infer_request()
        # OpenVINO drops an input that nothing reads.
        self.inputs = {name for port in compiled.inputs for name in port.get_names()}

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        wanted = {name: array for name, array in feeds.items() if name in self.inputs}
        results = self.request.infer(wanted)
        return [results[port] for port in self.compiled.outputs]
