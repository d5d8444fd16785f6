"""An LSTM, GRU or RNN node, with names for its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.view import Node, Scope, Tensor

# The positions of the inputs.
X, KERNEL, RECURRENT, BIAS, LENGTHS, INITIAL_HIDDEN, INITIAL_CELL, PEEPHOLES = range(8)


@dataclass(frozen=True)
class Native:
    """A view of an LSTM, GRU or RNN node."""

    node: Node

    @property
    def x(self) -> Tensor:
        return self.node.input(X)

    @property
    def dtype(self) -> int:
        """The type that the node computes in. If a custom operator hides that of the input, the weights show it."""
        return next((tensor.dtype for tensor in self.node.reads[:BIAS] if tensor.dtype), TensorProto.FLOAT)

    @property
    def lengths(self) -> Tensor | None:
        return self.node.optional(LENGTHS)

    @property
    def initial(self) -> tuple[Tensor | None, ...]:
        """The initial states: the hidden state and, for an LSTM, the cell state. None for one that is left out."""
        positions = (INITIAL_HIDDEN, INITIAL_CELL) if self.node.op.endswith("LSTM") else (INITIAL_HIDDEN,)
        return tuple(map(self.node.optional, positions))

    @property
    def direction(self) -> str:
        direction = self.node.attributes.get("direction", b"forward")
        return direction.decode(errors="replace") if isinstance(direction, bytes) else ""

    @property
    def is_batch_major(self) -> bool:
        return bool(self.node.attributes.get("layout"))

    @property
    def is_one_step(self) -> bool:
        """Whether the node takes exactly one step, forwards, for every row."""
        is_plain = self.direction == "forward" and not self.is_batch_major and not self.lengths
        return is_plain and self.x.dims[:1] == (1,)


def natives_in(scope: Scope) -> Iterator[Native]:
    """The LSTM, GRU and RNN nodes that the graph's outputs depend on. Subgraphs are not searched."""
    return (Native(node) for node in scope.live_nodes() if node.op in NATIVE_OPS)


def is_native_step(node: Node) -> bool:
    """Whether the node is an LSTM, GRU or RNN that takes exactly one step."""
    return node.op in NATIVE_OPS and Native(node).is_one_step
