"""Gives each state a slot of its own, where a loop carries them side by side in one tensor.

    state -> Split -> c, h ... Concat(c', h') -> state        becomes        c, h ... c', h'

TensorFlow 1 does that with `state_is_tuple=False`. The view sees through the Concat that joins the new slots.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from maskfuse.graph.layout import joined_parts
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.normalise.edit import Edit
from maskfuse.normalise.loops import Carried, LoopDraft, declared


def separate_states(edit: Edit, node: Node, loop: Loop) -> None:
    draft, outside = LoopDraft(edit, node, loop), edit.writer(node.scope)
    for slot, carried in zip(loop.slots, list(draft.slots), strict=True):
        parts = list(_parts(slot.after))
        widths = [width for part in parts if isinstance(width := (part.shape or (None,))[-1], int)]
        if len(widths) != len(parts) or len(parts) < 2 or (slot.before.shape or ())[1:] != (sum(widths),):
            continue
        separate = [
            Carried(
                outside.columns(slot.initial, end - width, end),
                declared(edit.name("state"), part),
                declared(draft.inside("Identity", part), part),
                edit.name("final"),
            )
            for part, width, end in zip(parts, widths, itertools.accumulate(widths), strict=True)
        ]
        draft.inside("Concat", *(state.before.name for state in separate), axis=1, into=slot.before.name)
        outside("Concat", *(state.final for state in separate), axis=1, into=carried.final)
        draft.slots.remove(carried)
        draft.slots += separate
    if len(draft.slots) > len(loop.slots):
        edit.replaced[node] = [draft.node()]


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    for part in joined_parts(tensor.origin):
        yield from [part] if part is tensor.origin else _parts(part)
