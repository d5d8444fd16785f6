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
from maskfuse.lower.native import Kernel, Kernels, States, widened
from maskfuse.lower.packing import DirectionResult, PackedSequence, Packing, Reversible

Results = dict[Recurrence, DirectionResult]
_NEARLY_ZERO: dict[int, float] = {TensorProto.FLOAT: 1e-30, TensorProto.FLOAT16: 6e-8}


def direction_of(builder: Builder, stacked: str, index: int, count: int, axis: int) -> str:
    """One of the directions that a native op stacks along an axis."""
    return builder.squeeze(stacked, axis) if count == 1 else builder.op("Gather", stacked, index, axis=axis)


def needs_lengths(block: Block, recurrence: Recurrence) -> bool:
    """Whether a final cell state is asked for that steering cannot hold."""
    return bool(block.mask) and block.returns_cell(recurrence) and not steering.has_saturating_gates(recurrence.cell)


def either_way(
    packing: Reversible, backward: bool, source: PackedSequence, forwards: Callable[[PackedSequence], Results]
) -> Results:
    """A backward layer is a forward one over mirrored steps."""
    if not backward:
        return forwards(source)
    return {
        member: DirectionResult(packing.mirrored(result.sequence), result.final) if result.sequence.dense else result
        for member, result in forwards(packing.mirrored(source)).items()
    }


@dataclass(frozen=True)
class NativeOps:
    """`lengths` passes them as a hint. `cautious` adds the few nodes that only MNN and tract need."""

    packing: Reversible
    kernels: Kernels
    lengths: bool = True
    cautious: bool = False

    def __call__(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        (stage,), packing = stages, self.packing
        if not packing.lengths:
            backward = all(member.input.reverse for member in stage.recurrences)
            return either_way(packing, backward, source, functools.partial(self._as_one_node, stage.recurrences))
        results: Results = {}
        for member in stage.recurrences:
            results |= either_way(packing, member.input.reverse, source, functools.partial(self._forwards, member))
        return results

    def _kernel(self, members: list[Recurrence], x: str) -> tuple[Kernel, str]:
        builder, cell = self.packing.builder, members[0].cell
        if not (self.cautious and cell.kind == "GRU" and cell.input_size == 1):
            return self.kernels.of(builder, members), x
        # tract fails on a GRU with a single input, so it gets a second one that counts for nothing.
        cells = [widened(member.gated_cell, [np.zeros((1, cell.hidden_size))] * 3) for member in members]
        return Kernel.store(builder, members[0].name, cells, self.kernels.dtype), builder.concat([x, x], 2)

    def _as_one_node(self, members: list[Recurrence], source: PackedSequence) -> Results:
        packing, builder, count = self.packing, self.packing.builder, len(members)
        initial = stacked_states(packing, members, self.cautious)
        kernel, x = self._kernel(members, source.dense)
        outputs, final = kernel.call(builder, x, "", initial)
        return {
            member: DirectionResult(
                packing.packed(direction_of(builder, outputs, index, count, axis=1), member.cell.hidden_size),
                tuple(direction_of(builder, state, index, count, axis=0) for state in final),
            )
            for index, member in enumerate(members)
        }

    def _forwards(self, member: Recurrence, source: PackedSequence) -> Results:
        packing = self.packing
        initial = stacked_states(packing, [member], self.cautious)
        outputs, cell = self.run_forwards(member, source.dense, initial, packing.block.returns_cell(member))
        return {member: self.result_of(outputs, member.cell.hidden_size, cell)}

    def run_forwards(self, member: Recurrence, x: str, initial: States, returns_cell: bool) -> tuple[str, str]:
        """One forward node's Y and Y_c."""
        packing, builder = self.packing, self.packing.builder
        is_steered = returns_cell and steering.has_saturating_gates(member.cell)
        if packing.lengths and is_steered:
            steered, is_past_end = (
                steering.steer(builder, self.kernels, [member], steering.HOLD_CELL),
                packing.is_past_end(),
            )
            x = builder.op("Where", is_past_end, packing.zero, x)
            kernel, x = steered.kernel, steered.inputs(builder, x, builder.cast(is_past_end, packing.block.dtype))
        else:
            kernel, x = self._kernel([member], x)
        lengths = ""
        if packing.lengths and (self.lengths or (returns_cell and not is_steered)):
            lengths = builder.cast(packing.lengths, TensorProto.INT32)
        outputs, final = kernel.call(builder, x, lengths, initial)
        return outputs, final[1] if returns_cell else ""

    def result_of(self, outputs: str, units: int, cell: str) -> DirectionResult:
        """From a forward node's Y and Y_c."""
        packing, builder = self.packing, self.packing.builder
        sequence = packing.packed(builder.squeeze(outputs, 1), units)
        return DirectionResult(sequence, (packing.last_step(sequence), cell and builder.squeeze(cell, 0)))


def stacked_states(packing: Packing, members: list[Recurrence], explicit: bool) -> States:
    """The initial states as [directions, rows, hidden]. MNN needs them `explicit` even where they are zero."""
    builder, cell = packing.builder, members[0].cell

    def stacked(states: Sequence[str], zero: float = 0) -> str:
        if not any(states):
            return packing.zero_state(cell.hidden_size, len(members), value=zero) if explicit else ""
        zeros = packing.zero_state(cell.hidden_size, 1)
        return builder.concat([builder.unsqueeze(state, 0) if state else zeros for state in states], 0)

    hidden, *cells = zip(*map(packing.initial, members), strict=True)
    # tract fails on an LSTM that returns its cell state if both states start from the same constant.
    nearly_zero = _NEARLY_ZERO[packing.block.dtype] if any(map(packing.block.returns_cell, members)) else 0
    return stacked(hidden), *(stacked(each, nearly_zero) for each in cells)
