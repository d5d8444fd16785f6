"""A result and its report do in Python what the command does: print, judge and save."""

import pickle
from pathlib import Path

import onnx
import pytest
from graphs import build
from support import contents

import maskfuse


def test_a_path_in_place_of_check_is_an_error(here):
    for path in ("out.onnx", Path("out.onnx")):
        with pytest.raises(maskfuse.MaskfuseError, match=r"Result\.save\(path\)") as raised:
            maskfuse.fuse("a.onnx", path)
    assert pickle.loads(pickle.dumps(raised.value)).code == "usage"


@pytest.mark.parametrize("has_data_file", [False, True])
def test_save_writes_what_the_command_does(has_data_file, cli):
    onnx.save(build(units=32), "b.onnx", save_as_external_data=has_data_file, location="b.data")
    Path("python").mkdir()
    maskfuse.fuse("b.onnx", check=False).save("python/b.fused.onnx")
    cli("convert", "b.onnx", "-o", "command/", "--no-check")
    written = {path.name: path.read_bytes() for path in Path("python").iterdir()}
    assert written == {path.name: path.read_bytes() for path in Path("command").iterdir()}
    assert ("b.fused.onnx.data" in written) == has_data_file


def test_save_does_not_take_a_folder_for_a_file(here):
    with pytest.raises(maskfuse.MaskfuseError, match="is a folder; name a file"):
        maskfuse.fuse("a.onnx", check=False).save("out/")


def test_save_never_replaces_the_source(here, monkeypatch):
    result = maskfuse.fuse("a.onnx", check=False)
    before = contents(here)
    monkeypatch.chdir(here.parent)
    with pytest.raises(maskfuse.MaskfuseError, match="is an input"):
        result.save(here / "a.onnx")
    assert contents(here) == before


def test_documents_print_as_their_commands_do(cli):
    result = maskfuse.fuse("a.onnx")
    assert cli("convert", "a.onnx").out == f"{result.report}\nwrote a.fused.onnx\n"
    assert cli("inspect", "a.onnx").out == f"{maskfuse.inspect('a.onnx')}\n"
    assert cli("check", "a.onnx", "a.fused.onnx").out == f"{maskfuse.check('a.onnx', result.model)}\n"
    assert str(maskfuse.bench("a.onnx", result.model, batches=[1], seconds=0)).startswith("batch  steps")
    for shown_in_a_notebook in (result, result.report):
        assert shown_in_a_notebook._repr_mimebundle_(include=None, exclude=None) == {"text/plain": str(result.report)}


def test_a_good_model_with_nothing_to_rewrite_is_ok():
    report = maskfuse.fuse(maskfuse.fuse(build(), check=False).model).report
    assert report.ok and report.objection is None and not report.confirmed


def test_the_report_lists_the_inputs_and_outputs_that_have_changed():
    source = build(cell="gru", masking=None, outputs=("hidden",))
    assert maskfuse.fuse(source, check=False).report.interface == ()
    pinned = maskfuse.fuse(source, check=False, fix={"x": [-1, 5, 3]}).report
    assert "changed input x: float32 [?, ?, 3] -> float32 [?, 5, 3]" in str(pinned).splitlines()
    streamed = maskfuse.fuse(source, check=False, stream=True).report
    (state,) = streamed.states
    added = [(change.role, change.name) for change in streamed.interface if change.before is None]
    assert added == [("input", state), ("output", f"{state}_out")]
    assert f"added input {state}: float32 [?, 4]" in str(streamed).splitlines()
