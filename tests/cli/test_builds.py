"""What a build relies on: `--strict`, exit codes, the codes of errors, and `--quiet`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import build
from onnx import TensorProto, helper, numpy_helper
from support import ROOT

import maskfuse
from maskfuse import errors

KEPT = ROOT / "models" / "keras3" / "keep_swish.onnx"


def repeating(step, name="y"):
    """A Loop that applies the nodes of `step`, which turn `NAME_state` into `NAME_next`, three times to `x`."""
    go = helper.make_tensor_value_info(f"{name}_go", TensorProto.BOOL, [])
    counter = helper.make_tensor_value_info(f"{name}_i", TensorProto.INT64, [])
    body = helper.make_graph(step, name, [counter, go, matrix(f"{name}_state")], [go, matrix(f"{name}_next")])
    return helper.make_node("Loop", ["three", "", "x"], [name], body=body)


def matrix(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4])


def model_of(loop):
    weights = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    stored = [numpy_helper.from_array(np.array(3, np.int64), "three"), numpy_helper.from_array(weights, "w")]
    graph = helper.make_graph([loop], "loops", [matrix("x")], [matrix("y")], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def loop_without_weights(name="y"):
    return repeating([helper.make_node("Softmax", [f"{name}_state"], [f"{name}_next"])], name)


def generator():
    product = helper.make_node("MatMul", ["y_state", "w"], ["product"])
    return repeating([product, helper.make_node("Tanh", ["product"], ["y_next"])])


def cell_around_a_loop():
    product = helper.make_node("MatMul", ["y_state", "w"], ["product"])
    total = helper.make_node("Add", ["product", "inner"], ["y_next"])
    return repeating([loop_without_weights("inner"), product, total])


@pytest.mark.parametrize(
    ("make", "status", "code"),
    [(loop_without_weights, 0, "not-recurrent"), (generator, 3, "sequence"), (cell_around_a_loop, 3, "operator")],
)
def test_strict_passes_only_a_loop_that_is_no_layer(make, status, code, cli):
    onnx.save(model_of(make()), "loop.onnx")
    document = json.loads(cli("convert", "loop.onnx", "--strict", "--json", status=status).out)
    assert document["layers"][0]["reason_code"] == code
    assert document["ok"] == maskfuse.fuse("loop.onnx", check=False).report.ok == (status == 0)


@pytest.mark.parametrize("target", ["portable", "unrolled"])
def test_strict_passes_no_loop_for_a_target_that_must_have_none(target, cli):
    source = model_of(loop_without_weights())
    # A loop with a fixed count would be written out.
    source.graph.initializer.pop(0)
    source.graph.input.append(helper.make_tensor_value_info("three", TensorProto.INT64, []))
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(source, "loop.onnx")
    printed = cli("convert", "loop.onnx", "--strict", "--no-check", "--target", target, status=3)
    assert "1 of 1 layers were kept" in printed.err


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("convert a.onnx --no-such-flag", "usage"),
        ("convert", "usage"),
        ("convert a.onnx --fix nothing:1,2 --no-check", "usage"),
        ("convert a.onnx -o a.onnx", "usage"),
        ("convert missing.onnx", "bad-file"),
        ("convert missing.keras", "bad-file"),
        ("inspect text.onnx", "bad-file"),
        ("check a.onnx text.onnx", "bad-file"),
        ("bench a.onnx a.onnx --inputs text.onnx", "bad-file"),
        ("convert a.onnx -o no/such/folder.onnx", "cannot-write"),
        ("convert both_ways.onnx --stream --no-check", "unsupported"),
    ],
)
def test_an_error_is_a_document(command, code, cli):
    Path("text.onnx").write_text("hello")
    onnx.save(build(directions=("forward", "backward")), "both_ways.onnx")
    printed = cli(*command.split(), "--json", status=2)
    document = json.loads(printed.out)
    assert (document["format_version"], document["kind"]) == (1, "error")
    assert (document["code"], document["exit_code"]) == (code, 2)
    assert printed.err == f"maskfuse: error: {document['message']}\n"


@pytest.mark.parametrize(
    ("raised", "code", "status"),
    [(KeyboardInterrupt, "interrupted", 130), (MemoryError, "setup", 2), (KeyError, "internal", 2)],
)
def test_what_nobody_expected_is_a_document_too(raised, code, status, cli, monkeypatch):
    def fail(*_):
        raise raised

    monkeypatch.delenv("MASKFUSE_DEBUG", raising=False)
    monkeypatch.setattr("maskfuse.cli.commands.opened", fail)
    assert json.loads(cli("inspect", "a.onnx", "--json", status=status).out)["code"] == code


def test_the_manual_has_every_code():
    kinds = [errors.MaskfuseError, *errors.MaskfuseError.__subclasses__()]
    table = (ROOT / "docs" / "cli.md").read_text("utf-8").partition("| Code | Meaning |")[2]
    assert set(re.findall(r"`([\w-]+)`", table)) == {kind.code for kind in kinds} | {"strict", "interrupted"}


def test_a_kept_layer_hides_no_other_failure(cli, swapped_gates):
    document = json.loads(cli("convert", KEPT, "a.onnx", "-o", "out", "--strict", "--json", status=1).out)
    assert [entry["error_code"] for entry in document["models"]] == ["strict", "parity"]
    assert [entry["report"]["ok"] for entry in document["models"]] == [False, False]
    flags = ["-o", "out", "--strict", "--no-check", "--fix", "nothing:1,2", "--json"]
    assert json.loads(cli("convert", KEPT, "a.onnx", *flags, status=2).out)["error_code"] == "usage"


def test_quiet_prints_only_errors(cli):
    assert cli("convert", "a.onnx", "--quiet", "--no-check") == ("", "")
    assert Path("a.fused.onnx").exists()
    printed = cli("convert", "a.onnx", "missing.onnx", "-q", "--no-check", status=2)
    assert not printed.out and printed.err.startswith("maskfuse: error: missing.onnx: ")
    onnx.save(build(), "b.onnx")
    onnx.save(build(scale=0.6), "c.onnx")
    printed = cli("check", "b.onnx", "c.onnx", "--quiet", status=1)
    assert not printed.out and printed.err.startswith("maskfuse: error: parity failed: ")


def test_inspect_takes_several_models(cli):
    lines = cli("inspect", "a.onnx", "missing.onnx", KEPT, status=2).out.splitlines()
    assert lines[-4:] == [
        "ok      a.onnx (1 fusable, 0 kept)",
        "failed  missing.onnx: cannot read missing.onnx: No such file or directory",
        f"ok      {KEPT} (0 fusable, 1 kept)",
        "2 of 3 models inspected",
    ]
    onnx.save(build(), "b.onnx")
    document = json.loads(cli("inspect", "a.onnx", "b.onnx", "--fix", "x:1,5,3", "--json").out)
    assert document["kind"] == "batch"
    assert document["models"][0]["report"] == json.loads(cli("inspect", "a.onnx", "--json").out)
