"""ONNX Runtime in a child process, so that a model which crashes or hangs it cannot take the caller along."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.bulk import Bulk, spill
from maskfuse.graph.protos import Array
from maskfuse.text import summary

# For loading a model or running it once. It grows by a second for each megabyte of model or input.
TIME_LIMIT_SECONDS = 60.0

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
_NO_CUDA = (
    "ONNX Runtime's CUDA provider is not available; it needs an NVIDIA GPU and "
    "`pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'`"
)


class Rejected(Exception):
    """ONNX Runtime raised an error, and can be used again."""


class Crashed(MaskfuseError):
    """ONNX Runtime died or hung."""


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


class Runtime:
    """Use it in a `with` block. `exact` turns CUDA's TF32 off, and 0 threads leaves the choice to ONNX Runtime."""

    def __init__(self, provider: str = "cpu", threads: int = 0, exact: bool = True) -> None:
        self.provider, self.threads, self.exact = provider, threads, exact
        self._numbers = itertools.count()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Runtime:
        with contextlib.ExitStack() as stack:
            try:
                scratch = tempfile.TemporaryDirectory(prefix="maskfuse-", ignore_cleanup_errors=True)
                self._folder = Path(stack.enter_context(scratch))
                self._child = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, str(Path(__file__).with_name("worker.py")), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
                )
            except OSError as error:
                raise MaskfuseError(f"cannot start ONNX Runtime: {error}") from error
            stack.callback(self._stop)
            try:
                has_cuda = self.call("has_cuda")
            except Rejected as error:
                raise MaskfuseError(f"cannot start ONNX Runtime: {error}") from error
            if self.provider == "cuda" and not has_cuda:
                raise MaskfuseError(_NO_CUDA)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _stop(self) -> None:
        self._child.kill()
        self._child.wait()
        for pipe in (self._child.stdin, self._child.stdout):
            assert pipe is not None
            with contextlib.suppress(OSError):
                pipe.close()

    @contextlib.contextmanager
    def load(self, skeleton: ModelProto, bulk: Bulk | None = None, profile: bool = False) -> Iterator[Session]:
        """Raises Rejected if ONNX Runtime cannot load the model."""
        path = self._folder / f"model{next(self._numbers)}.onnx"
        try:
            size = path.write_bytes(skeleton.SerializeToString()) + spill(skeleton, bulk or {}, self._folder)
        except OSError as error:
            raise MaskfuseError(f"cannot write to {self._folder.parent} to run the model: {error.strerror}") from error
        cuda = self.provider == "cuda"
        providers = self.call("load", str(path), cuda, self.threads, profile, self.exact, size=size)
        if cuda and "CUDAExecutionProvider" not in providers:
            raise MaskfuseError(_NO_CUDA)
        try:
            yield Session(self, str(path), size)
        finally:
            if self._child.poll() is None and sys.exc_info()[0] in (None, Rejected):
                self.call("unload", str(path))

    def call(self, method: str, *arguments: object, size: int = 0) -> Any:
        assert self._child.stdin and self._child.stdout
        limit, expired = TIME_LIMIT_SECONDS + size / 1e6, threading.Event()

        def expire() -> None:
            expired.set()
            self._child.kill()

        timer = threading.Timer(limit, expire)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump((method, arguments), self._child.stdin, pickle.HIGHEST_PROTOCOL)
            self._child.stdin.flush()
            succeeded, reply = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self._child.wait()
            what = f"gave no answer in {limit:.0f} s" if expired.is_set() else f"crashed (status {status})"
            raise Crashed(f"ONNX Runtime {what}") from error
        finally:
            timer.cancel()
        if not succeeded:
            raise Rejected(_essence(reply, self._folder))
        return reply


def _essence(message: str, folder: Path) -> str:
    """ONNX Runtime's message without its status code, its source locations and our scratch files."""
    message = re.sub(rf"Load model from {re.escape(str(folder))}\S+ failed: ?", "", message)
    message = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:[^()]{0,200}\([^()]*\) ?)?", "", message
    )
    return summary(message)
