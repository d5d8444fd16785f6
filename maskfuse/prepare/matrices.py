"""Has a loop hand on its states and steps as matrices of batch by features, where the source gives them other shapes.

    [units]    [1, batch, units]    [batch, 1, units]    [batch, height, width, channels]

The body restores the source's shapes at its start, and the graph around the loop restores those of the results.
"""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.loop_writer import Sliced, declared
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Loop, Node, Scanned, Slot
from maskfuse.prepare.flattening import Flattening, flattening_of
from maskfuse.prepare.loops import LoopDraft
from maskfuse.prepare.step_slices import all_steps_read, shape_of_step, step_slices


def flatten_loop(patch: Patch, node: Node, loop: Loop) -> None:
    """Makes matrices of a loop's states. If any state needed that, it does the same for the inputs and the outputs."""
    draft = LoopDraft(patch, node, loop)
    states = [slot for slot in loop.slots if slot.kind == "state" and slot.before.dtype in FLOATS]
    is_image = any(inner.op == "Conv" for inner in loop.body.nodes)
    _flatten_states(draft, states, is_image)
    if not draft.body.is_empty and loop.trips is not None:
        for stacked in loop.stacked:
            _flatten_stacked_output(draft, stacked, is_image)
        states_are_vectors = all(slot.before.rank == 1 for slot in states)
        _flatten_inputs(draft, states_are_vectors, is_image)
    draft.commit()


def _flatten_states(draft: LoopDraft, states: list[Slot], is_image: bool) -> None:
    """Has the loop carry each of the states as a matrix, unless the state is a buffer that collects the outputs."""
    buffers = {stacked.whole for stacked in draft.loop.stacked}
    for index, slot in enumerate(draft.loop.slots):
        if slot not in states or slot.final in buffers or slot.initial.rank != slot.before.rank:
            continue
        flattening = flattening_of(slot.before.shape, is_image)
        if flattening:
            _flatten_state(draft, index, flattening)


def _flatten_state(draft: LoopDraft, index: int, flattening: Flattening) -> None:
    """Has the loop carry its slot at `index` as a matrix. All other nodes still see the source's shape."""
    outside = draft.patch.builder
    inside = draft.body.builder
    slot = draft.loop.slots[index]
    before = declared(draft.patch.names.tensor(), slot.before.dtype, 2)
    after = declared(flattening.to_matrix(inside, slot.after), slot.before.dtype, 2)
    draft.body.define(slot.before, flattening.from_matrix(inside, before.name))
    initial = flattening.to_matrix(outside, slot.initial)
    draft.slots[index] = replace(draft.slots[index], initial=initial, before=before, after=after)
    if slot.final:
        draft.results[slot.final] = flattening.from_matrix(outside, draft.slots[index].final)


def _flatten_inputs(draft: LoopDraft, states_are_vectors: bool, is_image: bool) -> None:
    """Flattens each input sequence before the loop, so that the body reads one matrix of it in each iteration."""
    outside = draft.patch.builder
    inside = draft.body.builder
    for tensor, cut in step_slices(draft.loop).items():
        shape = shape_of_step(cut)
        # Beside states that have a batch, a step of rank 1 holds a number for each row, and not the features of one.
        if tensor.shape != shape or (len(shape) <= 2 and not states_are_vectors):
            continue
        flattening = flattening_of(shape, is_image)
        if not flattening:
            continue
        steps = all_steps_read(outside, draft.loop, cut)
        matrices = flattening.to_matrix(outside, steps, leading=1)
        matrix = draft.step_of(matrices, tensor.dtype, 2)
        draft.body.define(tensor, flattening.from_matrix(inside, matrix))


def _flatten_stacked_output(draft: LoopDraft, stacked: Scanned, is_image: bool) -> None:
    """Has the loop stack matrices for one of its output sequences, and restores the source's shape after the loop.

    The sequence is a stacked output of the node, or a list that TorchScript fills in the loop and stacks afterwards.
    """
    outside = draft.patch.builder
    is_list = stacked.whole.op == "ConcatFromSequence"
    is_output_of_node = stacked.whole in draft.source.outputs[len(draft.loop.slots) :]
    flattening = flattening_of(stacked.slice.shape, is_image)
    if not flattening or not (is_list or is_output_of_node):
        return
    matrix = declared(flattening.to_matrix(draft.body.builder, stacked.slice), stacked.slice.dtype, 2)
    matrices = Sliced(draft.patch.names.tensor(), matrix)
    if is_output_of_node:
        draft.stacked[draft.loop.stacked.index(stacked)] = matrices
    else:
        draft.stacked.append(matrices)
    whole = flattening.from_matrix(outside, matrices.whole, leading=1)
    if stacked.reverse:
        whole = outside.flip(whole, 0, draft.loop.trips)
    if stacked.axis != 0:
        # The new output has its steps first, so they move to the axis that the source has them on.
        order = list(range(1, len(stacked.slice.dims) + 1))
        order.insert(stacked.axis, 0)
        whole = outside.op("Transpose", whole, perm=order)
    draft.results[stacked.whole] = whole
