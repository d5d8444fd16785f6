"""Works out ranks backwards, from how tensors are used. Inference cannot tell the rank after a custom operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from maskfuse.graph.fold import REDUCTIONS
from maskfuse.graph.operators import ELEMENTWISE

# The shape of each initializer, by its name.
_StoredShapes = Mapping[str, list[int]]


def implied_ranks(graph: GraphProto, ordered: Sequence[NodeProto]) -> dict[str, int]:
    """The ranks that tensors must have for a later Transpose to run, by name. `ordered` has the graph's nodes."""
    ranks: dict[str, int] = {}
    stored = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in reversed(ordered):
        operands = _operands_with_axes(node, stored)
        perm = _attribute(node, "perm") if node.op_type == "Transpose" else None
        if perm is not None and operands:
            ranks[operands[0]] = len(perm.ints)
        elif node.output and node.input and not node.domain and node.output[0] in ranks:
            ranks |= _ranks_of_inputs(node, ranks[node.output[0]], stored)
    return ranks


def _ranks_of_inputs(node: NodeProto, result_rank: int, stored: _StoredShapes) -> dict[str, int]:
    """The ranks of a node's inputs that follow from the rank of its result, by name."""
    first = node.input[0]
    last = node.input[-1]
    if node.op_type in ELEMENTWISE:
        operands = _operands_with_axes(node, stored)
        return {operands[0]: result_rank} if len(operands) == 1 else {}
    if node.op_type in REDUCTIONS:
        keepdims = _attribute(node, "keepdims")
        return {first: result_rank} if keepdims is None or keepdims.i else {}
    if node.op_type == "Unsqueeze":
        added = _count_added_axes(node, stored)
        return {} if added is None else {first: result_rank - added}
    is_embedding = node.op_type == "Gather" and len(stored.get(first, [])) == 2
    return {last: result_rank - 1} if is_embedding and result_rank else {}


def _count_added_axes(unsqueeze: NodeProto, stored: _StoredShapes) -> int | None:
    """How many axes an Unsqueeze node adds, if an attribute or an initializer lists them."""
    axes = _attribute(unsqueeze, "axes")
    if axes is not None:
        return len(axes.ints)
    shape = stored.get(unsqueeze.input[-1], [])
    return shape[0] if len(shape) == 1 else None


def _operands_with_axes(node: NodeProto, stored: _StoredShapes) -> list[str]:
    """The node's inputs, without those that are stored scalars."""
    return [name for name in node.input if name and stored.get(name) != []]


def _attribute(node: NodeProto, name: str) -> AttributeProto | None:
    return next((attribute for attribute in node.attribute if attribute.name == name), None)
