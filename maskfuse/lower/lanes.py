"""Lays the rows end to end in a few lanes, so that the native op multiplies no padding.

    rows     a a a a a      lane 0   | a a a a a | d
             b b b b        lane 1   | b b b b | c c
             c c
             d              | is a step that resets the state to zero, in either direction

Rows are dealt longest first, to and fro, which leaves the lanes nearly equal. This takes zero initial states and gates
that can be shut, and gives no final cell state. Where a reset leaks, it takes four steps: reset, swamp, swamp, reset.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Mask
from maskfuse.lower import steering
from maskfuse.lower.masked import BOOL, INT64, Masked
from maskfuse.lower.nans import finite_limit, made_finite
from maskfuse.lower.native import Kernels
from maskfuse.lower.packing import DirectionResult, PackedSequence
from maskfuse.lower.stages import Results, direction_of

_MAX_COPIED_ELEMENTS = 2**20


# Gives the number of lanes for a number of rows. Both are one-element vectors.
LaneCount = Callable[[Builder, str], str]


def can_use_lanes(block: Block) -> bool:
    return bool(block.mask) and all(
        steering.can_reset(member.cell) and not member.given_states and not block.returns_cell(member)
        for member in block.recurrences
    )


class Lanes(Masked):
    def __init__(self, builder: Builder, block: Block, mask: Mask, kernels: Kernels, count_for: LaneCount) -> None:
        super().__init__(builder, block, mask)
        self.kernels, op = kernels, builder.op
        self.count = count = count_for(builder, self.rows)
        self._leaks = any(steering.leaks(member.cell) for member in block.recurrences)
        gap = 4 if self._leaks else 1
        self._by_lane = builder.concat([[-1], count], 0)
        longest_first, by_length = builder.ops("TopK", 2, self.lengths, self.rows)
        turn, both_ways = builder.count(self.rows), op("Add", count, count)
        in_round = op("Mod", turn, both_ways)
        lane = builder.minimum(in_round, op("Sub", op("Sub", both_ways, 1), in_round))
        # Each row's place in a table of [rounds, lanes], flattened.
        place = op("Add", op("Mul", op("Div", turn, count), count), lane)
        # The table has a round to spare, which begins where each lane ends.
        places = op("Mul", op("Add", op("Div", self.rows, count), 2), count)
        spans = op("ScatterElements", builder.full(places, 0, INT64), place, op("Add", longest_first, gap))
        beginnings = builder.flat(op("CumSum", op("Reshape", spans, self._by_lane), 0, exclusive=1))
        self.steps, first_step = op("ReduceMax", beginnings), op("Gather", beginnings, place)
        if self._leaks:
            # A backward layer must meet the last row of a lane as it meets any other.
            self.steps, first_step = op("Add", self.steps, gap), op("Add", first_step, gap - 1)
        # Where each row's last reset step is, in [steps, lanes] flattened.
        self.start = op("ScatterElements", turn, by_length, op("Add", op("Mul", first_step, count), lane))
        # Where each valid step goes. Every other place resets.
        self._taken = op("Compress", self._rows_at(self.rank, self.start, count), builder.flat(self.is_valid))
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
        return table, op("Reshape", index, self._by_lane), builder.cast(op("Equal", marks, 0), self.block.dtype)

    @functools.cached_property
    def _is_swamp(self) -> str:
        """As [steps, lanes, 1]: the middle two steps before each row, and after it."""
        builder, op = self.builder, self.builder.op
        end = op("Add", self.start, op("Mul", op("Add", self.lengths, 4), self.count))
        ends = builder.unsqueeze(builder.concat([self.start, end], 0), 1)
        places = builder.flat(op("Sub", ends, op("Mul", self.count, [1, 2])))
        marks = builder.cast(op("ScatterElements", self._blank, places, places), BOOL)
        return self._by_place(builder.cast(marks, self.block.dtype))

    @property
    def _resets_read_zeros(self) -> bool:
        """No row of an embedding is known to be zero."""
        return bool(self._copied_rows) or not self.block.lookup

    @functools.cached_property
    def _copied_rows(self) -> int:
        """The size of a vocabulary that is worth copying with the steering in it, which saves two passes over x.

        Quantisation tools shrink only an embedding that is read as it is stored, and only outside an If.
        """
        table, largest = self.block.lookup[0] if self.block.lookup else None, self.block.finite_embedding
        is_finite = largest is not None and largest <= finite_limit(self.block)
        is_small = table and (table.size or 0) <= _MAX_COPIED_ELEMENTS
        is_worth_it = is_small and is_finite and self.kernels.shared and not self._leaks
        return table.fixed_shape[0] if table and is_worth_it else 0

    def _by_place(self, flat: str) -> str:
        """As [steps, lanes, 1]. Arithmetic comes before this, since a last axis of 1 makes it many times slower."""
        return self.builder.op("Reshape", flat, self.builder.concat([[-1], self.count, [1]], 0))

    def input(self) -> PackedSequence:
        op = self.builder.op
        x = made_finite(self.builder, self.block, op("Gather", self._table, self._index))
        if not self._resets_read_zeros:
            x = op("Mul", x, self._by_place(op("Sub", np.ones_like(self.zero), self._is_reset)))
        return PackedSequence(x, index=self._index)

    def _steered_input(self, steered: steering.Steered, source: PackedSequence) -> str:
        builder = self.builder
        swamps = [self._is_swamp] if steering.leaks(steered.kernel.cells[0]) else []
        if not (source.index and self._copied_rows):
            return steered.inputs(builder, source.dense, self._by_place(self._is_reset), *swamps)
        channels = builder.with_zeros(builder.name(steered.channels[None]), 2, after=self._copied_rows)
        return builder.op("Gather", builder.concat([self._table, channels], 1), source.index)

    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        return PackedSequence(dense, self.builder.rows_of(dense, width), start=self.start, stride=self.count)

    def run(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        builder, members = self.builder, stages[0].recurrences
        steered, units = steering.steer(builder, self.kernels, members, steering.RESET), members[0].cell.hidden_size
        x = self._steered_input(steered, source)
        is_backward = all(member.input.reverse for member in members)
        outputs, _ = steered.kernel.call(builder, builder.flip(x, 0) if is_backward else x, "", ())
        outputs = builder.flip(outputs, 0) if is_backward else outputs
        results: Results = {}
        for index, member in enumerate(members):
            dense = direction_of(builder, outputs, index, len(members), axis=1)
            sequence = (
                self.packed(dense, units) if len(members) == 1 else self._one_of_two(outputs, dense, index, units)
            )
            first_step = builder.op("Gather", sequence.table, builder.op("Add", sequence.start, sequence.stride))
            results[member] = DirectionResult(
                sequence, (first_step if member.input.reverse else self.last_step(sequence),)
            )
        return results

    def _one_of_two(self, outputs: str, dense: str, direction: int, units: int) -> PackedSequence:
        """In [steps, 2, lanes] flattened, the steps before a row count twice."""
        builder = self.builder
        before = builder.op("Mul", builder.op("Div", self.start, self.count), self.count)
        start = builder.op("Add", self.start, before)
        start = builder.op("Add", start, self.count) if direction else start
        return PackedSequence(
            dense, builder.rows_of(outputs, units), start=start, stride=builder.op("Add", self.count, self.count)
        )
