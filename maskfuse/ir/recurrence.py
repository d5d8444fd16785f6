"""The value between matching and lowering: everything about one direction of one recurrent layer."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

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


@dataclass(frozen=True)
class Activation:
    """One of the functions that the ONNX recurrent operators name."""

    name: str
    alpha: float | None = None
    beta: float | None = None


SIGMOID, TANH = Activation("Sigmoid"), Activation("Tanh")
DEFAULT_ACTIVATIONS = {"LSTM": (SIGMOID, TANH, TANH), "GRU": (SIGMOID, TANH), "RNN": (TANH,)}


@dataclass(frozen=True, eq=False)
class Gate:
    """`x @ kernel + h @ recurrent + bias + c * peephole`"""

    kernel: Array
    recurrent: Array
    bias: Array
    peephole: Array | None = None


@dataclass(frozen=True, eq=False)
class Cell:
    """Gates and activations are in the operator's order. A GRU has `reset_bias` if it resets after the product."""

    kind: str
    gates: tuple[Gate, ...]
    activations: tuple[Activation, ...]
    reset_bias: Array | None = None

    @property
    def input_size(self) -> int:
        return int(self.gates[0].kernel.shape[0])

    @property
    def hidden_size(self) -> int:
        return self.state_sizes[0]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The first state is the cell's output."""
        return (int(self.gates[0].kernel.shape[1]),) * (2 if self.kind == "LSTM" else 1)

    @property
    def has_peepholes(self) -> bool:
        return any(gate.peephole is not None for gate in self.gates)

    @property
    def why_not_native(self) -> Refusal | None:
        if any(activation.name == "Softplus" for activation in self.activations):
            return Refusal("activation", "softplus overflows in ONNX Runtime's native ops")
        return None

    @property
    def is_usual(self) -> bool:
        """Whether it is one of cuDNN's cells, which are the ones that every runtime computes."""
        resets_first = self.kind == "GRU" and self.reset_bias is None
        return self.activations == DEFAULT_ACTIVATIONS.get(self.kind) and not resets_first and not self.has_peepholes

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """The tensors of the source that a step reads, beside its input and its states."""
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomCell(Cell):
    """A valid step as the source has it. Nothing is known of its equations, only that it keeps rows apart."""

    step: RowWise
    x: Tensor
    # Each state before the step and after it. An output that no later step reads has no tensor before.
    states: tuple[Tensor | None, ...]
    updates: tuple[Tensor, ...]
    # Tensors that have a row for each sequence and are the same at every step.
    contexts: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    refusal: Refusal

    @property
    def input_size(self) -> int:
        return self.x.fixed_shape[-1]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return tuple(self.step.tracker.width(update) or 0 for update in self.updates)

    @property
    def why_not_native(self) -> Refusal:
        return self.refusal

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (*self.contexts, *self.weights)


def _last(first: Dim, steps: Dim, reverse: bool) -> Dim:
    return first + (steps - 1) * (-1 if reverse else 1)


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
        return (self.tensor.shape or ())[self.steps_axis]

    @property
    def batch(self) -> Dim:
        return (self.tensor.shape or ())[self.batch_axis]

    def start(self, steps: Dim) -> Dim:
        """The lowest index that is read."""
        return _last(self.first, steps, self.reverse) if self.reverse else self.first

    def is_whole(self, steps: Dim) -> bool:
        return self.length == steps and self.start(steps) == 0

    def mirrored(self, steps: Dim) -> Sequence:
        """The same steps in the opposite order."""
        return replace(self, first=_last(self.first, steps, self.reverse), reverse=not self.reverse)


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
        return replace(self, sequence=self.sequence.mirrored(steps))


@dataclass(frozen=True)
class LengthMask:
    """Step i is valid where `first + i`, or `first - i` in reverse, is below the row's length."""

    tensor: Tensor
    first: Dim = 0
    reverse: bool = False
    inverted: bool = False

    def mirrored(self, steps: Dim) -> LengthMask:
        return replace(self, first=_last(self.first, steps, self.reverse), reverse=not self.reverse)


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
    # Which of the cell's states it shows.
    state: int = 0


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A masked step holds every state. An initial state of None is zero."""

    form: Form
    # Where the layer stands in the graph, for its name and its place in the report.
    node: Node
    cell: Cell
    dtype: int
    input: Sequence
    steps: Dim
    batch: Dim
    mask: Mask | None
    # One for each of the cell's states.
    initial: tuple[InitialState | None, ...]
    outputs: tuple[Output, ...]
    # Tensors of the source form that the rewrite cannot produce, or that must die for it to be worth making.
    interior: frozenset[Tensor]
    # False for a form that no ONNX runtime has, which leaves the check nothing to compare with.
    source_runs: bool = True

    @property
    def bidirectional_node(self) -> Node | None:
        """The node, if it runs both directions and gives them in one tensor. They are only rewritten together."""
        return self.node if self.node.attributes.get("direction") == b"bidirectional" else None

    @property
    def name(self) -> str:
        return layer_name(self.node, self.form)

    @property
    def given_states(self) -> list[InitialState]:
        return [state for state in self.initial if state]

    @property
    def operands(self) -> list[Tensor]:
        """The tensors whose values it reads."""
        mask, states = [self.mask.tensor] if self.mask else [], (state.tensor for state in self.given_states)
        return [self.input.tensor, *mask, *states, *self.cell.reads]


def layer_name(node: Node, form: Form) -> str:
    """A node's name without what exporters wrap around a layer's. It is for people to read, and decides nothing."""
    name = str(node.proto.name or next(iter(node.proto.output), node.op))
    wrapping = re.compile(r"(Stateful)?PartitionedCall|while(_loop)?(_\d+)?|")
    parts = [part for part in name.split("/") if not wrapping.fullmatch(part)]
    is_one_of_many = form == "unrolled" and len(parts) > 1
    return "/".join(parts[:-1] if is_one_of_many else parts) or name


def final_states(tensors: Iterable[Tensor], emit: Emit, stack_axis: int) -> list[Output]:
    """The outputs of a node that gives each final state with its directions stacked."""
    return [Output(t, "state" if at else "step", emit, stack_axis=stack_axis, state=at) for at, t in enumerate(tensors)]


@dataclass(frozen=True)
class Kept:
    """`recurrence` is there if the layer was understood, and still could not be rewritten."""

    form: Form
    node: Node
    refusal: Refusal
    recurrence: Recurrence | None = None

    @staticmethod
    def despite(recurrence: Recurrence, refusal: Refusal) -> Kept:
        return Kept(recurrence.form, recurrence.node, refusal, recurrence)

    @property
    def name(self) -> str:
        return layer_name(self.node, self.form)

    @property
    def has_dynamic_steps(self) -> bool:
        """Whether their number is the size of a dynamic axis."""
        node = self.node
        own = node.loop.trips if node.loop else (node.input(0).shape or (0,))[0] if self.form == NATIVE_FORM else 0
        return any(
            symbol.axis is not None for symbol in symbols_in([self.recurrence.steps if self.recurrence else own or 0])
        )
