"""The command line: what it prints, what it exits with, and what it does to files."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import build
from support import EXAMPLE, ROOT, assert_close, first, fuse_all, ops, run, stored
from test_parity import sum_of_mask, swapped_gates  # noqa: F401

import maskfuse
from maskfuse.cli import main
from maskfuse.files import save


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder that holds `a.onnx`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "a.onnx")
    return tmp_path


@pytest.fixture
def cli(capsys, here):
    def call(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def error(cli, here):
    """The message of a command that must fail with one line, and change no file."""

    def call(*arguments, status=2):
        before = contents(here)
        printed = cli(*arguments, status=status)
        assert contents(here) == before
        (line,) = [line for line in printed.err.splitlines() if not line.startswith("checking")]
        assert line.startswith("maskfuse: error: ")
        assert status != 2 or not printed.out
        return line

    return call


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_works(path):
    feeds, keras = stored(EXAMPLE)
    assert "Loop" not in ops(onnx.load(path))
    assert_close(run(Path(path), feeds), list(keras.values()))


def with_external_data(path="a.onnx", location="weights.bin"):
    model = onnx.load(EXAMPLE)
    table = first(model, "Gather").input[0]
    for tensor in model.graph.initializer:
        if tensor.name == table:  # padded, so that it is large enough to stay external
            rows = np.resize(onnx.numpy_helper.to_array(tensor), (999, tensor.dims[1]))
            tensor.CopyFrom(onnx.numpy_helper.from_array(rows, table))
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=100)


def test_convert(cli):
    lines = cli("convert", "a.onnx").out.splitlines()
    assert_works("a.fused.onnx")
    assert lines[0].startswith("fused   functional/lstm (loop, LSTM 4 -> 3, forward, mask tokens != 0")
    assert "parity passed, largest difference" in lines[0]
    assert lines[1] == f"nodes: {len(ops(onnx.load('a.onnx')))} -> {len(ops(onnx.load('a.fused.onnx')))}"
    assert lines[-1] == "wrote a.fused.onnx"


def test_the_module_runs_and_gives_the_same_bytes_in_any_process(here):
    def command(*arguments, seed="0"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.run(
            [sys.executable, "-m", "maskfuse", *arguments], capture_output=True, text=True, env=environment
        )

    assert command("--version").stdout == f"maskfuse {maskfuse.__version__}\n"
    onnx.save(build(directions=("forward", "backward"), given_state=True, layers=2, emit="zero"), "b.onnx")
    for seed in "12":
        assert json.loads(command("convert", "b.onnx", "-o", seed, "--json", seed=seed).stdout)["confirmed"]
    assert Path("1").read_bytes() == Path("2").read_bytes()


def keys_of(document, prefix=""):
    if isinstance(document, list):
        return {key for item in document for key in keys_of(item, prefix)}
    if isinstance(document, dict):
        return {key for name, item in document.items() for key in {prefix + name, *keys_of(item, f"{prefix}{name}.")}}
    return set()


def test_json_keeps_every_key_of_format_1(cli):
    source = build(vocabulary=5, emit="zero")
    onnx.save(source, "loop.onnx")
    onnx.save(sum_of_mask(fuse_all(source)), "wrong.onnx")
    promised = json.loads(Path(__file__).with_name("format_1_keys.json").read_text())
    for command, status in [
        ("convert a.onnx", 0),
        ("inspect a.onnx", 0),
        ("check loop.onnx wrong.onnx", 1),
        ("bench a.onnx a.fused.onnx --batch 1 --seconds 0", 0),
    ]:
        document = json.loads(cli(*command.split(), "--json", status=status).out)
        assert (document["format_version"], document["kind"]) == (1, command.split()[0])
        assert keys_of(document) >= set(promised[document["kind"]].split())


def test_failed_parity_writes_nothing(error, swapped_gates):  # noqa: F811
    assert "parity failed" in error("convert", "a.onnx", status=1)


def test_strict(cli, error):
    kept = ROOT / "models" / "keras3" / "keep_swish.onnx"
    assert "1 of 1 loops kept" in error("convert", kept, "-o", "out.onnx", "--strict", status=3)
    assert "activation swish has no native form [activation]" in cli("convert", kept, "-o", "out.onnx").out
    cli("convert", "a.onnx", "--strict")


def test_inspect_writes_and_runs_nothing(cli, here, monkeypatch):
    cli("convert", "a.onnx", "--no-check")
    monkeypatch.setattr(subprocess, "Popen", None)
    before = contents(here)
    assert cli("inspect", "a.onnx").out.startswith("fusable functional/lstm")
    (layer,) = json.loads(cli("inspect", "a.fused.onnx", "--json").out)["layers"]
    assert (layer["status"], layer["cell"], layer["input_size"], layer["hidden_size"]) == ("native", "LSTM", 4, 3)
    assert contents(here) == before


def test_check_saves_inputs_that_replay_the_failure(cli):
    source = build(vocabulary=5, emit="zero")
    onnx.save(source, "loop.onnx")
    onnx.save(sum_of_mask(fuse_all(source)), "wrong.onnx")
    printed = cli("check", "loop.onnx", "wrong.onnx", "--save-inputs", "bad.npz", status=1).out
    verdicts = {line.split()[0]: line.split()[-1] for line in printed.splitlines()}
    assert (verdicts["end"], verdicts["front"]) == ("ok", "FAIL")
    assert "pattern 'given'" in cli("check", "loop.onnx", "wrong.onnx", "--inputs", "bad.npz", status=1).out
    cli("check", "loop.onnx", "loop.onnx", "--inputs", "bad.npz")


def test_bench(cli):
    cli("convert", "a.onnx", "--no-check")
    arguments = ["bench", "a.onnx", "a.fused.onnx", "--batch", "1,3", "5", "--steps", "9", "--seconds", "0"]
    timings = json.loads(cli(*arguments, "--padding", "front", "--json").out)["timings"]
    assert [(timing["batch"], timing["steps"]) for timing in timings] == [(1, 9), (3, 9), (5, 9)]
    assert all(timing["speedup"] == timing["a_ms"] / timing["b_ms"] for timing in timings)
    assert "speed-up" in cli(*arguments, "--inputs", EXAMPLE.with_suffix(".inputs.npz")).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("convert", "required: MODEL"),
        ("convert a.onnx --target tpu", "invalid choice: 'tpu'"),
        ("convert a.onnx --atol -1", "atol must be zero or a positive number"),
        ("convert a.onnx --opset 15", "are for Keras models"),
        ("convert a.onnx --shape 2,3", "expected NAME:D,D"),
        ("convert a.onnx --shape tokens:2,x", "expected whole numbers"),
        ("convert a.onnx --shape other:2,3", "the model's inputs are ['tokens']"),
        ("convert a.onnx --shape tokens:2", "is [2], but the model takes [?, ?]"),
        ("convert a.onnx --shape tokens:0,3", "must be positive"),
        ("convert a.onnx --shape tokens:99999,99999", "the limit for generated inputs"),
        ("convert missing.onnx", "No such file"),
        ("convert a.onnx -o a.onnx", "is an input, which is never overwritten"),
        ("convert a.onnx -o nowhere/b.onnx", "the folder nowhere does not exist"),
        ("convert a.onnx -o new/", "expected the name of a file"),
        ("convert a.onnx -o .", "is a folder"),
        ("bench a.onnx a.onnx --batch 0", "must be at least 1"),
    ],
)
def test_bad_usage(error, arguments, message):
    assert message in error(*arguments.split())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (EXAMPLE.read_bytes()[:2000], "truncated or damaged"),
        (EXAMPLE.read_bytes()[:2], "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "a Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "an HTML page"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "a TFLite model"),
        (b"\x14\0\0\0ORTM" + bytes(40), "an ORT-format model"),
        (b"PK\3\4" + bytes(40), "a zip archive"),
        (b"hello", "a text file"),
        (bytes(range(200, 256)), "is not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else(error, data, message):
    Path("b.onnx").write_bytes(data)
    assert message in error("convert", "b.onnx")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"words": np.ones((2, 3), np.int32)}, "lack ['tokens'] and have unknown ['words']"),
        ({"tokens": np.ones((2, 3))}, "'tokens' is float64, but the model takes int32"),
        ({"tokens": np.ones(3, np.int32)}, "'tokens' has shape [3], but the model takes [?, ?]"),
        ({"tokens": np.array([Trap()])}, "pickled objects, which are never loaded"),
        (None, "is not an .npz file"),
    ],
)
def test_bad_inputs(error, arrays, message):
    np.savez("inputs.npz", **arrays) if arrays else Path("inputs.npz").write_bytes(pickle.dumps(Trap()))
    assert message in error("convert", "a.onnx", "--inputs", "inputs.npz")


def test_a_shape_for_a_name_with_a_colon(cli):
    model = build(masking=None)
    model.graph.input[0].name = model.graph.node[0].input[0] = "input:0"
    onnx.save(model, "b.onnx")
    assert json.loads(cli("convert", "b.onnx", "--shape", "input:0:2,5,3", "--json").out)["confirmed"]


def test_names_stay_text(cli):
    model = onnx.load("a.onnx")
    first(model, "Loop").name = "[bold]x[red]\x1b[2J\n:smile:\u202e"
    onnx.save(model, "a.onnx")
    assert r"[bold]x[red]\x1b[2J\n:smile:\u202e" in cli("convert", "a.onnx").out
    assert json.loads(cli("inspect", "a.onnx", "--json").out)["layers"][0]["name"] == first(model, "Loop").name


def test_external_data_goes_with_the_output_into_another_folder(cli, here):
    with_external_data()
    before, output = contents(here), Path("über die Straße", "模型 1.onnx")
    output.parent.mkdir()
    for _ in range(2):
        cli("convert", "a.onnx", "-o", output)
    assert sorted(path.name for path in output.parent.iterdir()) == [output.name, f"{output.name}.data"]
    assert contents(here).items() >= before.items()
    Path("weights.bin").unlink()
    assert_works(output)


def test_the_output_never_replaces_the_data_of_the_input(cli, error, here):
    with_external_data(location="b.onnx.data")
    assert "is an input" in error("convert", "a.onnx", "-o", "b.onnx.data")
    before = contents(here)
    cli("convert", "a.onnx", "-o", "b.onnx")
    assert contents(here).items() >= before.items()
    assert_works("b.onnx")


def test_a_replaced_output_keeps_its_permissions(cli):
    Path("a.fused.onnx").touch(0o600)
    cli("convert", "a.onnx", "--no-check")
    assert Path("a.fused.onnx").stat().st_mode & 0o777 == 0o600


def test_a_link_to_the_input_is_the_input(error):
    Path("link.onnx").symlink_to("a.onnx")
    assert "is an input" in error("convert", "a.onnx", "-o", "link.onnx")


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_read(error, here, route):
    with_external_data()
    Path("inner").mkdir()
    Path("inner/link.bin").symlink_to(here / "weights.bin")
    model = onnx.load("a.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data[:1]:
            entry.value = {"parent": "../weights.bin", "absolute": str(here / "weights.bin"), "link": "link.bin"}[route]
    Path("inner/b.onnx").write_bytes(model.SerializeToString())
    assert "outside the model's folder" in error("convert", "inner/b.onnx")


def test_external_data_that_is_cut_short_or_missing(error):
    with_external_data()
    Path("weights.bin").write_bytes(Path("weights.bin").read_bytes()[:-1])
    assert "is truncated" in error("convert", "a.onnx")
    Path("weights.bin").unlink()
    assert "is missing" in error("convert", "a.onnx")


def test_a_model_past_the_protobuf_limit_gets_a_data_file(cli, monkeypatch):
    with_external_data()
    onnx.save(onnx.load("a.onnx"), "whole.onnx")
    monkeypatch.setattr(save, "PROTOBUF_LIMIT", 5000)
    cli("convert", "whole.onnx")
    assert Path("whole.fused.onnx.data").exists()
    assert_works("whole.fused.onnx")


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
