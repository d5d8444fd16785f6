"""The packing of a layer without a mask, which is only a change of layout.

x [batch, steps, inputs] --> Transpose --> LSTM --> Squeeze --> Transpose --> y [batch, steps, hidden]
"""

from __future__ import annotations

from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import Dim, is_at_least
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import InitialState, Recurrence
from maskfuse.lower.packing import PackedSequence, Reversible

# Before this opset, the bounds of a Slice are attributes.
_OPSET_WITH_COMPUTED_SLICES = 10


def time_major_input(builder: Builder, block: Block) -> str:
    """The steps that the block reads, as [steps, batch, inputs]."""
    source = block.input
    if block.lookup:
        table, ids = block.lookup
        x = builder.op("Gather", table.name, ids.name)
    else:
        x = source.tensor.name
    if source.batch_major:
        x = builder.swap(x, 3)
    end = source.first + block.steps
    if not source.is_whole(block.steps):
        x = builder.slice(x, builder.sizes(source.first), builder.sizes(end), [0])
    if source.batch != block.batch or not is_at_least(source.length, end):
        # The sizes are not proved equal. The Expand repeats an axis of 1, and raises on other sizes that do not fit.
        x = builder.op("Expand", x, builder.sizes(block.steps, block.batch, 1))
    return x


class Unmasked(Reversible):
    """The packing for a block in which every step is valid."""

    def __init__(self, builder: Builder, block: Block, has_rows: bool = False) -> None:
        super().__init__(builder, block, has_rows)
        # `pad_if_empty` leaves an axis alone if its size is given as a positive number.
        batch = 1 if self.has_rows else block.batch
        steps = 1 if self.has_steps else block.steps
        sizes = (steps, batch, block.recurrences[0].cell.input_size)
        self._input = builder.pad_if_empty(time_major_input(builder, block), sizes, block.dtype)
        self.steps = builder.name(builder.sizes(block.steps)) if self.has_steps else builder.axis_size(self._input, 0)
        self.rows = builder.name(builder.sizes(block.batch)) if self.has_rows else builder.axis_size(self._input, 1)

    def input(self) -> PackedSequence:
        return PackedSequence(self._input)

    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        return PackedSequence(dense)

    def mirrored(self, sequence: PackedSequence) -> PackedSequence:
        return PackedSequence(self.builder.flip(sequence.dense, 0, self.block.steps))

    def true_lengths(self) -> str:
        """One number for all rows: the block's steps, or 0 for the dummy row of an empty batch."""
        builder = self.builder
        has_rows = builder.op("Greater", builder.sizes(self.block.batch), 0)
        return builder.op("Where", has_rows, builder.sizes(self.block.steps), 0)

    def last_step(self, result: PackedSequence) -> str:
        builder = self.builder
        last_index = builder.squeeze(builder.op("Sub", self.steps, 1), 0)
        return builder.op("Gather", result.dense, last_index)

    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        result = self.builder.concat([part.dense for part in parts], 2)
        if not (self.has_rows and self.has_steps):
            result = self._cut_to_input(result)
        return self.builder.swap(result, 3) if output.batch_major else result

    def _cut_to_input(self, dense: str) -> str:
        """Cuts [steps, rows, width] back to the input's steps and rows, which drops a dummy step or a dummy row."""
        builder = self.builder
        if builder.opset < _OPSET_WITH_COMPUTED_SLICES:
            return self._without_dummies(dense, self.block.steps, self.block.batch)
        # The input's shape serves as it is. Its third size meets a new axis of 1, and cuts nothing.
        ends = builder.op("Shape", time_major_input(builder, self.block))
        cut = builder.slice(builder.unsqueeze(dense, 1), [0, 0, 0], ends, [0, 2, 1])
        return builder.squeeze(cut, 1)

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        """`value` without a dummy row. If the sequence has no steps, the result is `initial` or zeros instead."""
        builder = self.builder
        if not self.has_rows:
            value = self._without_dummies(value, self.block.batch)
        if self.has_steps:
            return value
        has_run = builder.cast(builder.name(builder.sizes(self.block.steps)), TensorProto.BOOL)
        otherwise = self.state(initial) if initial else self.zero
        return builder.op("Where", has_run, value, otherwise)

    def _without_dummies(self, data: str, *sizes: Dim) -> str:
        """Cuts the leading axes of `data` back to their true `sizes`, which drops a dummy step or a dummy row."""
        builder = self.builder
        if builder.opset < _OPSET_WITH_COMPUTED_SLICES:
            # An axis of 1 broadcasts to 0.
            return builder.op("Expand", data, builder.sizes(*sizes, 1))
        axes = [axis for axis, size in enumerate(sizes) if not is_at_least(size, 1)]
        ends = builder.sizes(*(sizes[axis] for axis in axes))
        return builder.slice(data, [0] * len(axes), ends, axes)
