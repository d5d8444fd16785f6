"""Inputs that the user supplies or saves: a plain `.npz` with one array for each input name."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto

from maskfuse._text import summary
from maskfuse.errors import BadFileError, UsageError
from maskfuse.graph.protos import Array, declared_shape, numpy_type, required_inputs, type_name
from maskfuse.options import Inputs


def given_inputs(inputs: Inputs, graph: GraphProto) -> dict[str, Array]:
    """The user's inputs, from a mapping or an .npz file. Raises unless their names, types and shapes suit the graph."""
    arrays = dict(inputs) if isinstance(inputs, Mapping) else _read_npz(Path(os.fspath(inputs)))
    declared = {value.name: value for value in graph.input}
    required = [value.name for value in required_inputs(graph)]
    missing = [name for name in required if name not in arrays]
    unknown = [name for name in arrays if name not in declared]
    faults = []
    if missing:
        faults.append(f"lack {missing}")
    if unknown:
        faults.append(f"have unknown {unknown}")
    if faults:
        raise UsageError(f"the given inputs {' and '.join(faults)}; the model's inputs are {required}")
    return {name: _as_input(array, declared[name]) for name, array in arrays.items()}


def describe_sizes(sizes: Sequence[int | None]) -> str:
    """A declared shape for a message, such as "[?, 20]"."""
    return "[" + ", ".join(str(size or "?") for size in sizes) + "]"


def npz_bytes(feeds: Mapping[str, Array]) -> bytes:
    """The feeds as an .npz file. `np.savez` cannot store an input called `file`, and would pickle strings."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in feeds.items():
            storable = array.astype(str) if array.dtype == object else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, storable, allow_pickle=False)
    return buffer.getvalue()


def _read_npz(path: Path) -> dict[str, Any]:
    """The arrays in an .npz file, by name. Anything wrong with the file becomes a MaskfuseError."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise BadFileError(f"{path} is not an .npz file; save the inputs by name with numpy.savez")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
    except OSError as error:
        raise BadFileError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy has no exception of its own for refusing a pickle.
        if "allow_pickle" in str(error):
            raise BadFileError(f"{path} holds pickled objects, which are never loaded; save plain arrays") from error
        raise BadFileError(f"{path} is damaged: {summary(error)}") from error


def _as_input(given: Any, value: ValueInfoProto) -> Array:
    """Makes what the user gave for one input into an array. Raises if the model takes another type or shape."""
    name = value.name
    dtype = value.type.tensor_type.elem_type
    sizes = declared_shape(value)
    if not dtype:
        raise UsageError(f"input {name!r} is not a tensor, so it cannot be given as an array")
    try:
        # Lists and plain numbers have no element type of their own, so they get the model's.
        is_untyped = isinstance(given, (list, tuple, int, float))
        array = np.asarray(given, numpy_type(dtype) if is_untyped else None)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"input {name!r} is not an array of {type_name(dtype)}: {summary(error)}") from error
    if dtype == TensorProto.STRING and array.dtype.kind in "SUO":
        array = _as_strings(array)
    elif array.dtype.newbyteorder("=") != numpy_type(dtype):
        raise UsageError(f"input {name!r} is {array.dtype.name}, but the model takes {type_name(dtype)}")
    if sizes is not None and not fits(array.shape, sizes):
        raise UsageError(f"input {name!r} has shape {list(array.shape)}, but the model takes {describe_sizes(sizes)}")
    return array.astype(numpy_type(dtype), copy=False)


def _as_strings(array: Array) -> Array:
    """An array of text or of bytes as one of Python strings, which is what runtimes take."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    return array.astype(object)


def fits(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    """Whether an array of this shape suits the declared `sizes`, in which None stands for any size."""
    return len(shape) == len(sizes) and all(size in (None, given) for given, size in zip(shape, sizes, strict=True))
