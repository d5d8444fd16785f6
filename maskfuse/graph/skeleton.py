"""Keeps large initializers out of the working copies of a model.

A skeleton is the model with each large initializer replaced by a stub that points at external data. It is cheap to
copy and to serialise, whatever the size of the embedding, and ONNX Runtime can load it once the data is on disk.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

from onnx import ModelProto, TensorProto, numpy_helper

from maskfuse.graph.protos import copy_without

LARGE_ELEMENTS = 2**18
_PLAIN_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)

LargeWeights = Mapping[str, TensorProto]
# Two models may be spilled into one folder.
_files = itertools.count()


def has_plain_bytes(tensor: TensorProto) -> bool:
    return tensor.HasField("raw_data") or (tensor.data_type in _PLAIN_TYPES and not tensor.external_data)


def plain_bytes(tensor: TensorProto) -> bytes:
    return bytes(tensor.raw_data if tensor.HasField("raw_data") else numpy_helper.to_array(tensor).tobytes())


def stub(tensor: TensorProto, **where: object) -> TensorProto:
    """The tensor's description, with its data said to be elsewhere."""
    made = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    made.data_location = TensorProto.EXTERNAL
    for key, value in where.items():
        made.external_data.add(key=key, value=str(value))
    return made


def without_initializers(model: ModelProto) -> ModelProto:
    copy = copy_without(model, ["graph"])
    copy.graph.CopyFrom(copy_without(model.graph, ["initializer"]))
    return copy


def detach(model: ModelProto) -> tuple[ModelProto, LargeWeights]:
    """The skeleton, and the large initializers by name. They are not copied, and the model is not changed."""
    skeleton = without_initializers(model)
    large_weights: dict[str, TensorProto] = {}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) >= LARGE_ELEMENTS and has_plain_bytes(tensor):
            skeleton.graph.initializer.append(stub(tensor, location=f"weights{next(_files)}.bin"))
            large_weights[tensor.name] = tensor
        else:
            skeleton.graph.initializer.append(tensor)
    return skeleton, large_weights


def attach(skeleton: ModelProto, large_weights: LargeWeights) -> ModelProto:
    model = without_initializers(skeleton)
    for tensor in skeleton.graph.initializer:
        model.graph.initializer.add().CopyFrom(large_weights.get(tensor.name, tensor))
    return model


def spill(skeleton: ModelProto, large_weights: LargeWeights, folder: Path) -> int:
    """Writes the data that the skeleton's stubs point at, unless it is there already, and returns its size."""
    size = 0
    for tensor in skeleton.graph.initializer:
        if tensor.name in large_weights and tensor.external_data:
            if not (path := folder / tensor.external_data[0].value).exists():
                path.write_bytes(plain_bytes(large_weights[tensor.name]))
            size += path.stat().st_size
    return size
