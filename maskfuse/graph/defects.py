"""Finds what makes a node invalid ONNX, so that no rule has to expect it and no fault of ours is blamed on it."""

from __future__ import annotations

import functools
import math
from typing import cast

import onnx
from onnx import AttributeProto, NodeProto, TensorProto

from maskfuse.graph.protos import FLOATS, STANDARD_DOMAINS, numpy_type
from maskfuse.graph.view import Node

_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single
_AXES = {"ReverseSequence": ("time_axis", "batch_axis"), **dict.fromkeys(("Gather", "Split", "Concat"), ("axis",))}
_SIZED = FLOATS | {TensorProto.INT32, TensorProto.INT64}


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def _attributes(schema: onnx.defs.OpSchema) -> tuple[dict[str, int], set[str]]:
    """The type of each attribute, and those that are required."""
    declared = schema.attributes
    return {name: cast(int, a.type) for name, a in declared.items()}, {
        name for name, a in declared.items() if a.required
    }


def node_defect(node: NodeProto, opset: int) -> str | None:
    """How a standard node breaks its operator's signature, in words that follow its name."""
    if not node.output:
        return "has no output"
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
        return None
    if (schema := schema_of(node.op_type, opset)) is None:
        return f"does not exist in opset {opset}"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"has {len(node.input)} inputs"
    if not schema.min_output <= len(node.output) <= schema.max_output:
        return f"has {len(node.output)} outputs"
    if "" in node.input and any(
        not name and formal.option == _SINGLE for name, formal in zip(node.input, schema.inputs, strict=False)
    ):
        return "lacks a required input"
    types, required = _attributes(schema)
    if missing := required - {attribute.name for attribute in node.attribute}:
        return f"lacks its attribute {min(missing)}"
    for attribute in node.attribute:
        if int(types.get(attribute.name, attribute.type)) != attribute.type:
            return f"has an attribute {attribute.name} of the wrong type"
        if attribute.type == AttributeProto.TENSOR and (defect := constant_defect(attribute.t)):
            return f"holds a tensor that {defect}"
    return None


def axis_defect(node: Node) -> str | None:
    """For a node with a valid signature: an axis that its first input does not have."""
    data = node.optional(0)
    if data is None or data.rank is None or node.proto.domain not in STANDARD_DOMAINS:
        return None
    for attribute in node.proto.attribute:
        if attribute.name == "perm" and sorted(attribute.ints) != list(range(data.rank)):
            return f"has a perm that does not fit {data.rank} axes"
        if attribute.name in _AXES.get(node.proto.op_type, ()) and not -data.rank <= attribute.i < data.rank:
            return f"names axis {attribute.i} of {data.rank}"
    return None


def constant_defect(tensor: TensorProto) -> str | None:
    if not is_data_type(tensor.data_type):
        return "has no known data type"
    if min(tensor.dims, default=0) < 0:
        return "has a negative size"
    if tensor.data_type == TensorProto.STRING and tensor.HasField("raw_data"):
        return "holds raw bytes as strings"
    # Reading the bytes copies them, so large tensors are left to fail when they are used.
    if tensor.data_type in _SIZED and tensor.HasField("raw_data") and (count := math.prod(tensor.dims)) <= 2**18:
        fits = len(tensor.raw_data) == count * numpy_type(tensor.data_type).itemsize
        return None if fits or tensor.data_type == TensorProto.BFLOAT16 else "holds too much or too little data"
    return None


def is_data_type(dtype: int) -> bool:
    return dtype != TensorProto.UNDEFINED and dtype in TensorProto.DataType.values()
