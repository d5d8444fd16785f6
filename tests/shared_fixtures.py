"""Fixtures that the tests of several folders share."""

import contextlib
import shutil

import pytest
from support import EXAMPLE, contents

from maskfuse.cli import main
from maskfuse.lower import native
from maskfuse.runtime import REFERENCE
from maskfuse.runtime.child import Child


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder that holds `a.onnx`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "a.onnx")
    return tmp_path


@pytest.fixture
def cli(capsys, here):
    def call(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def error(cli, here):
    """The message of a command that must fail with one line, and change no file."""

    def call(*arguments, status=2):
        before = contents(here)
        printed = cli(*arguments, status=status)
        assert contents(here) == before
        (line,) = [line for line in printed.err.splitlines() if not line.startswith("checking")]
        assert line.startswith("maskfuse: error: ")
        assert status != 2 or not printed.out
        return line

    return call


@pytest.fixture
def swapped_gates(monkeypatch):
    """A fault in the lowering: the first two gates change places."""
    arrays = native._arrays

    def wrong(cell):
        a, b, *rest = cell.gates
        return arrays(type(cell)(cell.kind, (b, a, *rest), cell.activations, cell.reset_bias))

    monkeypatch.setattr(native, "_arrays", wrong)


class ReusedChild(Child):
    """A process of ONNX Runtime that joins the idle ones when it is stopped, unless it has died or is still busy."""

    def __init__(self, idle):
        super().__init__(REFERENCE)
        self.idle = idle
        self.is_busy = False

    def ask(self, request, seconds):
        self.is_busy = True
        reply = super().ask(request, seconds)
        self.is_busy = False
        return reply

    def stop(self):
        if self.is_running and not self.is_busy:
            self.idle.append(self)
        else:
            super().stop()


@pytest.fixture(scope="session")
def idle_children():
    idle = []
    yield idle
    for child in idle:
        Child.stop(child)


@pytest.fixture(autouse=True)
def warm_runtime(request, idle_children, monkeypatch):
    """Uses ONNX Runtime's process again, since starting one takes most of a small check's time.

    A test of how that process starts, or of whether it does, opts out with the marker `fresh_runtime`.
    """
    if request.node.get_closest_marker("fresh_runtime"):
        return

    def take(runtime):
        if runtime != REFERENCE:
            return Child(runtime)
        if idle_children:
            return idle_children.pop()
        return ReusedChild(idle_children)

    monkeypatch.setattr(Child, "take", take)
    monkeypatch.setattr("maskfuse.cli.started_early", contextlib.nullcontext)
