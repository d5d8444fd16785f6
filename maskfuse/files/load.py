"""Reads an ONNX file, or says what the file is instead."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from maskfuse.errors import MaskfuseError
from maskfuse.files.links import file_beside
from maskfuse.files.validate import require_undamaged
from maskfuse.graph.protos import all_graphs, subgraphs

Source = ModelProto | str | os.PathLike[str]
PROTOBUF_LIMIT = 2**31 - 1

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
# The other types have their width in their name.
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
        if any(tensor.data_location == TensorProto.EXTERNAL for tensor in _tensors(source)):
            raise MaskfuseError("the model's external data is not loaded; pass the path of the model instead")
        if not source.graph.output:
            raise MaskfuseError("the model has no graph, or its graph has no outputs")
        return Loaded(source)
    if not isinstance(source, (str, os.PathLike)):
        raise MaskfuseError(f"expected an onnx.ModelProto or a path, not {type(source).__name__}")
    path = Path(source)
    model = _parse(path)
    external = [tensor for tensor in _tensors(model) if tensor.data_location == TensorProto.EXTERNAL]
    return Loaded(model, frozenset(_load_data(tensor, path) for tensor in external))


def data_files_of(path: Path) -> set[Path]:
    """The files that a model names for its external data, which is not read."""
    entries = (entry for tensor in _tensors(_parse(path)) for entry in tensor.external_data)
    return {path.parent / entry.value for entry in entries if entry.key == "location"}


def _parse(path: Path) -> ModelProto:
    try:
        if path.is_dir():
            raise MaskfuseError(f"{path} is a folder, not an ONNX file")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(512 if size > PROTOBUF_LIMIT else size or PROTOBUF_LIMIT // 8)
    except (OSError, ValueError) as error:
        raise MaskfuseError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if not data:
        raise MaskfuseError(f"{path} is empty")
    model = ModelProto()
    try:
        model.ParseFromString(data)
        if model.graph.output and model.opset_import and size <= PROTOBUF_LIMIT:
            require_undamaged(model)
            return model
    except (DecodeError, UnicodeDecodeError):
        pass
    for pattern, what in _LOOKALIKES:
        if re.match(pattern, data[:512]):
            raise MaskfuseError(f"{path} is not an ONNX model: it seems to be {what}")
    if size > PROTOBUF_LIMIT:
        raise MaskfuseError(f"{path} is over 2 GB, which a single ONNX file cannot be; save it with external data")
    if data.startswith(b"\x08"):  # the IR version, with which every ONNX model opens
        raise MaskfuseError(f"{path} seems to be a truncated or damaged ONNX model")
    raise MaskfuseError(f"{path} is not an ONNX model")


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    function_nodes = [node for function in model.functions for node in function.node]
    tops = [model.graph, *(graph for node in function_nodes for graph in subgraphs(node))]
    graphs = [graph for top in tops for graph in all_graphs(top)]
    for graph in graphs:
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for node in (*function_nodes, *(node for graph in graphs for node in graph.node)):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors) if attribute.HasField("t") else attribute.tensors


def _load_data(tensor: TensorProto, model_path: Path) -> Path:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the external data {location!r} of {model_path}"
    try:
        path = file_beside(model_path, location, what)
        if not path.is_file():
            raise MaskfuseError(f"{what} is missing; it must stay beside the model")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or _byte_count(tensor)
        if not 0 <= offset <= offset + length <= size:
            raise MaskfuseError(f"{what} is truncated: {tensor.name!r} ends at byte {offset + length} of {size}")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise MaskfuseError(f"cannot read {what}: {getattr(error, 'strerror', None) or error}") from error
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return path


def _byte_count(tensor: TensorProto) -> int:
    """The length is optional, and other tensors may follow this one in its file."""
    type_name = TensorProto.DataType.Name(tensor.data_type)
    width = re.search(r"\d+", type_name)
    bits = int(width.group()) if width else _BITS.get(type_name)
    if bits is None:
        raise ValueError(f"{tensor.name!r} is of type {type_name}, which has no raw bytes")
    return (math.prod(tensor.dims) * bits + 7) // 8
