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
from parity.test_verdicts import sum_of_mask, swapped_gates  # noqa: F401
from support import EXAMPLE, ROOT, assert_close, first, fuse_all, ops, run, stored

import maskfuse
from maskfuse.cli import main
from maskfuse.files import save
from maskfuse.files.load import load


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


def test_failed_parity_writes_nothing(error, swapped_gates):  # noqa: F811
    assert "parity failed" in error("convert", "a.onnx", status=1)


def test_strict(cli, error):
    kept = ROOT / "models" / "keras3" / "keep_swish.onnx"
    assert "1 of 1 layers were kept" in error("convert", kept, "-o", "out.onnx", "--strict", status=3)
    assert "activation swish has no native form; --target cpu" in cli("convert", kept, "-o", "out.onnx").out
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


def test_external_data_with_offsets_and_no_lengths(cli):
    with_external_data()
    model = onnx.load("a.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        del tensor.external_data[2:]
        assert [entry.key for entry in tensor.external_data] in ([], ["location", "offset"])
    Path("a.onnx").write_bytes(model.SerializeToString())
    cli("convert", "a.onnx", "--no-check")
    assert_works("a.fused.onnx")


@pytest.mark.parametrize(
    ("kind", "size"), [("INT4", 2), ("BOOL", 3), ("BFLOAT16", 6), ("FLOAT8E5M2", 3), ("DOUBLE", 24)]
)
def test_the_length_of_external_data_follows_from_its_type(here, kind, size):
    model = onnx.load("a.onnx")
    kind = getattr(onnx.TensorProto, kind)
    tensor = model.graph.initializer.add(name="t", dims=[3], data_type=kind, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="t.bin")
    Path("t.bin").write_bytes(bytes(range(99)))
    Path("a.onnx").write_bytes(model.SerializeToString())
    assert load("a.onnx").model.graph.initializer[-1].raw_data == bytes(range(size))


def as_links(model_target, data_target):
    """Moves a model and its data to these places, and links to them from a snapshot folder."""
    with_external_data()
    snapshot = Path("cache/repository/snapshots/1")
    snapshot.mkdir(parents=True)
    for name, target in (("a.onnx", Path(model_target)), ("weights.bin", Path(data_target))):
        target.parent.mkdir(parents=True, exist_ok=True)
        Path(name).rename(target)
        if target.parent != snapshot:
            (snapshot / name).symlink_to(os.path.relpath(target, snapshot))
    return snapshot / "a.onnx"


@pytest.mark.parametrize("shared_store", [False, True])
def test_links_into_a_download_cache(cli, shared_store):
    data = Path("cache/repository/blobs", "b" * 64)
    model = as_links(data.with_name("a" * 40), data)
    if shared_store:
        Path("cache/blobs/cc").mkdir(parents=True)
        data.symlink_to(data.rename(Path("cache/blobs/cc", "c" * 64)).resolve())
    cli("convert", model, "-o", "out.onnx", "--no-check")
    assert_works("out.onnx")


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("home/unpacked.onnx", "home/.netrc"),
        ("cache/repository/blobs/a", "home/.netrc"),
        ("cache/repository/blobs/a", "cache/private/blobs/" + "b" * 64),
        ("cache/repository/snapshots/1/a.onnx", "cache/repository/blobs/" + "b" * 64),
    ],
)
def test_links_that_lead_anywhere_else(error, model, data):
    assert "outside the model's folder, and is not read: if that" in error("convert", as_links(model, data))


def test_a_cache_is_no_way_out_of_the_folder(error):
    path = as_links("cache/repository/blobs/a", "cache/repository/blobs/b")
    blob = Path("cache/repository/blobs/b")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data[:1]:
            entry.value = "../../blobs/b"
    blob.with_name("c").write_bytes(model.SerializeToString())
    path.with_name("c.onnx").symlink_to("../../blobs/c")
    assert "outside the model's folder" in error("convert", path.with_name("c.onnx"))
    blob.symlink_to(blob.rename("private").resolve())
    assert "outside the model's folder" in error("convert", path)


def test_several_models_go_on_past_a_bad_one(cli):
    Path("bad.onnx").write_text("hello")
    shutil.copy("a.onnx", "b.onnx")
    printed = cli("convert", "a.onnx", "bad.onnx", "b.onnx", "-o", "build/models/", status=2)
    assert printed.out.splitlines()[-4:] == [
        "ok      a.onnx -> build/models/a.fused.onnx (1 fused, 0 kept)",
        "failed  bad.onnx: bad.onnx is not an ONNX model: it seems to be a text file",
        "ok      b.onnx -> build/models/b.fused.onnx (1 fused, 0 kept)",
        "2 of 3 models written",
    ]
    assert "maskfuse: error: bad.onnx: " in printed.err
    assert_works("build/models/b.fused.onnx")


def test_several_models_give_one_json_document_and_the_highest_exit_code(cli):
    kept = shutil.copy(ROOT / "models" / "keras3" / "keep_swish.onnx", "kept.onnx")
    options = ["--json", "--strict", "--no-check"]
    document = json.loads(cli("convert", kept, "missing.onnx", "a.onnx", *options, status=3).out)
    assert (document["format_version"], document["kind"], document["exit_code"]) == (1, "batch", 3)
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
    assert "other/a.onnx: its output out/a.fused.onnx is also that of a.onnx" in printed.err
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


def test_with_several_models_a_name_applies_to_those_that_have_it(cli):
    onnx.save(build(), "b.onnx")
    cli("convert", "a.onnx", "b.onnx", "--fix", "tokens:1,5", "--fix", "x:1,6,3", "--no-check")
    steps = [onnx.load(f"{name}.fused.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_value for name in "ab"]
    assert steps == [5, 6]
    assert "none of the models has" in cli("convert", "a.onnx", "b.onnx", "--fix", "y:1", "--no-check", status=2).err


def test_strict_fails_a_check_that_could_not_run(error):
    cudnn = ROOT / "models" / "keras3" / "cudnn_lstm.onnx"
    message = error("convert", cudnn, "--traced-on", "nvidia", "--strict", "-o", "out.onnx", status=3)
    assert "not confirmed" in message and "cuDNN" in message
