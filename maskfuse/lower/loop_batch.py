"""Which rows of the batch each step of the lean Loop runs: all of them, or only those that have not ended."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import END
from maskfuse.graph.loop_writer import NewLoop
from maskfuse.lower.counts import COUNT
from maskfuse.lower.packing import PackedSequence, Reversible

# Writes nodes for a matrix that has one step of one sequence in each row. Each result has the same rows.
RowWork = Callable[[str], list[str]]


class LoopBatch(ABC):
    """Hands each step of a Loop its rows, and collects the results."""

    # The number of rows that run in this step.
    count: str
    # The rows of the source's table that this step reads. It is the empty name if the source has no table.
    table_rows: str
    # This step's features, as [count, inputs].
    x: str

    def __init__(self, packing: Reversible, loop: NewLoop, source: PackedSequence) -> None:
        self.packing = packing
        self.loop = loop
        self.source = source
        # The builders for the nodes around the loop, and for those in its body.
        self.outer = packing.builder
        self.body = loop.builder

    @abstractmethod
    def in_loop_order(self, rows: str) -> str:
        """Outside the loop: puts the rows of a tensor in the order in which the loop has them."""

    @abstractmethod
    def running_rows(self, rows: str) -> str:
        """Inside the loop: cuts a tensor whose rows are in the loop's order down to the rows that run in this step."""

    @abstractmethod
    def computed_beforehand(self, work: RowWork, width: int) -> list[str]:
        """Applies `work` to the features of all steps before the loop. Returns this step's rows of each result."""

    @abstractmethod
    def stack(self, output: str, units: int) -> PackedSequence:
        """Collects a step's `output` over all steps, as a sequence outside the loop."""

    @abstractmethod
    def final(self, before: str, after: str, units: int) -> str:
        """Each row's state after its last valid step. `before` and `after` name the state on either side of a step."""

    def is_valid(self) -> str:
        """For each running row, whether this step is a valid one, and not filler."""
        true_lengths = self.outer.cast(self.packing.true_lengths(), TensorProto.INT64)
        lengths = self.running_rows(self.in_loop_order(true_lengths))
        return self.body.op("Greater", lengths, self.loop.step)

    def _at_this_step(self, by_step: str) -> str:
        """Inside the loop: this step's slice of a tensor whose first axis is the steps."""
        return self.body.op("Gather", by_step, self.loop.step)


class WholeBatch(LoopBatch):
    """Every row runs every step. A row that has ended runs on filler, and nothing is taken from those steps."""

    def __init__(self, packing: Reversible, loop: NewLoop, source: PackedSequence) -> None:
        super().__init__(packing, loop, source)
        self.count = packing.rows
        self.table_rows = self._at_this_step(source.index) if source.index else ""
        self.x = self._at_this_step(source.dense)

    def in_loop_order(self, rows: str) -> str:
        return rows

    def running_rows(self, rows: str) -> str:
        return rows

    def computed_beforehand(self, work: RowWork, width: int) -> list[str]:
        """Applies `work` before the loop, to every row of every step. Returns this step's rows of each result."""
        outer = self.outer
        step_numbers = outer.unsqueeze(outer.count(self.packing.steps), 1)
        first_row_of_step = outer.op("Mul", step_numbers, self.packing.rows)
        rows_by_step = outer.op("Add", first_row_of_step, outer.count(self.packing.rows))
        rows = self._at_this_step(rows_by_step)
        results = work(outer.rows_of(self.source.dense, width))
        return [self.body.op("Gather", result, rows) for result in results]

    def stack(self, output: str, units: int) -> PackedSequence:
        """Collects a step's `output` over all steps, as a packed sequence outside the loop."""
        stacked = self.loop.stack(output)
        block = self.packing.block
        if not block.mask and isinstance(block.steps, int) and self.packing.has_steps:
            # ONNX Runtime's symbolic shape inference fails where a Loop's count of steps meets a fixed one.
            stacked = self.outer.op("Reshape", stacked, [block.steps, -1, units])
        return self.packing.packed(stacked, units)

    def final(self, before: str, after: str, units: int) -> str:
        if self.packing.lengths:
            # Filler has changed the state of a row that ended early, so the state is read from the stacked steps.
            return self.packing.last_step(self.stack(after, units))
        return self.loop.final(before)


class ShrinkingBatch(LoopBatch):
    """A row is dropped when it ends. Rows are sorted by length, so the rows that are still running are the first."""

    def __init__(self, packing: Reversible, loop: NewLoop, source: PackedSequence) -> None:
        super().__init__(packing, loop, source)
        outer = self.outer
        sorted_lengths, self._rows_by_length = outer.ops("TopK", 2, packing.lengths, packing.rows)
        # The place of each of the source's rows in the sorted order.
        row_numbers = outer.cast(outer.count(packing.rows), COUNT)
        self._columns = outer.op("ScatterElements", row_numbers, self._rows_by_length, row_numbers)
        positions = outer.unsqueeze(outer.cast(outer.count(packing.steps), COUNT), 1)
        # As [steps, rows], in the sorted order.
        self._is_running = outer.op("Greater", sorted_lengths, positions)
        self._count_by_step = outer.cast(outer.row_sums(outer.cast(self._is_running, COUNT)), TensorProto.INT64)
        self.count = self._at_this_step(self._count_by_step)
        # Moving whole rows between two Transposes is several times faster than a Gather along the last axis.
        self._sorted_index = outer.swap(self.in_loop_order(outer.swap(source.index, 2)), 2)
        self.table_rows = self.running_rows(self._at_this_step(self._sorted_index))
        self.x = self.body.op("Gather", source.table, self.table_rows)

    def in_loop_order(self, rows: str) -> str:
        return self.outer.op("Gather", rows, self._rows_by_length)

    def running_rows(self, rows: str) -> str:
        return self.body.slice(rows, [0], self.count, [0])

    def computed_beforehand(self, work: RowWork, width: int) -> list[str]:
        """Applies `work` before the loop, to the running rows alone. Returns this step's rows of each result."""
        outer = self.outer
        table_rows = outer.op("Compress", self._sorted_index, outer.flat(self._is_running))
        features = outer.op("Gather", self.source.table, table_rows)
        # The features are ordered by step, so the rows of one step lie together.
        ends = outer.op("CumSum", self._count_by_step, 0)
        starts = outer.op("Sub", ends, self._count_by_step)
        start = self._at_this_step(starts)
        end = self._at_this_step(ends)
        return [self.body.slice(result, start, end, [0]) for result in work(features)]

    def stack(self, output: str, units: int) -> PackedSequence:
        # A Loop stacks only values of one shape, so the rows that have ended are made up with zeros.
        ended_by_step = self.outer.op("Sub", self.packing.rows, self._count_by_step)
        pads_by_step = self.outer.op("Mul", ended_by_step, [0, 0, 1, 0])
        padded = self.body.op("Pad", output, pads=self._at_this_step(pads_by_step))
        return self.packing.packed(self.loop.stack(padded), units, self._columns)

    def final(self, before: str, after: str, units: int) -> str:
        """Each row's state after its last valid step, in the original order of the rows.

        `before` names the state as it enters a step, which still has the rows that ended in the previous one.
        """
        loop = self.loop
        # A second state collects the rows that have ended. Its initial row stays at the end, and is never read.
        ended = loop.carry(self.outer.name(np.zeros((1, units), self.packing.zero.dtype)))
        just_ended = self.body.slice(before, self.count, [END], [0])
        loop.update(ended, self.body.concat([just_ended, ended], 0))
        sorted_rows = self.outer.concat([loop.final(before), loop.final(ended)], 0)
        return self.outer.op("Gather", sorted_rows, self._columns)
