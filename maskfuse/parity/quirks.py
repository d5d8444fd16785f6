"""Respells the nodes of a reference that some releases of ONNX Runtime get wrong. By the spec, nothing changes."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_nodes


def without_empty_reversals(model: Model, reference: Model) -> Model:
    """The model with each length of 0 in a ReverseSequence raised to 1, which means the same.

    ONNX Runtime 1.18 leaves garbage in a row of length 0. Only nodes that the reference has too are changed, so that a
    fault in a node of the candidate's own still shows.
    """
    in_reference = {_signature(node) for node in all_nodes(reference.graph) if node.op_type == "ReverseSequence"}
    if not in_reference:
        return model
    root = Patch(model.scope)
    for node in model.scope.all_nodes():
        if node.op == "ReverseSequence" and _signature(node.proto) in in_reference:
            patch = root.inside(node.scope)
            lengths = node.input(1)
            one_where_empty = patch.builder.cast(patch.builder.op("Equal", lengths, 0), TensorProto.INT64)
            patch.edit(node).input[1] = patch.builder.op("Add", lengths, one_where_empty)
    return root.applied_to(model)


def _signature(node: NodeProto) -> tuple[str, ...]:
    """A key that is equal for nodes with the same operator, inputs and outputs."""
    return node.op_type, *node.input, *node.output
