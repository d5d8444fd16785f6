"""Removes the Ifs with which PyTorch guards a change of shape, where it is certain which branch runs.

If(size == 1, Squeeze(x), x)        becomes        Squeeze(x)
x[:, t:t + 1]                                      Gather(x, [t]), which is known to have one step
"""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.graph import layout
from maskfuse.graph.fold import MOVES, slice_ranges
from maskfuse.graph.protos import NATIVE_OPS
from maskfuse.graph.view import Loop, Node, Scope, Tensor
from maskfuse.match.loop_cells import is_step_of
from maskfuse.normalise.edit import Edit, Operand, Writer
from maskfuse.normalise.loops import LoopDraft


def pin_step_slices(edit: Edit, node: Node, loop: Loop) -> None:
    if not any(inner.op in ("If", *NATIVE_OPS) for inner in loop.body.nodes):
        return
    draft = LoopDraft(edit, node, loop)
    for inner in loop.body.nodes:
        cut = layout.step_slice_of(inner.outputs[0]) if inner.op == "Slice" else None
        if cut and is_step_of(loop, cut.position) and len(slice_ranges(inner)) == 1:
            draft.drop(inner)
            draft.inside("Gather", inner.input(0), inner.input(1), axis=cut.axis, into=inner.outputs[0].name)
    draft.commit()


def unguard_loop(edit: Edit, node: Node, loop: Loop) -> None:
    draft = LoopDraft(edit, node, loop)
    for guard, branch in _decided(loop.body):
        draft.drop(guard)
        _inline(draft.inside, guard, branch)
    draft.commit()


def unguard_unrolled_steps(edit: Edit, scope: Scope) -> None:
    for guard, branch in _decided(scope):
        _inline(Writer(edit, scope, edit.replaced.setdefault(guard, [])), guard, branch)


def _decided(scope: Scope) -> Iterator[tuple[Node, Scope]]:
    for node in scope.live_nodes():
        branch = node.branch_taken
        if branch and all(inner.outputs[0].compute or _only_moves(inner) for inner in branch.nodes):
            yield node, branch


def _only_moves(node: Node) -> bool:
    return node.op in MOVES and len(node.outputs) == 1 and None not in node.inputs


def _inline(write: Writer, guard: Node, branch: Scope) -> None:
    def copied(tensor: Tensor) -> Operand:
        node = tensor.node
        if tensor.scope is not branch or tensor.compute or not node:
            return tensor
        return write(node.op, *map(copied, node.reads), **node.attributes)

    for output, result in zip(guard.outputs, branch.outputs, strict=True):
        write("Identity", copied(result), into=output.name)
