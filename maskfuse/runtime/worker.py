"""The child process. It answers requests with one runtime's backend, and never imports onnx."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import queue
import sys
import threading
import time
from types import ModuleType
from typing import Any

from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.protocol import Backend, LoadedModel, ModelFile, Settings, Unavailable

# The replies follow this line. Python may have printed before it, as a `sitecustomize` can make it.
GREETING = b"maskfuse worker ready\n"


def _module(runtime: str) -> ModuleType:
    return importlib.import_module(f"maskfuse.runtime.{RUNTIMES[runtime].module}")


class Worker:
    backend: Backend

    def __init__(self, runtime: str) -> None:
        self.runtime = runtime
        self.models: dict[str, LoadedModel] = {}
        self.feeds: dict[str, Any] = {}

    def start(self, settings: Settings, folder: str) -> None:
        os.chdir(folder)  # some runtimes leave files in the working directory
        try:
            self.backend = _module(self.runtime).Backend(settings)
        except ImportError as error:
            package = "onnxruntime" if self.runtime == REFERENCE else f"'maskfuse[{self.runtime}]'"
            title = RUNTIMES[self.runtime].title
            raise Unavailable(f"cannot import {title} ({error}); install it with `pip install {package}`") from error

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
        model, feeds, start = self.models[path], self.feeds[path], time.perf_counter()
        for _ in range(repeats):
            model.run(feeds)
        return (time.perf_counter() - start) / repeats

    def ran_on_cpu(self, path: str) -> list[tuple[str, str]]:
        return self.models[path].ran_on_cpu()


def serve(runtime: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    replies.write(GREETING)
    requests: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the parent is gone, and an endless model must not outlive it

    with contextlib.suppress(Exception):  # a failure is reported below, once there is a request to answer
        _module(runtime)
    threading.Thread(target=listen, daemon=True).start()
    worker = Worker(runtime)
    while True:
        method, arguments = requests.get()
        try:
            reply = "done", getattr(worker, method)(*arguments)
        except Exception as error:
            reply = "unavailable" if isinstance(error, Unavailable) else "rejected", str(error) or type(error).__name__
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
