"""Processes and sessions are used again where that is safe, since making them is much of a check's time."""

import shutil
import subprocess

import numpy as np
import pytest
from graphs import build
from onnx import parser

import maskfuse
from maskfuse.graph.model import Model
from maskfuse.runtime.child import kept_ready
from maskfuse.runtime.session import Runtime

X = {"x": np.array([2.0], np.float32)}


def model_of(op):
    text = f'<ir_version: 8, opset_import: ["" : 13]> g (float[1] x) => (float[1] y) {{ y = {op}(x) }}'
    return Model.of(parser.parse_model(text))


@pytest.fixture
def processes(monkeypatch):
    started = []
    popen = subprocess.Popen

    def noting(*arguments, **keywords):
        started.append(popen(*arguments, **keywords))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", noting)
    return started


@pytest.fixture
def requests(monkeypatch):
    methods = []
    call = Runtime.call

    def noting(runtime, method, *arguments, **keywords):
        methods.append(method)
        return call(runtime, method, *arguments, **keywords)

    monkeypatch.setattr(Runtime, "call", noting)
    return methods


@pytest.mark.fresh_runtime
def test_all_checks_of_a_conversion_share_one_process_which_ends_with_it(processes):
    assert maskfuse.fuse(build(), stream=True).report.ok
    (process,) = processes
    assert process.poll() is not None


@pytest.mark.fresh_runtime
def test_several_models_share_one_process(cli, processes):
    shutil.copy("a.onnx", "b.onnx")
    cli("convert", "a.onnx", "b.onnx")
    assert len(processes) == 1


@pytest.mark.fresh_runtime
def test_a_process_that_has_died_is_not_handed_on(processes):
    with kept_ready():
        with Runtime():
            processes[0].kill()
        with Runtime() as runtime, runtime.load(model_of("Neg")) as session:
            assert session.run(X) == [-2]


def test_a_model_stays_loaded_until_another_is_needed(requests):
    with Runtime() as runtime:
        for op, expected in [("Neg", -2), ("Neg", -2), ("Abs", 2), ("Neg", -2)]:
            with runtime.load(model_of(op)) as session:
                assert session.run(X) == [expected]
    assert (requests.count("load"), requests.count("unload")) == (3, 2)


def test_a_session_is_not_shared_while_it_is_open_or_with_other_settings():
    model = model_of("Neg")
    with Runtime() as runtime:
        with runtime.load(model) as first, runtime.load(model) as second:
            pass
        with runtime.load(model, reference=True) as third:
            assert len({first.path, second.path, third.path}) == 3


@pytest.mark.fresh_runtime
def test_an_idle_model_is_loaded_again_after_a_restart():
    with Runtime() as runtime:
        for _ in range(2):
            with runtime.load(model_of("Neg")) as session:
                assert session.run(X) == [-2]
            runtime.restart()
