"""Respells the nodes of a reference that some releases of ONNX Runtime get wrong. By the spec, nothing changes."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_nodes


def without_empty_reversals(model: Model, reference: Model) -> Model:
    """ReverseSequence leaves garbage in a row of length 0 on release 1.18, and a length of 1 means the same.

    Only nodes that the reference has are changed, so that a fault in the candidate's own still shows.
    """
    shaky = {_identity(node) for node in all_nodes(reference.graph) if node.op_type == "ReverseSequence"}
    if not shaky:
        return model
    root = Patch(model.scope)
    for node in model.scope.all_nodes():
        if node.op == "ReverseSequence" and _identity(node.proto) in shaky:
            patch, lengths = root.inside(node.scope), node.input(1)
            missing = patch.builder.cast(patch.builder.op("Equal", lengths, 0), TensorProto.INT64)
            patch.edit(node).input[1] = patch.builder.op("Add", lengths, missing)
    return root.applied_to(model)


def _identity(node: NodeProto) -> tuple[str, ...]:
    return node.op_type, *node.input, *node.output
