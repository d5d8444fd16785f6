"""`maskfuse convert` on .keras files, .h5 files and SavedModel folders."""

import json
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from ..support import (
    IS_KERAS_3,
    assert_close,
    assert_native,
    definitions,
    keras,
    keras_outputs,
    opset_of,
    reference,
    run,
    save_folder,
    tf,
)


def test_a_fresh_process_prints_only_the_report(tmp_path):
    model, feeds = reference("lstm_embedding")
    model.save(tmp_path / "model.keras")
    command = [sys.executable, "-m", "maskfuse", "convert", "model.keras", "--json", "--opset", "13"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0
    progress = ("exporting with tf2onnx", "checking ", "comparing with Keras")
    assert [line for line in done.stderr.splitlines() if not line.startswith(progress)] == []
    report = json.loads(done.stdout)
    assert (report["confirmed"], report["keras"]["status"]) == (True, "passed")
    fused = onnx.load(tmp_path / "model.fused.onnx")
    assert opset_of(fused) == 13
    assert_close(run(fused, feeds), keras_outputs(model, feeds))


def test_an_h5_file_is_loaded_by_the_keras_that_wrote_it(tmp_path, convert):
    writer = __import__("tf_keras") if find_spec("tf_keras") else keras
    model, feeds = reference("lstm_hard_sigmoid", writer)  # Keras 2 and 3 mean different functions by that name
    model.save(tmp_path / "model.h5")
    fused, report = convert(tmp_path / "model.h5")
    assert_native(fused)
    assert (report["keras"]["status"], report["warnings"]) == ("passed", [])
    assert_close(run(fused, feeds), keras_outputs(model, feeds))


def test_a_saved_model(tmp_path, convert):
    model, feeds = reference("report3_explicit_mask")
    save_folder(model, tmp_path / "saved")
    fused, report = convert(tmp_path / "saved")
    assert_native(fused)
    assert (report["confirmed"], report["keras"]["status"], report["warnings"]) == (True, "passed", [])
    assert_close(run(fused, feeds), keras_outputs(model, feeds))


def test_a_saved_model_from_a_machine_with_a_gpu(tmp_path, convert, monkeypatch, request):
    model, feeds = reference("cudnn_gru")
    wanted = keras_outputs(model, feeds)
    request.getfixturevalue("gpu_host")
    save_folder(model, tmp_path / "saved")
    monkeypatch.undo()
    fused, report = convert(tmp_path / "saved")
    assert_native(fused)
    assert_close(run(fused, feeds), wanted)
    # Without a GPU, nothing can run Keras 3's cuDNN node to compare with.
    assert report["keras"]["status"] == ("not_run" if IS_KERAS_3 else "passed")


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_stored_python_code_is_refused_and_not_run(suffix, tmp_path, refusal):
    witness = tmp_path / "ran"
    x = keras.Input((None, definitions.FEATURES))
    layer = keras.layers.Lambda(lambda value, path: open(path, "w").close() or value)  # noqa: PTH123
    layer.arguments = {"path": str(witness)}
    keras.Model(x, layer(x)).save(tmp_path / f"model{suffix}")
    witness.unlink()
    assert "holds Python code (a Lambda layer)" in refusal(tmp_path / f"model{suffix}")
    assert not witness.exists()


def test_a_custom_layer_is_named(tmp_path, refusal):
    reference("keep_extra_term")[0].save(tmp_path / "model.keras")
    message = refusal(tmp_path / "model.keras")
    assert "cannot load" in message
    assert "LeakyCell: pass the code that defines it as --import" in message


@pytest.fixture
def unzipped(tmp_path):
    """What zipped=False writes, with a vocabulary among its assets."""
    lookup, word = keras.layers.StringLookup(), keras.Input((1,), dtype="string", name="word")
    lookup.adapt(["a", "b"])
    model = keras.Model(word, keras.layers.Embedding(3, 2)(lookup(word)))
    feeds = {"word": np.array([["a"], ["b"], ["?"]], dtype=object)}
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        archive.extractall(tmp_path / "folder")
    return tmp_path / "folder", feeds, keras_outputs(model, feeds)


def test_a_keras_folder_of_links_into_a_download_cache(unzipped, tmp_path, convert):
    folder, feeds, wanted = unzipped
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(index)))
    assert_close(run(convert(folder, "--no-check")[0], feeds), wanted)


def test_a_link_in_a_keras_folder_brings_no_other_file_into_the_output(unzipped, tmp_path, refusal):
    folder = unzipped[0]
    [vocabulary] = folder.rglob("vocabulary.txt")
    vocabulary.symlink_to(vocabulary.rename(tmp_path / "private.txt"))
    assert "private.txt, outside the model's folder" in refusal(folder)
    assert "is an input" in refusal(folder, "-o", str(folder / "model.weights.h5"))


def test_files_that_are_no_models(tmp_path, refusal):
    assert "does not exist" in refusal(tmp_path / "missing.keras")
    (tmp_path / "text.keras").write_text("hello")
    assert "neither a .keras archive nor an HDF5 file" in refusal(tmp_path / "text.keras")
    with zipfile.ZipFile(tmp_path / "other.keras", "w") as archive:
        archive.writestr("readme", "hello")
    assert "a zip archive, but not a Keras model" in refusal(tmp_path / "other.keras")
    reference("rnn_masked")[0].save_weights(str(tmp_path / "only.weights.h5"))
    assert "holds no model, only weights" in refusal(tmp_path / "only.weights.h5")


def test_folders_that_are_no_models(tmp_path, refusal):
    (tmp_path / "folder").mkdir()
    assert "it has no saved_model.pb" in refusal(tmp_path / "folder")
    (tmp_path / "folder" / "saved_model.pb").write_bytes(b"\xff broken")
    assert "cannot load the SavedModel" in refusal(tmp_path / "folder")
    tf.saved_model.save(tf.Module(), str(tmp_path / "empty"))
    assert "needs a signature named serving_default, or only one, but it has none" in refusal(tmp_path / "empty")
