"""Opens .keras files, .h5 files and SavedModel folders, and refuses Python code stored in a model."""

from __future__ import annotations

import dataclasses
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskfuse.errors import MaskfuseError
from maskfuse.keras import frameworks
from maskfuse.keras.trace import Traced, trace_model, trace_saved_model


def require_saved(path: Path, expose_states: bool) -> None:
    """The checks that need no TensorFlow, which takes seconds to import."""
    if not path.exists():
        raise MaskfuseError(f"{path} does not exist")
    if path.is_dir() and not any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
        raise MaskfuseError(f"{path} is a folder, but not a SavedModel: it has no saved_model.pb")
    if path.is_dir() and expose_states:
        raise MaskfuseError("a SavedModel does not say which variables are states: --expose-states needs a .keras file")


def trace_saved(path: Path, expose_states: bool) -> Traced:
    tf = frameworks.tensorflow()
    # An absolute path, so that TensorFlow and Keras cannot take the name for a URL.
    location = str(path.absolute())
    if path.is_dir():
        with frameworks.failing_as(f"cannot load the SavedModel {path}"), tf.device("/cpu:0"):
            return trace_saved_model(path.resolve().name, tf.saved_model.load(location))

    with frameworks.failing_as(f"cannot read {path}"):
        written_by = _vet(path)
    keras = frameworks.keras_for(written_by)
    installed = frameworks.major_version(keras)
    mismatch = _mismatch(written_by) if written_by not in (None, installed) else None
    with frameworks.failing_as(f"cannot load {path}" + (f" ({mismatch})" if mismatch else "")), tf.device("/cpu:0"):
        model = keras.models.load_model(location, compile=False, safe_mode=True)
    traced = trace_model(model, None, expose_states)
    if mismatch:
        warning = f"Keras {installed} loaded the model and may compute it differently ({mismatch})"
        return dataclasses.replace(traced, warnings=(*traced.warnings, warning))
    return traced


def _mismatch(written_by: int | None) -> str:
    remedy = "install tf-keras" if written_by == 2 else "use TensorFlow 2.16 or later"
    return f"Keras {written_by} wrote it: {remedy}"


def _vet(path: Path) -> int | None:
    """Refuse stored code, and return the major version of the Keras that wrote the file.

    Keras goes by the content as well as the suffix, and one file can be both a zip archive and HDF5.
    """
    import h5py

    versions = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if not {"config.json", "metadata.json"} <= set(archive.namelist()):
                raise MaskfuseError(f"{path} is a zip archive, but not a Keras model: it has no config.json")
            _refuse_code(path, json.loads(archive.read("config.json")), any_lambda_layer=False)
            versions.append(json.loads(archive.read("metadata.json")).get("keras_version", ""))
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if "model_config" in file.attrs:
                # Keras 2 ignores safe mode for this format, and its Lambda can also name any Python function.
                _refuse_code(path, json.loads(file.attrs["model_config"]), any_lambda_layer=True)
                versions.append(file.attrs.get("keras_version", ""))
            elif not versions:
                raise MaskfuseError(f"{path} holds no model, only weights: save it with model.save")
    if not versions:
        raise MaskfuseError(f"{path} is not a Keras model: it is neither a .keras archive nor an HDF5 file")
    version = versions[0].decode() if isinstance(versions[0], bytes) else str(versions[0])
    return int(version[0]) if version[:2] in ("2.", "3.") else None


def _refuse_code(path: Path, config: Any, any_lambda_layer: bool) -> None:
    for key, value in _entries(config):
        is_bytecode = (key == "class_name" and value == "__lambda__") or (key.endswith("_type") and value == "lambda")
        if is_bytecode or (any_lambda_layer and key == "class_name" and value.rpartition(">")[2] == "Lambda"):
            raise MaskfuseError(
                f"{path} holds Python code (a Lambda layer), which maskfuse does not run: if you trust the file, "
                "load it yourself and call maskfuse.from_keras"
            )


def _entries(config: Any) -> Iterator[tuple[str, str]]:
    """Every key with a string value, at any depth."""
    if isinstance(config, dict):
        yield from ((key, value) for key, value in config.items() if isinstance(value, str))
        config = list(config.values())
    if isinstance(config, list):
        for part in config:
            yield from _entries(part)
