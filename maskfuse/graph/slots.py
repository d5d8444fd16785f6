"""Tells what a loop does with a value that it carries: keeps it as it is, counts it up, or anything else.

The answer is needed before the view of the body is built, so it is read from the body's protobuf.
"""

from __future__ import annotations

from typing import Literal

from onnx import GraphProto, TensorProto, numpy_helper

from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.view import Scope, Tensor

SlotKind = Literal["invariant", "counter", "state"]


class SlotReader:
    """Reads the kinds of the slots of one loop's body. `outside` is the graph that holds the loop."""

    def __init__(self, body: GraphProto, outside: Scope) -> None:
        self._body = body
        self._outside = outside
        self._producers = {node.output[0]: node for node in body.node if node.output and not node.domain}

    def kind(self, before: str, after: str, initial: Tensor) -> SlotKind:
        """The kind of the slot that enters the body as `before`, leaves it as `after`, and starts as `initial`."""
        result = self._before_identities(after)
        if result == before:
            return "invariant"
        is_integer = initial.dtype in INDEX_TYPES and initial.integer is not None
        if is_integer and self._adds_one(result, before, len(initial.dims)):
            return "counter"
        return "state"

    def _before_identities(self, name: str) -> str:
        """The name of a tensor before Identity nodes renamed it."""
        # The number of rounds is bounded, because a damaged body may hold a cycle.
        for _ in range(len(self._producers)):
            node = self._producers.get(name)
            if node is None or node.op_type != "Identity":
                break
            name = node.input[0]
        return name

    def _adds_one(self, result: str, counter: str, rank: int) -> bool:
        """Whether `result` is `counter + 1`, and has the counter's rank."""
        node = self._producers.get(result)
        if node is None or node.op_type != "Add" or len(node.input) != 2:
            return False
        operands = [self._before_identities(name) for name in node.input]
        others = [name for name in operands if name != counter]
        return len(others) == 1 and self._is_one(others[0], rank)

    def _is_one(self, name: str, max_rank: int) -> bool:
        """Whether the name stands for the constant 1, with at most this many axes."""
        stored = self._stored(name)
        if stored is not None:
            return len(stored.dims) <= max_rank and numpy_helper.to_array(stored).tolist() in (1, [1])
        if name in self._producers or any(value.name == name for value in self._body.input):
            return False
        outer = self._outside.find(name)
        return outer is not None and outer.integer == 1 and len(outer.dims) <= max_rank

    def _stored(self, name: str) -> TensorProto | None:
        """The tensor that a Constant node or an initializer of the body holds under this name."""
        node = self._producers.get(name)
        if node is not None and node.op_type == "Constant":
            return next((attribute.t for attribute in node.attribute if attribute.name == "value"), None)
        return next((tensor for tensor in self._body.initializer if tensor.name == name), None)
