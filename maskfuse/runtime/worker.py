"""The child process. It answers requests with one runtime's backend, and never imports onnx."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
import time
from types import ModuleType
from typing import Any

from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.lifeline import exit_with_parent
from maskfuse.runtime.protocol import Backend, LoadedModel, ModelFile, Settings, Unavailable

# The replies follow this line. The parent skips what comes before it, such as the prints of a `sitecustomize`.
GREETING = b"maskfuse worker ready\n"


def _module(runtime: str) -> ModuleType:
    return importlib.import_module(f"maskfuse.runtime.{RUNTIMES[runtime].module}")


class Worker:
    """Each method is a request that the parent can make. A loaded model is known by the path of its file."""

    backend: Backend

    def __init__(self, runtime: str) -> None:
        self.runtime = runtime
        self.models: dict[str, LoadedModel] = {}
        self.feeds: dict[str, Any] = {}

    def start(self, settings: Settings, folder: str) -> None:
        """Moves into the scratch folder and creates the runtime's backend.

        Raises Unavailable if it cannot be imported.
        """
        os.chdir(folder)  # some runtimes leave files in the working directory
        try:
            self.backend = _module(self.runtime).Backend(settings)
        except ImportError as error:
            package = "onnxruntime" if self.runtime == REFERENCE else f"'maskfuse[{self.runtime}]'"
            title = RUNTIMES[self.runtime].title
            raise Unavailable(f"cannot import {title} ({error}); install it with `pip install {package}`") from error

    def finish(self, folder: str) -> None:
        """Unloads all models and moves to `folder`, so that the scratch folder can be removed. `start` may follow."""
        self.models.clear()
        self.feeds.clear()
        os.chdir(folder)

    def load(self, model: ModelFile) -> None:
        self.models[model.path] = self.backend.load(model)

    def unload(self, path: str) -> None:
        self.models.pop(path, None)
        self.feeds.pop(path, None)

    def run(self, path: str, feeds: dict[str, Any]) -> list[Any]:
        self.feeds[path] = feeds
        return self.models[path].run(feeds)

    def time(self, path: str, repeats: int) -> float:
        """Seconds for one run on the last inputs."""
        model = self.models[path]
        feeds = self.feeds[path]
        start = time.perf_counter()
        for _ in range(repeats):
            model.run(feeds)
        return (time.perf_counter() - start) / repeats

    def ran_on_cpu(self, path: str) -> list[tuple[str, str]]:
        return self.models[path].ran_on_cpu()

    def is_captured(self, path: str) -> bool:
        return self.models[path].is_captured()


def serve(runtime: str, lifeline: int) -> None:
    """Answers one request after the other. Standard input is read only here, and never while a library is loaded."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    replies.write(GREETING)
    replies.flush()
    exit_with_parent(lifeline)
    # The runtime is imported while the parent is still busy. A failure is reported when `start` tries again.
    with contextlib.suppress(Exception):
        _module(runtime)
    worker = Worker(runtime)
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        pickle.dump(_answer(worker, method, arguments), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _answer(worker: Worker, method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    """The outcome of a request, with its result or its error's message."""
    try:
        return "done", getattr(worker, method)(*arguments)
    except Exception as error:
        outcome = "unavailable" if isinstance(error, Unavailable) else "rejected"
        return outcome, str(error) or type(error).__name__
