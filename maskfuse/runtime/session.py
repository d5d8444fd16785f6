"""A runtime in a child process, so that a model which crashes or hangs it cannot take the caller along."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from maskfuse._text import summary
from maskfuse.errors import SetupError
from maskfuse.graph.model import Model
from maskfuse.graph.protos import Array
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.child import Child, Crashed
from maskfuse.runtime.protocol import ModelFile, Settings

# For loading a model or running it once. It grows by a second for each megabyte of model or input.
TIME_LIMIT_SECONDS = 60.0

# The parts of the runtimes' messages that tell a user nothing.
_ORT_STATUS = r"\[ONNXRuntimeError\] : \d+ : \w+ : "
_ORT_SOURCE_LINE = r"\S+\.(?:cc|h):\d+ (?:[^()]{0,200}\([^()]*\) ?)?"
_OTHER_SOURCE_LINE = r"Exception from \S+:\d+:|(?: at |^OpenCV\S* )\S+:\d+:"
_BACKTRACE = r"Stack backtrace:(?s:.*)"


class Rejected(Exception):
    """The runtime raised an error, and can be used again."""


@dataclass(frozen=True)
class Session:
    runtime: Runtime
    path: str
    size: int

    def run(self, feeds: Mapping[str, Array]) -> list[Any]:
        size = self.size + sum(array.nbytes for array in feeds.values())
        return list(self.runtime.call("run", self.path, dict(feeds), size=size))

    def time(self, repeats: int) -> float:
        """Seconds for one run on the last inputs, averaged over `repeats`."""
        return float(self.runtime.call("time", self.path, repeats, size=self.size))

    def ran_on_cpu(self) -> list[tuple[str, str]]:
        """For a profiled session: the operator and name of each node that ran on the CPU provider."""
        return list(self.runtime.call("ran_on_cpu", self.path))

    def is_captured(self) -> bool:
        """Whether the runs are replays of a CUDA graph."""
        return bool(self.runtime.call("is_captured", self.path))


class _Request(NamedTuple):
    """A model to load, and how. Equal requests give sessions that do the same."""

    # A hash of the skeleton. That covers the large weights too, since each has a file name that no other has.
    digest: bytes
    profile: bool
    reference: bool
    capture: bool


class _Loaded(NamedTuple):
    request: _Request
    file: ModelFile
    size: int


class Runtime:
    """Use it in a `with` block. See `Settings` for the arguments."""

    def __init__(
        self, provider: str = "cpu", threads: int = 0, exact: bool = True, name: str = REFERENCE, timed: bool = False
    ) -> None:
        self.name = name
        self.title = RUNTIMES[name].title
        self.provider = provider
        self._settings = Settings(provider, threads, exact, timed)
        self._numbers = itertools.count()
        self._cleanup = contextlib.ExitStack()
        # The loaded models whose sessions are open, and those whose sessions have ended.
        self._in_use: list[_Loaded] = []
        self._idle: list[_Loaded] = []

    def __enter__(self) -> Runtime:
        """Makes a scratch folder and starts the runtime in a child process. Both are undone if the start fails."""
        with contextlib.ExitStack() as stack:
            try:
                scratch = tempfile.TemporaryDirectory(prefix="maskfuse-", ignore_cleanup_errors=True)
                self._folder = Path(stack.enter_context(scratch)).absolute()
            except OSError as error:
                raise SetupError(f"cannot make a scratch folder: {error}") from error
            self._child = Child.take(self.name)
            stack.callback(self._release_child)
            try:
                self.call("start", self._settings, str(self._folder))
            except Rejected as error:
                raise SetupError(f"cannot start {self.title}: {error}") from error
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _release_child(self) -> None:
        """Hands the child on to the next check. Not after a GPU, where one error can fail all later calls."""
        if self.provider != "cpu":
            self._child.stop()
            return
        try:
            if self._child.can_be_asked:
                with contextlib.suppress(Crashed):
                    self._child.ask(("finish", (str(self._folder.parent),)), TIME_LIMIT_SECONDS)
        finally:
            self._child.give_back()

    @property
    def is_running(self) -> bool:
        return self._child.is_running

    def restart(self) -> None:
        """After a crash, starts a new child process and loads the same models, so that their sessions work again."""
        self._child.stop()
        self._child = Child.take(self.name)
        self.call("start", self._settings, str(self._folder))
        self._idle.clear()
        for loaded in self._in_use:
            self.call("load", loaded.file, size=loaded.size)

    @contextlib.contextmanager
    def load(
        self, model: Model, profile: bool = False, reference: bool = False, capture: bool = False
    ) -> Iterator[Session]:
        """Raises Rejected if the runtime cannot load the model. See `ModelFile` for the flags.

        A model stays loaded until another one has to be, since a check often asks for the same one again.
        """
        loaded = self._loaded(model, profile, reference, capture)
        self._in_use.append(loaded)
        try:
            yield Session(self, loaded.file.path, loaded.size)
        finally:
            self._in_use.remove(loaded)
            self._idle.append(loaded)

    def _loaded(self, model: Model, profile: bool, reference: bool, capture: bool) -> _Loaded:
        skeleton = model.skeleton.SerializeToString()
        request = _Request(hashlib.sha256(skeleton).digest(), profile, reference, capture)
        return self._take_idle(request) or self._load_anew(request, model, skeleton)

    def _take_idle(self, request: _Request) -> _Loaded | None:
        # A session's profile can be read only once.
        if request.profile:
            return None
        for loaded in self._idle:
            if loaded.request == request:
                self._idle.remove(loaded)
                return loaded
        return None

    def _load_anew(self, request: _Request, model: Model, skeleton: bytes) -> _Loaded:
        """Frees the memory of the idle models, writes this one into the scratch folder, and has the child load it."""
        while self._idle:
            self.call("unload", self._idle.pop().file.path)
        path = self._folder / f"model{next(self._numbers)}.onnx"
        try:
            size = path.write_bytes(skeleton) + model.spill(self._folder)
        except OSError as error:
            raise SetupError(f"cannot write to {self._folder.parent} to run the model: {error.strerror}") from error
        inputs = tuple(model.inputs)
        outputs = tuple(model.outputs)
        file = ModelFile(str(path), inputs, outputs, request.profile, request.reference, request.capture)
        self.call("load", file, size=size)
        return _Loaded(request, file, size)

    def call(self, method: str, *arguments: object, size: int = 0) -> Any:
        """Calls a method of the child's `Worker`. `size` is the bytes that it works on, which add to its time."""
        outcome, reply = self._child.ask((method, arguments), TIME_LIMIT_SECONDS + size / 1e6)
        if outcome == "unavailable":
            raise SetupError(reply)
        if outcome == "rejected":
            raise Rejected(_shortened(reply, self._folder))
        return reply


def _shortened(message: str, folder: Path) -> str:
    """A runtime's message without its status code, its source locations and our scratch files."""
    message = re.sub(rf"Load model from {re.escape(str(folder))}\S+ failed: ?", "", message)
    message = re.sub(f"{_ORT_STATUS}|{_ORT_SOURCE_LINE}", "", message)
    message = re.sub(f"{_OTHER_SOURCE_LINE}|{_BACKTRACE}", "", message)
    return summary(message.replace(f"{folder}{os.sep}", ""))
