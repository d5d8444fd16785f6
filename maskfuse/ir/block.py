"""A block is what is lowered, and checked, as one rewrite.

A stage is one layer: a recurrence, or a forward and a backward one over the same input. A block is a stack of stages
under one mask, which stays compact from the first to the last. Within a block, time runs as it does in the block's
input tensor, and a stage's directions are relative to that.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.respelling import RowWise
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, CustomCell, Emit, Mask, Part, Recurrence, Sequence, StepMask


class Narrowing(NamedTuple):
    """A product of each step with a constant matrix of few columns, as a tagger's Dense layer is."""

    node: Node
    columns: int

    @property
    def matrix(self) -> Tensor:
        return self.node.input(1)


@dataclass(frozen=True, eq=False)
class PerStep:
    """Nodes that treat each step of a sequence alone, as a Dense layer does."""

    nodes: RowWise
    source: Tensor
    result: Tensor

    @cached_property
    def parts(self) -> tuple[list[Node], list[Tensor]]:
        """The nodes, and the constants that they read."""
        return self.nodes.parts([self.result], [self.source])


@dataclass(eq=False)
class Stage:
    # The forward one first.
    recurrences: list[Recurrence]
    # The earlier stage's sequence that this one reads, unless it reads the block's input.
    source: BlockOutput | None = None


@dataclass(frozen=True)
class BlockOutput:
    """A result of a stage in the form that one tensor of the source graph has it. See `Output`."""

    stage: Stage
    # One of the stage's recurrences, or both, joined by `merge`.
    members: tuple[Recurrence, ...]
    part: Part
    emit: Emit
    batch_major: bool
    flipped: bool
    step: int
    stack_axis: int | None
    state: int
    merge: str = "Concat"
    # An operator and a constant that are applied after the merge, to average it.
    scale: tuple[str, float] | None = None
    # What is applied to the merged sequence to give this output.
    per_step: PerStep | None = None

    @property
    def is_final(self) -> bool:
        return self.part != "sequence" and self.step < 0

    @property
    def width(self) -> int:
        """Of the merged sequence."""
        return self.members[0].cell.hidden_size * (len(self.members) if self.merge == "Concat" else 1)

    @property
    def constants(self) -> list[Tensor]:
        """What the per-step nodes read besides the sequence."""
        return self.per_step.parts[1] if self.per_step else []

    @cached_property
    def narrowing(self) -> Narrowing | None:
        """The MatMul with which the per-step nodes begin, if it leaves few columns and nothing goes around it."""
        if not self.per_step:
            return None
        wide, readers, width = {self.per_step.source}, [], self.per_step.nodes.tracker.width
        for node in self.per_step.parts[0]:
            if node.op == "Reshape" and node.input(0).origin in wide and width(node.outputs[0]) == self.width:
                wide.add(node.outputs[0])
            elif not wide.isdisjoint(tensor.origin for tensor in node.reads):
                readers.append(node)
        if [node.op for node in readers] != ["MatMul"] or not (len(self.members) == 1 or self.is_side_by_side):
            return None
        columns = (readers[0].outputs[0].shape or ())[-1]
        is_dense = readers[0].input(1).is_constant and readers[0].input(1).rank == 2
        if (
            is_dense
            and width(readers[0].input(0)) == self.width
            and isinstance(columns, int)
            and 2 * columns <= self.members[0].cell.hidden_size
        ):
            return Narrowing(readers[0], columns)
        return None

    @property
    def is_side_by_side(self) -> bool:
        return len(self.members) == 2 and self.merge == "Concat" and not self.scale


@dataclass(eq=False)
class Block:
    stages: list[Stage]
    input: Sequence
    mask: Mask | None
    # The directions read a mask that is an input from opposite ends. That is one window only if the mask is as long as
    # the data, so the model raises on any other.
    needs_whole_mask: bool = False
    # The tensors that the block is to produce.
    outputs: dict[Tensor, BlockOutput] = field(default_factory=dict)

    @property
    def recurrences(self) -> list[Recurrence]:
        return [recurrence for stage in self.stages for recurrence in stage.recurrences]

    @property
    def steps(self) -> Dim:
        return self.stages[0].recurrences[0].steps

    @property
    def batch(self) -> Dim:
        return self.stages[0].recurrences[0].batch

    @property
    def dtype(self) -> int:
        return self.stages[0].recurrences[0].dtype

    @property
    def is_native(self) -> bool:
        """Whether the source has it as native ops already."""
        return all(recurrence.form == NATIVE_FORM for recurrence in self.recurrences)

    @property
    def has_native_ops(self) -> bool:
        """Whether native ops can compute its cells. A block never mixes those that have one with those that do not."""
        return self.stages[0].recurrences[0].cell.why_not_native is None

    @property
    def may_forget_nans(self) -> bool:
        """Whether a state may lose a NaN where the source's blends keep it. A plain cell's never does."""
        return self.mask is not None and any(isinstance(each.cell, CustomCell) for each in self.recurrences)

    @cached_property
    def finite_embedding(self) -> float | None:
        """If the input is looked up in a constant table without NaN or infinity: the largest magnitude in that."""
        node = self.input.tensor.node
        table = node.input(0) if node and node.op == "Gather" else None
        # Its value is not kept, since the table may be most of the model.
        values = table.evaluate() if table and table.evaluate and table.size else None
        largest = math.nan if values is None else max(float(values.max()), -float(values.min()))
        return largest if math.isfinite(largest) else None

    @property
    def lookup(self) -> tuple[Tensor, Tensor] | None:
        """The table and the ids, if the input is an embedding. Compacting the ids moves the features only once."""
        node = self.input.tensor.node
        if not self.mask or not node or node.op != "Gather" or node.attributes.get("axis") or len(node.reads) != 2:
            return None
        table, ids = node.reads
        return (table, ids) if table.rank == 2 and ids.rank == 2 and not table.varies else None

    @property
    def data_inputs(self) -> list[Tensor]:
        states = [state.tensor for recurrence in self.recurrences for state in recurrence.given_states]
        constants = [tensor for recurrence in self.recurrences for tensor in recurrence.cell.reads]
        constants += [tensor for output in self.outputs.values() for tensor in output.constants]
        return [*(self.lookup or [self.input.tensor]), *([self.mask.tensor] if self.mask else []), *states, *constants]

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor that the lowering may read, for its data or for its size."""
        dims = [self.steps, self.batch, self.input.first]
        if self.mask:
            dims.append(self.mask.sequence.first if isinstance(self.mask, StepMask) else self.mask.first)
        return [*self.data_inputs, *(symbol.tensor for symbol in symbols_in(dims) if symbol.tensor)]

    def reads_sequence_of(self, stage: Stage, ignoring: Collection[Stage] = ()) -> bool:
        """`ignoring` are later stages that are handed this one's steps directly."""
        return not all(output.is_final for output in self._asked_of(stage, ignoring))

    def only_sequence_of(self, stage: Stage) -> BlockOutput | None:
        """The one output that reads a stage's steps, if nothing else does."""
        sequences = [output for output in self._asked_of(stage, ()) if not output.is_final]
        return sequences[0] if len(sequences) == 1 else None

    def _asked_of(self, stage: Stage, ignoring: Collection[Stage]) -> list[BlockOutput]:
        readers = (later.source for later in self.stages if later.source and later not in ignoring)
        return [output for output in (*self.outputs.values(), *readers) if output.stage is stage]

    def returns_cell(self, recurrence: Recurrence) -> bool:
        return any(output.part == "state" and recurrence in output.members for output in self.outputs.values())
