"""Fixtures that the tests of several folders share."""

import shutil

import pytest
from support import EXAMPLE, contents

from maskfuse.cli import main
from maskfuse.lower import native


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


@pytest.fixture(scope="session")
def idle_children():
    idle = []
    yield idle
    for child in idle:
        child.stop()


@pytest.fixture(autouse=True)
def warm_runtime(request, idle_children, monkeypatch):
    """Uses ONNX Runtime's process again, since starting one takes most of a small check's time.

    A test of how that process starts, or of whether it does, opts out with the marker `fresh_runtime`.
    """
    if not request.node.get_closest_marker("fresh_runtime"):
        monkeypatch.setattr("maskfuse.runtime.child._Spares.children", idle_children)
