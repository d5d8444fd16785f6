"""What the packings of a masked layer share: finding the steps of the input, and putting results back in their places.

    valid           0  1  0  1  1  0
    valid so far    0  1  1  2  3  3      the valid step whose output is repeated here, counted from 1
    shown           0  1  0  2  3  0      times valid: the same where masked steps emit zeros
    output          Gather(results, start + shown * stride), with zeros where nothing is shown

No feature is multiplied by the mask, so a NaN in the padding goes nowhere.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from onnx import TensorProto

from maskfuse.graph.builder import END, Builder
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import InitialState, Mask, Recurrence
from maskfuse.lower.counts import COUNT, ONE, StepCounts
from maskfuse.lower.mask import as_block_grid, valid_steps
from maskfuse.lower.nans import with_nans
from maskfuse.lower.packing import PackedSequence, Packing
from maskfuse.lower.per_step import write_per_step_layers

INT64 = TensorProto.INT64
BOOL = TensorProto.BOOL


class Lookup(NamedTuple):
    """A block's input as `Gather(table, ids)`, so that a packing can move numbers instead of features."""

    table: str
    # As [batch, steps].
    ids: str
    id_type: int


class Masked(Packing):
    """The base of the packings for a block that has a mask."""

    def __init__(self, builder: Builder, block: Block, mask: Mask, has_rows: bool = False) -> None:
        super().__init__(builder, block, has_rows)
        self.is_valid = valid_steps(builder, block, mask)
        self.counts = StepCounts(builder, block, self.is_valid, self.has_rows)
        self.rows = self.counts.size(0)
        self.lengths = self.counts.lengths

    def true_lengths(self) -> str:
        return self.counts.true_lengths

    def input_as_lookup(self) -> Lookup:
        """The block's input as a table and an index: an embedding and its ids, or else all steps, numbered."""
        builder = self.builder
        block = self.block
        if block.lookup:
            embedding, ids = block.lookup
            typed_ids = ids.name if ids.dtype else builder.cast(ids.name, INT64)
            index = as_block_grid(builder, block, typed_ids, block.input)
            return Lookup(embedding.name, index, ids.dtype or INT64)
        # Padding reads row 0, which is zeros and exists even in an empty input.
        table = builder.with_zeros(self._input_as_matrix(), 2, before=1)
        numbers = as_block_grid(builder, block, self._numbered_steps(), block.input)
        return Lookup(table, builder.op("Mul", numbers, self.counts.valid), COUNT)

    def _input_as_matrix(self) -> str:
        """The input tensor with its axes of batch and time joined into one."""
        x = self.block.input.tensor
        width = self.block.recurrences[0].cell.input_size
        # tract cannot flatten two dynamic axes, but Reshape would take features of a wrong width in silence.
        if x.dim(2) == width:
            return self.builder.op("Reshape", x.name, [-1, width])
        return self.builder.op("Flatten", x.name, axis=2)

    def _numbered_steps(self) -> str:
        """The counts 1, 2, ... in the shape of the input's first two axes. An empty axis gets the size 1."""
        builder = self.builder
        block = self.block
        x = block.input.tensor
        if (x.dim(0), x.dim(1)) == (block.batch, block.steps):
            shape = self.counts.shape
        else:
            shape = builder.floored(builder.concat([self._input_size(0), self._input_size(1)], 0), 1)
        last_number = builder.cast(builder.op("ReduceProd", shape, keepdims=0), COUNT)
        numbers = builder.op("Range", ONE, builder.op("Add", last_number, ONE), ONE)
        return builder.op("Reshape", numbers, shape)

    def _input_size(self, axis: int) -> str:
        """The size of one axis of the input tensor, as a one-element vector."""
        x = self.block.input.tensor
        size = x.dim(axis)
        if isinstance(size, int):
            return self.builder.name([size])
        return self.builder.axis_size(x.name, axis)

    def last_step(self, result: PackedSequence) -> str:
        """Each row's last valid step, as [rows, width]."""
        builder = self.builder
        last_rows = builder.plus(builder.times(self.lengths, result.stride), result.start)
        return builder.op("Gather", result.table, last_rows)

    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """For an output that has per-step layers, this gives only the valid steps, and `finished` spreads them."""
        if output.per_step:
            return self._valid_steps_alone(output, parts)
        return self._spread(output, parts)

    @abstractmethod
    def _spread(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """Spreads packed results over the source's steps, with one Gather from a table that joins all the parts."""

    def _table_rows(self, step_numbers: str, start: str, stride: str) -> str:
        """`start + step_numbers * stride`: where a table holds the valid steps that a [batch, steps] grid numbers."""
        builder = self.builder
        return builder.plus(builder.times(step_numbers, stride), builder.unsqueeze(start, 1))

    def _stacked(self, indices: list[str], axis: int) -> str:
        """The indices of two directions, stacked along a new axis. The index of one direction stays as it is."""
        if len(indices) == 1:
            return indices[0]
        return self.builder.concat([self.builder.unsqueeze(index, axis) for index in indices], axis)

    def _at_valid_steps(self, grid: str) -> str:
        """A vector of the values that a [batch, steps] grid has at the valid steps, row after row."""
        return self.builder.op("Compress", grid, self.builder.flat(self.is_valid))

    def _valid_steps_alone(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """A matrix with the result of each valid step, multiplied by the output's narrowing matrix if it has one."""
        builder = self.builder
        if parts[0].is_narrowed:
            # Each direction was multiplied by its half of the matrix, so the whole product is their sum.
            by_part = [self._side_by_side([part]) for part in parts]
            return by_part[0] if len(parts) == 1 else builder.op("Add", *by_part)
        joined = self._side_by_side(parts)
        if output.narrowing:
            return builder.op("MatMul", joined, output.narrowing.matrix)
        return joined

    def _side_by_side(self, parts: list[PackedSequence]) -> str:
        """A matrix with a row for each valid step, in the source's order, that holds the features of all the parts."""
        builder = self.builder
        indices = []
        for part in parts:
            table_rows = self._table_rows(self.counts.valid_so_far, part.start, part.stride)
            indices.append(self._at_valid_steps(table_rows))
        if len(parts) == 2 and parts[0].table == parts[1].table:
            both_directions = builder.op("Gather", parts[0].table, self._stacked(indices, 1))
            return builder.op("Flatten", both_directions, axis=1)
        by_part = [builder.op("Gather", part.table, index) for part, index in zip(parts, indices, strict=True)]
        return builder.concat(by_part, 1)

    def finished(self, output: BlockOutput, sequence: str, nans: Sequence[str]) -> str:
        """Completes an output sequence: adds the NaN marks, and applies its per-step layers or its final shape."""
        builder = self.builder
        if output.per_step:
            marks = [self._at_valid_steps(grid) for grid in nans]
            return self._through_per_step_layers(output, with_nans(builder, output, sequence, marks, rank=2))
        if output.is_side_by_side:
            # This Reshape is free here, but would be a copy as the last node of a branch.
            sequence = builder.op("Reshape", sequence, [0, 0, output.width])
        return super().finished(output, sequence, nans)

    def _through_per_step_layers(self, output: BlockOutput, valid_rows: str) -> str:
        """Runs the output's per-step layers on one step of zeros and on the valid steps, and spreads the results."""
        builder = self.builder
        table = write_per_step_layers(builder, output, builder.with_zeros(valid_rows, 2, before=1))
        return builder.op("Gather", table, self._shown_steps_of_batch(output))

    def _shown_steps_of_batch(self, output: BlockOutput) -> str:
        """Like `_shown_steps`, but counted on through the valid steps of all rows, and in the output's layout."""
        builder = self.builder
        in_earlier_rows = builder.op("CumSum", self.counts.totals, 0, exclusive=1)
        return self._output_index(output, builder.op("Add", self._shown_steps(output), in_earlier_rows))

    def _shown_steps(self, output: BlockOutput) -> str:
        """For each step of the source, the valid step whose result the output shows there, from 1; 0 for none."""
        builder = self.builder
        if output.emit == "zero":
            return builder.op("Mul", self.counts.valid_so_far, self.counts.valid)
        if not output.members[0].input.reverse:
            return self.counts.valid_so_far
        # Going backwards, a masked step repeats the valid step after it, if there is one.
        valid_before = builder.op("Sub", self.counts.valid_so_far, self.counts.valid)
        has_next = builder.cast(builder.op("Less", valid_before, self.counts.totals), COUNT)
        return builder.op("Mul", builder.op("Add", valid_before, ONE), has_next)

    def _shows_result(self, output: BlockOutput) -> str:
        """As [batch, steps]: 1 where the output shows the result of a valid step, and 0 elsewhere."""
        if output.emit == "zero":
            return self.counts.valid
        return self.builder.minimum(self._shown_steps(output), ONE)

    def _output_index(self, output: BlockOutput, index: str) -> str:
        """A [batch, steps] index into a table of results, in the output's layout.

        A step that shows no valid step is sent to the table's row 0, which is zeros.
        """
        return self.in_layout(output, self.builder.op("Mul", index, self._shows_result(output)))

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        """`value` for the rows that show a result at the end, and `initial` or zeros for the other rows."""
        builder = self.builder
        if output.emit == "zero":
            # The result shows only if the step that the layer runs last is valid.
            start, end = (0, 1) if member.input.reverse else (-1, END)
            valid_count = builder.row_sums(builder.slice(self.counts.valid, [start], [end], [1]))
        else:
            valid_count = self.counts.totals
        shows_result = builder.cast(valid_count, BOOL)
        otherwise = self.state(initial) if initial else self.zero
        # In an empty batch, this also broadcasts a dummy row away.
        return builder.op("Where", shows_result, value, otherwise)
