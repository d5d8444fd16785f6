"""Splits a loop around a residual stack into one loop for each cell, with the additions between them.

    for each step:  a = x + cell1(x);  y = a + cell2(a)        becomes        a = x + loop1(x);  y = a + loop2(a)

At a masked step a new loop gives the state that it holds. The next cell skips that step as well, and never reads it.
"""

from __future__ import annotations

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.loop_writer import Sliced, declared
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import names_read, numpy_type
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.lower.mask import flags_in_order
from maskfuse.match.inputs import mask_from
from maskfuse.match.residuals import Level, ResidualStack, residual_stack
from maskfuse.prepare.loops import LoopDraft


def split_residual_stack(patch: Patch, node: Node, loop: Loop) -> None:
    stack = residual_stack(node, loop)
    if stack is None:
        return
    builder = patch.builder
    results = dict[Tensor, str]()
    # Every sequence here is time-major, and in the order of the iterations.
    source = _input_steps(builder, stack) if stack.levels[0].adds_input else ""
    sequences: list[str] = []
    for level in stack.levels:
        draft = _loop_of(patch, node, loop, level, source)
        cell_loop = draft.node(f"/cell_{len(sequences)}")
        if {slot.before.name for slot in loop.slots} & {*names_read(cell_loop)}:
            return  # it still reads a state of another cell
        builder.nodes.append(cell_loop)
        results |= {tensor: name for tensor, name in draft.results.items() if name in cell_loop.output}
        source = builder.op("Add", source, cell_loop.output[-1]) if level.adds_input else cell_loop.output[-1]
        sequences.append(source)
    for result in stack.results:
        sequence = sequences[result.level]
        if result.is_zeroed:
            sequence = _zeroed_where_masked(builder, stack, sequence)
        sequence = builder.flip(sequence, 0, stack.body.trips) if result.stacked.reverse else sequence
        results[result.stacked.whole] = builder.swap(sequence, 3) if result.stacked.axis else sequence
    for tensor, name in results.items():
        patch.define(tensor, name)


def _loop_of(patch: Patch, node: Node, loop: Loop, level: Level, source: str) -> LoopDraft:
    draft = LoopDraft(patch, node, loop)
    own = (level.layer.hidden, level.layer.cell)
    pairs = zip(loop.slots, draft.slots, strict=True)
    draft.slots = [carried for slot, carried in pairs if slot in own or slot.kind != "state"]
    for tensor in level.inputs:
        draft.body.define(tensor, draft.step_of(source, tensor.dtype, tensor.rank))
    hidden = level.layer.hidden.after
    draft.stacked = [Sliced(patch.names.tensor(), declared(draft.body.builder.op("Identity", hidden), hidden.dtype, 2))]
    return draft


def _input_steps(builder: Builder, stack: ResidualStack) -> str:
    """What the loop reads of its input."""
    read = stack.input
    first, reverse = stack.body.course(read)
    steps = builder.window(read.tensor, int(read.batch_major), first, stack.body.trips, -1 if reverse else 1)
    return builder.swap(steps, 3) if read.batch_major else steps


def _zeroed_where_masked(builder: Builder, stack: ResidualStack, sequence: str) -> str:
    assert stack.mask is not None
    first, reverse = stack.body.course(stack.mask)
    mask = mask_from(stack.mask, first, reverse, stack.inverted)
    is_valid = builder.unsqueeze(flags_in_order(builder, mask, stack.body.trips), 2)
    return builder.op("Where", is_valid, sequence, np.zeros((), numpy_type(stack.body.dtype)))
