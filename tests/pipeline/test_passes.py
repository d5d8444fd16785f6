"""The runner of passes: its log, its dump, and the name of the pass in an internal fault."""

import logging
import re
import shutil

import onnx
import pytest
from graphs import build
from support import EXAMPLE, assert_same, session

import maskfuse
from maskfuse.cli import main
from maskfuse.graph.model import Model
from maskfuse.passes import keep_or_drop
from maskfuse.prepare import driver


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def broken(*args):
    raise ZeroDivisionError("a slip")


def test_the_log_says_what_each_pass_did(caplog):
    with caplog.at_level(logging.DEBUG, logger="maskfuse"):
        maskfuse.fuse(EXAMPLE, check=False)
    assert "mend TimeDistributed: no change" in caplog.messages
    assert any(re.match(r"lower: \d+ -> \d+ nodes \(", message) for message in caplog.messages)


def test_a_dropped_result_is_logged_with_its_reason(caplog):
    before = Model.of(build())
    after = before.copy()
    with caplog.at_level(logging.DEBUG, logger="maskfuse"):
        assert keep_or_drop("polish", before, after, None) is after
        assert keep_or_drop("polish", before, after, "it is \x1b[2Jslower") is before
    assert caplog.messages == ["polish: kept", r"polish: dropped, since it is \x1b[2Jslower"]


def test_verbose_logs_to_standard_error_and_only_when_asked(capsys):
    assert main(["inspect", str(EXAMPLE), "--verbose", "--json"]) == 0
    printed = capsys.readouterr()
    assert "lower: " in printed.err
    assert "lower: " not in printed.out
    assert main(["inspect", str(EXAMPLE)]) == 0
    assert capsys.readouterr().err == ""


def test_each_dumped_graph_computes_what_the_source_does(tmp_path):
    source = build()
    result = maskfuse.fuse(source, check=False, target="portable", dump=tmp_path / "new" / "dump")
    paths = sorted((tmp_path / "new" / "dump").iterdir())
    assert [path.name for path in paths[:2]] == ["000-source.onnx", "001-lower.onnx"]
    for path in paths:
        assert_same(onnx.load(path), source)
    assert onnx.load(paths[-1]) == result.model


def test_a_dump_covers_every_stage_and_does_not_change_the_result(tmp_path):
    source = build(units=64)
    first = source.graph.input[0]
    sizes = [2, 3, -1][: len(first.type.tensor_type.shape.dim)]
    options = {"check": False, "target": "portable", "fix": {first.name: sizes}, "stream": True, "int8": True}
    result = maskfuse.fuse(source, dump=tmp_path, **options)
    assert result.model == maskfuse.fuse(source, **options).model
    passes = [name.removesuffix(".onnx").split("-", 1)[1] for name in names_in(tmp_path)]
    assert {"source", "stream", "pin-sizes", "lower", "int8-weights"} <= set(passes)
    for path in tmp_path.iterdir():
        session(onnx.load(path))


def test_a_dump_overwrites_nothing(tmp_path):
    source = tmp_path / "001-lower.onnx"
    shutil.copy(EXAMPLE, source)
    assert main(["convert", str(source), "--no-check", "--dump", str(tmp_path)]) == 0
    assert source.read_bytes() == EXAMPLE.read_bytes()
    assert "002-source.onnx" in names_in(tmp_path)


def test_several_models_dump_into_a_folder_each(tmp_path):
    models = [shutil.copy(EXAMPLE, str(tmp_path / name)) for name in ("a.onnx", "b.onnx")]
    assert main(["convert", *models, "--no-check", "--dump", str(tmp_path / "dump")]) == 0
    assert names_in(tmp_path / "dump") == ["a.fused", "b.fused"]


def test_a_dump_needs_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(maskfuse.MaskfuseError, match="cannot dump into the folder"):
        maskfuse.fuse(EXAMPLE, dump=tmp_path / "file")
    with pytest.raises(maskfuse.MaskfuseError, match="dump takes the name of a folder, not True"):
        maskfuse.fuse(EXAMPLE, dump=True)


def test_a_fault_that_ends_the_conversion_names_its_pass(monkeypatch):
    monkeypatch.delenv("MASKFUSE_DEBUG", raising=False)
    monkeypatch.setattr("maskfuse.pipeline.finish.keep_captures_apart", broken)
    with pytest.raises(maskfuse.MaskfuseError, match=r"a slip\) in the pass 'keep captures apart'"):
        maskfuse.fuse(EXAMPLE, check=False)


def test_a_fault_that_keeps_a_layer_names_its_pass(monkeypatch):
    monkeypatch.delenv("MASKFUSE_DEBUG", raising=False)
    monkeypatch.setattr("maskfuse.pipeline.lower._lower_block", broken)
    (layer,) = maskfuse.inspect(EXAMPLE).layers
    assert layer.reason_code == "internal"
    assert "in the pass 'lower'" in layer.reason


def test_a_fault_in_a_preparation_names_it(monkeypatch):
    monkeypatch.delenv("MASKFUSE_DEBUG", raising=False)
    monkeypatch.setitem(driver.PREPARATIONS, "raise the opset", broken)
    (layer,) = maskfuse.inspect(build(opset=10)).layers
    assert "in the pass 'raise the opset'" in layer.reason
