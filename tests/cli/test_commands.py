"""The command line: what it prints, what it exits with, and what it does to files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from graphs import build
from samples import sum_of_mask
from support import EXAMPLE, ROOT, assert_works, contents, first, fuse_all, ops

import maskfuse


@pytest.mark.fresh_runtime
def test_convert(cli):
    lines = cli("convert", "a.onnx").out.splitlines()
    assert_works("a.fused.onnx")
    assert lines[0] == "fused   functional/lstm: LSTM 4 -> 3 forward"
    assert "mask tokens != 0" in lines[1] and "parity passed, largest difference" in lines[3]
    assert lines[4] == f"nodes: {len(ops(onnx.load('a.onnx')))} -> {len(ops(onnx.load('a.fused.onnx')))}"
    assert max(map(len, lines)) <= 80
    assert lines[-1] == "wrote a.fused.onnx"


@pytest.mark.thorough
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
    promised = json.loads(Path(__file__).parents[1].joinpath("format_1_keys.json").read_text())
    for command, status in [
        ("convert a.onnx", 0),
        ("inspect a.onnx", 0),
        ("check loop.onnx wrong.onnx", 1),
        ("bench a.onnx a.fused.onnx --batch 1 --seconds 0", 0),
    ]:
        document = json.loads(cli(*command.split(), "--json", status=status).out)
        assert (document["format_version"], document["kind"]) == (1, command.split()[0])
        assert keys_of(document) >= set(promised[document["kind"]].split())


def test_failed_parity_writes_nothing(error, swapped_gates):
    assert "parity failed" in error("convert", "a.onnx", status=1)


def test_strict(cli, error):
    kept = ROOT / "models" / "keras3" / "keep_swish.onnx"
    assert "1 of 1 layers were kept" in error("convert", kept, "-o", "out.onnx", "--strict", status=3)
    assert "activation swish has no native form; --target cpu" in cli("convert", kept, "-o", "out.onnx").out
    cli("convert", "a.onnx", "--strict")


@pytest.mark.fresh_runtime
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
        ("convert a.onnx b.onnx -o c.onnx", "-o names a folder here"),
        ("convert a.onnx b.onnx --atol -1", "atol must be zero or a positive number"),
        ("convert a.onnx --import json", "--import is for Keras models"),
        ("check a.onnx a.onnx --import json", "--import is for Keras models"),
        ("convert a.keras --import no_such_module", "cannot import no_such_module: ModuleNotFoundError"),
        ("check a.keras a.onnx --import missing.py", "there is no such Python file"),
        ("bench a.onnx a.onnx --batch 0", "must be at least 1"),
    ],
)
def test_bad_usage(error, arguments, message):
    assert message in error(*arguments.split())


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


def test_a_folder_as_the_output_of_one_model(cli, here):
    (here / "old").mkdir()
    for folder in ("old", "new/"):
        cli("convert", "a.onnx", "-o", folder, "--no-check")
        assert_works(here / folder / "a.fused.onnx")


def test_fixing_the_steps_alone(cli):
    cli("convert", "a.onnx", "--fix", "tokens:-1,50", "--strict")
    dims = onnx.load("a.fused.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims] == [0, 50]


@pytest.mark.parametrize("has_names", [True, False])
def test_sizes_that_contradict_each_other(error, has_names):
    source = build()
    for dim in () if has_names else source.graph.input[1].type.tensor_type.shape.dim:
        dim.Clear()
    onnx.save(source, "b.onnx")
    assert "contradict each other" in error("convert", "b.onnx", "--fix", "x:2,9,3", "--fix", "mask:2,4")


def test_strict_fails_a_check_that_could_not_run(error):
    cudnn = ROOT / "models" / "keras3" / "cudnn_lstm.onnx"
    message = error("convert", cudnn, "--traced-on", "nvidia", "--strict", "-o", "out.onnx", status=3)
    assert "not confirmed" in message and "cuDNN" in message
