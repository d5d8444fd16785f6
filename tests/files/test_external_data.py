"""Weights in a file beside the model: which are read, and where they are written."""

import os
from pathlib import Path

import onnx
import pytest
from support import assert_works, contents, needs_links, with_external_data

from maskfuse.files import save
from maskfuse.files.load import load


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


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
@needs_links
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
@needs_links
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
@needs_links
def test_links_that_lead_anywhere_else(error, model, data):
    assert "outside the model's folder, and is not read: if that" in error("convert", as_links(model, data))


@needs_links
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
