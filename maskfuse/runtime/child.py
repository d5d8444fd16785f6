"""The process that runs models, seen from the parent. Importing this is cheap, so the CLI can start it early."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskfuse.errors import MaskfuseError
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.worker import GREETING

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from maskfuse.runtime.worker import serve; serve(sys.argv[1])"
# How much of the end of a dead process's standard error is quoted.
_LAST_WORDS_BYTES = 200
_spares: list[Child] = []


class Crashed(MaskfuseError):
    """The runtime died or hung."""


class Child:
    def __init__(self, runtime: str) -> None:
        self._title, self._has_greeted = RUNTIMES[runtime].title, False
        # Absolute, since the child changes its working directory.
        search_path = [str(Path(entry).absolute()) for entry in (*sys.path, str(Path(__file__).parents[2]))]
        try:
            # A file, since a pipe that nobody reads would block the child once it is full.
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, runtime, *search_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                # A backtrace would push the reason for a crash out of its last words.
                env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", "RUST_BACKTRACE": "0"},
            )
        except OSError as error:
            raise MaskfuseError(f"cannot start {self._title}: {error}") from error
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    @staticmethod
    def take(runtime: str) -> Child:
        return _spares.pop() if _spares and runtime == REFERENCE else Child(runtime)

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
            self._has_greeted = self._has_greeted or any(line.endswith(GREETING) for line in self._replies)
            return pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            what = (
                f"gave no answer in {seconds:.0f} s"
                if expired.is_set()
                else f"crashed (status {status}{self._last_words()})"
            )
            raise Crashed(f"{self._title} {what}") from error
        finally:
            timer.cancel()

    def _last_words(self) -> str:
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        words = self._errors.read().decode(errors="replace").strip()
        return words and f": {words}"

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies, self._errors):
            with contextlib.suppress(OSError):
                pipe.close()


@contextlib.contextmanager
def started_early() -> Iterator[None]:
    """Lets the next child import ONNX Runtime while this process imports onnx and reads the model."""
    _spares.append(Child(REFERENCE))
    try:
        yield
    finally:
        while _spares:
            _spares.pop().stop()
