"""ONNX Runtime 1.18 to 1.32 warns on loading if a subgraph reads both ends of a node that may be a no-op.

The subgraph reads the node's input through a Reshape to its own shape instead.
"""

from __future__ import annotations

from maskfuse.graph.operators import POSSIBLE_NO_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node, Tensor


def keep_captures_apart(patch: Patch) -> None:
    """Gives each subgraph that maskfuse wrote a copy of each tensor that it reads both before and after a no-op."""
    for node in patch.scope.live_nodes():
        if node.is_ours and node.bodies:
            for tensor in _read_before_and_after_a_no_op(node):
                same = patch.builder.op("Reshape", tensor, patch.builder.op("Shape", tensor))
                _redirect_in_bodies(patch, node, tensor, same)


def _read_before_and_after_a_no_op(node: Node) -> list[Tensor]:
    """The tensors that a node's subgraphs read both directly, and through an outer node that may be a no-op."""
    sources = [tensor.node.input(0) for tensor in node.reads if tensor.node and tensor.op in POSSIBLE_NO_OPS]
    return [tensor for tensor in dict.fromkeys(sources) if tensor in node.reads]


def _redirect_in_bodies(patch: Patch, node: Node, tensor: Tensor, value: str) -> None:
    """Makes every node in the subgraphs of `node` read `value` in place of `tensor`."""
    for body in node.bodies.values():
        for inner in body.all_nodes():
            if tensor in inner.inputs:
                patch.inside(inner.scope).redirect(inner, tensor, value)
