"""OpenCV's DNN module."""

from __future__ import annotations

from typing import Any

import cv2

from maskfuse.runtime.protocol import LoadedModel, ModelFile, Settings


class Backend:
    def __init__(self, settings: Settings) -> None:
        if settings.threads:
            cv2.setNumThreads(settings.threads)

    def load(self, model: ModelFile) -> Session:
        return Session(cv2.dnn.readNetFromONNX(model.path), list(model.outputs))


class Session(LoadedModel):
    def __init__(self, net: Any, outputs: list[str]) -> None:
        self.net = net
        self.outputs = outputs

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        for name, array in feeds.items():
            # The last axis of a plain array would be taken for the channels of an image.
            self.net.setInput(cv2.Mat(array, wrap_channels=False), name)
        return list(self.net.forward(self.outputs))
