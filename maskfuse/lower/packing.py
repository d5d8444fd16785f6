"""How a block's steps are laid out for running, and brought back into the source graph's layout.

    source layout --input()--> [steps, rows, width] --a way to run--> results --sequence(), last()--> source layout

ONNX Runtime aborts the process on an empty batch or sequence, so a packing always has at least one row and one step.
The dummies are dropped again from everything that it hands back.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import is_at_least
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import InitialState, Recurrence
from maskfuse.lower.nans import with_nans
from maskfuse.lower.native import States


@dataclass(frozen=True)
class PackedSequence:
    """`dense` is [steps, rows, width]. Under a mask, the other fields describe the same steps as rows of a table.

    `dense` equals `Gather(table, index)`. In a result, a row's valid step p, from 1, is at `start + p * stride`.
    """

    dense: str
    table: str = ""
    index: str = ""
    start: str = ""
    stride: str = ""
    # Whether the steps have been multiplied by their direction's part of the output's narrowing.
    is_narrowed: bool = False


@dataclass(frozen=True)
class DirectionResult:
    """One direction's outputs in the block's order of time, and its final states as [rows, hidden]."""

    sequence: PackedSequence
    final: States


def state_rows(builder: Builder, block: Block, state: InitialState) -> str:
    """With a row for each sequence."""
    value = builder.name(state.tensor)
    shape = state.tensor.shape or ()
    if state.slice_at:
        axis, index = state.slice_at
        value = builder.op("Gather", value, index, axis=axis)
        shape = shape[:axis] + shape[axis + 1 :]
    if shape[:1] == (block.batch,):
        return value
    return builder.op("Expand", value, builder.sizes(block.batch, *([1] * (len(shape) - 1) if shape else [1])))


class Packing(ABC):
    # Each is a one-element vector, and at least 1.
    rows: str
    steps: str
    # Under a mask: which steps are valid, as [batch, steps], and the number of steps that each row runs.
    is_valid = lengths = ""

    def __init__(self, builder: Builder, block: Block) -> None:
        self.builder, self.block = builder, block
        self.has_rows = is_at_least(block.batch, 1)
        self.has_steps = is_at_least(block.steps, 1)
        self.zero = np.zeros((), numpy_type(block.dtype))

    @abstractmethod
    def input(self) -> PackedSequence:
        """The block's input."""

    @abstractmethod
    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        """Results that are laid out as the input is, except that each row may be in another of the `columns`."""

    @abstractmethod
    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """In the output's layout, but not yet flipped. Two parts may stay apart on an axis of their own."""

    @abstractmethod
    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        """What the output holds after the last step, from a final state of [rows, hidden]."""

    def finished(self, output: BlockOutput, sequence: str, nans: Sequence[str]) -> str:
        """The last touches to a `sequence`, which are the same however the stages were run. See `nans.py`."""
        return with_nans(self.builder, output, sequence, [self.in_layout(output, marks) for marks in nans], rank=3)

    def in_layout(self, output: BlockOutput, grid: str) -> str:
        return grid if output.batch_major else self.builder.swap(grid, 2)

    def state(self, state: InitialState) -> str:
        return state_rows(self.builder, self.block, state)

    def context(self, tensor: Tensor) -> str:
        """A tensor that has a row for each sequence, with at least one."""
        sizes = (self.block.batch, *[1] * ((tensor.rank or 1) - 1))
        return self.builder.pad_if_empty(self.state(InitialState(tensor)), sizes, tensor.dtype)

    def initial(self, member: Recurrence) -> States:
        """As [rows, hidden]."""
        pairs = zip(member.initial, member.cell.state_sizes, strict=True)
        pad, batch = self.builder.pad_if_empty, self.block.batch
        return tuple(pad(self.state(state), (batch, size), self.block.dtype) if state else "" for state, size in pairs)

    def zero_state(self, units: int, *leading: int, value: float = 0) -> str:
        """As [*leading, rows, units]."""
        shape = self.builder.concat([*([size] for size in leading), self.rows, [units]], 0)
        return self.builder.full(shape, value, self.block.dtype)


class Reversible(Packing):
    """A packing in which each row is a column of its own, so that a backward layer can be run as a forward one."""

    @abstractmethod
    def mirrored(self, sequence: PackedSequence) -> PackedSequence:
        """With each row's valid steps in the opposite order."""

    @abstractmethod
    def last_step(self, result: PackedSequence) -> str:
        """Each row's last valid step, as [rows, width]."""

    @abstractmethod
    def true_lengths(self) -> str:
        """Each row's number of valid steps, or one number for all rows. It is 0 for a row that only runs filler."""

    def is_past_end(self) -> str:
        """As [steps, rows, 1], under a mask."""
        builder = self.builder
        places = builder.unsqueeze(builder.count(self.steps, first=1), 1)
        return builder.unsqueeze(builder.op("Greater", places, self.lengths), 2)
