"""A file gives the results of the Keras that saved it, whichever Keras loads it."""

import json
import warnings
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import maskfuse
from maskfuse.keras import frameworks
from maskfuse.keras.load import trace_saved

from ..support import IS_KERAS_3, assert_close, assert_native, definitions, keras, keras_outputs, run

h5py = pytest.importorskip("h5py")

RELEASES = sorted(Path(__file__).parents[1].joinpath("releases").glob("*.zip"))
DROPS_MASKS = not keras.layers.GRU(1).supports_masking
TOKENS = definitions.tokens()
needs_keras_3 = pytest.mark.skipif(not IS_KERAS_3, reason="needs Keras 3")


def unpacked(release, folder):
    """The inputs, and the outputs of that release."""
    with zipfile.ZipFile(release) as archive:
        archive.extractall(folder)
    arrays = dict(np.load(folder / "outputs.npz"))
    return {"tokens": arrays.pop("tokens")}, arrays


def edit_archive(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def say_saved_by(path, version):
    edit_archive(path, lambda members: members.update({"metadata.json": json.dumps({"keras_version": version})}))


def stack(keras=keras, top=None):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32", name="tokens"),
            layers.Embedding(definitions.VOCABULARY, 4, mask_zero=True),
            layers.LSTM(3, return_sequences=True, name="first"),
            top or layers.GRU(3),
        ]
    )


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_files_of_real_releases(release, suffix, tmp_path, request):
    feeds, wanted = unpacked(release, tmp_path)
    path = tmp_path / f"model{suffix}"
    if release.stem.startswith("2."):
        request.getfixturevalue("keras_2")
    elif not IS_KERAS_3:
        with pytest.raises(maskfuse.MaskfuseError, match=r"has Keras 2: use TensorFlow 2\.16 or later"):
            trace_saved(path, False)
        return
    before = path.read_bytes()
    traced = trace_saved(path, False)
    assert (traced.outputs, traced.warnings) == (list(wanted), ())
    for eagerly in (True, False):
        assert_close(traced.run(feeds, eagerly), wanted.values())
    assert path.read_bytes() == before
    assert keras.layers.GRU(1).supports_masking != DROPS_MASKS  # Keras is left as it was


@needs_keras_3
def test_a_stack_from_an_earlier_keras_keeps_its_mask(tmp_path, convert):
    model = stack()
    model.save(tmp_path / "model.keras")
    say_saved_by(tmp_path / "model.keras", "3.0.0")
    fused, report = convert(tmp_path / "model.keras")
    assert_native(fused)
    assert (report["keras"]["status"], report["warnings"]) == ("passed", [])
    model.get_layer("first").supports_masking = True
    assert_close(run(fused, TOKENS), keras_outputs(model, TOKENS))


@pytest.mark.skipif(not DROPS_MASKS, reason="needs Keras 3.16")
def test_keras_3_16_loses_the_mask_and_so_does_the_result_with_a_warning(tmp_path):
    model = stack()
    with pytest.warns(UserWarning, match="Keras 3.16 does not pass the mask on from first"):
        result = maskfuse.from_keras(model, check=False)
    assert_close(run(result.model, TOKENS), keras_outputs(model, TOKENS))
    assert not model.get_layer("first").supports_masking

    model.save(tmp_path / "model.keras")
    traced = trace_saved(tmp_path / "model.keras", False)
    assert traced.warnings[0] in result.report.warnings
    assert_close(traced.run(TOKENS, False), keras_outputs(model, TOKENS))


def test_a_mask_that_nothing_would_use_is_not_missed(tmp_path):
    stack(top=keras.layers.TimeDistributed(keras.layers.Dense(2))).save(tmp_path / "model.keras")
    assert trace_saved(tmp_path / "model.keras", False).warnings == ()


@needs_keras_3
def test_a_file_from_a_later_keras_or_from_no_known_keras_is_refused(tmp_path, refusal):
    stack().save(tmp_path / "model.keras")
    say_saved_by(tmp_path / "model.keras", "3.99.0")
    assert "may compute other results from it: run pip install keras==3.99.0" in refusal(tmp_path / "model.keras")
    say_saved_by(tmp_path / "model.keras", "")
    assert "does not say which Keras saved it" in refusal(tmp_path / "model.keras")


@needs_keras_3
def test_an_older_keras_takes_a_file_only_if_it_can_follow_each_change(tmp_path, monkeypatch):
    x = keras.Input((4, 2))
    for name, model in {"plain": stack(), "attention": keras.Model(x, keras.layers.Attention()([x, x]))}.items():
        model.save(tmp_path / f"{name}.keras")
        say_saved_by(tmp_path / f"{name}.keras", "3.16.0")
    monkeypatch.setattr("keras.__version__", "3.15.0")
    trace_saved(tmp_path / "plain.keras", False)
    with pytest.raises(maskfuse.MaskfuseError, match=r"the older Keras 3\.15\.0 may compute other results"):
        trace_saved(tmp_path / "attention.keras", False)
    monkeypatch.setattr("keras.__version__", "3.10.0")
    with pytest.raises(maskfuse.MaskfuseError, match=r"the older Keras 3\.10\.0 may compute other results"):
        trace_saved(tmp_path / "plain.keras", False)


@needs_keras_3
def test_an_input_keeps_its_type_though_an_early_keras_retypes_it(tmp_path):
    x = keras.Input((2,), dtype="float64")
    keras.Model(x, keras.layers.Dense(2)(x)).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        file.attrs["keras_version"] = "3.3.3"
    assert trace_saved(tmp_path / "model.h5", False).function.inputs[0].dtype.name == "float64"


def test_an_archive_that_hdf5_takes_for_its_own(tmp_path):
    model, path = stack(), tmp_path / "model.keras"
    model.save(path)

    def with_padding(size):
        def edit(members):
            others = {name: members.pop(name) for name in list(members) if name != "padding"}
            members.update({"padding": bytes(size), "model.weights.h5": None} | others)

        edit_archive(path, edit)

    with_padding(0)
    with_padding(512 - path.read_bytes().index(b"\x89HDF"))
    assert h5py.is_hdf5(path)
    assert_close(trace_saved(path, False).run(TOKENS, False), keras_outputs(model, TOKENS))


@needs_keras_3
def test_keras_3_does_not_try_a_file_from_keras_2(tmp_path, refusal, monkeypatch):
    unpacked(RELEASES[0], tmp_path)
    monkeypatch.setattr(frameworks, "find_spec", lambda name: name != "tf_keras" and find_spec(name))
    assert 'only tf-keras loads such files: run pip install "tf-keras==2.' in refusal(tmp_path / "model.h5")


def test_a_file_from_before_reset_after_and_zeroed_padding(tmp_path, keras_2):
    model = stack(
        keras_2, keras_2.layers.Bidirectional(keras_2.layers.GRU(3, reset_after=False, return_sequences=True))
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        later = ("reset_after", "time_major", "zero_output_for_mask")
        config = json.loads(
            file.attrs["model_config"], object_hook=lambda record: {k: v for k, v in record.items() if k not in later}
        )
        file.attrs.update(model_config=json.dumps(config), keras_version=np.bytes_("2.0.8"))
    for half in (model.layers[-1].forward_layer, model.layers[-1].backward_layer):
        half.zero_output_for_mask = False
    old_name = (tmp_path / "model.h5").rename(tmp_path / "model.keras")  # which then meant HDF5 too
    assert_close(trace_saved(old_name, False).run(TOKENS, False), keras_outputs(model, TOKENS))


def test_an_archive_that_was_saved_on_windows(tmp_path, keras_2):
    feeds, wanted = unpacked(RELEASES[0], tmp_path)

    def with_backslashes(members):
        (tmp_path / "weights.h5").write_bytes(members["model.weights.h5"])
        with h5py.File(tmp_path / "weights.h5") as old, h5py.File(tmp_path / "windows.h5", "w") as new:
            paths = []
            old.visit(paths.append)
            for path in (path for path in paths if path.endswith("vars")):
                old.copy(path, new, path.replace("/", "\\").replace("\\vars", "/vars"))
        members["model.weights.h5"] = (tmp_path / "windows.h5").read_bytes()

    edit_archive(tmp_path / "model.keras", with_backslashes)
    assert_close(trace_saved(tmp_path / "model.keras", False).run(feeds, False), wanted.values())
