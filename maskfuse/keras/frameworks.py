"""Living with TensorFlow: importing it late, keeping it quiet, and shortening its errors."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from maskfuse._text import summary
from maskfuse.errors import BadFileError, MaskfuseError, SetupError

_INSTALL = 'run pip install ".[tf]" in a checkout of maskfuse'


def _imported(name: str) -> Any:
    """Imports a module. Raises SetupError, which says whether the module is missing or broken."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # mismatched versions of numpy or protobuf fail in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise SetupError(f"converting from Keras needs TensorFlow and tf2onnx: {_INSTALL}") from None
        raise SetupError(f"{name} is installed but cannot be imported: {summary(error)}") from error


def tensorflow() -> Any:
    return _imported("tensorflow")


def tf2onnx(module: str) -> Any:
    tensorflow()
    _imported("tf2onnx")
    return _imported(f"tf2onnx.{module}")


def keras_for(major_version: int, saved_by: str) -> Any:
    """Keras 2 and 3 mean different things by the same file, so neither stands in for the other."""
    tensorflow()
    keras = _imported("keras")
    installed_version = 3 if hasattr(keras, "ops") else 2
    if major_version == installed_version:
        return keras
    if major_version == 3:
        raise SetupError(f"{saved_by}, and this TensorFlow has Keras 2: use TensorFlow 2.16 or later")
    if not find_spec("tf_keras"):
        release = tensorflow().__version__.rpartition(".")[0]
        raise SetupError(f'{saved_by}, and only tf-keras loads such files: run pip install "tf-keras=={release}.*"')
    return _imported("tf_keras")


@contextlib.contextmanager
def failing_as(what: str, kind: type[MaskfuseError] = BadFileError) -> Iterator[None]:
    """Turn whatever TensorFlow, Keras or tf2onnx raises into an error of this kind that starts with `what`."""
    try:
        yield
    except MaskfuseError:
        raise
    except Exception as error:
        raise kind(f"{what}: {gist(error)}") from error


def gist(error: Exception) -> str:
    """The cause of an error, without the tracebacks, configurations and argument lists that Keras wraps it in."""
    text = re.sub(r"\x1b\[[01]m", "", str(error))  # the terminal's codes for bold
    if text.startswith("in user code:"):
        text = re.split(r"(?m)^    \w+: ", text, maxsplit=1)[-1]
    text = re.split(r"Exception encountered(?: when calling .*|:)", text)[-1]
    text = re.split(r"(?:Call a|A)rguments received by|Full object config", text)[0]
    return summary(text.strip() or type(error).__name__)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Discard all output. TensorFlow's native code writes to the file descriptors, whatever its log level."""
    with contextlib.ExitStack() as undo:
        sink = os.open(os.devnull, os.O_WRONLY)
        undo.callback(os.close, sink)
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            original = os.dup(descriptor)
            # These run in reverse: flush into the sink, restore the descriptor, close its duplicate.
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, descriptor)
            undo.callback(stream.flush)
            os.dup2(sink, descriptor)
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
