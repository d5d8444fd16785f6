"""What the packings of a masked layer share: counting the valid steps, and putting results back in their places.

    valid    0  1  0  1  1  0
    rank     0  1  1  2  3  3      CumSum: the valid step whose output is repeated here, counted from 1
    slot     0  1  0  2  3  0      rank * valid: the same where masked steps emit zeros
    output   Gather(results, start + rank * stride), with a row of zeros for place 0

Nothing is multiplied by the mask, so a NaN in the padding goes nowhere.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import END, Builder
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import InitialState, Mask, Recurrence
from maskfuse.lower.mask import fit, valid_steps
from maskfuse.lower.nans import with_nans
from maskfuse.lower.packing import PackedSequence, Packing
from maskfuse.lower.per_step import replay

INT32, INT64, BOOL = TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL


class Masked(Packing):
    def __init__(
        self, builder: Builder, block: Block, mask: Mask, count_type: int = INT64, pad_type: int = INT64
    ) -> None:
        """The types are those that CumSum and Pad run in, since some runtimes lack them for int64."""
        super().__init__(builder, block)
        self.is_valid = valid_steps(builder, block, mask)
        self.valid = builder.cast(self.is_valid, INT64)
        self.rank = builder.op("CumSum", builder.cast(self.is_valid, count_type), 1)
        self.rank = self.rank if count_type == INT64 else builder.cast(self.rank, INT64)
        # As [batch, 1].
        self.counts = builder.row_sums(self.valid)
        is_fixed = self.has_rows and self.has_steps
        self.size = (
            builder.name(builder.sizes(block.batch, block.steps)) if is_fixed else builder.op("Shape", self.valid)
        )
        self.padded_size = builder.floored(self.size, 1)
        self.rows = (
            builder.name(builder.sizes(block.batch)) if self.has_rows else builder.op("Gather", self.padded_size, [0])
        )
        lengths = builder.squeeze(self.counts, 1)
        if not self.has_rows:
            lengths = builder.with_zeros(lengths if pad_type == INT64 else builder.cast(lengths, pad_type), 1, after=1)
            lengths = builder.slice(lengths if pad_type == INT64 else builder.cast(lengths, INT64), [0], self.rows, [0])
        self._true_lengths = lengths
        # A row without valid steps runs one of filler, and is restored afterwards. In int8, a length of 0 would
        # corrupt the other rows.
        self.lengths = builder.floored(lengths, 1)

    def true_lengths(self) -> str:
        return self._true_lengths

    def source(self) -> tuple[str, str, int]:
        """A table of features, the [batch, steps] rows of it that are the input, and the type of those numbers."""
        builder, block, source = self.builder, self.block, self.block.input
        if lookup := block.lookup:
            embedding, ids = lookup
            numbers = ids.name if ids.dtype else builder.cast(ids.name, INT64)
            return embedding.name, fit(builder, block, numbers, source), ids.dtype or INT64
        # Padding reads row 0, which is zeros and exists even in an empty input.
        x, width = source.tensor.name, block.recurrences[0].cell.input_size
        # tract cannot flatten two dynamic axes, but Reshape would take features of a wrong width in silence.
        has_width = (source.tensor.shape or ())[2] == width
        features = builder.op("Reshape", x, [-1, width]) if has_width else builder.op("Flatten", x, axis=2)
        table = builder.with_zeros(features, 2, before=1)
        numbers = fit(builder, block, self._numbered_steps(), source)
        return table, builder.op("Mul", numbers, self.valid), INT64

    def _numbered_steps(self) -> str:
        """1, 2, ... in the shape of the input's first two axes."""
        builder, tensor = self.builder, self.block.input.tensor
        sizes = (tensor.shape or ())[:2]
        outer, inner = (
            builder.name([size]) if isinstance(size, int) else builder.axis_size(tensor.name, axis)
            for axis, size in enumerate(sizes)
        )
        firsts = builder.op("Mul", builder.unsqueeze(builder.count(outer), 1), inner)
        return builder.op("Add", firsts, builder.count(inner, first=1))

    def last_step(self, result: PackedSequence) -> str:
        builder = self.builder
        ends = builder.op("Add", builder.op("Mul", self.lengths, result.stride), result.start)
        return builder.op("Gather", result.table, ends)

    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        if output.per_step:
            return self._valid_rows(output, parts)
        builder = self.builder
        places = self._places(output)
        # The table opens with what a step shows before any valid one: zeros, or each row's initial state.
        initial = self.initial(output.members[0])[0] if output.emit == "state" else ""
        opening = initial or np.zeros((1, output.width // len(parts)), self.zero.dtype)
        tables = list(dict.fromkeys(part.table for part in parts))
        indices = []
        for part in parts:
            start = builder.op("Add", part.start, self.rows if initial else 1)
            if part.table != tables[0]:  # the directions ran apart, each with a column for each row
                start = builder.op("Add", start, builder.op("Mul", self.steps, self.rows))
            indices.append(self._shown(output, self._rows_at(places, start, part.stride), own_row=bool(initial)))
        return builder.op("Gather", builder.concat([opening, *tables], 0), self._side_by_side(indices, 2))

    def _rows_at(self, places: str, start: str, stride: str) -> str:
        builder = self.builder
        return builder.op("Add", builder.op("Mul", places, stride), builder.unsqueeze(start, 1))

    def _side_by_side(self, indices: list[str], axis: int) -> str:
        builder = self.builder
        return indices[0] if len(indices) == 1 else builder.concat([builder.unsqueeze(i, axis) for i in indices], axis)

    def _valid_rows(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """The outputs of the valid steps alone, row after row, and past the output's narrowing if it has one."""
        builder = self.builder
        grids = (self._rows_at(self.rank, part.start, part.stride) for part in parts)
        indices = [builder.op("Compress", grid, builder.flat(self.is_valid)) for grid in grids]
        by_part = [builder.op("Gather", part.table, index) for part, index in zip(parts, indices, strict=True)]
        if parts[0].is_narrowed:
            return by_part[0] if len(parts) == 1 else builder.op("Add", *by_part)
        if len(parts) == 2 and parts[0].table == parts[1].table:
            rows = builder.op("Flatten", builder.op("Gather", parts[0].table, self._side_by_side(indices, 1)), axis=1)
        else:
            rows = builder.concat(by_part, 1)
        return builder.op("MatMul", rows, output.narrowing.matrix) if output.narrowing else rows

    def finished(self, output: BlockOutput, sequence: str, nans: Sequence[str]) -> str:
        builder = self.builder
        if output.per_step:
            marks = [builder.op("Compress", each, builder.flat(self.is_valid)) for each in nans]
            return self._after_per_step(output, with_nans(builder, output, sequence, marks, rank=2))
        # This Reshape is free here, but would be a copy as the last node of a branch.
        joined = builder.op("Reshape", sequence, [0, 0, output.width]) if output.is_side_by_side else sequence
        return super().finished(output, joined, nans)

    def _after_per_step(self, output: BlockOutput, rows: str) -> str:
        """Runs the output's per-step layers on one step of zeros and on the valid steps, and spreads the results."""
        builder = self.builder
        table = replay(builder, output, builder.with_zeros(rows, 2, before=1))
        numbers = builder.op("Add", self._places(output), builder.op("CumSum", self.counts, 0, exclusive=1))
        return builder.op("Gather", table, self._shown(output, numbers))

    def _places(self, output: BlockOutput) -> str:
        """For each step of the source, the valid step whose output it shows, from 1; 0 for none."""
        builder = self.builder
        if output.emit == "zero":
            return builder.op("Mul", self.rank, self.valid)
        if not output.members[0].input.reverse:
            return self.rank
        # Going backwards, a masked step repeats the valid step after it, if there is one.
        earlier = builder.op("Sub", self.rank, self.valid)
        exists = builder.cast(builder.op("Less", earlier, self.counts), INT64)
        return builder.op("Mul", builder.op("Add", earlier, 1), exists)

    def _shown(self, output: BlockOutput, index: str, own_row: bool = False) -> str:
        """The index in the output's layout. Steps that show no valid one get 0, or the number of their row."""
        builder = self.builder
        shows_one = self.valid if output.emit == "zero" else builder.minimum(self._places(output), 1)
        index = builder.op("Mul", index, shows_one)
        if own_row:
            numbers = builder.unsqueeze(builder.count(self.rows), 1)
            index = builder.op("Add", index, builder.op("Mul", builder.op("Sub", 1, shows_one), numbers))
        return self.in_layout(output, index)

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        builder, shown = self.builder, self.counts
        if output.emit == "zero":
            start, end = (0, 1) if member.input.reverse else (-1, END)
            shown = builder.row_sums(builder.slice(self.valid, [start], [end], [1]))
        # In an empty batch, this also broadcasts the dummy row away.
        return builder.op("Where", builder.cast(shown, BOOL), value, self.state(initial) if initial else self.zero)
