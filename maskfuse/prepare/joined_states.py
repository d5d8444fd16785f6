"""Gives each state a tensor of its own, where the steps hand them on side by side in one.

    state -> Split -> c, h ... Concat(c', h') -> state        becomes        c, h ... c', h'

TensorFlow 1 does that with `state_is_tuple=False`. The view sees through a cut that undoes a Concat.
"""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.layout import innermost_parts, joined_parts
from maskfuse.graph.loop_writer import Carried, declared
from maskfuse.graph.operators import BLEND_PARTS, SLICES
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Slot, Tensor
from maskfuse.prepare.loops import LoopDraft

# The most nodes between the joined states and the end of the step: the Mul and the Add of `m * new + (1 - m) * old`.
_MAX_BLEND_DEPTH = 2


class _JoinedState(NamedTuple):
    """How a step makes a state that holds several states side by side."""

    # The new states, in the order of their columns.
    parts: list[Tensor]
    # The tensors after the Concat that choose between the new states and the old ones, as a masked step does.
    blends: set[Tensor]


def separate_states(patch: Patch, node: Node, loop: Loop) -> None:
    """Replaces each slot of a loop that holds several states side by side by one slot for each state."""
    draft = LoopDraft(patch, node, loop)
    for slot, carried in zip(loop.slots, list(draft.slots), strict=True):
        joined = _joined_state(slot.after)
        if joined is None or not _fills_slot(joined.parts, slot):
            continue
        states = _new_slots(draft, slot, joined)
        # Nodes that read the joined state get a Concat of the separate ones, which the view sees through.
        draft.body.define(slot.before, draft.body.builder.concat([state.before.name for state in states], 1))
        if slot.final:
            draft.results[slot.final] = patch.builder.concat([state.final for state in states], 1)
        draft.slots.remove(carried)
        draft.slots += states
    draft.commit()


def _joined_state(state: Tensor) -> _JoinedState | None:
    """Searches upstream from a step's new state, through the nodes of a mask's blend, for a Concat of columns."""
    candidates = [state.origin]
    blends: set[Tensor] = set()
    for _ in range(_MAX_BLEND_DEPTH + 1):
        for tensor in candidates:
            if joined_parts(tensor) != [tensor]:
                return _JoinedState(innermost_parts(tensor), blends)
        nodes = [tensor.node for tensor in candidates if tensor.node and _is_blend_of(tensor.node, state)]
        blends.update(node.outputs[0] for node in nodes)
        candidates = [operand.origin for node in nodes for operand in node.reads if not _is_one_wide(operand)]
    return None


def _is_blend_of(node: Node, state: Tensor) -> bool:
    """Whether a node of the step may be part of a blend: each operand has one column, or as many as the state."""
    result = node.outputs[0]
    if node.op not in BLEND_PARTS or result.rank != 2 or result.scope is not state.scope:
        return False
    return all(_is_one_wide(operand) or _is_as_wide(operand, state) for operand in node.reads)


def _is_one_wide(tensor: Tensor) -> bool:
    """Whether a tensor is a scalar or has one column, so that it broadcasts to all columns alike."""
    return tensor.shape is not None and tensor.shape[-1:] in ((), (1,))


def _is_as_wide(tensor: Tensor, state: Tensor) -> bool:
    return tensor.rank == 2 and tensor.dims[1:] == state.dims[1:]


def _fills_slot(parts: list[Tensor], slot: Slot) -> bool:
    """Whether there are several parts, and their fixed widths add up to the width of the slot's matrix."""
    if len(parts) < 2 or not all(part.dims and isinstance(part.dim(-1), int) for part in parts):
        return False
    total_width = sum(part.fixed_shape[-1] for part in parts)
    return slot.before.dims[1:] == (total_width,)


def _new_slots(draft: LoopDraft, slot: Slot, joined: _JoinedState) -> list[Carried]:
    """A slot for each part of a joined state, which carries that part's columns of the old slot."""
    names = draft.patch.names
    slots = []
    start = 0
    for part in joined.parts:
        end = start + part.fixed_shape[-1]
        initial = draft.patch.builder.slice(slot.initial, [start], [end], [1])
        before = declared(names.tensor(), part.dtype, 2)
        new_value = _columns_of(draft.body.builder, slot.after, joined.blends, start, end)
        slots.append(Carried(initial, before, declared(new_value, part.dtype, 2), names.tensor()))
        start = end
    return slots


def _columns_of(builder: Builder, tensor: Tensor, blends: set[Tensor], start: int, end: int) -> str:
    """Writes the columns `start:end` of a tensor. A blend is written again, on those columns of its operands."""
    node = tensor.origin.node
    if node is None or tensor.origin not in blends:
        return builder.slice(tensor.origin, [start], [end], [1])
    operands: list[Operand] = []
    for operand in node.reads:
        operands.append(operand if _is_one_wide(operand) else _columns_of(builder, operand, blends, start, end))
    return builder.op(node.op, *operands)


def bypass_joins(patch: Patch) -> None:
    """Where a Split or a Slice only undoes a Concat, has its readers read the inputs of that Concat directly.

    Through the Concat, each cell of a stack would keep the states of all the others alive.
    """
    for node in patch.scope.live_nodes():
        if node.op not in SLICES:
            continue
        whole = node.input(0).origin
        if all(output.alias is not None and output.alias is not whole for output in node.outputs):
            for output in node.outputs:
                patch.define(output, output.origin)
