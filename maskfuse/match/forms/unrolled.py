"""Recurrences written as a flat chain of identical steps."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, broadcast
from maskfuse.graph.native import is_native_step
from maskfuse.graph.operators import CELL_ENTRIES
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.ir.recurrence import InitialState, Kept, Mask, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.match import reads
from maskfuse.match.chain_outputs import outputs_of
from maskfuse.match.chain_steps import ChainStep
from maskfuse.match.chains import Chain, UnrolledSteps
from maskfuse.match.flat_step import FlatStep
from maskfuse.match.inputs import InputStep, consumers, hand_over, mask_from, sequence_from
from maskfuse.match.landmarks import Landmarks
from maskfuse.match.reads import Read
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Finding, Search

# For each index in one sequence, the tensors that hold that step.
_Slices = dict[int, list[InputStep]]


def searches(scope: Scope) -> Iterator[Search]:
    """A search for each sequence that is taken apart into steps."""
    sequences = _sliced_sequences(scope)
    if not sequences:
        return
    landmarks = Landmarks(scope)
    for source, slices in sequences.items():
        first_taken = next(iter(slices.values()))
        node = first_taken[0].tensor.node
        if node:
            yield Search("unrolled", node, functools.partial(_match, source, slices, landmarks))


def _match(source: Read, slices: _Slices, landmarks: Landmarks) -> list[Finding]:
    """The layers over one sequence, or else a report of steps that look like a layer's."""
    steps = UnrolledSteps(source, landmarks)
    for index, entries in slices.items():
        if all(isinstance(entry.width, int) for entry in entries):
            step = FlatStep(entries[0].tensor.dtype, landmarks)
            steps.add(index, step, {entry.tensor: entry.value_in(step) for entry in entries})
    return list(_layers_over(steps, below=None)) or _unrecognised(steps)


def _sliced_sequences(scope: Scope) -> dict[Read, _Slices]:
    """Each sequence that has several steps taken from it, or is one step long, with the tensors of those steps."""
    sequences: dict[Read, _Slices] = {}
    for node in scope.nodes:
        for tensor in node.outputs:
            entry = _as_input_step(tensor) if tensor in scope.live else None
            if entry and isinstance(entry.read.index, int):
                slices = sequences.setdefault(replace(entry.read, index=0), {})
                slices.setdefault(entry.read.index, []).append(entry)
    return {source: slices for source, slices in sequences.items() if len(slices) > 1 or _is_one_step(source)}


def _as_input_step(tensor: Tensor) -> InputStep | None:
    """The tensor as one step of a sequence of features, if it is one."""
    if tensor.is_constant or tensor.alias or not tensor.dtype:
        return None
    try:
        step_slice = layout.step_slice_of(tensor)
        read = reads.read_of(step_slice) if step_slice else None
        return InputStep(tensor, read) if read and read.kind == "input" else None
    except NotKnown:
        return None


def _is_one_step(source: Read) -> bool:
    """Whether a sequence is one step long. What a native op gives for one step does not count, as it is an output."""
    if source.tensor.dim(source.steps_axis) != 1:
        return False
    maker = layout.before_reshapes(source.tensor).node
    return not (maker and is_native_step(maker))


def _layers_over(steps: UnrolledSteps, below: Recurrence | None) -> Iterator[Finding]:
    """The layers over one sequence, each followed by those that read its outputs step by step.

    `below` is the layer whose outputs the sequence is, if it is no tensor of the graph.
    """
    chains = steps.lone_steps() if len(steps.steps) == 1 else steps.chains()
    for chain in chains:
        recurrence = _recurrence(steps.source, chain)
        if below and not _can_stack(recurrence, below):
            continue
        try:
            require_kernel(recurrence.dtype)
            chain.steps[-1].step.require_all_features(chain.cell)
        except Refusal as refusal:
            yield Kept.despite(recurrence, refusal)
            continue
        if len(chain.steps) > 1 and _feeds_another_cell(chain.steps[0], chain.steps[1]):
            yield from _with_layers_above(recurrence, chain, steps.landmarks)
        else:
            yield recurrence


def _with_layers_above(recurrence: Recurrence, chain: Chain, landmarks: Landmarks) -> list[Finding]:
    """A layer, followed by those that take each of its outputs as their input. It hands them a sequence of those."""
    units = chain.cell.hidden_size
    shape = (recurrence.steps, recurrence.batch, units)
    output, sequence = hand_over(recurrence.node.scope, recurrence.dtype, shape, recurrence.input.reverse)
    above = UnrolledSteps(Read("input", sequence.tensor, 0), landmarks)
    in_order_of_time = chain.steps[::-1] if sequence.reverse else chain.steps
    for index, chain_step in enumerate(in_order_of_time):
        step = FlatStep(recurrence.dtype, landmarks)
        x = step.leaf(above.source, units)
        above.add(index, step, dict.fromkeys(chain_step.valid_outputs(), x))
    layers_above = list(_layers_over(above, below=recurrence))
    if not layers_above:
        return [recurrence]
    return [replace(recurrence, outputs=(*recurrence.outputs, output)), *layers_above]


def _feeds_another_cell(step: ChainStep, following: ChainStep) -> bool:
    """Whether a step's output goes into a product that is not the following step's."""
    for tensor in step.valid_outputs():
        for user in consumers(tensor):
            if user.op not in CELL_ENTRIES or user.outputs[0] in following.step.values:
                continue
            # A Concat of another rank stacks the outputs, and joins no operands of a product.
            if user.op != "Concat" or user.outputs[0].rank == 2:
                return True
    return False


def _can_stack(recurrence: Recurrence, below: Recurrence) -> bool:
    """Whether a cell may read the raw outputs of the one below: it has the same rows, and skips the same steps."""
    if recurrence.batch != below.batch:
        return False
    if not below.mask:
        return True
    runs_same_way = recurrence.input.reverse == below.input.reverse
    return runs_same_way and recurrence.steps == below.steps and recurrence.mask == below.mask


def _recurrence(source: Read, chain: Chain) -> Recurrence:
    """The layer that a chain of steps over the sequence `source` is."""
    first = chain.steps[0]
    second = chain.steps[1] if len(chain.steps) > 1 else first
    batch = _batch_of(chain)
    states = (first.h, first.c) if chain.cell.kind == "LSTM" else (first.h,)
    node = next(iter(first.outputs)).node
    assert node is not None
    return Recurrence(
        form="unrolled",
        node=node,
        cell=chain.cell,
        dtype=first.step.dtype,
        input=sequence_from(source, first.index, reverse=second.index < first.index),
        steps=len(chain.steps),
        batch=batch,
        mask=_mask_of(first, second),
        initial=tuple(InitialState(state) if state else None for state in states),
        outputs=tuple(outputs_of(chain, batch)),
        interior=frozenset(tensor for step in chain.steps for tensor in step.inner_tensors()),
    )


def _batch_of(chain: Chain) -> Dim:
    """The number of rows that the outputs of all steps broadcast to."""
    last_output = next(iter(chain.steps[-1].outputs))
    batch = last_output.dim(0)
    for step in chain.steps:
        for tensor in step.outputs:
            batch = broadcast(batch, tensor.dim(0))
    return batch


def _mask_of(first: ChainStep, second: ChainStep) -> Mask | None:
    """The mask of a chain, whose first two steps show where it starts and which way it is read."""
    if not first.mask or not second.mask:
        return None
    reverse = second.mask.index - first.mask.index == -1
    return mask_from(first.mask, first.mask.index, reverse, first.inverted)


def _unrecognised(steps: UnrolledSteps) -> list[Finding]:
    """Reports steps that each mix their input with a state, as a cell's would, without being one."""
    mixing = []
    for index in sorted(steps.steps):
        node = _mixing_node(steps, index)
        if node:
            mixing.append((steps.steps[index], node))
    # The first step may have no state to mix in.
    if len(mixing) < max(2, len(steps.steps) - 1):
        return []
    middle_step, node = mixing[len(mixing) // 2]
    for refusal in middle_step.refusals:
        if refusal.code in ("activation", "weights"):
            return [Kept("unrolled", node, refusal)]
    refusal = steps.refusal or Refusal("equation", "the unrolled steps are not one LSTM, GRU or RNN cell repeated")
    return [Kept("unrolled", node, refusal)]


def _mixing_node(steps: UnrolledSteps, index: int) -> Node | None:
    """The first node of a step that sums the input times a matrix and something else times a matrix."""
    input_alone = (steps.inputs[index],)
    for tensor, found in steps.steps[index].computed.items():
        multiplied = [product for product, weight in found.true.terms.items() if weight.ndim == 2]
        if input_alone in multiplied and len(multiplied) > 1:
            return tensor.node
    return None
