"""What the packings of a masked layer share: counting the valid steps, and putting results back in their places.

    valid           0  1  0  1  1  0
    valid so far    0  1  1  2  3  3      CumSum: the valid step whose output is repeated here, counted from 1
    shown           0  1  0  2  3  0      times valid: the same where masked steps emit zeros
    output          Gather(results, start + shown * stride), with zeros where nothing is shown

Nothing is multiplied by the mask, so a NaN in the padding goes nowhere.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from onnx import TensorProto

from maskfuse.graph.builder import END, Builder
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import InitialState, Mask, Recurrence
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

    def __init__(
        self, builder: Builder, block: Block, mask: Mask, count_type: int = INT64, pad_type: int = INT64
    ) -> None:
        """CumSum runs in `count_type` and Pad in `pad_type`, since some runtimes lack them for int64."""
        super().__init__(builder, block)
        self.is_valid = valid_steps(builder, block, mask)
        # As [batch, steps]: 1 at a valid step and 0 at a masked one.
        self.valid = builder.cast(self.is_valid, INT64)
        # As [batch, steps]: the number of valid steps in the row, up to and including this one.
        self.valid_so_far = builder.op("CumSum", builder.cast(self.is_valid, count_type), 1)
        if count_type != INT64:
            self.valid_so_far = builder.cast(self.valid_so_far, INT64)
        # As [batch, 1]: the number of valid steps in each row.
        self.valid_counts = builder.row_sums(self.valid)
        if self.has_rows and self.has_steps:
            self.mask_shape = builder.name(builder.sizes(block.batch, block.steps))
        else:
            self.mask_shape = builder.op("Shape", self.valid)
        self.nonempty_shape = builder.floored(self.mask_shape, 1)
        if self.has_rows:
            self.rows = builder.name(builder.sizes(block.batch))
        else:
            self.rows = builder.op("Gather", self.nonempty_shape, [0])
        counts = self._with_dummy_row(self.valid_counts, pad_type)
        self._true_lengths = builder.squeeze(counts, 1)
        # A row without valid steps runs one of filler, and is restored afterwards. In int8, a length of 0 would
        # corrupt the other rows.
        self.length_column = builder.floored(counts, 1)
        self.lengths = builder.squeeze(self.length_column, 1)

    def _with_dummy_row(self, column: str, pad_type: int) -> str:
        """A column of integers with an entry for each row. An empty batch gets a dummy row that holds 0."""
        builder = self.builder
        if self.has_rows:
            return column
        if pad_type == INT64:
            one_longer = builder.with_zeros(column, 2, after=1)
        else:
            one_longer = builder.with_zeros(builder.cast(column, pad_type), 2, after=1)
            one_longer = builder.cast(one_longer, INT64)
        return builder.slice(one_longer, [0], self.rows, [0])

    def true_lengths(self) -> str:
        """Each row's number of valid steps. Unlike `lengths`, it is 0 for a row that only runs filler."""
        return self._true_lengths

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
        return Lookup(table, builder.op("Mul", numbers, self.valid), INT64)

    def _input_as_matrix(self) -> str:
        """The input tensor with its axes of batch and time joined into one."""
        x = self.block.input.tensor
        width = self.block.recurrences[0].cell.input_size
        # tract cannot flatten two dynamic axes, but Reshape would take features of a wrong width in silence.
        if x.dim(2) == width:
            return self.builder.op("Reshape", x.name, [-1, width])
        return self.builder.op("Flatten", x.name, axis=2)

    def _numbered_steps(self) -> str:
        """The numbers 1, 2, ... in the shape of the input's first two axes."""
        builder = self.builder
        outer_size = self._input_size(0)
        inner_size = self._input_size(1)
        offsets = builder.op("Mul", builder.unsqueeze(builder.count(outer_size), 1), inner_size)
        return builder.op("Add", offsets, builder.count(inner_size, first=1))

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
            table_rows = self._table_rows(self.valid_so_far, part.start, part.stride)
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
        in_earlier_rows = builder.op("CumSum", self.valid_counts, 0, exclusive=1)
        return self._output_index(output, builder.op("Add", self._shown_steps(output), in_earlier_rows))

    def _shown_steps(self, output: BlockOutput) -> str:
        """For each step of the source, the valid step whose result the output shows there, from 1; 0 for none."""
        builder = self.builder
        if output.emit == "zero":
            return builder.op("Mul", self.valid_so_far, self.valid)
        if not output.members[0].input.reverse:
            return self.valid_so_far
        # Going backwards, a masked step repeats the valid step after it, if there is one.
        valid_before = builder.op("Sub", self.valid_so_far, self.valid)
        has_next = builder.cast(builder.op("Less", valid_before, self.valid_counts), INT64)
        return builder.op("Mul", builder.op("Add", valid_before, 1), has_next)

    def _shows_result(self, output: BlockOutput) -> str:
        """As [batch, steps]: 1 where the output shows the result of a valid step, and 0 elsewhere."""
        if output.emit == "zero":
            return self.valid
        return self.builder.minimum(self._shown_steps(output), 1)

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
            valid_count = builder.row_sums(builder.slice(self.valid, [start], [end], [1]))
        else:
            valid_count = self.valid_counts
        shows_result = builder.cast(valid_count, BOOL)
        otherwise = self.state(initial) if initial else self.zero
        # In an empty batch, this also broadcasts the dummy row away.
        return builder.op("Where", shows_result, value, otherwise)
