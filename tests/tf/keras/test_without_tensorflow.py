"""These run with or without TensorFlow installed: each hides it from a fresh interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

HIDE = "import sys; sys.modules['tensorflow'] = None; "
INSTALL = 'pip install ".[tf]"'


def python(code, *arguments):
    # Not in the checkout's root, where `maskfuse/` would hide an installed wheel.
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120)


@pytest.mark.thorough
def test_importing_maskfuse_imports_no_tensorflow():
    done = python("import sys, maskfuse.keras; print(sorted({'tensorflow', 'keras', 'tf2onnx'} & set(sys.modules)))")
    assert done.stdout == "[]\n"


@pytest.mark.parametrize(
    ("code", "exception"),
    [("import maskfuse; maskfuse.from_keras(None)", "SetupError"), ("import maskfuse.rewriters", "NotFoundError")],
)
@pytest.mark.quick("*from_keras*")
def test_python_callers_get_the_install_command(code, exception):
    last_line = python(HIDE + code).stderr.splitlines()[-1]
    assert exception in last_line
    assert INSTALL in last_line


@pytest.mark.thorough
def test_the_command_line_gives_the_install_command(tmp_path):
    (tmp_path / "model.keras").touch()
    done = python(HIDE + "from maskfuse.cli import main; sys.exit(main())", "convert", str(tmp_path / "model.keras"))
    assert (done.returncode, done.stdout) == (2, "")
    assert INSTALL in done.stderr
    assert "Traceback" not in done.stderr
