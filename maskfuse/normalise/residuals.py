"""Splits a loop around a residual stack into one loop for each cell, with the additions between them.

    for each step:  a = x + cell1(x);  y = a + cell2(a)        becomes        a = x + loop1(x);  y = a + loop2(a)

At a masked step a new loop gives the state that it holds. The next cell skips that step as well, and never reads it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto

from maskfuse.graph.protos import names_read, numpy_type
from maskfuse.graph.view import Loop, Node
from maskfuse.match.residuals import Level, ResidualStack, residual_stack
from maskfuse.normalise.edit import Edit, Writer
from maskfuse.normalise.loops import LoopDraft, Sliced, declared


def split_residual_stack(edit: Edit, node: Node, loop: Loop) -> None:
    stack = residual_stack(node, loop)
    if stack is None:
        return
    write = Writer(edit, node.scope, [])
    # Every sequence here is time-major, and in the order of the iterations.
    source = _steps(write, stack, is_mask=False) if stack.levels[0].adds_input else ""
    sequences: list[str] = []
    for level in stack.levels:
        cell_loop = _loop_of(edit, node, loop, level, source, len(sequences))
        if {slot.before.name for slot in loop.slots} & {*names_read(cell_loop)}:
            return  # it still reads a state of another cell
        write.nodes.append(cell_loop)
        source = write("Add", source, cell_loop.output[-1]) if level.adds_input else cell_loop.output[-1]
        sequences.append(source)
    for result in stack.results:
        sequence = sequences[result.level]
        if result.is_zeroed:
            choices = [sequence, write.name_of(np.zeros((), numpy_type(stack.body.dtype)))]
            sequence = write("Where", _steps(write, stack, is_mask=True), *choices[:: -1 if stack.inverted else 1])
        if result.stacked.reverse:
            sequence = write("Gather", sequence, write.positions(stack.body.trips - 1, stack.body.trips, -1))
        order = [1, 0, 2] if result.stacked.axis else [0, 1, 2]
        write("Transpose", sequence, perm=order, into=result.stacked.whole.name)
    edit.replaced[node] = write.nodes
    # A list of outputs is joined by a node of its own.
    edit.replaced |= {joiner: [] for r in stack.results if (joiner := r.stacked.whole.node) and joiner is not node}


def _loop_of(edit: Edit, node: Node, loop: Loop, level: Level, source: str, number: int) -> NodeProto:
    draft, own = LoopDraft(edit, node, loop), (level.layer.hidden, level.layer.cell)
    draft.slots = [
        carried if slot in own or not number else replace(carried, final=edit.name("final"))
        for slot, carried in zip(loop.slots, draft.slots, strict=True)
        if slot in own or slot.kind != "state"
    ]
    for tensor in level.inputs:
        draft.read_step(tensor, source, axis=0, reverse=False)
    hidden = level.layer.hidden.after
    draft.stacked = [Sliced(edit.name("outputs"), declared(draft.inside("Identity", hidden.name), hidden))]
    return draft.node(f"/cell_{number}")


def _steps(write: Writer, stack: ResidualStack, is_mask: bool) -> str:
    """What the loop reads of its input or its mask, as a tensor of rank 3."""
    read = stack.mask if is_mask and stack.mask else stack.input
    first, reverse = stack.body.course(read)
    count, stride = stack.body.trips, -1 if reverse else 1
    if read.kind == "length":
        counters = write("Reshape", write.positions(first, count, stride), np.array([0, 1, 1], np.int64))
        lengths = read.tensor if read.tensor.rank == 2 else write.unsqueeze(read.tensor, 1)
        return write("Less", *(write("Cast", side, to=TensorProto.DOUBLE) for side in (counters, lengths)))
    steps = write.window(read.tensor, int(read.batch_major), first, count, stride)
    steps = steps if read.tensor.rank == 3 else write.unsqueeze(steps, 2)
    if read.padding is not None:
        steps = write("Not", write("Equal", steps, np.array(read.padding, numpy_type(read.tensor.dtype))))
    return write("Transpose", steps, perm=[1, 0, 2]) if read.batch_major else steps
