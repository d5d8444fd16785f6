"""How a block's steps are laid out for running, and brought back into the source graph's layout.

    source layout --input()--> [steps, rows, width] --a way to run--> results --sequence(), last()--> source layout

ONNX Runtime aborts the process on an empty batch or sequence, so a packing always has at least one row and one step.
The dummies are dropped again from everything that it hands back. A native op of the source had none, and gets none.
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
from maskfuse.lower.counts import step_numbers
from maskfuse.lower.nans import with_nans
from maskfuse.lower.states import States, state_rows


@dataclass(frozen=True)
class PackedSequence:
    """The names of a sequence's tensors while it is packed. Only a packing under a mask fills in more than `dense`."""

    # As [steps, rows, width]. It is the empty name for a sequence that nothing reads.
    dense: str
    # The same steps as the rows of a matrix: `dense` equals `Gather(table, index)`.
    table: str = ""
    index: str = ""
    # For a layer's result: a sequence's valid step p, counted from 1, is the row `start + p * stride` of the table.
    start: str = ""
    stride: str = ""
    # Whether the steps have been multiplied by their direction's part of the output's narrowing matrix.
    is_narrowed: bool = False


@dataclass(frozen=True)
class DirectionResult:
    """One direction's outputs in the block's order of time, and its final states as [rows, hidden]."""

    sequence: PackedSequence
    final: States


class Packing(ABC):
    """Lays out the input of one block for running, and brings the results back."""

    # The sizes of the packed layout. Each is a one-element vector, and at least 1.
    rows: str
    steps: str
    # Which steps are valid, as [batch, steps]. It is the empty name without a mask.
    is_valid = ""
    # The number of steps that each row runs, in int32. It is the empty name without a mask.
    lengths = ""

    def __init__(self, builder: Builder, block: Block, has_rows: bool = False) -> None:
        """`has_rows` says that the batch is not empty, whatever the block shows."""
        self.builder = builder
        self.block = block
        # Whether the batch and the sequence can be taken not to be empty, so that they need no dummies.
        self.has_rows = has_rows or block.was_native or is_at_least(block.batch, 1)
        self.has_steps = block.was_native or is_at_least(block.steps, 1)
        self.zero = np.zeros((), numpy_type(block.dtype))

    @abstractmethod
    def input(self) -> PackedSequence:
        """The block's input, packed."""

    @abstractmethod
    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        """Describes a layer's result of [steps, rows, width], which is laid out as the packed input is.

        If the rows ran in another order, `columns` gives the place of each row along the result's second axis.
        """

    @abstractmethod
    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """Unpacks results into the output's layout, not yet flipped. Two parts may stay apart on an extra axis."""

    @abstractmethod
    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        """What the output holds after the last step, given a final state `value` of [rows, hidden]."""

    def finished(self, output: BlockOutput, sequence: str, nans: Sequence[str]) -> str:
        """Completes what `sequence()` gave, by adding each direction's NaN marks. See `nans.py`.

        This part is the same however the stages were run, so the branches of an If share it.
        """
        marks = [self.in_layout(output, grid) for grid in nans]
        return with_nans(self.builder, output, sequence, marks, rank=3)

    def in_layout(self, output: BlockOutput, grid: str) -> str:
        """A [batch, steps] grid, transposed if the output has its steps first."""
        return grid if output.batch_major else self.builder.swap(grid, 2)

    def state(self, state: InitialState) -> str:
        """An initial state with a row for each sequence of the batch, and no dummy row."""
        return state_rows(self.builder, self.block, state)

    def context(self, tensor: Tensor) -> str:
        """A tensor that a custom cell reads at every step, with a row for each sequence, or one dummy row."""
        other_axes = (tensor.rank or 1) - 1
        rows = self.state(InitialState(tensor))
        return self.builder.pad_if_empty(rows, [self.block.batch, *[1] * other_axes], tensor.dtype)

    def initial(self, member: Recurrence) -> States:
        """A layer's initial states as [rows, hidden]. A state of zeros is the empty name."""
        names = []
        for state, width in zip(member.initial, member.cell.state_sizes, strict=True):
            if state is None:
                names.append("")
            elif self.block.was_native:
                names.append(self.state(state))
            else:
                names.append(self.builder.pad_if_empty(self.state(state), (self.block.batch, width), self.block.dtype))
        return tuple(names)

    def zero_state(self, units: int, *leading: int, value: float = 0) -> str:
        """A state of [*leading, rows, units] that holds `value` everywhere."""
        leading_sizes = [[size] for size in leading]
        shape = self.builder.concat([*leading_sizes, self.rows, [units]], 0)
        return self.builder.full(shape, value, self.block.dtype)


class Reversible(Packing):
    """A packing in which each row is a column of its own, so that a backward layer can be run as a forward one."""

    @abstractmethod
    def mirrored(self, sequence: PackedSequence) -> PackedSequence:
        """The sequence with each row's valid steps in the opposite order."""

    @abstractmethod
    def last_step(self, result: PackedSequence) -> str:
        """Each row's last valid step, as [rows, width]."""

    @abstractmethod
    def true_lengths(self) -> str:
        """Each row's number of valid steps, or one number for all rows. For a row of filler it is below 1."""

    def is_past_end(self) -> str:
        """Booleans of [steps, rows, 1] that are true after a row's last valid step. The block must have a mask."""
        builder = self.builder
        return builder.unsqueeze(builder.op("Greater", step_numbers(builder, self.steps), self.lengths), 2)
