"""Finds what makes a node invalid ONNX, so that no rule has to expect it and no fault of ours is blamed on it."""

from __future__ import annotations

import functools
import math
from typing import cast

import onnx
from onnx import AttributeProto, NodeProto, TensorProto

from maskfuse.graph.protos import STANDARD_DOMAINS, numpy_type
from maskfuse.graph.view import Node

_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single
# The attributes that must name an axis of the operator's first input.
_AXIS_ATTRIBUTES = {
    "ReverseSequence": ["time_axis", "batch_axis"],
    "Gather": ["axis"],
    "Split": ["axis"],
    "Concat": ["axis"],
}
_DATA_TYPES = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}
# The types whose raw data is checked against the shape.
_SIZED = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64}
# Reading the bytes copies them, so larger tensors are left to fail when they are used.
_MAX_CHECKED_ELEMENTS = 2**18


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    """The definition of a standard operator in an opset, or None if the opset does not have the operator."""
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def _attributes(schema: onnx.defs.OpSchema) -> tuple[dict[str, int], set[str]]:
    """The type of each of an operator's attributes, and the names of those that are required."""
    declared = schema.attributes
    types = {name: cast(int, attribute.type) for name, attribute in declared.items()}
    required = {name for name, attribute in declared.items() if attribute.required}
    return types, required


def node_defect(node: NodeProto, opset: int) -> str | None:
    """How a standard node breaks its operator's signature, in words that follow its name. None if it is valid."""
    if not node.output:
        return "has no output"
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
        return None
    schema = schema_of(node.op_type, opset)
    if schema is None:
        return f"does not exist in opset {opset}"
    return _operand_defect(node, schema) or _attribute_defect(node, schema)


def _operand_defect(node: NodeProto, schema: onnx.defs.OpSchema) -> str | None:
    """How the node has too many or too few inputs or outputs, if it does."""
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"has {len(node.input)} inputs"
    if not schema.min_output <= len(node.output) <= schema.max_output:
        return f"has {len(node.output)} outputs"
    if "" in node.input:
        for name, parameter in zip(node.input, schema.inputs, strict=False):
            if not name and parameter.option == _SINGLE:
                return "lacks a required input"
    return None


def _attribute_defect(node: NodeProto, schema: onnx.defs.OpSchema) -> str | None:
    """How one of the node's attributes is missing, of the wrong type or damaged, if one is."""
    types, required = _attributes(schema)
    missing = required - {attribute.name for attribute in node.attribute}
    if missing:
        return f"lacks its attribute {min(missing)}"
    for attribute in node.attribute:
        if attribute.name in types and int(types[attribute.name]) != attribute.type:
            return f"has an attribute {attribute.name} of the wrong type"
        defect = constant_defect(attribute.t) if attribute.type == AttributeProto.TENSOR else None
        if defect:
            return f"holds a tensor that {defect}"
    return None


def axis_defect(node: Node) -> str | None:
    """How a node with a valid signature names an axis that its first input does not have, if it does."""
    data = node.optional(0)
    if data is None or data.rank is None or node.proto.domain not in STANDARD_DOMAINS:
        return None
    axis_attributes = _AXIS_ATTRIBUTES.get(node.proto.op_type, [])
    for attribute in node.proto.attribute:
        if attribute.name == "perm" and sorted(attribute.ints) != list(range(data.rank)):
            return f"has a perm that does not fit {data.rank} axes"
        if attribute.name in axis_attributes and not -data.rank <= attribute.i < data.rank:
            return f"names axis {attribute.i} of {data.rank}"
    return None


def constant_defect(tensor: TensorProto) -> str | None:
    """How a stored tensor is damaged, in words that follow its name. None if no damage is found."""
    if not is_data_type(tensor.data_type):
        return "has no known data type"
    if min(tensor.dims, default=0) < 0:
        return "has a negative size"
    if not tensor.HasField("raw_data"):
        return None
    if tensor.data_type == TensorProto.STRING:
        return "holds raw bytes as strings"
    count = math.prod(tensor.dims)
    if tensor.data_type not in _SIZED or count > _MAX_CHECKED_ELEMENTS:
        return None
    if len(tensor.raw_data) != count * numpy_type(tensor.data_type).itemsize:
        return "holds too much or too little data"
    return None


def is_data_type(dtype: int) -> bool:
    return dtype in _DATA_TYPES
