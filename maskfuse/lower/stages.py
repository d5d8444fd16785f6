"""Runs a stage with native ops.

    no mask   x --> (mirror) --> LSTM, forward or bidirectional --> Y, Y_h, Y_c
    a mask    x --> (mirror) --> LSTM, forward --> Y --> (mirror);  the final hidden state is Y at the row's length

Under a mask nothing is taken from the op that the padding after a row could change. `sequence_lens` is then a hint
that saves time, and a runtime that ignores it gives the same results. No node has `direction="reverse"`, which tract
and MNN run forwards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower import steering
from maskfuse.lower.native import NativeOp, WeightStore, widened
from maskfuse.lower.packing import DirectionResult, PackedSequence, Packing, Reversible
from maskfuse.lower.states import States

Results = dict[Recurrence, DirectionResult]
_NEARLY_ZERO: dict[int, float] = {TensorProto.FLOAT: 1e-30, TensorProto.FLOAT16: 6e-8}


def direction_of(builder: Builder, stacked: str, index: int, count: int, axis: int) -> str:
    """Takes direction `index` out of the `count` directions that a native op stacks along an axis."""
    if count == 1:
        return builder.squeeze(stacked, axis)
    return builder.op("Gather", stacked, index, axis=axis)


def needs_lengths(block: Block, recurrence: Recurrence) -> bool:
    """Whether the layer is right only if the runtime obeys `sequence_lens`.

    That is so if its final cell state is read, and steering cannot hold that state over the padding.
    """
    if not block.mask:
        return False
    return block.returns_cell(recurrence) and not steering.has_saturating_gates(recurrence.cell)


def run_in_direction(
    packing: Reversible, backward: bool, source: PackedSequence, run_forwards: Callable[[PackedSequence], Results]
) -> Results:
    """Calls `run_forwards` on the source. For a backward layer, the steps are mirrored before and after."""
    if not backward:
        return run_forwards(source)
    results = {}
    for member, result in run_forwards(packing.mirrored(source)).items():
        is_read = bool(result.sequence.dense)
        sequence = packing.mirrored(result.sequence) if is_read else result.sequence
        results[member] = DirectionResult(sequence, result.final)
    return results


@dataclass(frozen=True)
class NativeOps:
    """Runs one stage as one native op, or under a mask as a forward op for each direction."""

    packing: Reversible
    store: WeightStore
    # Whether the ops get `sequence_lens` as a hint.
    passes_lengths: bool = True
    # Whether to add the few nodes that only MNN and tract need.
    for_mnn_and_tract: bool = False

    def __call__(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        """Runs one stage: as one native op if there is no mask, and otherwise as one op for each direction."""
        (stage,) = stages
        if not self.packing.lengths:
            backward = all(member.input.reverse for member in stage.recurrences)
            run = functools.partial(self._run_unmasked, stage.recurrences)
            return run_in_direction(self.packing, backward, source, run)
        results: Results = {}
        for member in stage.recurrences:
            run = functools.partial(self._run_masked, member)
            results |= run_in_direction(self.packing, member.input.reverse, source, run)
        return results

    def _run_unmasked(self, members: list[Recurrence], source: PackedSequence) -> Results:
        """Writes one node for a stage without a mask. It is bidirectional if the stage has two members."""
        builder = self.packing.builder
        initial = stacked_states(self.packing, members, explicit=self.for_mnn_and_tract)
        op, x = self._op_and_input(members, source.dense)
        outputs, final_states = op.write(builder, x, "", initial)
        results = {}
        for index, member in enumerate(members):
            dense = direction_of(builder, outputs, index, len(members), axis=1)
            sequence = self.packing.packed(dense, member.cell.hidden_size)
            final = tuple(direction_of(builder, state, index, len(members), axis=0) for state in final_states)
            results[member] = DirectionResult(sequence, final)
        return results

    def _run_masked(self, member: Recurrence, source: PackedSequence) -> Results:
        """Writes a forward node for one direction of a stage that has a mask."""
        initial = stacked_states(self.packing, [member], explicit=self.for_mnn_and_tract)
        returns_cell = self.packing.block.returns_cell(member)
        outputs, cell_state = self.write_forward_op(member, source.dense, initial, returns_cell)
        return {member: self.result_of(outputs, member.cell.hidden_size, cell_state)}

    def write_forward_op(self, member: Recurrence, x: str, initial: States, returns_cell: bool) -> tuple[str, str]:
        """Writes a forward node, and returns its Y and its Y_c. Y_c is the empty name unless `returns_cell`."""
        builder = self.packing.builder
        is_masked = bool(self.packing.lengths)
        must_hold_cell = is_masked and returns_cell
        is_steered = must_hold_cell and steering.has_saturating_gates(member.cell)
        if is_steered:
            op, x = self._steered_op_and_input(member, x)
        else:
            op, x = self._op_and_input([member], x)
        lengths_hold_cell = must_hold_cell and not is_steered
        lengths = self.packing.lengths if lengths_hold_cell or self.passes_lengths else ""
        outputs, final = op.write(builder, x, lengths, initial)
        cell_state = final[1] if returns_cell else ""
        return outputs, cell_state

    def _op_and_input(self, members: list[Recurrence], x: str) -> tuple[NativeOp, str]:
        """The native op for one direction or two, and the input to give it in place of `x`."""
        builder = self.packing.builder
        cell = members[0].cell
        if self.for_mnn_and_tract and cell.kind == "GRU" and cell.input_size == 1:
            # tract fails on a GRU with a single input, so it gets a second one, which is zero.
            zero_weights = [np.zeros((1, cell.hidden_size))] * 3
            cells = [widened(member.gated_cell, zero_weights) for member in members]
            op = NativeOp.store(builder, members[0].name, cells, self.store.dtype)
            return op, builder.with_zeros(x, 3, after=1, axis=2)
        return self.store.op_for(builder, members), x

    def _steered_op_and_input(self, member: Recurrence, x: str) -> tuple[NativeOp, str]:
        """An LSTM op that holds its cell state after each row's end, and its input with the steering channels."""
        packing = self.packing
        builder = packing.builder
        steered = steering.steer(builder, self.store, [member], steering.HOLD_CELL)
        is_past_end = packing.is_past_end()
        x = builder.op("Where", is_past_end, packing.zero, x)
        flags = builder.cast(is_past_end, packing.block.dtype)
        return steered.op, steered.inputs(builder, x, flags)

    def result_of(self, outputs: str, units: int, cell_state: str) -> DirectionResult:
        """A direction's result, from a forward node's Y and Y_c. The final hidden state is read from Y."""
        builder = self.packing.builder
        sequence = self.packing.packed(builder.squeeze(outputs, 1), units)
        final_hidden = self.packing.last_step(sequence)
        final_cell = builder.squeeze(cell_state, 0) if cell_state else ""
        return DirectionResult(sequence, (final_hidden, final_cell))


def stacked_states(packing: Packing, members: list[Recurrence], explicit: bool) -> States:
    """The initial states for a native op, as [directions, rows, hidden].

    A state that is zero in every direction is the empty name, unless `explicit` asks for a tensor, as MNN needs.
    """
    builder = packing.builder
    units = members[0].cell.hidden_size

    def stacked(by_direction: Sequence[str], filler: float) -> str:
        if any(by_direction):
            zeros = packing.zero_state(units, 1)
            return builder.concat([builder.unsqueeze(state, 0) if state else zeros for state in by_direction], 0)
        return packing.zero_state(units, len(members), value=filler) if explicit else ""

    initial = [packing.initial(member) for member in members]
    hidden = stacked([states[0] for states in initial], filler=0)
    if members[0].cell.kind != "LSTM":
        return (hidden,)
    # tract fails on an LSTM that returns its cell state if both states start from the same constant.
    returns_cell = any(packing.block.returns_cell(member) for member in members)
    filler = _NEARLY_ZERO[packing.block.dtype] if returns_cell else 0
    return hidden, stacked([states[1] for states in initial], filler)
