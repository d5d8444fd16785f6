"""Removes the Ifs with which PyTorch guards a change of shape, where it is certain which branch runs.

If(size == 1, Squeeze(x), x)        becomes        Squeeze(x)
x[:, t:t + 1]                                      Gather(x, [t]), which is known to have one step
"""

from __future__ import annotations

from maskfuse.graph import layout
from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import MOVES, NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Scope, Tensor
from maskfuse.match.loop_cells import is_step_of


def pin_step_slices(patch: Patch, node: Node, loop: Loop) -> None:
    if not any(inner.op in ("If", *NATIVE_OPS) for inner in loop.body.nodes):
        return
    body = patch.inside(loop.body)
    for inner in loop.body.nodes:
        cut = layout.step_slice_of(inner.outputs[0]) if inner.op == "Slice" else None
        if cut and is_step_of(loop, cut.position) and len(slice_ranges(inner)) == 1:
            body.define(inner.outputs[0], body.builder.op("Gather", inner.input(0), inner.input(1), axis=cut.axis))


def unguard(patch: Patch) -> None:
    for guard in patch.scope.live_nodes():
        branch = guard.branch_taken
        if branch and all(inner.outputs[0].is_constant or _only_moves(inner) for inner in branch.nodes):
            results = _copied(patch.builder, branch)
            for output, result in zip(guard.outputs, results, strict=True):
                patch.define(output, result)


def _only_moves(node: Node) -> bool:
    return node.op in MOVES and len(node.outputs) == 1 and None not in node.inputs


def _copied(builder: Builder, branch: Scope) -> list[Operand]:
    """The outputs of a branch, whose nodes are written again outside it."""
    copies: dict[Tensor, Operand] = {}
    for node in branch.live_nodes():
        if not node.outputs[0].is_constant:
            inputs = [copies.get(tensor, tensor) for tensor in node.reads]
            copies[node.outputs[0]] = builder.copy(node, inputs)[0]
    return [copies.get(tensor, tensor) for tensor in branch.outputs]
