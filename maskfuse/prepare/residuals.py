"""Splits a loop around a residual stack into one loop for each cell, with the additions between them.

    for each step:  a = x + cell1(x);  y = a + cell2(a)        becomes        a = x + loop1(x);  y = a + loop2(a)

At a masked step a new loop gives the state that it holds. The next cell skips that step as well, and never reads it.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.loop_writer import Sliced, declared
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import names_read, numpy_type
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.lower.mask import flags_in_order
from maskfuse.match.inputs import mask_from
from maskfuse.match.residuals import Level, ResidualStack, StackedOutput, residual_stack
from maskfuse.prepare.loops import LoopDraft


def split_residual_stack(patch: Patch, node: Node, loop: Loop) -> None:
    """If a loop holds a residual stack, replaces it by one loop for each cell, with the additions between them."""
    stack = residual_stack(node, loop)
    if stack is None:
        return
    builder = patch.builder
    new_values: dict[Tensor, str] = {}
    # What each cell passes on to the next. Every sequence here is time-major, and in the order of the iterations.
    sequences: list[str] = []
    # The first cell reads its input as the source does, so that sequence is needed only for an addition.
    sequence = _input_steps(builder, stack) if stack.levels[0].adds_input else ""
    for index, level in enumerate(stack.levels):
        draft = _draft_of_one_cell(patch, node, loop, level, sequence)
        cell_loop = draft.node(f"/cell_{index}")
        if _reads_state_of_another_cell(cell_loop, loop):
            return
        builder.nodes.append(cell_loop)
        new_values |= {tensor: name for tensor, name in draft.results.items() if name in cell_loop.output}
        cell_outputs = cell_loop.output[-1]
        sequence = builder.op("Add", sequence, cell_outputs) if level.adds_input else cell_outputs
        sequences.append(sequence)
    for result in stack.results:
        new_values[result.stacked.whole] = _as_source_gives(builder, stack, result, sequences[result.level])
    for tensor, name in new_values.items():
        patch.define(tensor, name)


def _draft_of_one_cell(patch: Patch, node: Node, loop: Loop, level: Level, sequence_below: str) -> LoopDraft:
    """A copy of the loop that carries the states of one cell alone, and whose last output is that cell's sequence.

    Where the source's cell reads the cell below it, the copy reads a step of `sequence_below`.
    """
    draft = LoopDraft(patch, node, loop)
    own_states = (level.layer.hidden, level.layer.cell)
    slots = zip(loop.slots, draft.slots, strict=True)
    draft.slots = [carried for slot, carried in slots if slot in own_states or slot.kind != "state"]
    for tensor in level.inputs:
        draft.body.define(tensor, draft.step_of(sequence_below, tensor.dtype, tensor.rank))
    hidden = level.layer.hidden.after
    sequence_name = patch.names.tensor()
    step = declared(draft.body.builder.op("Identity", hidden), hidden.dtype, 2)
    draft.stacked = [Sliced(sequence_name, step)]
    return draft


def _reads_state_of_another_cell(cell_loop: NodeProto, source: Loop) -> bool:
    """Whether a new loop reads a state of the source's loop that the new loop does not carry."""
    states = {slot.before.name for slot in source.slots}
    return not states.isdisjoint(names_read(cell_loop))


def _input_steps(builder: Builder, stack: ResidualStack) -> str:
    """The steps that the loop reads of its input, time-major and in the order of the iterations."""
    read = stack.input
    first, reverse = stack.body.course(read)
    steps_axis = 1 if read.batch_major else 0
    stride = -1 if reverse else 1
    steps = builder.window(read.tensor, steps_axis, first, stack.body.trips, stride)
    return builder.swap(steps, 3) if read.batch_major else steps


def _as_source_gives(builder: Builder, stack: ResidualStack, result: StackedOutput, sequence: str) -> str:
    """A cell's sequence with the masked steps, the order and the layout that an output of the source's loop has."""
    if result.is_zeroed:
        sequence = _zeroed_where_masked(builder, stack, sequence)
    if result.stacked.reverse:
        sequence = builder.flip(sequence, 0, stack.body.trips)
    if result.stacked.axis == 1:
        sequence = builder.swap(sequence, 3)
    return sequence


def _zeroed_where_masked(builder: Builder, stack: ResidualStack, sequence: str) -> str:
    """A time-major sequence with zeros at the steps that the stack's mask skips."""
    assert stack.mask is not None
    first, reverse = stack.body.course(stack.mask)
    mask = mask_from(stack.mask, first, reverse, stack.inverted)
    is_valid = builder.unsqueeze(flags_in_order(builder, mask, stack.body.trips), 2)
    return builder.op("Where", is_valid, sequence, np.zeros((), numpy_type(stack.body.dtype)))
