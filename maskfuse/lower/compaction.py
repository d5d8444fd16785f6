"""Moves each row's valid steps to the front. A masked step changes no state, so that is exact for every mask.

    rank  = CumSum(valid)         a valid step's place in its row, from 1; it repeats over masked steps
    slot  = rank * valid          the same, with 0 at masked steps
    order = Scatter(slot - 1)     where each place reads from; padding lands in the last place, which it leaves free

Outputs go back by a Gather: through `rank` to repeat the previous output, or through `slot` to emit zeros. Nothing is
multiplied by the mask, so a NaN in the padding goes nowhere.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import END, Builder
from maskfuse.graph.dims import at_least
from maskfuse.graph.protos import numpy_type
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import LengthMask, Mask, Recurrence, Sequence, State
from maskfuse.lower.packing import PackedSequence, Packing

INT64, BOOL = TensorProto.INT64, TensorProto.BOOL


class Compaction(Packing):
    def __init__(self, builder: Builder, block: Block, mask: Mask, trim: bool) -> None:
        """With `trim`, steps beyond the longest row are cut, which makes shapes depend on the data."""
        super().__init__(builder, block)
        self.trim = trim
        self.valid = builder.cast(self._valid_steps(mask), INT64)
        self.rank = builder.op("CumSum", self.valid, 1)
        self.slot = builder.op("Mul", self.rank, self.valid)
        self.counts = builder.reduce_sum(self.valid, 1)
        self.size = builder.op("Shape", self.valid)
        self.room = self.size if self.has_rows and self.has_steps else builder.maximum(self.size, 1)
        self.rows = builder.op("Gather", self.room, [0])
        with_dummy = builder.concat([self.counts, [1]], 0)
        self.steps = builder.op("ReduceMax", with_dummy) if trim else builder.op("Gather", self.room, [1])
        self.true_lengths = self.counts if self.has_rows else builder.slice(with_dummy, [0], self.rows, [0])
        # A row of length 0 runs one step of filler, and is restored afterwards.
        self.lengths = builder.maximum(self.true_lengths, 1)

    def _valid_steps(self, mask: Mask) -> str:
        """As [batch, time] booleans."""
        builder, block, tensor = self.builder, self.block, mask.tensor
        inverted = mask.inverted
        if isinstance(mask, LengthMask):
            places = builder.count(builder.name(builder.sizes(block.steps)))
            if mask.reverse or mask.first != 0:
                places = builder.op("Sub" if mask.reverse else "Add", builder.sizes(mask.first), places)
            lengths = builder.unsqueeze(tensor.name, 1) if tensor.rank == 1 else tensor.name
            dtype = tensor.dtype or INT64
            valid = builder.op(
                "Less", builder.cast(places, dtype), lengths if tensor.dtype else builder.cast(lengths, dtype)
            )
            if (tensor.shape or ())[0] != block.batch:
                valid = builder.op("Expand", valid, builder.sizes(block.batch, 1))
        else:
            # Not Squeeze: in ONNX Runtime 1.18 the mask of an empty batch arrives with its last axis unreduced.
            valid = builder.op("Reshape", tensor.name, [0, 0]) if tensor.rank == 3 else tensor.name
            if mask.padding:
                valid = builder.op("Equal", valid, np.array(mask.padding, numpy_type(tensor.dtype)))
                inverted = not inverted
            elif mask.padding == 0:
                valid = builder.cast(valid, BOOL)
            valid = self._fit(valid, mask.sequence, block.needs_whole_mask)
        return builder.op("Not", valid) if inverted else valid

    def _fit(self, grid: str, sequence: Sequence, must_be_whole: bool = False) -> str:
        """One value for each step of a sequence's tensor, as the [batch, time] that the block reads."""
        builder, steps, batch = self.builder, self.block.steps, self.block.batch
        grid = grid if sequence.batch_major else builder.swap(grid, 2)
        start = sequence.start(steps)
        # Left uncut, a mask of another length fails in the Expand below or in the Scatter.
        if not must_be_whole and not sequence.is_whole(steps):
            grid = builder.slice(grid, builder.sizes(start), builder.sizes(start + steps), [1])
        if sequence.reverse:
            grid = builder.flip(grid, 1)
        if sequence.batch != batch or not (at_least(start, 0) and at_least(sequence.length, start + steps)):
            grid = builder.op("Expand", grid, builder.sizes(batch, steps))
        return grid

    def input(self) -> PackedSequence:
        builder, source = self.builder, self.block.input
        if lookup := self.block.lookup:
            table, dtype = lookup[0].name, lookup[1].dtype or INT64
            places = lookup[1].name if lookup[1].dtype else builder.cast(lookup[1].name, dtype)
        else:
            # One more row, so that the filler's index 0 exists even in an empty input.
            x, dtype = source.tensor.name, INT64
            filler = np.zeros((1, self.block.recurrences[0].cell.input_size), self.zero.dtype)
            table = builder.concat([builder.op("Flatten", x, axis=2), filler], 0)
            is_grid = (source.tensor.shape or ())[:2] == (self.block.batch, self.block.steps)
            places = builder.positions(self.size if is_grid else builder.slice(builder.op("Shape", x), [0], [2], [0]))
        targets, blank = builder.op("Sub", self.slot, 1), builder.full(self.room, 0, dtype)
        order = builder.op("ScatterElements", blank, targets, self._fit(places, source), axis=1)
        return self.indexed(table, builder.swap(builder.slice(order, [0], self.steps, [1]) if self.trim else order, 2))

    def indexed(self, table: str, index: str) -> PackedSequence:
        return PackedSequence(self.builder.op("Gather", table, index), table, index)

    def nested(self) -> Compaction:
        """The same packing, for use in a subgraph."""
        inner = copy.copy(self)
        inner.builder = self.builder.nested()
        return inner

    def stream(self, dense: str) -> PackedSequence:
        return replace(self._regular(dense, 3, 0, 1), dense=dense)

    def directions(self, outputs: str, count: int) -> list[PackedSequence]:
        streams = (self._regular(outputs, 4, index, count) for index in range(count))
        return [replace(stream, dense=self._direction(outputs, index, count)) for index, stream in enumerate(streams)]

    def _regular(self, outputs: str, rank: int, direction: int, count: int) -> PackedSequence:
        """One direction of outputs that have the same number of rows at every step."""
        builder, rows = self.builder, self.rows
        table = builder.op("Flatten", builder.op("Pad", outputs, [1] + [0] * (2 * rank - 1)), axis=rank - 1)
        stride = builder.op("Mul", rows, count) if count > 1 else rows
        columns = builder.unsqueeze(builder.count(rows), 1)
        columns = builder.op("Add", columns, rows) if direction else columns
        return self.located(table, lambda places: builder.op("Add", builder.op("Mul", places, stride), columns))

    def located(self, table: str, locate: Callable[[str], str]) -> PackedSequence:
        builder = self.builder
        places = builder.op("Add", builder.count(self.steps), 1)
        index = builder.swap(locate(builder.minimum(places, builder.unsqueeze(self.lengths, 1))), 2)
        return replace(self.indexed(table, index), locate=locate)

    def mirrored(self, stream: PackedSequence) -> PackedSequence:
        """With each row's valid steps in the opposite order."""
        builder, locate = self.builder, stream.locate
        if locate:
            beyond = builder.unsqueeze(builder.op("Add", self.lengths, 1), 1)
            # The remainder sends place 0 to itself.
            return self.located(stream.table, lambda p: locate(builder.op("Mod", builder.op("Sub", beyond, p), beyond)))
        places = builder.op("Sub", builder.op("Sub", self.lengths, 1), builder.unsqueeze(builder.count(self.steps), 1))
        return self.indexed(stream.table, builder.op("GatherElements", stream.index, builder.maximum(places, 0)))

    def sequence(self, output: BlockOutput, streams: list[PackedSequence]) -> str:
        builder, member, places = self.builder, output.members[0], self._places(output)

        def laid_out(grid: str) -> str:
            return grid if output.batch_major else builder.swap(grid, 2)

        tables = list(dict.fromkeys(stream.table for stream in streams))
        indices = [laid_out(stream.locate(places)) for stream in streams if stream.locate]
        if len(streams) == 2:
            if len(tables) == 2:
                indices[1] = builder.op("Add", indices[1], builder.axis_size(tables[0], 0))
            both = builder.concat([builder.unsqueeze(index, 2) for index in indices], 2)
            return builder.op("Gather", builder.concat(tables, 0), both)
        result = builder.op("Gather", tables[0], indices[0])
        if output.emit != "state" or not member.initial_hidden:
            return result
        has_begun = builder.unsqueeze(builder.cast(laid_out(places), BOOL), 2)
        return builder.op(
            "Where", has_begun, result, builder.unsqueeze(self.state(member.initial_hidden), int(output.batch_major))
        )

    def _places(self, output: BlockOutput) -> str:
        """For each step of the source, the compact step whose output it shows, from 1; 0 for none."""
        builder = self.builder
        if output.emit == "zero":
            return self.slot
        if not output.members[0].input.reverse:
            return self.rank
        # Going backwards, a masked step repeats the valid step after it, if there is one.
        earlier = builder.op("Sub", self.rank, self.valid)
        exists = builder.cast(builder.op("Less", earlier, builder.unsqueeze(self.counts, 1)), INT64)
        return builder.op("Mul", builder.op("Add", earlier, 1), exists)

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: State | None, ran_filler: bool) -> str:
        builder = self.builder
        if output.emit != "zero" and not ran_filler:
            return value if self.has_rows else builder.slice(value, [0], builder.op("Shape", self.counts), [0])
        if output.emit == "zero":
            start, end = (0, 1) if member.input.reverse else (-1, END)
            shown = builder.reduce_sum(builder.slice(self.valid, [start], [end], [1]), 1, keepdims=True)
        else:
            shown = builder.unsqueeze(self.counts, 1)
        # In an empty batch, this also broadcasts the dummy row away.
        return builder.op("Where", builder.cast(shown, BOOL), value, self.state(initial) if initial else self.zero)
