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


def time_major_input(builder: Builder, block: Block) -> str:
    """The steps that the block reads, as [steps, batch, inputs]."""
    source = block.input
    x = builder.op("Gather", *(tensor.name for tensor in block.lookup)) if block.lookup else source.tensor.name
    x = builder.swap(x, 3) if source.batch_major else x
    if not source.is_whole(block.steps):
        x = builder.slice(x, builder.sizes(source.first), builder.sizes(source.first + block.steps), [0])
    if source.batch != block.batch or not is_at_least(source.length, source.first + block.steps):
        x = builder.op("Expand", x, builder.sizes(block.steps, block.batch, 1))
    return x


class Unmasked(Reversible):
    def __init__(self, builder: Builder, block: Block, has_rows: bool = False) -> None:
        """`has_rows` says that the batch is not empty, whatever the block shows."""
        super().__init__(builder, block)
        self.has_rows |= has_rows
        sizes = (block.steps, 1 if self.has_rows else block.batch, block.recurrences[0].cell.input_size)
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
        builder, block = self.builder, self.block
        has_rows = builder.op("Greater", builder.sizes(block.batch), 0)
        return builder.op("Where", has_rows, builder.sizes(block.steps), 0)

    def last_step(self, result: PackedSequence) -> str:
        builder = self.builder
        return builder.op("Gather", result.dense, builder.squeeze(builder.op("Sub", self.steps, 1), 0))

    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        result = self.builder.concat([part.dense for part in parts], 2)
        if not (self.has_rows and self.has_steps):
            result = self._without_dummies(result, self.block.steps, self.block.batch)
        return self.builder.swap(result, 3) if output.batch_major else result

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        builder, block = self.builder, self.block
        if not self.has_rows:
            value = self._without_dummies(value, block.batch)
        if self.has_steps:
            return value
        has_run = builder.cast(builder.name(builder.sizes(block.steps)), TensorProto.BOOL)
        return builder.op("Where", has_run, value, self.state(initial) if initial else self.zero)

    def _without_dummies(self, data: str, *sizes: Dim) -> str:
        builder = self.builder
        if builder.opset >= 10:
            unsure = {axis: size for axis, size in enumerate(sizes) if not is_at_least(size, 1)}
            return builder.slice(data, [0] * len(unsure), builder.sizes(*unsure.values()), list(unsure))
        # Slice has fixed bounds there, but an axis of 1 broadcasts to 0.
        return builder.op("Expand", data, builder.sizes(*sizes, 1))
