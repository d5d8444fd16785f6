"""How a block's steps are laid out for running, and brought back into the source graph's layout.

    source layout --input()--> [steps, rows, width] --a way to run--> results --sequence(), last()--> source layout

ONNX Runtime aborts the process on an empty batch or sequence, so a packing always has at least one row and one step.
The dummies are dropped again from everything that it hands back.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import at_least
from maskfuse.graph.protos import numpy_type
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Recurrence, State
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


def state_rows(builder: Builder, block: Block, state: State) -> str:
    """As [batch, hidden]."""
    value, shape = state.tensor.name, state.tensor.shape or ()
    if state.slice_at:
        axis, index = state.slice_at
        value, shape = builder.op("Gather", value, index, axis=axis), shape[:axis] + shape[axis + 1 :]
    return value if shape[:1] == (block.batch,) else builder.op("Expand", value, builder.sizes(block.batch, 1))


class Packing(ABC):
    # Each is a one-element vector, and at least 1.
    rows: str
    steps: str

    def __init__(self, builder: Builder, block: Block) -> None:
        self.builder, self.block = builder, block
        self.has_rows, self.has_steps = at_least(block.batch, 1), at_least(block.steps, 1)
        self.zero = np.zeros((), numpy_type(block.dtype))

    @abstractmethod
    def input(self) -> PackedSequence:
        """The block's input."""

    @abstractmethod
    def packed(self, dense: str, width: int) -> PackedSequence:
        """Results that are laid out as the input is."""

    @abstractmethod
    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """In the output's layout, but not yet flipped. Two parts may stay apart on an axis of their own."""

    @abstractmethod
    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: State | None) -> str:
        """What the output holds after the last step, from a final state of [rows, hidden]."""

    def state(self, state: State) -> str:
        return state_rows(self.builder, self.block, state)

    def initial(self, member: Recurrence) -> States:
        """As [rows, hidden]."""

        def padded(state: State | None) -> str:
            sizes = (self.block.batch, member.cell.hidden_size)
            return self.builder.pad_if_empty(self.state(state), sizes, self.block.dtype) if state else ""

        return States(padded(member.initial_hidden), padded(member.initial_cell))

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
