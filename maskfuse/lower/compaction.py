"""Moves each row's valid steps to the front. A masked step changes no state, so that is exact for every mask.

    input           .  a  .  b  c  .
    valid so far    0  1  1  2  3  3
    place           5  0  4  1  2  3      one less for a valid step; padding fills the row from its end
    packed          a  b  c  .  .  .      ScatterElements(input, place)

No two steps share a place: the standard leaves that undefined, and MNN and DirectML get it wrong. No place is
negative either, which MNN misreads.
"""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Mask
from maskfuse.lower.masked import INT64, Masked
from maskfuse.lower.packing import PackedSequence, Reversible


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
        builder = self.builder
        column_of_row = columns or builder.count(self.rows)
        # Valid steps are counted from 1, so `start` lies one stride before the first.
        start = builder.op("Sub", column_of_row, self.rows)
        sequence = self._strided(builder.rows_of(dense, width), start, self.rows)
        if columns:
            return sequence
        return replace(sequence, dense=dense)

    def _strided(self, table: str, start: str, stride: str) -> PackedSequence:
        """The sequence whose valid step p, from 1, is row `start + p * stride` of `table`.

        Past its end, a row repeats its last step.
        """
        builder = self.builder
        step_numbers = builder.unsqueeze(builder.count(self.steps, first=1), 1)
        step_numbers = builder.minimum(step_numbers, self.lengths)
        index = builder.op("Add", builder.op("Mul", step_numbers, stride), start)
        return replace(self._looked_up(table, index), start=start, stride=stride)

    def mirrored(self, sequence: PackedSequence) -> PackedSequence:
        builder = self.builder
        is_block_input = not sequence.start
        if is_block_input:
            # The valid steps are counted from the row's end, and the padding keeps its places.
            from_end = builder.op("Sub", self.valid_counts, self.valid_so_far)
            places = builder.op("Where", self.is_valid, from_end, self._packed_places())
            return self._input_moved_to(places)
        # A result is read backwards by starting past each row's end, with a negative stride.
        past_end = builder.op("Mul", builder.op("Add", self.lengths, 1), sequence.stride)
        stride = builder.op("Sub", 0, sequence.stride)
        start = builder.op("Add", sequence.start, past_end)
        return replace(self._strided(sequence.table, start, stride), is_narrowed=sequence.is_narrowed)
