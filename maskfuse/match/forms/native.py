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
from maskfuse.ir.recurrence import (
    NATIVE_FORM,
    InitialState,
    LengthMask,
    Output,
    Recurrence,
    Sequence,
    final_states,
)
from maskfuse.ir.refusal import Refusal
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Search
from maskfuse.match.weights import native_cells


def searches(scope: Scope) -> Iterator[Search]:
    for node in scope.live_nodes():
        if node.op in NATIVE_OPS:
            yield Search(NATIVE_FORM, node, functools.partial(recurrences_of, node))


def recurrences_of(node: Node) -> list[Recurrence]:
    native, cells = Native(node), native_cells(node)
    x, lengths = native.x.origin, native.lengths
    if not x.shape or x.rank != 3 or (lengths and lengths.rank != 1):
        raise Refusal("shape", "the ranks of its input and its lengths are not known")
    if any(state and state.uniform != 0 and state.rank != 3 for state in native.initial):
        raise Refusal("shape", "the rank of its initial state is not known")
    require_kernel(x.dtype)
    steps, batch = x.shape[:2]
    mask = LengthMask(lengths.origin) if lengths and lengths.uniform != steps else None
    forward = Sequence(x, batch_major=False, first=0, reverse=False)
    recurrences = []
    for index, cell in enumerate(cells):
        reverse, (sequence, *finals) = index == 1 or native.direction == "reverse", node.outputs
        outputs = [Output(sequence, "sequence", "zero", reverse=reverse, stack_axis=1)]
        outputs += final_states(finals, "previous" if mask else "state", stack_axis=0)
        recurrences.append(
            Recurrence(
                form=NATIVE_FORM,
                node=node,
                cell=cell,
                dtype=x.dtype,
                input=forward.mirrored(steps) if reverse else forward,
                steps=steps,
                batch=batch,
                mask=mask.mirrored(steps) if mask and reverse else mask,
                initial=tuple(
                    InitialState(t.origin, (0, index)) if t and t.uniform != 0 else None for t in native.initial
                ),
                outputs=tuple(output for output in outputs if output.tensor.name),
                interior=frozenset(node.outputs),
            )
        )
    return recurrences
