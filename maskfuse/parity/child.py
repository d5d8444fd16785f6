"""The process that runs ONNX Runtime, seen from the parent. Importing this is cheap, so the CLI can start it early."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskfuse.errors import MaskfuseError

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
_spares: list[Child] = []


class Crashed(MaskfuseError):
    """ONNX Runtime died or hung."""


class Child:
    def __init__(self) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(Path(__file__).with_name("worker.py")), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
            )
        except OSError as error:
            raise MaskfuseError(f"cannot start ONNX Runtime: {error}") from error
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    @staticmethod
    def take() -> Child:
        return _spares.pop() if _spares else Child()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object, seconds: float) -> Any:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._process.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            return pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            what = f"gave no answer in {seconds:.0f} s" if expired.is_set() else f"crashed (status {status})"
            raise Crashed(f"ONNX Runtime {what}") from error
        finally:
            timer.cancel()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()


@contextlib.contextmanager
def started_early() -> Iterator[None]:
    """Lets the next child import ONNX Runtime while this process imports onnx and reads the model."""
    _spares.append(Child())
    try:
        yield
    finally:
        while _spares:
            _spares.pop().stop()
