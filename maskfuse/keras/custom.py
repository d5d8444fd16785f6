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

from maskfuse import advice
from maskfuse._text import summary
from maskfuse.errors import BadFileError, MaskfuseError, UsageError
from maskfuse.keras.frameworks import silence, tensorflow
from maskfuse.keras.stored import Stored, entries, records

# What a user's module imports from these is not the user's own.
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
        if modules:
            undo.enter_context(advice.given("imports"))
        token = _modules.set(tuple(modules))
        undo.callback(_modules.reset, token)
        yield


def _run(source: str, is_file: bool) -> ModuleType:
    """Imports the user's file or module quietly. Any error that its code raises becomes a BadFileError."""
    try:
        with silence():
            return _import_file(Path(source)) if is_file else importlib.import_module(source)
    except MaskfuseError:
        raise
    except (Exception, SystemExit) as error:  # the user's code can raise anything
        raise BadFileError(f"cannot import {source}: {type(error).__name__}: {summary(error)}") from error


def _import_file(path: Path) -> ModuleType:
    """Imports a file, or a package's folder, under its own name unless another module has that."""
    real = path.resolve()
    name = real.stem
    if path.is_dir():
        real /= "__init__.py"
    namesake = sys.modules.get(name)
    if getattr(namesake, "__file__", None) == str(real):
        return sys.modules[name]
    if namesake:
        name = f"imported_{name}"
    spec = importlib.util.spec_from_file_location(name, real)
    if not (real.is_file() and spec and spec.loader):
        raise BadFileError(f"cannot import {path}: there is no such Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _definitions(module: ModuleType) -> dict[str, Any]:
    """Its classes and functions, with those that it takes from the user's other modules."""

    def is_own(value: Any) -> bool:
        origin = str(value.__module__)
        package = origin.partition(".")[0]
        return origin == module.__name__ or package not in _FRAMEWORKS

    return {name: value for name, value in vars(module).items() if _is_definition(value) and is_own(value)}


def _is_definition(value: Any) -> bool:
    """Whether it is a class or a function, which may be wrapped by a decorator."""
    if inspect.isclass(value):
        return True
    return callable(value) and inspect.isfunction(inspect.unwrap(value))


def objects_for(keras: Any, stored: Stored) -> dict[str, Any]:
    """The imported definitions that the file names, registered (`package>Name`) or not."""
    found = _named_definitions(keras, stored)
    for name, value in found.items():
        _require_same_keras(keras, stored, name, value)
        if _may_mean_keras_own(keras, stored, name, value):
            raise MaskfuseError(
                f"{stored.path} uses {name}, and does not say whether that is Keras' or the imported one: if it is "
                "Keras', rename yours; if it is yours, load the model yourself and call maskfuse.from_keras"
            )
    return found


def _named_definitions(keras: Any, stored: Stored) -> dict[str, Any]:
    """The classes and functions that a saved model's config names, from Keras' registry or the imported modules.

    Raises if two modules define one name differently.
    """
    # The value of "name" is what the user called a layer, and refers to no code.
    names = {value for key, value in entries(stored.config) if key != "name"}
    found: dict[str, Any] = {}
    for module in _modules.get():
        defined = _definitions(module)
        for name in names:
            plain_name = name.rpartition(">")[2]
            value = keras.utils.get_custom_objects().get(name) or defined.get(plain_name)
            if value is None:
                continue
            if name in found and found[name] is not value:
                raise UsageError(f"{stored.path} uses {name}, which more than one --import defines: pass only one")
            found[name] = value
    return found


def _require_same_keras(keras: Any, stored: Stored, name: str, value: Any) -> None:
    """A layer that is written for Keras 2 cannot be part of a model of Keras 3, nor the other way round."""
    is_layer = inspect.isclass(value) and hasattr(value, "_flatten_layers")
    if not is_layer or issubclass(value, keras.layers.Layer):
        return
    if stored.release < (3, 0):
        remedy = "have your code import tf_keras in place of keras, or if it uses tf.keras, set TF_USE_LEGACY_KERAS=1"
    else:
        remedy = "have your code import keras in place of tf_keras"
    raise UsageError(f"Keras {stored.version} saved {stored.path}, but {name} is for another Keras: {remedy}")


def _may_mean_keras_own(keras: Any, stored: Stored, name: str, imported: Any) -> bool:
    """A .keras file says where a class is from. Otherwise a name that Keras has too may stand for either."""
    if hasattr(keras.activations, name):
        if _is_marked_as_custom(stored, name):
            return False
        return not _compute_the_same(getattr(keras.activations, name), imported)
    if not stored.is_hdf5:
        return False
    keras_class = getattr(keras.layers, name, None)
    if not inspect.isclass(keras_class):
        return False
    configs = (record["config"] for record in records(stored.config) if record.get("class_name") == name)
    return any(_could_have_written(keras_class, imported, set(config)) for config in configs)


def _is_marked_as_custom(stored: Stored, activation: str) -> bool:
    """Keras writes its own activations as names, and the user's as objects."""
    for record in records(stored.config):
        for key, value in record.items():
            if "activation" in key and isinstance(value, dict) and value.get("config") == activation:
                return True
    return False


def _compute_the_same(first: Any, second: Any) -> bool:
    """Whether two functions agree on positive and negative numbers from 1e-3 to 1e4. False if either raises."""
    magnitudes = np.geomspace(1e-3, 1e4, 500, dtype=np.float32)
    x = tensorflow().constant(np.stack([magnitudes, -magnitudes], axis=1))
    try:
        return bool(np.allclose(first(x), second(x), rtol=1e-6, atol=1e-6))
    except Exception:  # the user's code can raise anything
        return False


def _could_have_written(keras_class: type, imported: Any, keys: set[str]) -> bool:
    """Whether Keras' layer may have written a configuration with these keys.

    It would have written some of its own arguments, and none that only the imported layer takes.
    """
    of_every_layer = {"name", "dtype", "trainable", "args", "kwargs"}
    keras_arguments = set(inspect.signature(keras_class).parameters) - of_every_layer
    imported_arguments = set(inspect.signature(imported).parameters) - of_every_layer
    if keras_arguments and keys.isdisjoint(keras_arguments):
        return False
    return keys.isdisjoint(imported_arguments - keras_arguments)
