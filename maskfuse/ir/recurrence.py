"""The value between matching and lowering: everything about one direction of one recurrent layer."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from maskfuse.graph.dims import Dim
from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Tensor

# The name of a source form, as the report gives it.
Form = str
NATIVE_FORM = "native"
# What a masked step emits: zeros, the previous output (zeros at first), or the state (the initial one at first).
Emit = Literal["zero", "previous", "state"]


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
        return int(self.gates[0].kernel.shape[1])

    @property
    def has_peepholes(self) -> bool:
        return any(gate.peephole is not None for gate in self.gates)

    @property
    def unusual_part(self) -> str | None:
        """What sets it apart from cuDNN's cells, which are the ones that every runtime computes."""
        if self.activations != DEFAULT_ACTIVATIONS[self.kind]:
            return "activations " + ", ".join(activation.name for activation in self.activations)
        if self.kind == "GRU" and self.reset_bias is None:
            return "reset_after=False"
        return "peepholes" if self.has_peepholes else None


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
    def length(self) -> Dim:
        return (self.tensor.shape or ())[self.batch_major]

    @property
    def batch(self) -> Dim:
        return (self.tensor.shape or ())[not self.batch_major]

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
class State:
    """A [batch, hidden] tensor, or with `slice_at = (axis, index)` one such slice of a rank-3 tensor."""

    tensor: Tensor
    slice_at: tuple[int, int] | None = None


@dataclass(frozen=True)
class Output:
    """A tensor of the source graph that the rewrite can produce.

    A sequence holds one output per step, in the order they ran unless `reverse`. A step is one of them, counted in
    the order they ran; -1 is the last. The cell state is the final one. With `stack_axis`, the layer's directions are
    stacked along a new axis; without it, a sequence that two directions name is their concatenation.
    """

    tensor: Tensor
    part: Literal["sequence", "step", "cell"]
    emit: Emit = "state"
    batch_major: bool = False
    reverse: bool = False
    step: int = -1
    stack_axis: int | None = None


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
    initial_hidden: State | None
    initial_cell: State | None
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
    def states(self) -> list[State]:
        return [state for state in (self.initial_hidden, self.initial_cell) if state]


def layer_name(node: Node, form: Form) -> str:
    """A node's name without what exporters wrap around a layer's. It is for people to read, and decides nothing."""
    name = str(node.proto.name or next(iter(node.proto.output), node.op))
    wrapping = re.compile(r"(Stateful)?PartitionedCall|while(_loop)?|")
    parts = [part for part in name.split("/") if not wrapping.fullmatch(part)]
    is_one_of_many = form == "unrolled" and len(parts) > 1
    return "/".join(parts[:-1] if is_one_of_many else parts) or name
