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

from maskfuse.errors import MaskfuseError, SetupError
from maskfuse.runtime import REFERENCE, RUNTIMES
from maskfuse.runtime.lifeline import Lifeline
from maskfuse.runtime.worker import GREETING

# The child's program. Its arguments are the runtime, the number of the lifeline, and the module search path.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from maskfuse.runtime.worker import serve; serve(sys.argv[1], int(sys.argv[2]))"
)
# Set for the child. A worker starts no child, so a process that finds this set was started in place of a worker.
_CHILD_MARK = "MASKFUSE_IS_CHILD"
_CHILD_ENVIRONMENT = {
    _CHILD_MARK: "1",
    "ORT_DISABLE_TELEMETRY": "1",
    # A backtrace would push the reason for a crash out of its last words.
    "RUST_BACKTRACE": "0",
}
# How much of the end of a dead process's standard error is quoted.
_LAST_WORDS_BYTES = 200
# Children that were started before anyone asked for one. See `started_early`.
_spares: list[Child] = []


class Crashed(SetupError):
    """The runtime died or hung."""


def _why_no_python() -> str | None:
    """Why `sys.executable` must not be started, if it is plain that it is no Python interpreter."""
    if not sys.executable:
        return "sys.executable is not set"
    if getattr(sys, "frozen", False):
        return f"{sys.executable} is a frozen program"
    # Only Python's own main function fills in orig_argv. Some hosts name a real interpreter all the same.
    is_embedded = not sys.orig_argv
    if is_embedded and not Path(sys.executable).name.lower().startswith(("python", "pypy")):
        return f"sys.executable is {sys.executable}, a program that embeds Python"
    if _CHILD_MARK in os.environ:
        return f"sys.executable is {sys.executable}, which started this program again"
    return None


def _needs_python(title: str, reason: str) -> MaskfuseError:
    return SetupError(
        f"cannot start {title}, which runs in a second Python process: {reason}. "
        "Run maskfuse with a Python interpreter that sys.executable names, or pass check=False"
    )


class Child:
    def __init__(self, runtime: str) -> None:
        self._title = RUNTIMES[runtime].title
        self._has_greeted = False
        if reason := _why_no_python():
            raise _needs_python(self._title, reason)
        # Absolute, since the child changes its working directory.
        search_path = [str(Path(entry).absolute()) for entry in (*sys.path, str(Path(__file__).parents[2]))]
        try:
            with contextlib.ExitStack() as on_failure:
                # A file, since a pipe that nobody reads would block the child once it is full.
                self._errors = on_failure.enter_context(tempfile.TemporaryFile())
                self._lifeline = on_failure.enter_context(contextlib.closing(Lifeline()))
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, runtime, str(self._lifeline.number), *search_path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._errors,
                    pass_fds=self._lifeline.inherited,
                    env={**os.environ, **_CHILD_ENVIRONMENT},
                )
                on_failure.pop_all()
        except OSError as error:
            raise SetupError(f"cannot start {self._title}: {error}") from error
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies = self._process.stdout

    @staticmethod
    def take(runtime: str) -> Child:
        """The child that was started early, if it suits, or else a new one."""
        if _spares and runtime == REFERENCE:
            return _spares.pop()
        return Child(runtime)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object, seconds: float) -> Any:
        """Sends a request and returns the reply. A child that takes longer than `seconds` is killed."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._process.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            if not self._has_greeted:
                self._await_greeting()
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            return pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            if expired.is_set():
                what = f"gave no answer in {seconds:.0f} s"
            else:
                what = f"crashed (status {status}{self._last_words()})"
            if not self._has_greeted:
                reason = f"sys.executable is {sys.executable}, which did not start as Python and {what}"
                raise _needs_python(self._title, reason) from error
            raise Crashed(f"{self._title} {what}") from error
        finally:
            timer.cancel()

    def _await_greeting(self) -> None:
        for line in self._replies:
            if line.endswith(GREETING):
                self._has_greeted = True
                return
        raise EOFError

    def _last_words(self) -> str:
        size = self._errors.seek(0, os.SEEK_END)
        self._errors.seek(max(0, size - _LAST_WORDS_BYTES))
        words = self._errors.read().decode(errors="replace").strip()
        return f": {words}" if words else ""

    def stop(self) -> None:
        """Kills the child process, waits for it to end, and closes its pipes."""
        self._process.kill()
        self._process.wait()
        self._lifeline.close()
        for pipe in (self._requests, self._replies, self._errors):
            with contextlib.suppress(OSError):
                pipe.close()


@contextlib.contextmanager
def started_early() -> Iterator[None]:
    """Lets the next child import ONNX Runtime while this process imports onnx and reads the model."""
    # If no child can be started, that is reported when one is needed.
    with contextlib.suppress(MaskfuseError):
        _spares.append(Child(REFERENCE))
    try:
        yield
    finally:
        while _spares:
            _spares.pop().stop()
