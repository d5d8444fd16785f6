"""Gives each state a tensor of its own, where the steps hand them on side by side in one.

    state -> Split -> c, h ... Concat(c', h') -> state        becomes        c, h ... c', h'

TensorFlow 1 does that with `state_is_tuple=False`. The view sees through a cut that undoes a Concat.
"""

from __future__ import annotations

import itertools

from maskfuse.graph.builder import Builder
from maskfuse.graph.layout import innermost_parts, joined_parts
from maskfuse.graph.loop_writer import Carried, declared
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.prepare.loops import LoopDraft

# The ways to choose between the new states and the old ones at a masked step.
_SELECTS = ("Where", "Add", "Mul")


def separate_states(patch: Patch, node: Node, loop: Loop) -> None:
    draft, outside = LoopDraft(patch, node, loop), patch.builder
    for slot, carried in zip(loop.slots, list(draft.slots), strict=True):
        joined, selects = _behind_selects(slot.after)
        parts = innermost_parts(joined) if joined else []
        widths = [width for part in parts if isinstance(width := (part.shape or (None,))[-1], int)]
        if len(widths) != len(parts) or len(parts) < 2 or (slot.before.shape or ())[1:] != (sum(widths),):
            continue
        separate = [
            Carried(
                outside.slice(slot.initial, [end - width], [end], [1]),
                declared(patch.names.tensor(), part.dtype, 2),
                declared(_columns(draft.body.builder, slot.after, selects, end - width, end), part.dtype, 2),
                patch.names.tensor(),
            )
            for part, width, end in zip(parts, widths, itertools.accumulate(widths), strict=True)
        ]
        draft.body.define(slot.before, draft.body.builder.concat([state.before.name for state in separate], 1))
        if slot.final:
            draft.results[slot.final] = outside.concat([state.final for state in separate], 1)
        draft.slots.remove(carried)
        draft.slots += separate
    draft.commit()


def _behind_selects(state: Tensor) -> tuple[Tensor | None, set[Tensor]]:
    """The Concat that a state is made from, and the selects of a blend or a Where that lie between them."""
    level, selects = [state.origin], set[Tensor]()
    for _ in range(3):
        if joined := next((tensor for tensor in level if joined_parts(tensor) != [tensor]), None):
            return joined, selects
        nodes = [t.node for t in level if t.node and t.op in _SELECTS and t.rank == 2 and t.scope is state.scope]
        nodes = [node for node in nodes if all(_is_narrow(t) or _is_as_wide(t, state) for t in node.reads)]
        selects.update(node.outputs[0] for node in nodes)
        level = [tensor.origin for node in nodes for tensor in node.reads if not _is_narrow(tensor)]
    return None, selects


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.shape is not None and tensor.shape[-1:] in ((), (1,))


def _is_as_wide(tensor: Tensor, state: Tensor) -> bool:
    return tensor.shape is not None and tensor.rank == 2 and tensor.shape[1:] == (state.shape or ())[1:]


def _columns(builder: Builder, tensor: Tensor, selects: set[Tensor], start: int, end: int) -> str:
    node = tensor.origin.node
    if node is None or tensor.origin not in selects:
        return builder.slice(tensor.origin, [start], [end], [1])
    return builder.op(node.op, *(t if _is_narrow(t) else _columns(builder, t, selects, start, end) for t in node.reads))


def bypass_joins(patch: Patch) -> None:
    """Through the Concat, each cell of a stack would keep the states of all the others alive."""
    for node in patch.scope.live_nodes():
        if node.op in ("Split", "Slice") and all(t.alias not in (None, node.input(0).origin) for t in node.outputs):
            for output in node.outputs:
                patch.define(output, output.origin)
