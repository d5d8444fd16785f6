"""A block is what is lowered, and checked, as one rewrite.

A stage is one layer: a recurrence, or a forward and a backward one over the same input. A block is a stack of stages
under one mask, which stays compact from the first to the last. Within a block, time runs as it does in the block's
input tensor, and a stage's directions are relative to that.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, Emit, Mask, Recurrence, Sequence, StepMask

# What a block may take over from the layers after it.
ON_EACH_ELEMENT = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Clip", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Erf"}
    | {"Sigmoid", "Tanh", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Softplus", "Softsign", "HardSigmoid"}
)
ACROSS_FEATURES = frozenset({"Softmax", "LogSoftmax", "LayerNormalization"})
PER_STEP_OPERATORS = ON_EACH_ELEMENT | ACROSS_FEATURES | {"MatMul", "ReduceMean", "Reshape"}


class NeededOutputs(NamedTuple):
    """Which of a stage's results something reads."""

    sequence: bool
    hidden: bool
    cell: bool


class Narrowing(NamedTuple):
    """A product of each step with a constant matrix of few columns, as a tagger's Dense layer is."""

    node: Node
    columns: int

    @property
    def matrix(self) -> str:
        return self.node.input(1).name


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
    part: Literal["sequence", "step", "cell"]
    emit: Emit
    batch_major: bool
    flipped: bool
    step: int
    stack_axis: int | None
    merge: str = "Concat"
    # An operator and a constant that are applied after the merge, to average it.
    scale: tuple[str, float] | None = None
    # Nodes that treat each step of the merged sequence alone, as a Dense layer does. The last one gives this output.
    per_step: tuple[Node, ...] = ()
    # The sequence that they start from.
    per_step_input: Tensor | None = None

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
        return [tensor for node in self.per_step if node.op != "Reshape" for tensor in node.reads if tensor.compute]

    @property
    def narrowing(self) -> Narrowing | None:
        """The MatMul with which the per-step nodes begin, if it leaves few columns and nothing goes around it."""
        wide = {self.per_step_input}
        for node in self.per_step:
            if node.op == "Reshape" and node.input(0).origin in wide:
                wide.add(node.outputs[0])
        readers = [n for n in self.per_step if n.op != "Reshape" and not wide.isdisjoint(t.origin for t in n.reads)]
        if [node.op for node in readers] != ["MatMul"] or not (len(self.members) == 1 or self.is_side_by_side):
            return None
        columns = (readers[0].outputs[0].shape or ())[-1]
        if isinstance(columns, int) and 2 * columns <= self.members[0].cell.hidden_size:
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
    def lookup(self) -> tuple[Tensor, Tensor] | None:
        """The table and the ids, if the input is an embedding. Compacting the ids moves the features only once."""
        node = self.input.tensor.node
        if not self.mask or not node or node.op != "Gather" or node.attributes.get("axis") or len(node.reads) != 2:
            return None
        table, ids = node.reads
        return (table, ids) if table.rank == 2 and ids.rank == 2 and not table.varies else None

    @property
    def data_inputs(self) -> list[Tensor]:
        states = (state.tensor for recurrence in self.recurrences for state in recurrence.states)
        constants = (tensor for output in self.outputs.values() for tensor in output.constants)
        return [*(self.lookup or [self.input.tensor]), *([self.mask.tensor] if self.mask else []), *states, *constants]

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor that the lowering may read, for its data or for its size."""
        dims = [self.steps, self.batch, self.input.first]
        if self.mask:
            dims.append(self.mask.sequence.first if isinstance(self.mask, StepMask) else self.mask.first)
        return [*self.data_inputs, *(symbol.tensor for symbol in symbols_in(dims) if symbol.tensor)]

    def needed_of(self, stage: Stage, ignoring: Collection[Stage] = ()) -> NeededOutputs:
        """`ignoring` are later stages that are handed this one's steps directly."""
        asked = self._asked_of(stage, ignoring)
        parts = {"sequence" if output.step >= 0 else output.part for output in asked}
        return NeededOutputs("sequence" in parts, "step" in parts, "cell" in parts)

    def only_sequence_of(self, stage: Stage) -> BlockOutput | None:
        """The one output that reads a stage's steps, if nothing else does."""
        sequences = [output for output in self._asked_of(stage, ()) if not output.is_final]
        return sequences[0] if len(sequences) == 1 else None

    def _asked_of(self, stage: Stage, ignoring: Collection[Stage]) -> list[BlockOutput]:
        readers = (later.source for later in self.stages if later.source and later not in ignoring)
        return [output for output in (*self.outputs.values(), *readers) if output.stage is stage]

    def returns_cell(self, recurrence: Recurrence) -> bool:
        return any(output.part == "cell" and recurrence in output.members for output in self.outputs.values())
