"""How a block's steps are laid out for the native operators, and brought back into the source graph's layout.

ONNX Runtime aborts the process on an empty batch or sequence, so a packing always has at least one row and one step.
The dummies are dropped again from everything that it hands back.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import at_least
from maskfuse.graph.protos import numpy_type
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Recurrence, State


@dataclass(frozen=True)
class PackedSequence:
    """A packed sequence. Under a mask, `dense` is [steps, rows, width] and equals `Gather(table, index)`."""

    dense: str
    table: str = ""
    index: str = ""
    # For an operator's outputs: maps [rows, any] places, counted from 1, to rows of the table. Place 0 holds zeros.
    locate: Callable[[str], str] | None = None


class Packing(ABC):
    # Each row's number of steps as int64, raised to at least 1 and as it is. The empty name if all rows are full.
    lengths = true_lengths = ""

    def __init__(self, builder: Builder, block: Block) -> None:
        self.builder, self.block = builder, block
        self.has_rows, self.has_steps = at_least(block.batch, 1), at_least(block.steps, 1)
        self.zero = np.zeros((), numpy_type(block.dtype))

    @abstractmethod
    def input(self) -> PackedSequence:
        """The block's input."""

    @abstractmethod
    def stream(self, dense: str) -> PackedSequence: ...

    @abstractmethod
    def directions(self, outputs: str, count: int) -> list[PackedSequence]:
        """From a native node's [steps, directions, rows, hidden]."""

    @abstractmethod
    def sequence(self, output: BlockOutput, streams: list[PackedSequence]) -> str:
        """In the output's layout, but not yet flipped. Under a mask, two streams stay apart on an axis of their own."""

    @abstractmethod
    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: State | None, ran_filler: bool) -> str:
        """What the output holds after the last step, from a final state of [rows, hidden]."""

    def state(self, state: State) -> str:
        """As [batch, hidden]."""
        builder, value, shape = self.builder, state.tensor.name, state.tensor.shape or ()
        if state.slice_at:
            axis, index = state.slice_at
            value, shape = builder.op("Gather", value, index, axis=axis), shape[:axis] + shape[axis + 1 :]
        if shape[:1] == (self.block.batch,):
            return value
        return builder.op("Expand", value, builder.sizes(self.block.batch, 1))

    def initial(self, state: State | None) -> str:
        """As [rows, hidden], or the empty name for zeros."""
        if state is None:
            return ""
        value = self.state(state)
        return value if self.has_rows else self.builder.pad_if_empty(value, 2, self.block.dtype)

    def _direction(self, outputs: str, index: int, count: int) -> str:
        return self.builder.squeeze(outputs, 1) if count == 1 else self.builder.op("Gather", outputs, index, axis=1)


class Unmasked(Packing):
    def input(self) -> PackedSequence:
        builder, block, source = self.builder, self.block, self.block.input
        x = builder.swap(source.tensor.name, 3) if source.batch_major else source.tensor.name
        if not source.is_whole(block.steps):
            x = builder.slice(x, builder.sizes(source.first), builder.sizes(source.first + block.steps), [0])
        if source.batch != block.batch or not at_least(source.length, source.first + block.steps):
            x = builder.op("Expand", x, builder.sizes(block.steps, block.batch, 1))
        return PackedSequence(x if self.has_rows and self.has_steps else builder.pad_if_empty(x, 3, block.dtype))

    def stream(self, dense: str) -> PackedSequence:
        return PackedSequence(dense)

    def directions(self, outputs: str, count: int) -> list[PackedSequence]:
        return [PackedSequence(self._direction(outputs, index, count)) for index in range(count)]

    def sequence(self, output: BlockOutput, streams: list[PackedSequence]) -> str:
        builder, block = self.builder, self.block
        result = builder.concat([stream.dense for stream in streams], 2)
        if not (self.has_rows and self.has_steps):
            result = builder.slice(result, [0, 0], builder.sizes(block.steps, block.batch), [0, 1])
        return builder.swap(result, 3) if output.batch_major else result

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: State | None, ran_filler: bool) -> str:
        builder, block = self.builder, self.block
        if not self.has_rows:
            value = builder.slice(value, [0], builder.sizes(block.batch), [0])
        if self.has_steps:
            return value
        result = builder.cast(builder.name(builder.sizes(block.steps)), TensorProto.BOOL)
        return builder.op("Where", result, value, self.state(initial) if initial else self.zero)
