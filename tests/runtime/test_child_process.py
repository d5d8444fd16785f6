"""How the process that runs models starts and ends."""

import os
import subprocess
import sys

import pytest
from support import EXAMPLE, ROOT, posix_only

import maskfuse
from maskfuse.runtime.session import Runtime

pytestmark = pytest.mark.fresh_runtime


def customise_children(monkeypatch, folder, code):
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"executable": None}, "sys.executable is not set"),
        ({"executable": ""}, "sys.executable is not set"),
        ({"frozen": True}, "is a frozen program"),
        ({"executable": "/opt/editor", "orig_argv": []}, "a program that embeds Python"),
    ],
)
def test_a_program_that_is_no_python_is_not_started(settings, reason, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it was started"))
    for name, value in settings.items():
        monkeypatch.setattr(sys, name, value, raising=False)
    with pytest.raises(maskfuse.MaskfuseError, match=reason):
        maskfuse.fuse(EXAMPLE)
    assert maskfuse.fuse(EXAMPLE, check=False).report.layers


HOST = """
import sys
from maskfuse.runtime.session import Runtime
with open(sys.argv[2], "a+") as log:
    log.write("x")
    log.seek(0)
    assert len(log.read()) < 3
sys.executable = sys.argv[1]
Runtime().__enter__()
"""


@posix_only
def test_a_host_that_does_not_show_itself_is_started_only_once(monkeypatch, tmp_path):
    host, log = tmp_path / "host", tmp_path / "log"
    (tmp_path / "host.py").write_text(HOST)
    host.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{tmp_path}/host.py" "{host}" "{log}"\n')
    host.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sys, "executable", str(host))
    with pytest.raises(maskfuse.MaskfuseError, match="did not start as Python"), Runtime():
        pass
    assert log.read_text() == "x"


READS_ONLY_IN_THE_MAIN_THREAD = """
import os, pickle, threading
load = pickle.load
def checked(file):
    if threading.current_thread() is not threading.main_thread():
        os._exit(9)
    return load(file)
pickle.load = checked
"""


def test_no_other_thread_waits_on_standard_input(monkeypatch, tmp_path):
    customise_children(monkeypatch, tmp_path, READS_ONLY_IN_THE_MAIN_THREAD)
    with Runtime() as runtime:
        assert runtime.is_running


# Its `unload` tells of its start through a named pipe, which it holds open, and never returns.
ENDLESS_WORKER = """
import time
from maskfuse.runtime.worker import Worker
def endless(self, path):
    pipe = open(path, "w")
    print("busy", file=pipe, flush=True)
    time.sleep(60)
    print("outlived its parent", file=pipe, flush=True)
Worker.unload = endless
"""
PARENT = "import sys; from maskfuse.runtime.child import Child; Child('onnxruntime').ask(('unload', sys.argv[1:]), 90)"


@posix_only
def test_a_busy_child_dies_with_its_parent(monkeypatch, tmp_path):
    customise_children(monkeypatch, tmp_path, ENDLESS_WORKER)
    os.mkfifo(tmp_path / "pipe")
    command = [sys.executable, "-c", PARENT, tmp_path / "pipe"]
    with subprocess.Popen(command) as parent, (tmp_path / "pipe").open() as pipe:
        assert pipe.readline() == "busy\n"
        parent.kill()
        assert pipe.read() == ""


def test_telemetry_is_turned_off(monkeypatch, tmp_path):
    code = "import onnxruntime; onnxruntime.disable_telemetry_events = lambda: open({!r}, 'w').close()"
    customise_children(monkeypatch, tmp_path, code.format(str(tmp_path / "off")))
    with Runtime():
        assert (tmp_path / "off").exists()
