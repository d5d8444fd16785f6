"""The value between matching and lowering: everything about one direction of one recurrent layer."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.protos import Array
from maskfuse.graph.respelling import RowWise
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.refusal import Refusal

# The name of a source form, as the report gives it.
Form = str
NATIVE_FORM = "native"
# What a masked step emits: zeros, the previous output (zeros at first), or the state (the initial one at first).
Emit = Literal["zero", "previous", "state"]
Part = Literal["sequence", "step", "state"]

# The parts of a node's name that TensorFlow wraps around the name of a layer. The last choice matches an empty part.
_EXPORTERS_WRAPPING = re.compile(r"(Stateful)?PartitionedCall|while(_loop)?(_\d+)?|")


@dataclass(frozen=True)
class Activation:
    """One of the functions that the ONNX recurrent operators name."""

    name: str
    alpha: float | None = None
    beta: float | None = None


SIGMOID = Activation("Sigmoid")
TANH = Activation("Tanh")
DEFAULT_ACTIVATIONS = {"LSTM": (SIGMOID, TANH, TANH), "GRU": (SIGMOID, TANH), "RNN": (TANH,)}


@dataclass(frozen=True, eq=False)
class Gate:
    """The weights of one gate, which computes `x @ kernel + h @ recurrent + bias + c * peephole`."""

    kernel: Array
    recurrent: Array
    bias: Array
    peephole: Array | None = None


@dataclass(frozen=True, eq=False)
class Cell:
    """An LSTM, a GRU or a simple RNN, with its gates and activations in the order of the ONNX operator."""

    kind: str
    gates: tuple[Gate, ...]
    activations: tuple[Activation, ...]
    # Only a GRU that applies its reset gate after the recurrent product has this second bias.
    reset_bias: Array | None = None

    @property
    def input_size(self) -> int:
        return int(self.gates[0].kernel.shape[0])

    @property
    def hidden_size(self) -> int:
        return int(self.gates[0].kernel.shape[1])

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The width of each state. The first state is the cell's output."""
        if self.kind == "LSTM":
            return (self.hidden_size, self.hidden_size)
        return (self.hidden_size,)

    @property
    def has_peepholes(self) -> bool:
        return any(gate.peephole is not None for gate in self.gates)

    @property
    def why_not_native(self) -> Refusal | None:
        """The reason why no native op can compute the cell, or None if one can."""
        if any(activation.name == "Softplus" for activation in self.activations):
            return Refusal("activation", "softplus overflows in ONNX Runtime's native ops")
        return None

    @property
    def is_usual(self) -> bool:
        """Whether the cell is one of cuDNN's, which are the ones that every runtime computes."""
        resets_first = self.kind == "GRU" and self.reset_bias is None
        return self.activations == DEFAULT_ACTIVATIONS[self.kind] and not resets_first and not self.has_peepholes

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """The tensors of the source that a step reads beside its input and states: none, as the gates hold arrays."""
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomCell:
    """The nodes of a valid step, as the source has them. All that is known is that they keep the rows apart."""

    kind: ClassVar[str] = "custom"

    step: RowWise
    x: Tensor
    # Each state before the step and after it. An output that no later step reads has no tensor before.
    states: tuple[Tensor | None, ...]
    updates: tuple[Tensor, ...]
    # Tensors that have a row for each sequence and are the same at every step.
    contexts: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    # Why the step is no LSTM, GRU or simple RNN.
    refusal: Refusal

    @property
    def input_size(self) -> int:
        return self.x.fixed_shape[-1]

    @property
    def hidden_size(self) -> int:
        return self.state_sizes[0]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The width of each state, or 0 where it is not fixed. The first state is the cell's output."""
        return tuple(self.step.tracker.width(update) or 0 for update in self.updates)

    @property
    def is_usual(self) -> bool:
        """Whether the cell is one of cuDNN's, which a custom cell never is."""
        return False

    @property
    def why_not_native(self) -> Refusal:
        return self.refusal

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """The tensors of the source that a step reads beside its input and states."""
        return (*self.contexts, *self.weights)


AnyCell = Cell | CustomCell


def _last_index(first: Dim, steps: Dim, reverse: bool) -> Dim:
    """The index that the last of `steps` steps reads, if the first step reads the index `first`."""
    stride = -1 if reverse else 1
    return first + (steps - 1) * stride


@dataclass(frozen=True)
class Sequence:
    """A tensor whose first two axes are time and batch, in either order, read one step at a time from `first`."""

    tensor: Tensor
    batch_major: bool
    first: Dim
    reverse: bool

    @property
    def steps_axis(self) -> int:
        return 1 if self.batch_major else 0

    @property
    def batch_axis(self) -> int:
        return 0 if self.batch_major else 1

    @property
    def length(self) -> Dim:
        return self.tensor.dim(self.steps_axis)

    @property
    def batch(self) -> Dim:
        return self.tensor.dim(self.batch_axis)

    def start(self, steps: Dim) -> Dim:
        """The lowest index that a layer reads in `steps` steps."""
        if self.reverse:
            return _last_index(self.first, steps, reverse=True)
        return self.first

    def is_whole(self, steps: Dim) -> bool:
        """Whether a layer that runs `steps` steps reads every step of the tensor."""
        return self.length == steps and self.start(steps) == 0

    def mirrored(self, steps: Dim) -> Sequence:
        """The same steps in the opposite order."""
        return replace(self, first=_last_index(self.first, steps, self.reverse), reverse=not self.reverse)


@dataclass(frozen=True)
class StepMask:
    """A step is valid where the sequence is true, or differs from `padding`; `inverted` says the opposite."""

    sequence: Sequence
    padding: float | None = None
    inverted: bool = False

    @property
    def tensor(self) -> Tensor:
        return self.sequence.tensor

    def mirrored(self, steps: Dim) -> StepMask:
        """The same mask, read from its other end."""
        return replace(self, sequence=self.sequence.mirrored(steps))


@dataclass(frozen=True)
class LengthMask:
    """Step i is valid where `first + i`, or `first - i` in reverse, is below the row's length."""

    tensor: Tensor
    first: Dim = 0
    reverse: bool = False
    inverted: bool = False

    def mirrored(self, steps: Dim) -> LengthMask:
        """The same mask, read from its other end."""
        return replace(self, first=_last_index(self.first, steps, self.reverse), reverse=not self.reverse)


Mask = StepMask | LengthMask


@dataclass(frozen=True)
class InitialState:
    """A [batch, hidden] tensor, or with `slice_at = (axis, index)` one such slice of a rank-3 tensor."""

    tensor: Tensor
    slice_at: tuple[int, int] | None = None


@dataclass(frozen=True)
class Output:
    """A tensor of the source graph that the rewrite can produce.

    A sequence holds one output per step, in the order they ran unless `reverse`. A step is one of them, counted in
    the order they ran; -1 is the last. A state is the final value of one other than the output, such as an LSTM's cell
    state. With `stack_axis`, the layer's directions are stacked along a new axis; without it, a sequence that two
    directions name is their concatenation.
    """

    tensor: Tensor
    part: Part
    emit: Emit = "state"
    batch_major: bool = False
    reverse: bool = False
    step: int = -1
    stack_axis: int | None = None
    # Which of the cell's states the tensor shows.
    state: int = 0


@dataclass(frozen=True, eq=False)
class Recurrence:
    """One direction of one recurrent layer. A masked step holds every state."""

    form: Form
    # Where the layer stands in the graph, for its name and its place in the report.
    node: Node
    cell: AnyCell
    dtype: int
    input: Sequence
    steps: Dim
    batch: Dim
    mask: Mask | None
    # One for each of the cell's states. None stands for zeros.
    initial: tuple[InitialState | None, ...]
    outputs: tuple[Output, ...]
    # Tensors of the source form that the rewrite cannot produce, or that must die for it to be worth making.
    interior: frozenset[Tensor]
    # False for a form that no ONNX runtime has, which leaves the check nothing to compare with.
    source_runs: bool = True

    @property
    def gated_cell(self) -> Cell:
        """The cell, for a caller that has ruled out a custom one, as each lowering to native ops has."""
        assert isinstance(self.cell, Cell), "a custom cell has no gates"
        return self.cell

    @property
    def bidirectional_node(self) -> Node | None:
        """The node, if it runs both directions and gives them in one tensor. They are only rewritten together."""
        if self.node.attributes.get("direction") == b"bidirectional":
            return self.node
        return None

    @property
    def name(self) -> str:
        return layer_name(self.node, self.form)

    @property
    def given_states(self) -> list[InitialState]:
        """The initial states that are not known to be zero."""
        return [state for state in self.initial if state]

    @property
    def operands(self) -> list[Tensor]:
        """The tensors whose values the layer reads."""
        tensors = [self.input.tensor]
        if self.mask:
            tensors.append(self.mask.tensor)
        tensors.extend(state.tensor for state in self.given_states)
        tensors.extend(self.cell.reads)
        return tensors


def layer_name(node: Node, form: Form) -> str:
    """A node's name without what exporters wrap around a layer's. It is for people to read, and decides nothing."""
    first_output = next(iter(node.proto.output), node.op)
    name = str(node.proto.name or first_output)
    parts = [part for part in name.split("/") if not _EXPORTERS_WRAPPING.fullmatch(part)]
    if form == "unrolled" and len(parts) > 1:
        # The last part names only one of the layer's many nodes.
        parts.pop()
    return "/".join(parts) or name


def final_states(tensors: Iterable[Tensor], emit: Emit, stack_axis: int) -> list[Output]:
    """The outputs of a node that gives each final state with its directions stacked."""
    outputs = []
    for index, tensor in enumerate(tensors):
        # The first state is the output of the last step.
        part: Part = "step" if index == 0 else "state"
        outputs.append(Output(tensor, part, emit, stack_axis=stack_axis, state=index))
    return outputs


@dataclass(frozen=True)
class Kept:
    """A layer that stays as it was, with the reason."""

    form: Form
    node: Node
    refusal: Refusal
    # Given if the layer was understood, and still could not be rewritten.
    recurrence: Recurrence | None = None

    @staticmethod
    def despite(recurrence: Recurrence, refusal: Refusal) -> Kept:
        """A layer that is kept although it was matched."""
        return Kept(recurrence.form, recurrence.node, refusal, recurrence)

    @property
    def name(self) -> str:
        return layer_name(self.node, self.form)

    @property
    def has_dynamic_steps(self) -> bool:
        """Whether the number of the layer's steps depends on the size of a dynamic axis."""
        steps = self._steps()
        return steps is not None and any(symbol.axis is not None for symbol in symbols_in([steps]))

    def _steps(self) -> Dim | None:
        """How many steps the layer runs, if that is known."""
        if self.recurrence:
            return self.recurrence.steps
        if self.node.loop:
            return self.node.loop.trips
        if self.form == NATIVE_FORM and self.node.input(0).shape:
            return self.node.input(0).dim(0)
        return None
