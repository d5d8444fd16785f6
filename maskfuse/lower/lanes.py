"""Lays the rows end to end in a few lanes, so that the native op multiplies no padding.

    rows     a a a a a      lane 0   | a a a a a | d
             b b b b        lane 1   | b b b b | c c
             c c
             d              | is a step that resets the state to zero, in either direction

Rows are dealt longest first, to and fro, which leaves the lanes nearly equal. This takes zero initial states and gates
that can be shut, and gives no final cell state.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Mask
from maskfuse.lower import steering
from maskfuse.lower.masked import INT64, Masked
from maskfuse.lower.native import Kernels, States
from maskfuse.lower.packing import DirectionResult, PackedSequence
from maskfuse.lower.stages import Results, direction_of

# A larger embedding is not read to see that it is finite.
_MAX_READ_ELEMENTS = 2**22
_MAX_COPIED_ELEMENTS = 2**20


def can_use_lanes(block: Block) -> bool:
    return bool(block.mask) and all(
        steering.can_reset(member.cell) and not member.states and not block.returns_cell(member)
        for member in block.recurrences
    )


class Lanes(Masked):
    def __init__(self, builder: Builder, block: Block, mask: Mask, kernels: Kernels, count: int) -> None:
        super().__init__(builder, block, mask)
        self.kernels = kernels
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
        self._table, self._index, self._is_reset = self._dealt_input()

    def _dealt_input(self) -> tuple[str, str, str]:
        """A table of features, the [steps, lanes] rows of it that are the input, and a flat 1 for each reset."""
        builder, op, (table, numbers, dtype) = self.builder, self.builder.op, self.source()
        numbers = op("Compress", numbers, builder.flat(self.is_valid))
        if self._copied_rows:
            # The copy opens with a row for the resets. A lookup, unlike an Add, still raises on an id out of range.
            table = builder.with_zeros(table, 2, before=1)
            numbers = op("GatherElements", builder.count([self._copied_rows], first=1), numbers)
        elif dtype != INT64:
            numbers = builder.cast(numbers, INT64)
        index = op("ScatterElements", self._blank, self._taken, numbers)
        marks = index if self._resets_read_zeros else op("ScatterElements", self._blank, self._taken, self._taken)
        return table, op("Reshape", index, [-1, self.count]), builder.cast(op("Equal", marks, 0), self.block.dtype)

    @property
    def _resets_read_zeros(self) -> bool:
        """No row of an embedding is known to be zero."""
        return bool(self._copied_rows) or not self.block.lookup

    @functools.cached_property
    def _copied_rows(self) -> int:
        """The size of a vocabulary that is worth copying with the steering in it, which saves two passes over x.

        Quantisation tools shrink only an embedding that is read as it is stored, and only outside an If.
        """
        values = self._finite_embedding
        return len(values) if values is not None and self.kernels.shared and values.size <= _MAX_COPIED_ELEMENTS else 0

    @functools.cached_property
    def _limit(self) -> Array:
        """The largest feature with which `x W` cannot overflow."""
        kernels = (gate.kernel for member in self.block.stages[0].recurrences for gate in member.cell.gates)
        gain = max(1.0, *(float(abs(kernel).sum(axis=0).max()) for kernel in kernels))
        dtype = self.zero.dtype
        return np.array(min(float(np.finfo(np.float32).max) / (4 * gain), float(np.finfo(dtype).max)), dtype)

    @functools.cached_property
    def _finite_embedding(self) -> Array | None:
        table = self.block.lookup[0] if self.block.lookup else None
        values = table.value if table and (table.size or 0) <= _MAX_READ_ELEMENTS else None
        return values if values is not None and (abs(values) <= self._limit).all() else None

    def _by_place(self, flat: str) -> str:
        """As [steps, lanes, 1]. Arithmetic comes before this, since a last axis of 1 makes it many times slower."""
        return self.builder.op("Reshape", flat, [-1, self.count, 1])

    def input(self) -> PackedSequence:
        op = self.builder.op
        x = op("Gather", self._table, self._index)
        if self._finite_embedding is None:
            # A NaN would outlive the reset and reach the next row. The threshold passes all else, faster than Where.
            x = op("ThresholdedRelu", op("Clip", x, np.array(-self._limit), self._limit), alpha=-2 * float(self._limit))
        if not self._resets_read_zeros:
            x = op("Mul", x, self._by_place(op("Sub", np.ones_like(self.zero), self._is_reset)))
        return PackedSequence(x, index=self._index)

    def _steered_input(self, steered: steering.Steered, source: PackedSequence) -> str:
        builder = self.builder
        if not (source.index and self._copied_rows):
            return steered.inputs(builder, source.dense, self._by_place(self._is_reset))
        channels = builder.with_zeros(builder.name(steered.channels[None]), 2, after=self._copied_rows)
        return builder.op("Gather", builder.concat([self._table, channels], 1), source.index)

    def packed(self, dense: str, width: int) -> PackedSequence:
        return PackedSequence(dense, self.builder.rows_of(dense, width), start=self.start, stride=self.stride)

    def run(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        builder, members = self.builder, stages[0].recurrences
        steered, units = steering.steer(builder, self.kernels, members, steering.RESET), members[0].cell.hidden_size
        x = self._steered_input(steered, source)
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
