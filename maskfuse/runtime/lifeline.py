"""Ends the child process when its parent is gone, even in the middle of a model that never finishes.

The child must not watch its standard input for that. On Windows, loading a library hangs while another thread waits
to read from there (numpy's issue 24290), and a runtime may load one at any time.
"""

from __future__ import annotations

import os
import sys
import threading


class Lifeline:
    """The parent's side. `number` is what the child waits on: the end of a pipe, or on Windows the parent's id."""

    def __init__(self) -> None:
        # The file descriptors that the child has to inherit.
        self.inherited: tuple[int, ...] = ()
        self._ends: list[int] = []
        if sys.platform == "win32":
            self.number = os.getpid()
        else:
            reading_end, writing_end = os.pipe()
            self.number = reading_end
            self.inherited = (reading_end,)
            self._ends = [reading_end, writing_end]

    def close(self) -> None:
        while self._ends:
            os.close(self._ends.pop())


def exit_with_parent(number: int) -> None:
    """The child's side. Returns at once, and leaves a thread to wait."""

    def wait_and_exit() -> None:
        _wait_for_parent(number)
        os._exit(0)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _wait_for_parent(number: int) -> None:
    """Blocks until the parent has ended. `number` is its process id on Windows, and elsewhere a pipe's descriptor."""
    if sys.platform == "win32":
        import _winapi

        parent = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, number)
        _winapi.WaitForSingleObject(parent, _winapi.INFINITE)
    else:
        # Nothing is ever written to the pipe, so this returns when the parent's end closes.
        os.read(number, 1)
