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

    def width_of(self, tensor: Tensor) -> int | None:
        """How many values one step of one row has in a tensor of these nodes, if that is fixed."""
        return self.nodes.tracker.width(tensor)

    def first_readers(self, width: int) -> list[Node]:
        """The nodes that compute with the source, directly or after Reshapes that keep its `width`."""
        nodes, _ = self.parts
        copies = {self.source}
        readers = []
        for node in nodes:
            if node.op == "Reshape" and node.input(0).origin in copies and self.width_of(node.outputs[0]) == width:
                copies.add(node.outputs[0])
            elif any(tensor.origin in copies for tensor in node.reads):
                readers.append(node)
        return readers


@dataclass(eq=False)
class Stage:
    """One layer of a block: a recurrence, or a forward and a backward one over the same input."""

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
        """Whether this is a last output or a final state, for which no earlier step needs to be kept."""
        return self.part != "sequence" and self.step < 0

    @property
    def width(self) -> int:
        """The number of features after the directions are merged, and before any per-step nodes."""
        units = self.members[0].cell.hidden_size
        return units * len(self.members) if self.merge == "Concat" else units

    @property
    def constants(self) -> list[Tensor]:
        """What the per-step nodes read besides the sequence."""
        if self.per_step is None:
            return []
        _, constants = self.per_step.parts
        return constants

    @cached_property
    def narrowing(self) -> Narrowing | None:
        """The MatMul with which the per-step nodes begin, if it leaves few columns and nothing goes around it."""
        if not self.per_step or not (len(self.members) == 1 or self.is_side_by_side):
            return None
        readers = self.per_step.first_readers(self.width)
        if len(readers) != 1 or readers[0].op != "MatMul":
            return None
        (product,) = readers
        matrix = product.input(1)
        if not matrix.is_constant or matrix.rank != 2 or self.per_step.width_of(product.input(0)) != self.width:
            return None
        columns = product.outputs[0].dim(-1)
        if isinstance(columns, int) and 2 * columns <= self.members[0].cell.hidden_size:
            return Narrowing(product, columns)
        return None

    @property
    def is_side_by_side(self) -> bool:
        """Whether this is two directions that are concatenated, and nothing more."""
        return len(self.members) == 2 and self.merge == "Concat" and not self.scale


@dataclass(eq=False)
class Block:
    """A stack of layers under one mask, with the tensors that it reads and those that it is to produce."""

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
        """Whether the source graph has the whole block as native ops already."""
        return all(recurrence.form == NATIVE_FORM for recurrence in self.recurrences)

    @property
    def was_native(self) -> bool:
        """Whether all the block's layers are Loops that stand for native ops of the source.

        Those ops say what is right. So nothing is added to give a NaN that they swallowed, or to take an empty input.
        """
        return all(recurrence.node.was_native for recurrence in self.recurrences)

    @property
    def has_native_ops(self) -> bool:
        """Whether native ops can compute the block's cells. That is the same for all the cells of a block."""
        return self.stages[0].recurrences[0].cell.why_not_native is None

    @property
    def may_forget_nans(self) -> bool:
        """Whether a state may lose a NaN that the source's blends keep. Only that of a masked custom cell may."""
        return self.mask is not None and any(isinstance(each.cell, CustomCell) for each in self.recurrences)

    @cached_property
    def finite_embedding(self) -> float | None:
        """The largest magnitude in the constant table that the input is looked up in. None unless all is finite."""
        node = self.input.tensor.node
        if node is None or node.op != "Gather":
            return None
        table = node.input(0)
        if table.evaluate is None or not table.size:
            return None
        # Unlike `value`, this keeps no copy of the table, which may be most of the model.
        values = table.evaluate()
        if values is None:
            return None
        largest = max(float(values.max()), -float(values.min()))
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
        """The tensors whose values the lowering reads: the input or its table and ids, the mask, states and weights."""
        tensors = list(self.lookup) if self.lookup else [self.input.tensor]
        if self.mask:
            tensors.append(self.mask.tensor)
        for recurrence in self.recurrences:
            tensors.extend(state.tensor for state in recurrence.given_states)
        for recurrence in self.recurrences:
            tensors.extend(recurrence.cell.reads)
        for output in self.outputs.values():
            tensors.extend(output.constants)
        return tensors

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor that the lowering may read, for its data or for its size."""
        dims = [self.steps, self.batch, self.input.first]
        if self.mask:
            dims.append(self.mask.sequence.first if isinstance(self.mask, StepMask) else self.mask.first)
        read_for_sizes = [symbol.tensor for symbol in symbols_in(dims) if symbol.tensor]
        return self.data_inputs + read_for_sizes

    def reads_sequence_of(self, stage: Stage, ignoring: Collection[Stage] = ()) -> bool:
        """Whether an output or a later stage needs a stage's steps. The stages in `ignoring` do not count."""
        return not all(output.is_final for output in self._asked_of(stage, ignoring))

    def only_sequence_of(self, stage: Stage) -> BlockOutput | None:
        """The one output that reads a stage's steps, if nothing else does."""
        sequences = [output for output in self._asked_of(stage, ()) if not output.is_final]
        return sequences[0] if len(sequences) == 1 else None

    def _asked_of(self, stage: Stage, ignoring: Collection[Stage]) -> list[BlockOutput]:
        """The results of a stage that the block gives or later stages read. The stages in `ignoring` do not count."""
        asked = list(self.outputs.values())
        for later in self.stages:
            if later.source and later not in ignoring:
                asked.append(later.source)
        return [output for output in asked if output.stage is stage]

    def returns_cell(self, recurrence: Recurrence) -> bool:
        """Whether the block gives a final state of the recurrence beside its output, such as an LSTM's cell state."""
        return any(output.part == "state" and recurrence in output.members for output in self.outputs.values())
