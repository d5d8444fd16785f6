"""Opens Keras files and folders and SavedModels, and refuses Python code stored in a model."""

from __future__ import annotations

import dataclasses
import re
import tempfile
from pathlib import Path
from typing import Any

from maskfuse import advice
from maskfuse.errors import BadFileError, MaskfuseError, UsageError
from maskfuse.keras import casts, custom, frameworks, outside_files, releases, repairs, rms_scaling, text
from maskfuse.keras.signature import declared_inputs
from maskfuse.keras.stored import CONFIG, Stored, copy_weights, entries, files_in, put_together, read
from maskfuse.keras.trace import Arrays, Traced, trace_model, trace_saved_model

SUFFIXES = (".keras", ".h5", ".hdf5")

# The ways in which the loaders of Keras 2 and 3 say that they do not know a name.
_UNKNOWN = re.compile(
    r"(?:Could not locate \w+|Unknown [\w ]+:|Cannot deserialize object of type|function identifier:"
    r"|Unknown activation function(?= '\w)|The RNN was passed: cell"
    r"|Could not deserialize \w+(?= '[^']*' because its parent module))[ =]['`]?([\w>.]*\w)"
)


def is_saved(path: Path) -> bool:
    """Whether this is for TensorFlow to open, and not an ONNX file."""
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def files_of(path: Path) -> list[Path]:
    """The files that make up a saved model."""
    return [path, *files_in(path), *path.glob("*.pb"), *path.glob("*.pbtxt"), *path.glob("variables/*")]


def is_saved_model(path: Path) -> bool:
    return any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt"))


def require_saved(path: Path, expose_states: bool | None) -> None:
    """The checks that need no TensorFlow, which takes seconds to import."""
    if not path.exists():
        raise BadFileError(f"{path} does not exist")
    if path.is_dir() and not (is_saved_model(path) or (path / CONFIG).is_file()):
        raise BadFileError(f"{path} is a folder, but not a model: it has no saved_model.pb, and no Keras {CONFIG}")
    if is_saved_model(path) and expose_states:
        remedy = advice.unless_given("stream", "try --stream", instead="leave it out")
        raise UsageError(
            f"a SavedModel does not say which variables are states: --expose-states needs a .keras file; {remedy}"
        )


def trace_saved(path: Path, expose_states: bool | None, stream: bool = False) -> Traced:
    """Loads and traces a SavedModel or a Keras file. A Keras file is masked as by the release that saved it."""
    tf = frameworks.tensorflow()
    if is_saved_model(path):
        with frameworks.failing_as(f"cannot load the SavedModel {path}"), tf.device("/cpu:0"):
            outside_files.require_none_in_saved_model(path)
            # An absolute path, so that TensorFlow cannot take the name for a URL.
            loaded = tf.saved_model.load(str(path.absolute()))
            return trace_saved_model(path.resolve().name, loaded, expose_states, stream)

    with frameworks.failing_as(f"cannot read {path}"):
        stored = read(path)
    _refuse_code(stored)
    outside_files.require_none_in_config(stored)
    major_version = max(stored.release[0], 2)  # the files of Keras 1 go to Keras 2
    keras = frameworks.keras_for(major_version, f"Keras {stored.version} saved {path}")
    objects = custom.objects_for(keras, stored)
    with releases.masking_as_saved(keras, stored), outside_files.vocabularies_beside(keras, stored):
        traced = trace_model(_load(keras, stored, objects), None, expose_states, stream)

    def run(feeds: Arrays, eagerly: bool) -> list[Any]:
        with releases.masking_as_saved(keras, stored):
            return traced.run(feeds, eagerly)

    return dataclasses.replace(traced, run=run)


def _load(keras: Any, stored: Stored, objects: dict[str, Any]) -> Any:
    """Keras only ever sees a copy, which holds the very configuration that was vetted."""
    with tempfile.TemporaryDirectory(prefix="maskfuse-") as scratch:
        copy = _repaired_copy(stored, objects, Path(scratch))
        try:
            with (
                frameworks.tensorflow().device("/cpu:0"),
                keras.utils.custom_object_scope(objects),
                rms_scaling.restoring_in_archive(keras, stored),
            ):
                model = keras.models.load_model(str(copy), compile=False, safe_mode=True)
        except Exception as error:  # a user's layer can raise anything
            raise BadFileError(f"cannot load {stored.path}: {_why_not_loaded(stored, error)}") from error
    if not (model.built and declared_inputs(model) is not None):
        raise MaskfuseError(
            f"the model in {stored.path} does not declare its inputs, as a subclassed one does not: "
            "load it yourself, and call maskfuse.from_keras with an input_signature"
        )
    text.require_vocabularies_as_saved(stored, model)
    releases.require_followable(keras, stored, model)
    releases.restore_padded_outputs(keras, stored, model)
    casts.restore_input_types(stored, model)
    return model


def _repaired_copy(stored: Stored, objects: dict[str, Any], scratch: Path) -> Path:
    """Writes a copy of a saved model into `scratch`, with its config and weights mended for loading."""
    with frameworks.failing_as(f"cannot read {stored.path}"):
        weights = copy_weights(stored, scratch)
        outside_files.require_none_in_weights(stored, weights)
        repairs.repair_config(stored, objects)
        repairs.repair_weights(stored, weights)
        rms_scaling.restore_in_hdf5(stored, weights)
        return put_together(stored, weights)


def _why_not_loaded(stored: Stored, error: Exception) -> str:
    """Explains an error that Keras raised on loading a model, and says what the user can try."""
    flag = advice.unless_given("imports", "--import MODULE_OR_FILE", instead="one more module or file to import")
    if unknown := _UNKNOWN.findall(str(error)):
        return (
            f"Keras does not know {unknown[-1]}: pass the code that defines it as {flag}, "
            "or load the model yourself and call maskfuse.from_keras"
        )
    return (
        f"{frameworks.gist(error).rstrip('.')}. If it has layers of your own, pass {flag}; "
        f"otherwise load it in Keras {stored.version}, which saved it, and call maskfuse.from_keras"
    )


def _refuse_code(stored: Stored) -> None:
    """Raises if a saved model's config has a Lambda that could run Python code when it is loaded."""
    for key, value in entries(stored.config):
        is_bytecode_of_keras_3 = key == "class_name" and value == "__lambda__"
        is_bytecode_of_keras_2 = key.endswith("_type") and value == "lambda"
        # Keras 2 ignores safe mode for HDF5, and its Lambda can also name any Python function.
        is_unguarded_lambda = stored.is_hdf5 and key == "class_name" and value.rpartition(">")[2] == "Lambda"
        if is_bytecode_of_keras_3 or is_bytecode_of_keras_2 or is_unguarded_lambda:
            raise BadFileError(
                f"{stored.path} holds Python code (a Lambda layer), which maskfuse does not run: if you trust the "
                "file, load it yourself and call maskfuse.from_keras"
            )
