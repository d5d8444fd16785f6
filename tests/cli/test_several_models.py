"""`convert` with several models at once."""

import json
import os
import shutil
from pathlib import Path

import onnx
import pytest
from graphs import build
from support import ROOT, assert_works, contents, with_external_data


def test_several_models_go_on_past_a_bad_one(cli):
    Path("bad.onnx").write_text("hello")
    shutil.copy("a.onnx", "b.onnx")
    printed = cli("convert", "a.onnx", "bad.onnx", "b.onnx", "-o", "build/models/", status=2)
    assert printed.out.replace(os.sep, "/").splitlines()[-4:] == [
        "ok      a.onnx -> build/models/a.fused.onnx (1 fused, 0 kept)",
        "failed  bad.onnx: bad.onnx is not an ONNX model: it seems to be a text file",
        "ok      b.onnx -> build/models/b.fused.onnx (1 fused, 0 kept)",
        "2 of 3 models written",
    ]
    assert "maskfuse: error: bad.onnx: " in printed.err
    assert_works("build/models/b.fused.onnx")


def test_several_models_give_one_json_document_and_the_worst_exit_code(cli):
    kept = shutil.copy(ROOT / "models" / "keras3" / "keep_swish.onnx", "kept.onnx")
    options = ["--json", "--strict", "--no-check"]
    document = json.loads(cli("convert", kept, "missing.onnx", "a.onnx", *options, status=2).out)
    assert (document["format_version"], document["kind"], document["exit_code"]) == (1, "batch", 2)
    strict, missing, good = document["models"]
    assert (strict["exit_code"], strict["output"], strict["report"]["layers"][0]["status"]) == (3, None, "kept")
    assert (missing["exit_code"], missing["input"], missing["report"]) == (2, "missing.onnx", None)
    assert "No such file" in missing["error"]
    assert (good["exit_code"], good["output"], good["error"]) == (0, "a.fused.onnx", None)
    assert good["report"] == json.loads(cli("convert", "a.onnx", *options).out)


def test_one_output_never_replaces_another(cli):
    Path("other").mkdir()
    onnx.save(build(), "other/a.onnx")
    printed = cli("convert", "a.onnx", "other/a.onnx", "-o", "out", "--no-check", status=2)
    assert "other/a.onnx: its output out/a.fused.onnx is also that of a.onnx" in printed.err.replace(os.sep, "/")
    assert_works("out/a.fused.onnx")


@pytest.mark.parametrize("is_data", [False, True])
def test_an_output_never_replaces_another_input(cli, here, is_data):
    other = "b.onnx" if is_data else "a.fused.onnx"
    with_external_data(other, location="a.fused.onnx" if is_data else "weights.bin")
    before = contents(here)
    printed = cli("convert", "a.onnx", other, "--no-check", status=2)
    assert "a.onnx: the output a.fused.onnx is an input" in printed.err
    assert "1 of 2 models written" in printed.out
    assert contents(here).items() >= before.items()


def test_ctrl_c_stops_all_models(error, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    assert "interrupted" in error("convert", "a.onnx", "missing.onnx", "--no-check", status=130)


def test_with_several_models_a_name_applies_to_those_that_have_it(cli):
    onnx.save(build(), "b.onnx")
    cli("convert", "a.onnx", "b.onnx", "--fix", "tokens:1,5", "--fix", "x:1,6,3", "--no-check")
    steps = [onnx.load(f"{name}.fused.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_value for name in "ab"]
    assert steps == [5, 6]
    assert "none of the models has" in cli("convert", "a.onnx", "b.onnx", "--fix", "y:1", "--no-check", status=2).err
    assert onnx.load("a.fused.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_value == 5
