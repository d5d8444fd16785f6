"""Moves each row's valid steps to the front. A masked step changes no state, so that is exact for every mask.

input           .  a  .  b  c  .
place           5  0  4  1  2  3      see `counts.py`
packed          a  b  c  .  .  .      ScatterElements(input, place)
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Mask
from maskfuse.lower.counts import COUNT, ONE, ZERO, as_count, step_numbers
from maskfuse.lower.masked import INT64, Masked
from maskfuse.lower.packing import PackedSequence, Reversible


@dataclass(frozen=True)
class LayerResult(PackedSequence):
    """A layer's result. Its table holds [steps, rows] as the layer ran them."""

    width: int = 0
    # The table as [steps, 1, rows, width], which is how a native op gives it.
    by_step: str = ""
    # The place of each row along the axis of rows, or the empty name if the rows ran in their own order.
    columns: str = ""
    # Whether each row's valid steps are to be read from the table backwards.
    is_mirrored: bool = False


class Compaction(Masked, Reversible):
    """The packing in which each row keeps a column of its own, with its valid steps first."""

    def __init__(
        self, builder: Builder, block: Block, mask: Mask, trim: bool, has_rows: bool = False, is_portable: bool = False
    ) -> None:
        """With `trim`, steps beyond the longest row are cut, which makes shapes depend on the data.

        `is_portable` keeps to the operators that all runtimes have.
        """
        super().__init__(builder, block, mask, has_rows)
        self.trim = trim
        self.is_portable = is_portable
        if trim:
            self.steps = builder.cast(builder.op("ReduceMax", self.lengths), INT64)
        else:
            self.steps = self.counts.size(1)

    def input(self) -> PackedSequence:
        return self._input_moved_to(self.counts.places)

    def _mirrored_input(self) -> PackedSequence:
        return self._input_moved_to(self.counts.mirrored_places)

    def _input_moved_to(self, places: str) -> PackedSequence:
        """The block's input, with each step moved within its row to the place that the grid `places` gives it."""
        builder = self.builder
        table, index, index_type = self.input_as_lookup()
        moved = self.counts.moved(index, places, index_type)
        if self.trim:
            moved = builder.slice(moved, [0], self.steps, [1])
        return self._looked_up(table, builder.swap(moved, 2))

    def _looked_up(self, table: str, index: str) -> PackedSequence:
        """The sequence whose steps are the rows of `table` that the [steps, rows] `index` names."""
        return PackedSequence(self.builder.op("Gather", table, index), table, index)

    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        """Describes a layer's result of [steps, rows, width], so that each row's valid steps can be looked up in it.

        `columns` gives each row's place in `dense`, if the rows were reordered.
        """
        builder = self.builder
        row_count = self.counts.row_count
        # Valid steps are counted from 1, so `start` lies one stride before the first.
        start = builder.op("Sub", columns or self.counts.row_numbers, row_count)
        table = builder.rows_of(dense, width)
        result = LayerResult("", table, width=width, by_step=builder.unsqueeze(dense, 1), columns=columns)
        result = self._strided(result, start, row_count)
        if columns:
            return result
        return replace(result, dense=dense)

    def _strided(self, result: LayerResult, start: str, stride: str) -> LayerResult:
        """The sequence whose valid step p, from 1, is row `start + p * stride` of the result's table.

        Past its end, a row repeats its last step.
        """
        builder = self.builder
        shown_steps = builder.minimum(step_numbers(builder, self.steps), self.lengths)
        index = builder.plus(builder.times(shown_steps, stride), start)
        dense = builder.op("Gather", result.table, index)
        return replace(result, dense=dense, index=index, start=start, stride=stride)

    def mirrored(self, sequence: PackedSequence) -> PackedSequence:
        """The sequence with each row's valid steps in the opposite order. A layer's result is not copied for this."""
        builder = self.builder
        if not isinstance(sequence, LayerResult):
            return self._mirrored_input()
        # A result is read backwards by starting past each row's end, with a negative stride.
        past_end = builder.times(builder.op("Add", self.lengths, ONE), sequence.stride)
        stride = builder.op("Sub", ZERO, sequence.stride)
        start = builder.op("Add", sequence.start, past_end)
        return replace(self._strided(sequence, start, stride), is_mirrored=not sequence.is_mirrored)

    def last_step(self, result: PackedSequence) -> str:
        """Each row's last valid step of a layer's result. A row that has none gets any step, and a dummy row may go."""
        assert isinstance(result, LayerResult)
        if self.is_portable or isinstance(self.block.batch, int):
            # More runtimes have Gather than GatherElements, and a fixed batch has its rows numbered by a constant.
            return super().last_step(result)
        return self._step_of_each_row(result.by_step, result.width, offset=-1)

    def _step_of_each_row(self, by_step: str, width: int, offset: int) -> str:
        """From [steps, 1, rows, width], each row's step at its number of valid steps plus `offset`."""
        builder = self.builder
        # The sum repeats a row's position for each feature.
        positions = builder.op("Add", self.counts.totals, np.full((1, 1, 1, width), as_count(offset)))
        return builder.squeeze(builder.op("GatherElements", by_step, positions), 0, 1)

    def _spread(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        builder = self.builder
        results = [part for part in parts if isinstance(part, LayerResult)]
        assert len(results) == len(parts)
        steps_in_table = [self._steps_in_table(output, result, number) for number, result in enumerate(results)]
        # Both directions run their rows in one order.
        columns = results[0].columns or self.counts.row_numbers
        rank = 1 + len(parts)
        first_rows = builder.times(self._stacked(steps_in_table, 2), self.counts.row_count)
        index = builder.plus(first_rows, builder.unsqueeze(columns, *range(1, rank)))
        table = self._joined_table(output, results)
        return builder.op("Gather", table, index if output.batch_major else builder.swap(index, rank))

    def _joined_table(self, output: BlockOutput, results: list[LayerResult]) -> str:
        """A table that opens with one step, which holds what a row shows before any valid one. The results follow."""
        builder = self.builder
        first = results[0]
        initial = self.initial(output.members[0])[0] if output.emit == "state" else ""
        if len(results) == 1 and not initial:
            return builder.rows_of(builder.with_zeros(first.by_step, 4, before=1), first.width)
        opening = self._in_order_of(first, initial) if initial else self.zero_state(first.width)
        return builder.concat([opening, *(result.table for result in results)], 0)

    def _in_order_of(self, result: LayerResult, rows: str) -> str:
        """A matrix with its rows in the order in which the layer ran them."""
        if not result.columns:
            return rows
        row_of_column = self.builder.op("ScatterElements", result.columns, result.columns, self.counts.row_numbers)
        return self.builder.op("Gather", rows, row_of_column)

    def _steps_in_table(self, output: BlockOutput, result: LayerResult, earlier_parts: int) -> str:
        """For each step of the source, the step of the table that it shows. That is 0 for the opening."""
        builder = self.builder
        shown = self._shown_steps(output)
        if not result.is_mirrored and not earlier_parts:
            return shown
        if output.emit == "zero":
            # Only the valid steps count here, and for those no product with the mask is needed.
            shown = self.counts.valid_so_far
        offset = builder.cast(self.steps, COUNT) if earlier_parts else builder.name(ZERO)
        if result.is_mirrored:
            shown = builder.op("Sub", self.counts.totals, shown)
            offset = builder.op("Add", offset, ONE)
        return builder.op("Mul", builder.op("Add", shown, offset), self._shows_result(output))
