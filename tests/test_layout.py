"""The shape of the code."""

import subprocess
import sys

import pytest
from support import ROOT

from maskfuse.runtime import RUNTIMES
from maskfuse.targets import TARGETS


def test_imports_go_one_way():
    pytest.importorskip("importlinter")
    script = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_every_folder_is_in_the_wheel():
    folders = (path.parent.relative_to(ROOT) for path in (ROOT / "maskfuse").rglob("__init__.py"))
    listed = (ROOT / "pyproject.toml").read_text("utf-8")
    assert [folder for folder in folders if f'"{".".join(folder.parts)}",' not in listed] == []


def test_the_plugin_is_found_from_the_root_of_a_checkout():
    # Without site-packages there is no installed copy to find, and no TensorFlow.
    done = subprocess.run(
        [sys.executable, "-S", "-c", "import maskfuse.rewriters"], cwd=ROOT, capture_output=True, text=True
    )
    assert "maskfuse.rewriters needs TensorFlow" in done.stderr


def test_the_help_imports_no_target_and_no_runtime():
    script = "import sys, maskfuse.cli; maskfuse.cli.parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"onnx", *RUNTIMES, *(f"maskfuse.targets.{name}" for name in TARGETS)} & set(modules)
