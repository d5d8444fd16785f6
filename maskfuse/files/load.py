"""Reads an ONNX file, or says what the file is instead."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto

from maskfuse.errors import BadFileError, UsageError
from maskfuse.files.links import file_beside
from maskfuse.files.validate import require_undamaged
from maskfuse.graph.protos import all_graphs, subgraphs

Source = ModelProto | str | os.PathLike[str]
PROTOBUF_LIMIT = 2**31 - 1

# As much of a file's start as it takes to tell what kind of file it is.
_HEAD_BYTES = 512
# The most that is read from a pipe or a device, which has no size and may never end.
_STREAM_BYTES = PROTOBUF_LIMIT // 8
# How the files start that people mistake for ONNX models, and what to say of each.
_LOOKALIKES = (
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the model with `git lfs pull`"),
    (rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", "an HTML page; download the raw file instead"),
    (rb"(?s).{4}TFL3", "a TFLite model; convert it with `python -m tf2onnx.convert --tflite`"),
    (rb"(?s).{4}ORTM", "an ORT-format model; use the .onnx file that it was made from"),
    (rb"\x89HDF", "an HDF5 file; if it is a Keras model, name it .h5"),
    (rb"PK\x03\x04", "a zip archive; unpack it, or if it is a Keras model, name it .keras"),
    (rb"\x1f\x8b", "a gzip archive; unpack it first"),
    (rb"\x80[\x02-\x05]", "a Python pickle"),
    (rb"(?s)[\t\n\r -~]+\Z", "a text file"),
)
# The bits of one element. All other types have that number in their name, as INT32 does.
_BITS = {"FLOAT": 32, "DOUBLE": 64, "BOOL": 8}


@dataclass(frozen=True)
class Loaded:
    model: ModelProto
    # The files that held its external data.
    data_files: frozenset[Path] = frozenset()


def load(source: Source) -> Loaded:
    """A model that is passed in is returned as it is. One from a file comes with all its data in memory."""
    if isinstance(source, ModelProto):
        require_undamaged(source)
        if _external_tensors(source):
            raise UsageError("the model's external data is not loaded; pass the path of the model instead")
        if not source.graph.output:
            raise BadFileError("the model has no graph, or its graph has no outputs")
        return Loaded(source)
    if not isinstance(source, (str, os.PathLike)):
        message = f"expected an onnx.ModelProto or a path, not {type(source).__name__}"
        if hasattr(source, "layers"):
            message += "; convert a Keras model with maskfuse.from_keras, or save it and pass its path"
        raise UsageError(message)
    path = Path(source)
    model = _parse(path)
    data_files = [_load_data(tensor, path) for tensor in _external_tensors(model)]
    return Loaded(model, frozenset(data_files))


def data_files_of(path: Path) -> set[Path]:
    """The files that a model names for its external data, which is not read."""
    data, size = _read(path)
    # Most models name none, and this search is far quicker than parsing them.
    if b"location" not in data:
        return set()
    entries = (entry for tensor in _tensors(_parsed(path, data, size)) for entry in tensor.external_data)
    return {path.parent / entry.value for entry in entries if entry.key == "location"}


def input_names_of(path: Path) -> list[str]:
    """The names of a model's inputs. Its external data is not read."""
    return [value.name for value in _parse(path).graph.input]


def _parse(path: Path) -> ModelProto:
    """Reads a file as an ONNX model. Raises BadFileError if it is empty, damaged or something else."""
    return _parsed(path, *_read(path))


def _parsed(path: Path, data: bytes, size: int) -> ModelProto:
    if not data:
        raise BadFileError(f"{path} is empty")
    model = ModelProto()
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        model.ParseFromString(data)
        # Protobuf also parses some files that are no model, so the parts that every model has must be there.
        if model.graph.output and model.opset_import and size <= PROTOBUF_LIMIT:
            require_undamaged(model)
            return model
    raise BadFileError(_why_no_model(path, data[:_HEAD_BYTES], size))


def _read(path: Path) -> tuple[bytes, int]:
    """A file's bytes and its size. Of a file that is too large to be a model, only the start is read."""
    try:
        if path.is_dir():
            raise BadFileError(f"{path} is a folder, not an ONNX file")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > PROTOBUF_LIMIT:
                return file.read(_HEAD_BYTES), size
            return file.read(size or _STREAM_BYTES), size
    except (OSError, ValueError) as error:
        raise BadFileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _why_no_model(path: Path, head: bytes, size: int) -> str:
    """The error message for a file that is no ONNX model, guessed from its first bytes and its size."""
    for pattern, what in _LOOKALIKES:
        if re.match(pattern, head):
            return f"{path} is not an ONNX model: it seems to be {what}"
    if size > PROTOBUF_LIMIT:
        return f"{path} is over 2 GB, which a single ONNX file cannot be; save it with external data"
    if head.startswith(b"\x08"):  # the IR version, with which every ONNX model opens
        return f"{path} seems to be a truncated or damaged ONNX model"
    return f"{path} is not an ONNX model"


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in _tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    """All stored tensors: initializers and attributes, in subgraphs and local functions too."""
    function_nodes = [node for function in model.functions for node in function.node]
    graphs = list(all_graphs(model.graph))
    for node in function_nodes:
        for body in subgraphs(node):
            graphs += all_graphs(body)
    for graph in graphs:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield sparse.values
            yield sparse.indices
    graph_nodes = [node for graph in graphs for node in graph.node]
    for node in function_nodes + graph_nodes:
        yield from _attribute_tensors(node)


def _attribute_tensors(node: NodeProto) -> Iterator[TensorProto]:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors


def _load_data(tensor: TensorProto, model_path: Path) -> Path:
    """Moves a tensor's external data into the tensor, and returns the file that held it."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the external data {location!r} of {model_path}"
    try:
        path = file_beside(model_path, location, what)
        if not path.is_file():
            raise BadFileError(f"{what} is missing; it must stay beside the model")
        size = path.stat().st_size
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or _byte_count(tensor)
        if not 0 <= offset <= offset + length <= size:
            raise BadFileError(f"{what} is truncated: {tensor.name!r} ends at byte {offset + length} of {size}")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise BadFileError(f"cannot read {what}: {getattr(error, 'strerror', None) or error}") from error
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return path


def _byte_count(tensor: TensorProto) -> int:
    """The size of a tensor's data, for a model that leaves it out. Other tensors may follow in the same file."""
    type_name = TensorProto.DataType.Name(tensor.data_type)
    width = re.search(r"\d+", type_name)
    bits = int(width.group()) if width else _BITS.get(type_name)
    if bits is None:
        raise ValueError(f"{tensor.name!r} is of type {type_name}, which has no raw bytes")
    return (math.prod(tensor.dims) * bits + 7) // 8
