"""A model as the user gave it, ONNX or Keras, so that the functions and the commands take the same ones."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from maskfuse import advice
from maskfuse.errors import UsageError
from maskfuse.files.load import Source, load
from maskfuse.keras import convert_saved, export_saved
from maskfuse.keras.load import files_of, is_saved, is_saved_model
from maskfuse.options import Options
from maskfuse.pipeline.fuse import fuse_model, inspect_model
from maskfuse.report import Inspection, Result


@dataclass(frozen=True)
class Opened:
    # An ONNX model, or the path of a Keras file or a SavedModel, which is only loaded when it is needed.
    content: ModelProto | Path
    # The files that it consists of.
    files: tuple[Path, ...] = ()
    has_data_files: bool = False

    def files_read(self, options: Options) -> tuple[Path, ...]:
        """The files that a conversion reads, and that its output must therefore not replace."""
        files = list(self.files)
        if isinstance(options.inputs, (str, os.PathLike)):
            files.append(Path(options.inputs))
        return tuple(file.absolute() for file in files)

    def as_onnx(self, options: Options) -> tuple[ModelProto, Options]:
        """The model, exported if need be, and the options for it. An export adds to them what tracing has shown."""
        if isinstance(self.content, Path):
            with self._as_given(options):
                return export_saved(self.content, options)
        return self.content, options.for_inputs([value.name for value in self.content.graph.input])

    def converted(self, options: Options, opset: int | None, expose_states: bool | None) -> Result:
        """`opset` and `expose_states` only apply to a Keras model."""
        if isinstance(self.content, Path):
            with self._as_given(options):
                result = convert_saved(self.content, opset, expose_states, options)
        else:
            result = fuse_model(*self.as_onnx(options))
        return replace(result, _files_read=self.files_read(options), _has_data_files=self.has_data_files)

    def inspected(self, options: Options) -> tuple[Inspection, list[str]]:
        """What a conversion would do, and the names of the model's inputs."""
        model, options = self.as_onnx(options)
        with self._as_given(options):
            return inspect_model(model, options), [value.name for value in model.graph.input]

    @contextlib.contextmanager
    def _as_given(self, options: Options) -> Iterator[None]:
        """Inside the block, no message advises these options, or a Keras file if this is one."""
        is_keras_model = isinstance(self.content, Path) and not is_saved_model(self.content)
        kind_of_source = [advice.KERAS_MODEL] if is_keras_model else []
        with advice.given_in(options), advice.given(*kind_of_source):
            yield


def opened(source: Source) -> Opened:
    """Loads an ONNX model, or only locates a Keras one, and lists the files that it consists of."""
    if is_keras_file(source):
        assert not isinstance(source, ModelProto)
        return Opened(Path(source), tuple(files_of(Path(source))))
    loaded = load(source)
    if isinstance(source, ModelProto):
        return Opened(loaded.model)
    return Opened(loaded.model, (Path(source), *loaded.data_files), has_data_files=bool(loaded.data_files))


def is_keras_file(source: object) -> bool:
    """Whether this is the path of a Keras file or folder, or of a SavedModel."""
    return isinstance(source, (str, os.PathLike)) and is_saved(Path(source))


def require_no_export_options(opset: int | None, expose_states: bool | None, options: Options) -> None:
    """For ONNX models: raises if an option was given that only applies to the export of a Keras model."""
    if opset is None and not expose_states:
        return
    message = "--opset and --expose-states are for Keras models; an ONNX file is already exported"
    if expose_states and not options.stream:
        message += ", and --stream makes its states inputs and outputs"
    raise UsageError(message)


def require_onnx_candidate(candidate: Source) -> None:
    """Raises if the second model of a comparison is a Keras file."""
    if is_keras_file(candidate):
        raise UsageError(f"only the reference may be a Keras model: give {candidate} first, and an ONNX file second")
