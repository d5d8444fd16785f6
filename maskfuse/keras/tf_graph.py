"""The nodes of a traced TensorFlow function, and of the functions that it calls."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TfNode:
    """`body` holds the NodeDefs of the same function by name. `output` is the one by which the node was reached."""

    proto: Any
    body: dict[str, Any]
    output: int = 0

    @property
    def types(self) -> set[int]:
        """The data types that its attributes name, as TensorFlow numbers them."""
        return {value.type for value in self.proto.attr.values()}

    def source(self, position: int) -> TfNode | None:
        """The node that computes this input, or None for an argument of the function."""
        # An input is written as node, node:index or node:output:index.
        name, *rest = self.proto.input[position].split(":")
        if name not in self.body:
            return None
        output = int(rest[-1]) if rest else 0
        return TfNode(self.body[name], self.body, output)


def tf_nodes(function: Any) -> list[TfNode]:
    graph = function.graph.as_graph_def()
    functions = [graph.node, *(inner.node_def for inner in graph.library.function)]
    bodies = [{proto.name: proto for proto in protos} for protos in functions]
    return [TfNode(proto, body) for body in bodies for proto in body.values()]


def operations_behind(function: Any, ends: Collection[Any] = ()) -> set[Any]:
    """The operations that a function's outputs depend on. The search does not go on behind those in `ends`."""
    seen = set()
    pending = list(function.outputs)
    while pending:
        operation = pending.pop().op
        if operation not in seen and operation not in ends:
            seen.add(operation)
            pending += operation.inputs
    return seen
