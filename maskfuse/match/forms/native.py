"""LSTM, GRU and RNN nodes, so that a target can write them in its own way.

The node's own meaning is kept: a row runs its first `length` steps and emits zeros after them. As in ONNX Runtime, a
row of length 0 has final states of zero.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from maskfuse.graph.native import Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.view import Node, Scope
from maskfuse.ir.recurrence import NATIVE_FORM, Cell, Output, Recurrence, Sequence, final_states
from maskfuse.ir.refusal import Refusal
from maskfuse.match.inputs import mask_of_lengths, stacked_state
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Search
from maskfuse.match.weights import native_cells


def searches(scope: Scope) -> Iterator[Search]:
    """A search for each native node."""
    for node in scope.live_nodes():
        if node.op in NATIVE_OPS:
            yield Search(NATIVE_FORM, node, functools.partial(recurrences_of, node))


def recurrences_of(node: Node) -> list[Recurrence]:
    """A recurrence for each direction of a native node."""
    native = Native(node)
    cells = native_cells(node)
    if native.x.origin.rank != 3 or (native.lengths and native.lengths.rank != 1):
        raise Refusal("shape", "the ranks of its input and its lengths are not known")
    if any(state and state.uniform != 0 and state.rank != 3 for state in native.initial):
        raise Refusal("shape", "the rank of its initial state is not known")
    require_kernel(native.x.origin.dtype)
    return [_direction(node, cell, index) for index, cell in enumerate(cells)]


def _direction(node: Node, cell: Cell, index: int) -> Recurrence:
    """The recurrence of the node's first direction, or with index 1 of the backward one of a bidirectional node."""
    native = Native(node)
    x = native.x.origin
    steps = x.dim(0)
    reverse = index == 1 or native.direction == "reverse"
    forward = Sequence(x, batch_major=False, first=0, reverse=False)
    mask = mask_of_lengths(native.lengths, steps, reverse)
    sequence, *finals = node.outputs
    outputs = [Output(sequence, "sequence", "zero", reverse=reverse, stack_axis=1)]
    outputs += final_states(finals, "previous" if mask else "state", stack_axis=0)
    return Recurrence(
        form=NATIVE_FORM,
        node=node,
        cell=cell,
        dtype=x.dtype,
        input=forward.mirrored(steps) if reverse else forward,
        steps=steps,
        batch=x.dim(1),
        mask=mask,
        initial=tuple(stacked_state(state, axis=0, direction=index) for state in native.initial),
        outputs=tuple(output for output in outputs if output.tensor.name),
        interior=frozenset(node.outputs),
    )
