"""The process that runs models, seen from the parent. Importing this is cheap, so the CLI can start it early."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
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
# How often a watchdog looks at the clock.
_WATCH_SECONDS = 0.25


class _Spares(threading.local):
    # The children of ONNX Runtime that wait for this thread's work. None outside `kept_ready`.
    children: list[Child] | None = None


_spares = _Spares()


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


class _Watchdog:
    """Kills a process once `deadline` has passed. A timer for each request would cost more than a small model's run."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        # A time on the clock of `time.monotonic`.
        self.deadline = math.inf
        self.has_killed = False
        self._process = process
        self._dismissed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def dismiss(self) -> None:
        self._dismissed.set()

    def _watch(self) -> None:
        while not self._dismissed.wait(_WATCH_SECONDS) and self._process.poll() is None:
            if time.monotonic() > self.deadline:
                self.has_killed = True
                self._process.kill()
                return


class Child:
    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._title = RUNTIMES[runtime].title
        self._has_greeted = False
        # Stays true if an error, such as Ctrl-C, ends the wait for a reply.
        self._owes_reply = False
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
                # Starting a thread takes long enough for a Ctrl-C to come.
                on_failure.callback(self._process.kill)
                self._watchdog = _Watchdog(self._process)
                on_failure.pop_all()
        except OSError as error:
            raise SetupError(f"cannot start {self._title}: {error}") from error
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies = self._process.stdout

    @staticmethod
    def take(runtime: str) -> Child:
        """A child that waits for work, if one suits, or else a new one."""
        spares = _spares.children
        if spares and runtime == REFERENCE:
            return spares.pop()
        return Child(runtime)

    def give_back(self) -> None:
        """Lets the child wait for the next `take`. It is stopped if it is of no more use."""
        spares = _spares.children
        if spares is not None and self._runtime == REFERENCE and self.can_be_asked:
            spares.append(self)
        else:
            self.stop()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def can_be_asked(self) -> bool:
        return self.is_running and not self._owes_reply

    def ask(self, request: object, seconds: float) -> Any:
        """Sends a request and returns the reply. A child that takes longer than `seconds` is killed."""
        self._watchdog.deadline = time.monotonic() + seconds
        self._owes_reply = True
        try:
            if not self._has_greeted:
                self._await_greeting()
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            reply = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            if self._watchdog.has_killed:
                what = f"gave no answer in {seconds:.0f} s"
            else:
                what = f"crashed (status {status}{self._last_words()})"
            if not self._has_greeted:
                reason = f"sys.executable is {sys.executable}, which did not start as Python and {what}"
                raise _needs_python(self._title, reason) from error
            raise Crashed(f"{self._title} {what}") from error
        finally:
            self._watchdog.deadline = math.inf
        self._owes_reply = False
        return reply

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
        self._watchdog.dismiss()
        self._process.kill()
        self._process.wait()
        self._lifeline.close()
        for pipe in (self._requests, self._replies, self._errors):
            with contextlib.suppress(OSError):
                pipe.close()


@contextlib.contextmanager
def kept_ready(is_needed: bool = True) -> Iterator[None]:
    """Starts a child of ONNX Runtime at once, and lets all checks of the block use it in turn.

    It takes longer to start than a small model takes to check. This way it starts while the caller reads the model.
    """
    if not is_needed or _spares.children is not None:
        yield
        return
    spares: list[Child] = []
    try:
        _spares.children = spares
        # If no child can be started, that is reported when one is needed.
        with contextlib.suppress(MaskfuseError):
            spares.append(Child(REFERENCE))
        yield
    finally:
        _spares.children = None
        for child in spares:
            child.stop()
