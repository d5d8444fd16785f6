"""Removes the Ifs that PyTorch puts around a change of shape, where it is certain which branch runs.

    If(size == 1, Squeeze(x), x)        becomes        Squeeze(x)
    x[:, t:t + 1]                       becomes        Gather(x, [t]), which is known to have one step

PyTorch's `squeeze` leaves an axis alone unless its size is 1, so the exporter tests every size that it does not know.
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
    """In a loop's body, turns each Slice that takes the current step into a Gather, whose result has a known size.

    Only a body with an If or a native op is changed, since only those nodes need to know that there is just one step.
    """
    if not any(inner.op == "If" or inner.op in NATIVE_OPS for inner in loop.body.nodes):
        return
    body = patch.inside(loop.body)
    for inner in loop.body.nodes:
        if inner.op != "Slice":
            continue
        cut = layout.step_slice_of(inner.outputs[0])
        if cut and is_step_of(loop, cut.position) and len(slice_ranges(inner)) == 1:
            sequence = inner.input(0)
            starts = inner.input(1)
            body.define(inner.outputs[0], body.builder.op("Gather", sequence, starts, axis=cut.axis))


def inline_known_branches(patch: Patch) -> None:
    """Replaces each If that has a constant condition by the branch that runs, if that branch only moves elements."""
    for node in patch.scope.live_nodes():
        branch = node.branch_taken
        if branch and all(map(_computes_nothing, branch.nodes)):
            results = _write_outside(patch.builder, branch)
            for output, result in zip(node.outputs, results, strict=True):
                patch.define(output, result)


def _computes_nothing(node: Node) -> bool:
    """Whether a node gives a constant, or only moves the elements of its input."""
    if node.outputs[0].is_constant:
        return True
    return node.op in MOVES and len(node.outputs) == 1 and None not in node.inputs


def _write_outside(builder: Builder, branch: Scope) -> list[Operand]:
    """Copies the nodes of a branch into the graph around it, and returns the copies of the branch's outputs."""
    copies: dict[Tensor, Operand] = {}
    for node in branch.live_nodes():
        if not node.outputs[0].is_constant:
            inputs = [copies.get(tensor, tensor) for tensor in node.reads]
            copies[node.outputs[0]] = builder.copy(node, inputs)[0]
    return [copies.get(tensor, tensor) for tensor in branch.outputs]
