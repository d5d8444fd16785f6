"""Moves each row's valid steps to the front. A masked step changes no state, so that is exact for every mask.

    input    .  a  .  b  c  .
    rank     0  1  1  2  3  3
    place    5  0  4  1  2  3      rank - 1 for a valid step; padding fills the row from its end
    packed   a  b  c  .  .  .      ScatterElements(input, place)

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
    def __init__(
        self, builder: Builder, block: Block, mask: Mask, trim: bool, count_type: int = INT64, pad_type: int = INT64
    ) -> None:
        """With `trim`, steps beyond the longest row are cut, which makes shapes depend on the data."""
        super().__init__(builder, block, mask, count_type, pad_type)
        self.trim = trim
        padded = (
            builder.name(builder.sizes(block.steps)) if self.has_steps else builder.op("Gather", self.padded_size, [1])
        )
        self.steps = builder.op("ReduceMax", self.lengths) if trim else padded

    def input(self) -> PackedSequence:
        return self._scattered(self._places_ahead())

    def _places_ahead(self) -> str:
        builder, steps = self.builder, self.block.steps
        count = builder.name(steps) if isinstance(steps, int) else builder.op("Gather", self.size, 1)
        steps_after = builder.op("Range", builder.op("Sub", count, 1), -1, -1)
        return builder.op("Add", self.rank, builder.op("Where", self.is_valid, -1, steps_after))

    def _scattered(self, places: str) -> PackedSequence:
        builder, (table, numbers, dtype) = self.builder, self.source()
        order = builder.op("ScatterElements", builder.full(self.padded_size, 0, dtype), places, numbers, axis=1)
        order = builder.slice(order, [0], self.steps, [1]) if self.trim else order
        return self._indexed(table, builder.swap(order, 2))

    def _indexed(self, table: str, index: str) -> PackedSequence:
        return PackedSequence(self.builder.op("Gather", table, index), table, index)

    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        builder = self.builder
        start = builder.op("Sub", columns or builder.count(self.rows), self.rows)
        located = self.located(builder.rows_of(dense, width), start, self.rows)
        return located if columns else replace(located, dense=dense)

    def located(self, table: str, start: str, stride: str) -> PackedSequence:
        """Past its end, a row repeats its last step."""
        builder = self.builder
        places = builder.minimum(builder.unsqueeze(builder.count(self.steps, first=1), 1), self.lengths)
        index = builder.op("Add", builder.op("Mul", places, stride), start)
        return replace(self._indexed(table, index), start=start, stride=stride)

    def mirrored(self, sequence: PackedSequence) -> PackedSequence:
        builder = self.builder
        if not sequence.start:
            # The block's input, whose padding keeps its places.
            from_end = builder.op("Sub", self.counts, self.rank)
            return self._scattered(builder.op("Where", self.is_valid, from_end, self._places_ahead()))
        beyond = builder.op("Mul", builder.op("Add", self.lengths, 1), sequence.stride)
        backwards = builder.op("Sub", 0, sequence.stride)
        located = self.located(sequence.table, builder.op("Add", sequence.start, beyond), backwards)
        return replace(located, is_narrowed=sequence.is_narrowed)
