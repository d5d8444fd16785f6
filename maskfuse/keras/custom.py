"""The user's own code, which defines the custom layers and functions that a file only names."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from maskfuse._text import summary
from maskfuse.errors import MaskfuseError
from maskfuse.keras.frameworks import silence, tensorflow
from maskfuse.keras.stored import Stored, entries, records

_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "numpy", *sys.stdlib_module_names)

_modules: ContextVar[tuple[ModuleType, ...]] = ContextVar("modules", default=())


@contextlib.contextmanager
def imported(sources: Sequence[str]) -> Iterator[None]:
    """Run these modules or files. What they define is offered to every Keras file that is loaded meanwhile."""
    with contextlib.ExitStack() as undo:
        modules = []
        for source in dict.fromkeys(sources):
            is_file = source.endswith(".py") or Path(source).name != source
            # Last on the path, so that nothing in that folder can take the place of an installed package.
            folder = str(Path(source).resolve().parent if is_file else Path.cwd())
            sys.path.append(folder)
            undo.callback(sys.path.remove, folder)
            modules.append(_run(source, is_file))
        undo.callback(_modules.reset, _modules.set(tuple(modules)))
        yield


def _run(source: str, is_file: bool) -> ModuleType:
    try:
        with silence():
            return _import_file(Path(source)) if is_file else importlib.import_module(source)
    except MaskfuseError:
        raise
    except (Exception, SystemExit) as error:  # the user's code can raise anything
        raise MaskfuseError(f"cannot import {source}: {type(error).__name__}: {summary(error)}") from error


def _import_file(path: Path) -> ModuleType:
    real = path.resolve() / "__init__.py" if path.is_dir() else path.resolve()
    name = path.resolve().stem
    taken = sys.modules.get(name)
    if getattr(taken, "__file__", None) == str(real):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(f"imported_{name}" if taken else name, real)
    if not (real.is_file() and spec and spec.loader):
        raise MaskfuseError(f"cannot import {path}: there is no such Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _definitions(module: ModuleType) -> dict[str, Any]:
    """Its classes and functions, with those that it takes from the user's other modules."""

    def is_own(value: Any) -> bool:
        is_definition = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value) if callable(value) else None)
        origin = str(value.__module__) if is_definition else ""
        return origin == module.__name__ or (is_definition and origin.partition(".")[0] not in _FRAMEWORKS)

    return {name: value for name, value in vars(module).items() if is_own(value)}


def objects_for(keras: Any, stored: Stored) -> dict[str, Any]:
    """The imported definitions that the file names, registered (`package>Name`) or not."""
    names = {value for key, value in entries(stored.config) if key != "name"}
    found: dict[str, Any] = {}
    for defined in map(_definitions, _modules.get()):
        for name in names:
            value = keras.utils.get_custom_objects().get(name) or defined.get(name.rpartition(">")[2])
            if value is not None and found.setdefault(name, value) is not value:
                raise MaskfuseError(f"{stored.path} uses {name}, which more than one --import defines: pass only one")
    for name, value in found.items():
        is_layer = inspect.isclass(value) and hasattr(value, "_flatten_layers")
        if is_layer and not issubclass(value, keras.layers.Layer):
            remedy = (
                "have your code import tf_keras in place of keras, or if it uses tf.keras, set TF_USE_LEGACY_KERAS=1"
                if stored.release < (3, 0)
                else "have your code import keras in place of tf_keras"
            )
            raise MaskfuseError(
                f"Keras {stored.version} saved {stored.path}, but {name} is for another Keras: {remedy}"
            )
        if _may_mean_keras_own(keras, stored, name, value):
            raise MaskfuseError(
                f"{stored.path} uses {name}, and does not say whether that is Keras' or the imported one: if it is "
                "Keras', rename yours; if it is yours, load the model yourself and call maskfuse.from_keras"
            )
    return found


def _may_mean_keras_own(keras: Any, stored: Stored, name: str, imported: Any) -> bool:
    """A .keras file says where a class is from. Otherwise a name that Keras has too may stand for either."""
    if hasattr(keras.activations, name):
        # Keras writes an activation as an object only if it is not its own.
        activations = (
            value for record in records(stored.config) for key, value in record.items() if "activation" in key
        )
        is_marked = any(isinstance(value, dict) and value.get("config") == name for value in activations)
        return not (is_marked or _compute_the_same(getattr(keras.activations, name), imported))
    if stored.is_hdf5 and inspect.isclass(theirs := getattr(keras.layers, name, None)):
        configs = (record["config"] for record in records(stored.config) if record.get("class_name") == name)
        return any(_could_have_written(theirs, imported, set(config)) for config in configs)
    return False


def _compute_the_same(first: Any, second: Any) -> bool:
    magnitudes = np.geomspace(1e-3, 1e4, 500, dtype=np.float32)
    x = tensorflow().constant(np.stack([magnitudes, -magnitudes], axis=1))
    try:
        return bool(np.allclose(first(x), second(x), rtol=1e-6, atol=1e-6))
    except Exception:  # the user's code can raise anything
        return False


def _could_have_written(theirs: type, imported: Any, keys: set[str]) -> bool:
    """Keras' layer writes its arguments, and none that only the imported one takes."""
    of_every_layer = {"name", "dtype", "trainable", "args", "kwargs"}
    their_arguments, own_arguments = (set(inspect.signature(c).parameters) - of_every_layer for c in (theirs, imported))
    lacks_theirs = bool(their_arguments) and keys.isdisjoint(their_arguments)
    return not lacks_theirs and keys.isdisjoint(own_arguments - their_arguments)
