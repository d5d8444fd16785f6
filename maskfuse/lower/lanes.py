"""Lays the rows end to end in a few lanes, so that the native op multiplies no padding.

    rows     a a a a a      lane 0   | a a a a a | d
             b b b b        lane 1   | b b b b | c c
             c c
             d              | is a step that resets the state to zero, in either direction

Rows are dealt longest first, to and fro, which leaves the lanes nearly equal. This takes zero initial states and gates
that can be shut, and gives no final cell state.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Mask
from maskfuse.lower import steering
from maskfuse.lower.masked import INT64, Masked
from maskfuse.lower.native import Kernels, States
from maskfuse.lower.packing import DirectionResult, PackedSequence
from maskfuse.lower.stages import Results, direction_of

# A larger embedding is not read to see that it is finite.
_MAX_READ_ELEMENTS = 2**22


def can_use_lanes(block: Block) -> bool:
    return bool(block.mask) and all(
        steering.can_reset(member.cell) and not member.states and not block.returns_cell(member)
        for member in block.recurrences
    )


class Lanes(Masked):
    def __init__(self, builder: Builder, block: Block, mask: Mask, count: int) -> None:
        super().__init__(builder, block, mask)
        self.count, self.stride, op = count, builder.name([count]), builder.op
        longest_first, by_length = builder.ops("TopK", 2, self.lengths, self.rows)
        turn = builder.count(self.rows)
        in_round = op("Mod", turn, 2 * count)
        lane = builder.minimum(in_round, op("Sub", 2 * count - 1, in_round))
        seat = op("Add", op("Mul", op("Div", turn, count), count), lane)
        seats = op("Mul", op("Div", op("Add", self.rows, count - 1), count), count)
        spans = op("ScatterElements", builder.full(seats, 0, INT64), seat, op("Add", longest_first, 1))
        ends = op("CumSum", op("Reshape", spans, [-1, count]), 0)
        self.steps = op("ReduceMax", builder.flat(ends))
        first_step = op("Gather", op("Sub", builder.flat(ends), spans), seat)
        # Where each row's reset step is, in [steps, lanes] flattened.
        self.start = op("ScatterElements", turn, by_length, op("Add", op("Mul", first_step, count), lane))
        # Where each valid step goes. Every other place resets.
        self._taken = op("Compress", self._rows_at(self.rank, self.start, self.stride), builder.flat(self.is_valid))
        self._blank = builder.full(op("Mul", self.steps, count), 0, INT64)
        is_step = op("ScatterElements", self._blank, self._taken, self._taken)
        self.resets = builder.cast(op("Equal", op("Reshape", is_step, [-1, count, 1]), 0), block.dtype)

    def input(self) -> PackedSequence:
        builder, (table, numbers, dtype) = self.builder, self.source()
        numbers = builder.op(
            "Compress", numbers if dtype == INT64 else builder.cast(numbers, INT64), builder.flat(self.is_valid)
        )
        index = builder.op(
            "Reshape", builder.op("ScatterElements", self._blank, self._taken, numbers), [-1, self.count]
        )
        x = self._finite(builder.op("Gather", table, index))
        if self.block.lookup:  # no row of an embedding is known to be zero
            x = builder.op("Mul", x, builder.op("Sub", np.ones_like(self.zero), self.resets))
        return PackedSequence(x)

    def _finite(self, x: str) -> str:
        """A NaN would outlive the reset and reach the next row, and an overflow in `x W` can make one."""
        builder, (table, _) = self.builder, self.block.lookup or (None, None)
        kernels = (gate.kernel for member in self.block.stages[0].recurrences for gate in member.cell.gates)
        gain = max(1.0, *(float(abs(kernel).sum(axis=0).max()) for kernel in kernels))
        limit = np.array(
            min(float(np.finfo(np.float32).max) / (4 * gain), float(np.finfo(self.zero.dtype).max)), self.zero.dtype
        )
        values = table.value if table and (table.size or 0) <= _MAX_READ_ELEMENTS else None
        if values is not None and (abs(values) <= limit).all():
            return x
        return builder.op("Where", builder.op("IsNaN", x), self.zero, builder.op("Clip", x, np.array(-limit), limit))

    def packed(self, dense: str, width: int) -> PackedSequence:
        return PackedSequence(dense, self.builder.rows_of(dense, width), start=self.start, stride=self.stride)

    def run(self, kernels: Kernels, stages: Sequence[Stage], source: PackedSequence) -> Results:
        builder, members = self.builder, stages[0].recurrences
        steered, units = steering.steer(builder, kernels, members, steering.RESET), members[0].cell.hidden_size
        x = steered.inputs(builder, source.dense, self.resets)
        is_backward = all(member.input.reverse for member in members)
        outputs, _ = steered.kernel.call(builder, builder.flip(x, 0) if is_backward else x, "", States())
        outputs = builder.flip(outputs, 0) if is_backward else outputs
        results: Results = {}
        for index, member in enumerate(members):
            dense = direction_of(builder, outputs, index, len(members), axis=1)
            sequence = (
                self.packed(dense, units) if len(members) == 1 else self._one_of_two(outputs, dense, index, units)
            )
            first_step = builder.op("Gather", sequence.table, builder.op("Add", sequence.start, sequence.stride))
            results[member] = DirectionResult(
                sequence, States(first_step if member.input.reverse else self.last_step(sequence))
            )
        return results

    def _one_of_two(self, outputs: str, dense: str, direction: int, units: int) -> PackedSequence:
        """In [steps, 2, lanes] flattened, the steps before a row count twice."""
        builder = self.builder
        before = builder.op("Mul", builder.op("Div", self.start, self.count), self.count)
        start = builder.op("Add", builder.op("Add", self.start, before), direction * self.count)
        return PackedSequence(
            dense, builder.rows_of(outputs, units), start=start, stride=builder.name([2 * self.count])
        )
