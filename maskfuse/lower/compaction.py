"""Moves each row's valid steps to the front. A masked step changes no state, so that is exact for every mask.

    input           .  a  .  b  c  .
    valid so far    0  1  1  2  3  3
    place           5  0  4  1  2  3      one less for a valid step; padding fills the row from its end
    packed          a  b  c  .  .  .      ScatterElements(input, place)

No two steps share a place: the standard leaves that undefined, and MNN and DirectML get it wrong. No place is
negative either, which MNN misreads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Mask
from maskfuse.lower.masked import INT64, Masked
from maskfuse.lower.packing import PackedSequence, Reversible


@dataclass(frozen=True)
class LayerResult(PackedSequence):
    """A layer's result. Its table holds [steps, rows] as the layer ran them."""

    width: int = 0
    # The place of each row along the second of those axes, or the empty name if the rows ran in their own order.
    columns: str = ""
    # Whether each row's valid steps are to be read from the table backwards.
    is_mirrored: bool = False


class Compaction(Masked, Reversible):
    """The packing in which each row keeps a column of its own, with its valid steps first."""

    def __init__(
        self, builder: Builder, block: Block, mask: Mask, trim: bool, count_type: int = INT64, pad_type: int = INT64
    ) -> None:
        """With `trim`, steps beyond the longest row are cut, which makes shapes depend on the data."""
        super().__init__(builder, block, mask, count_type, pad_type)
        self.trim = trim
        if self.has_steps:
            all_steps = builder.name(builder.sizes(block.steps))
        else:
            all_steps = builder.op("Gather", self.nonempty_shape, [1])
        self.steps = builder.op("ReduceMax", self.lengths) if trim else all_steps

    def input(self) -> PackedSequence:
        return self._input_moved_to(self._packed_places())

    def _packed_places(self) -> str:
        """Where each step goes, as [batch, steps]: valid steps to the front in their order, and padding to the end."""
        builder = self.builder
        if isinstance(self.block.steps, int):
            step_count = builder.name(self.block.steps)
        else:
            step_count = builder.op("Gather", self.mask_shape, 1)
        steps_after = builder.op("Range", builder.op("Sub", step_count, 1), -1, -1)
        offsets = builder.op("Where", self.is_valid, -1, steps_after)
        return builder.op("Add", self.valid_so_far, offsets)

    def _input_moved_to(self, places: str) -> PackedSequence:
        """The block's input, with each step moved within its row to the place that the grid `places` gives it."""
        builder = self.builder
        table, index, index_type = self.input_as_lookup()
        blank = builder.full(self.nonempty_shape, 0, index_type)
        moved = builder.op("ScatterElements", blank, places, index, axis=1)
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
        column_of_row = columns or builder.count(self.rows)
        # Valid steps are counted from 1, so `start` lies one stride before the first.
        start = builder.op("Sub", column_of_row, self.rows)
        table = builder.rows_of(dense, width)
        result = self._strided(LayerResult("", table, width=width, columns=columns), start, self.rows)
        if columns:
            return result
        return replace(result, dense=dense)

    def _strided(self, result: LayerResult, start: str, stride: str) -> LayerResult:
        """The sequence whose valid step p, from 1, is row `start + p * stride` of the result's table.

        Past its end, a row repeats its last step.
        """
        builder = self.builder
        step_numbers = builder.unsqueeze(builder.count(self.steps, first=1), 1)
        step_numbers = builder.minimum(step_numbers, self.lengths)
        index = builder.plus(builder.times(step_numbers, stride), start)
        dense = builder.op("Gather", result.table, index)
        return replace(result, dense=dense, index=index, start=start, stride=stride)

    def mirrored(self, sequence: PackedSequence) -> PackedSequence:
        """The sequence with each row's valid steps in the opposite order. A layer's result is not copied for this."""
        builder = self.builder
        if not isinstance(sequence, LayerResult):
            return self._mirrored_input()
        # A result is read backwards by starting past each row's end, with a negative stride.
        past_end = builder.times(builder.op("Add", self.lengths, 1), sequence.stride)
        stride = builder.op("Sub", 0, sequence.stride)
        start = builder.op("Add", sequence.start, past_end)
        return replace(self._strided(sequence, start, stride), is_mirrored=not sequence.is_mirrored)

    def _mirrored_input(self) -> PackedSequence:
        """The block's input with the valid steps counted from each row's end. The padding keeps its places."""
        builder = self.builder
        from_end = builder.op("Sub", self.valid_counts, self.valid_so_far)
        return self._input_moved_to(builder.op("Where", self.is_valid, from_end, self._packed_places()))

    def last_step(self, result: PackedSequence) -> str:
        """Each row's last valid step of a layer's result, as [rows, width]."""
        assert isinstance(result, LayerResult)
        if self.has_rows or not self.trim:
            # More runtimes have Gather than GatherElements, and a fixed batch has its rows numbered by a constant.
            return super().last_step(result)
        builder = self.builder
        # As [1, rows, width]: `length - 1` for each feature.
        last_steps = builder.op("Add", self.length_column, np.full((1, 1, result.width), -1, np.int64))
        return builder.squeeze(builder.op("GatherElements", result.dense, last_steps), 0)

    def _spread(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """The table opens with one step, which holds what a row shows before any valid one. The parts follow it."""
        builder = self.builder
        results = [part for part in parts if isinstance(part, LayerResult)]
        assert len(results) == len(parts)
        table = builder.concat([self._opening(output, results[0]), *(part.table for part in parts)], 0)
        steps_in_table = [self._steps_in_table(output, result, number) for number, result in enumerate(results)]
        # Both directions run their rows in one order.
        columns = results[0].columns or builder.count(self.rows)
        rank = 1 + len(parts)
        first_rows = builder.times(self._stacked(steps_in_table, 2), self.rows)
        index = builder.plus(first_rows, builder.unsqueeze(columns, *range(1, rank)))
        return builder.op("Gather", table, index if output.batch_major else builder.swap(index, rank))

    def _opening(self, output: BlockOutput, result: LayerResult) -> str:
        """What each row shows before any valid step, as [rows, width]: zeros, or its initial state."""
        builder = self.builder
        initial = self.initial(output.members[0])[0] if output.emit == "state" else ""
        if not initial:
            return self.zero_state(result.width)
        if not result.columns:
            return initial
        row_of_column = builder.op("ScatterElements", result.columns, result.columns, builder.count(self.rows))
        return builder.op("Gather", initial, row_of_column)

    def _steps_in_table(self, output: BlockOutput, result: LayerResult, earlier_parts: int) -> str:
        """For each step of the source, the step of the table that it shows. That is 0 for the opening."""
        builder = self.builder
        shown = self._shown_steps(output)
        if not result.is_mirrored and not earlier_parts:
            return shown
        if output.emit == "zero":
            # Only the valid steps count here, and for those no product with the mask is needed.
            shown = self.valid_so_far
        offset = self.steps if earlier_parts else builder.name([0])
        if result.is_mirrored:
            shown = builder.op("Sub", self.valid_counts, shown)
            offset = builder.op("Add", offset, 1)
        return builder.op("Mul", builder.op("Add", shown, offset), self._shows_result(output))
