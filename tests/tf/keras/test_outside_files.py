"""A saved model may name other files. Only those in its own folder are read."""

import json
import zipfile

import numpy as np
import pytest

import maskfuse
from maskfuse.cli import main

from ..support import assert_close, keras, keras_outputs, run, tf

h5py = pytest.importorskip("h5py")

WORDS = {"word": np.array([["apple"], ["pear"], ["?"]], dtype=object)}
OUTSIDE = "outside the model's folder"


@pytest.fixture
def folder(tmp_path):
    """The model's folder. A file beside it, `outside.txt`, has two words."""
    (tmp_path / "outside.txt").write_text("apple\npear\n")
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def with_vocabulary(framework, path):
    word = framework.Input((1,), dtype="string", name="word")
    ids = framework.layers.StringLookup(vocabulary=str(path))(word)
    return framework.Model(word, framework.layers.Embedding(3, 2)(ids))


def edit_archive(path, name, edit):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = edit(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("way", ["absolute", "relative", "link"])
def test_a_vocabulary_outside_the_folder_is_refused(way, suffix, folder, keras_2, refusal, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "link.txt").symlink_to("../outside.txt")
    location = {"absolute": folder.parent / "outside.txt", "relative": "../outside.txt", "link": "link.txt"}[way]
    with_vocabulary(keras_2, location).save(folder / f"model{suffix}")
    assert OUTSIDE in refusal(folder / f"model{suffix}")


def test_a_vocabulary_is_looked_for_beside_the_model(folder, keras_2, convert, refusal, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = with_vocabulary(keras_2, "outside.txt")
    model.save(folder / "model.keras")
    assert "is missing" in refusal(folder / "model.keras")
    (folder.parent / "outside.txt").rename(folder / "outside.txt")
    assert_close(run(convert(folder / "model.keras", "--no-check")[0], WORDS), keras_outputs(model, WORDS))


def test_every_command_holds_to_it(folder, keras_2, convert, capfd):
    (folder / "inside.txt").write_text("apple\npear\n")
    with_vocabulary(keras_2, folder / "inside.txt").save(folder / "good.keras")
    convert(folder / "good.keras", "--no-check")
    bad = str(folder / "bad.keras")
    with_vocabulary(keras_2, folder.parent / "outside.txt").save(bad)
    for command in (["inspect", bad], ["bench", bad], ["check", bad, str(folder.parent / "out.onnx")]):
        assert main(command) == 2
        assert OUTSIDE in capfd.readouterr().err
    with pytest.raises(maskfuse.MaskfuseError, match=OUTSIDE):
        maskfuse.inspect(bad)


def move_kernel_out(weights, way, outside):
    with h5py.File(weights, "r+") as file:
        names = []
        file.visit(names.append)
        name = next(name for name in names if getattr(file[name], "shape", None) == (3, 2))
        kernel = file[name][...]
        del file[name]
        with h5py.File(outside, "w") as other:
            other["kernel"] = kernel
        if way == "external link":
            file[name] = h5py.ExternalLink(str(outside), "kernel")
        elif way == "external storage":
            file.create_dataset(name, kernel.shape, kernel.dtype, external=[(str(outside), 0, kernel.nbytes)])
        else:
            layout = h5py.VirtualLayout(kernel.shape, kernel.dtype)
            layout[...] = h5py.VirtualSource(str(outside), "kernel", kernel.shape)
            file.create_virtual_dataset(name, layout)


def dense_model(framework):
    x = framework.Input((3,), name="x")
    return framework.Model(x, framework.layers.Dense(2)(x))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("way", ["external link", "external storage", "virtual dataset"])
def test_hdf5_data_in_another_file_is_refused(way, suffix, folder, keras_2, refusal):
    path = folder / f"model{suffix}"
    dense_model(keras_2).save(path)
    outside = folder.parent / "outside.h5"

    def edited(weights):
        (folder / "weights.h5").write_bytes(weights)
        move_kernel_out(folder / "weights.h5", way, outside)
        return (folder / "weights.h5").read_bytes()

    if suffix == ".h5":
        move_kernel_out(path, way, outside)
    else:
        edit_archive(path, "model.weights.h5", edited)
    assert f"in another file, as HDF5's {way}" in refusal(path)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"class_name": "TFSMLayer", "config": {"filepath": "../other"}}, "loads a model from another path"),
        ({"class_name": "TFOpLambda", "config": {"function": "io.read_file"}}, "a layer that reads a file"),
    ],
)
def test_a_layer_that_opens_a_path_is_refused(layer, reason, folder, refusal):
    def with_layer(text):
        config = json.loads(text)
        config["config"]["layers"].append(layer)
        return json.dumps(config)

    dense_model(keras).save(folder / "model.keras")
    edit_archive(folder / "model.keras", "config.json", with_layer)
    assert reason in refusal(folder / "model.keras")


def save_table(folder, filename):
    """A SavedModel that looks words up in a text file. A path becomes an asset, and a tensor stays as it is."""
    index = tf.lookup.TextFileIndex
    module = tf.Module()
    initializer = tf.lookup.TextFileInitializer(filename, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    module.table = tf.lookup.StaticHashTable(initializer, -1)
    function = tf.function(lambda word: module.table.lookup(word))
    signature = function.get_concrete_function(tf.TensorSpec((None, 1), tf.string, name="word"))
    tf.saved_model.save(module, str(folder), signature)


def edit_graph(folder, edit):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    edit(saved.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def test_a_saved_model_reads_its_own_assets(folder, convert):
    save_table(folder, str(folder.parent / "outside.txt"))
    assert run(convert(folder, "--no-check")[0], WORDS)[0].ravel().tolist() == [0, 1, -1]


@pytest.mark.parametrize("way", ["absolute", "relative", "link"])
def test_an_asset_outside_the_folder_is_refused(way, folder, refusal):
    outside = folder.parent / "outside.txt"
    save_table(folder, str(outside))
    if way == "link":
        (folder / "assets" / "outside.txt").unlink()
        (folder / "assets" / "outside.txt").symlink_to(outside)
    else:
        name = str(outside) if way == "absolute" else "../../outside.txt"
        edit_graph(folder, lambda graph: setattr(graph.asset_file_def[0], "filename", name))
    assert OUTSIDE in refusal(folder)


def test_variables_outside_the_folder_are_refused(folder, refusal):
    save_table(folder, str(folder.parent / "outside.txt"))
    (folder / "variables").symlink_to((folder / "variables").rename(folder.parent / "variables"))
    assert OUTSIDE in refusal(folder)


def test_an_op_that_names_an_outside_file_is_refused(folder, refusal):
    function = tf.function(lambda word: tf.equal(word, tf.io.read_file(str(folder.parent / "outside.txt"))))
    signature = function.get_concrete_function(tf.TensorSpec((None, 1), tf.string, name="word"))
    tf.saved_model.save(tf.Module(), str(folder), signature)
    assert OUTSIDE in refusal(folder)


def test_a_saved_model_of_keras_brings_its_vocabulary_along(folder, keras_2, convert):
    model = with_vocabulary(keras_2, folder.parent / "outside.txt")
    model.save(str(folder))
    assert_close(run(convert(folder, "--no-check")[0], WORDS), keras_outputs(model, WORDS))
