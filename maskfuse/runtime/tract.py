"""tract, which runs on one thread."""

from __future__ import annotations

from typing import Any

import tract

from maskfuse.runtime.protocol import LoadedModel, ModelFile, Settings


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.loader = tract.onnx()

    def load(self, model: ModelFile) -> Session:
        runnable = self.loader.load(model.path).into_model().into_runnable()
        return Session(runnable, model.inputs)


class Session(LoadedModel):
    def __init__(self, runnable: Any, inputs: tuple[str, ...]) -> None:
        self.runnable = runnable
        self.inputs = inputs

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        results = self.runnable.run([feeds[name] for name in self.inputs])
        return [tensor.to_numpy() for tensor in results]
