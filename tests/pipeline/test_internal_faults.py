"""A refusal, a malformed model and a fault in maskfuse are three different things."""

import numpy as np
import onnx
import pytest
from graphs import build, feeds_for
from support import BOTH, EXAMPLE, assert_same, first, refusal

import maskfuse
from maskfuse.cli import main
from maskfuse.graph import contents
from maskfuse.graph.model import Model
from maskfuse.lower import native
from maskfuse.match import cells
from maskfuse.runtime.session import Runtime

FAULTS = [NameError, AttributeError, TypeError, KeyError]


def plant(monkeypatch, module, name, fault):
    def broken(*_):
        raise fault("planted")

    monkeypatch.setattr(module, name, broken)


@pytest.mark.parametrize("fault", [*FAULTS, IndexError])
@pytest.mark.parametrize("place", [(cells, "recognise"), (native, "node_attributes")], ids=["match", "lower"])
def test_a_fault_keeps_the_layer_and_asks_for_a_report(monkeypatch, place, fault):
    plant(monkeypatch, *place, fault)
    with pytest.raises(fault, match="planted"):
        maskfuse.fuse(build())
    monkeypatch.delenv("MASKFUSE_DEBUG")
    reason = refusal(build())
    assert reason.startswith(f"internal: it met a fault in maskfuse ({fault.__name__}: ")
    assert "please report it" in reason


def test_a_fault_in_one_layer_leaves_the_other_fused(monkeypatch):
    monkeypatch.delenv("MASKFUSE_DEBUG")
    attributes = native.node_attributes
    monkeypatch.setattr(
        native, "node_attributes", lambda c, *rest: attributes(c, *rest) if c[0].kind == "GRU" else c.oops
    )
    towers = [
        onnx.compose.add_prefix(build(cell=cell, masking=None, form="unrolled", steps=3), cell)
        for cell in ("lstm", "gru")
    ]
    source = onnx.compose.merge_models(*towers, io_map=[])
    result = maskfuse.fuse(source, check=False)
    assert [(layer.status, layer.reason_code) for layer in result.report.layers] == [
        ("kept", "internal"),
        ("fused", None),
    ]
    assert_same(result.model, source)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_rule_is_not_taken_for_an_unknown(monkeypatch, capsys, tmp_path, fault):
    monkeypatch.delenv("MASKFUSE_DEBUG")
    plant(monkeypatch, contents, "infer_contents", fault)
    assert main(["convert", str(EXAMPLE), "-o", str(tmp_path / "out.onnx")]) == 2
    assert f"a fault in maskfuse ({fault.__name__}" in capsys.readouterr().err


def test_a_malformed_node_is_named():
    source = build()
    node = first(source, "MatMul")
    node.input.pop()
    assert refusal(source) == f"malformed: the MatMul node {node.name!r} has 1 inputs"


def customise(monkeypatch, folder, code):
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize("code", ["print('hello', flush=True)", "print('x' * 10**6, end='', flush=True)", "print(1)"])
@pytest.mark.fresh_runtime
@pytest.mark.quick("print(1)")
def test_a_sitecustomize_may_print(monkeypatch, tmp_path, code):
    customise(monkeypatch, tmp_path, code)
    source = build()
    with Runtime() as runtime, runtime.load(Model.of(source)) as session:
        assert np.isfinite(session.run(feeds_for(source))[0]).all()


@pytest.mark.fresh_runtime
def test_a_dying_child_is_quoted(monkeypatch, tmp_path):
    customise(monkeypatch, tmp_path, "import os; os.write(2, b'libfoo is missing'); os._exit(7)")
    with pytest.raises(maskfuse.MaskfuseError, match=r"crashed \(status 7: libfoo is missing\)"):
        maskfuse.fuse(EXAMPLE)


def test_a_planted_fault_is_no_refusal(monkeypatch):
    def broken(*arguments):
        raise IndexError("planted")

    monkeypatch.setattr("maskfuse.graph.dims.Linear.__add__", broken)
    with pytest.raises(IndexError, match="planted"):
        maskfuse.fuse(build(directions=BOTH), check=False)
