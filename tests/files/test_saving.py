"""What is left on disk after a signal, and behind a link."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from graphs import build, feeds_for
from support import EXAMPLE, ROOT, assert_close, needs_links, run, with_external_data

from maskfuse.files.save import save_model


@needs_links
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
@pytest.mark.thorough
def test_a_hangup_leaves_no_draft(tmp_path):
    script = (
        "import os, signal, sys; from maskfuse.cli import main; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "os.fsync = lambda _: signal.raise_signal(signal.SIGHUP); sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "convert", EXAMPLE, "--no-check", "-o", tmp_path / "out.onnx"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "interrupted" in done.stderr) == (130, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_a_replaced_output_keeps_its_permissions(cli):
    Path("a.fused.onnx").touch(0o600)
    cli("convert", "a.onnx", "--no-check")
    assert Path("a.fused.onnx").stat().st_mode & 0o777 == 0o600


@needs_links
def test_a_link_to_the_input_is_the_input(error):
    Path("link.onnx").symlink_to("a.onnx")
    assert "is an input" in error("convert", "a.onnx", "-o", "link.onnx")


@pytest.mark.parametrize("failing_write", [1, 2])
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [(OSError(errno.ENOSPC, "No space left on device"), 2, "No space left"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_write_that_fails_leaves_the_old_output(error, monkeypatch, failing_write, fault, status, message):
    with_external_data()
    Path("a.fused.onnx").write_text("the last good model")
    writes = []

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) == failing_write:
            raise fault

    monkeypatch.setattr(os, "fsync", fsync)
    assert message in error("convert", "a.onnx", "--no-check", status=status)


def test_a_read_only_folder(error, monkeypatch):
    real = Path.open

    def open_for_reading(path, mode="r", *arguments, **options):  # permission bits would not stop root
        if "x" in mode:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_for_reading)
    assert "cannot write a.fused.onnx: Permission denied" in error("convert", "a.onnx")
