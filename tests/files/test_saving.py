"""What is left on disk after a signal, and behind a link."""

import signal
import subprocess
import sys

import onnx
import pytest
from graphs import build, feeds_for
from support import EXAMPLE, ROOT, assert_close, run

from maskfuse.files.save import save_model


def test_external_data_loads_by_a_link_and_by_its_target(tmp_path):
    source, link, target = build(units=16), tmp_path / "link.onnx", tmp_path / "store" / "model.onnx"
    target.parent.mkdir()
    link.symlink_to(target)
    save_model(source, link, external=True)
    assert link.is_symlink() and target.stat().st_size < len(source.SerializeToString())
    feeds = feeds_for(source)
    for path in (link, target):
        assert_close(run(onnx.load(path), feeds), run(source, feeds))


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_a_hangup_leaves_no_draft(tmp_path):
    script = (
        "import os, signal, sys; from maskfuse.cli import main; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "os.fsync = lambda _: signal.raise_signal(signal.SIGHUP); sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "convert", EXAMPLE, "--no-check", "-o", tmp_path / "out.onnx"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "interrupted" in done.stderr) == (130, True)
    assert not list(tmp_path.iterdir())
