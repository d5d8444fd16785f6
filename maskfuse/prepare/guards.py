"""Removes the Ifs with which PyTorch guards a change of shape, where it is certain which branch runs.

If(size == 1, Squeeze(x), x)        becomes        Squeeze(x)
x[:, t:t + 1]                                      Gather(x, [t]), which is known to have one step
"""

from __future__ import annotations

from maskfuse.graph import layout
from maskfuse.graph.builder import Builder
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import MOVES, NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Scope, Tensor
from maskfuse.match.loop_cells import is_step_of


def pin_step_slices(patch: Patch, node: Node, loop: Loop) -> None:
    body = patch.inside(loop.body)
    for inner in loop.body.nodes if any(inner.op in ("If", *NATIVE_OPS) for inner in loop.body.nodes) else ():
        cut = layout.step_slice_of(inner.outputs[0]) if inner.op == "Slice" else None
        if cut and is_step_of(loop, cut.position) and len(slice_ranges(inner)) == 1:
            body.define(inner.outputs[0], body.builder.op("Gather", inner.input(0), inner.input(1), axis=cut.axis))


def unguard(patch: Patch) -> None:
    for guard in patch.scope.live_nodes():
        branch = guard.branch_taken
        if branch and all(inner.outputs[0].is_constant or _only_moves(inner) for inner in branch.nodes):
            for output, result in zip(guard.outputs, branch.outputs, strict=True):
                patch.define(output, _copied(patch.builder, result, branch))


def _only_moves(node: Node) -> bool:
    return node.op in MOVES and len(node.outputs) == 1 and None not in node.inputs


def _copied(builder: Builder, tensor: Tensor, branch: Scope) -> str:
    if tensor.scope is not branch or tensor.is_constant or not tensor.node:
        return builder.name(tensor)
    return builder.copy(tensor.node, [_copied(builder, read, branch) for read in tensor.node.reads])[0]
