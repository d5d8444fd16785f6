"""Collects the changes that a pass makes to a model, and writes the changed copy."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from maskfuse.graph.dims import Dim, Linear, Symbol, is_size, members_of, terms_of
from maskfuse.graph.protos import all_names, copy_without, in_order, reachable
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor

Operand = str | Tensor | np.ndarray[Any, Any] | np.generic


class Edit:
    def __init__(self, model: ModelProto, scope: Scope) -> None:
        self.model, self.scope = model, scope
        self.added: dict[Scope, list[NodeProto]] = {}
        self.replaced: dict[Node, list[NodeProto]] = {}
        # What a node is to read in place of one of its inputs.
        self.redirected: dict[tuple[Node, Tensor], str] = {}
        self._numbers = itertools.count()

    @cached_property
    def _taken(self) -> set[str]:
        return all_names(self.model.graph)

    def name(self, stem: str) -> str:
        names = (f"maskfuse/{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def writer(self, scope: Scope) -> Writer:
        return Writer(self, scope, self.added.setdefault(scope, []))

    def result(self) -> ModelProto | None:
        """None if nothing was changed."""
        if not self.replaced and not self.redirected:
            return None
        model = copy_without(self.model, ["graph"])
        model.graph.CopyFrom(self._graph(self.scope))
        return model

    def _graph(self, scope: Scope) -> GraphProto:
        nodes = [
            proto
            for node in scope.nodes
            for proto in (self.replaced[node] if node in self.replaced else [self._node(node)])
        ]
        return with_nodes(scope.graph, [*nodes, *self.added.get(scope, [])])

    def _node(self, node: Node) -> NodeProto:
        proto = copy_without(node.proto)
        for index, tensor in enumerate(node.inputs):
            if tensor and (node, tensor) in self.redirected:
                proto.input[index] = self.redirected[node, tensor]
        for attribute in proto.attribute:
            if attribute.name in node.bodies:
                attribute.g.CopyFrom(self._graph(node.bodies[attribute.name]))
        return proto


def with_nodes(graph: GraphProto, nodes: list[NodeProto]) -> GraphProto:
    """A copy of a graph with those of the nodes that its outputs need."""
    nodes = in_order(nodes)
    live = reachable(nodes, (value.name for value in (*graph.output, *graph.input)))
    result = copy_without(graph, ["node", "initializer", "value_info"])
    result.node.extend(node for node in nodes if not live.isdisjoint(node.output))
    result.initializer.extend(tensor for tensor in graph.initializer if tensor.name in live)
    result.value_info.extend(value for value in graph.value_info if value.name in live)
    return result


class Writer:
    """Appends nodes to a list. Operands are names, arrays, or tensors that are constant or can be seen from `scope`."""

    def __init__(self, edit: Edit, scope: Scope, nodes: list[NodeProto]) -> None:
        self.edit, self.scope, self.nodes = edit, scope, nodes

    def __call__(self, op: str, *operands: Operand, into: str = "", **attributes: Any) -> str:
        inputs, name = [self.name_of(operand) for operand in operands], self.edit.name(op)
        self.nodes.append(helper.make_node(op, inputs, [into or name], name, **attributes))
        return into or name

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, Tensor):
            return self("Constant", value=numpy_helper.from_array(np.asarray(operand)))
        if self.scope.find(operand.origin.name) is operand.origin:
            return operand.origin.name
        if operand.value is None:
            raise NotKnown(f"{operand.name!r} is out of sight")
        return self.name_of(operand.value)

    def unsqueeze(self, operand: Operand, axis: int) -> str:
        return self._with_axis("Unsqueeze", operand, axis)

    def squeeze(self, operand: Operand, axis: int) -> str:
        return self._with_axis("Squeeze", operand, axis)

    def _with_axis(self, op: str, operand: Operand, axis: int) -> str:
        if self.scope.opset < 13:
            return self(op, operand, axes=[axis])
        return self(op, operand, np.array([axis], np.int64))

    def columns(self, matrix: Operand, start: int, end: int) -> str:
        if self.scope.opset < 10:
            return self("Slice", matrix, starts=[start], ends=[end], axes=[1])
        return self("Slice", matrix, *np.array([[start], [end], [1]], np.int64))

    def scalar(self, operand: Operand) -> str:
        return self("Reshape", operand, np.zeros(0, np.int64))

    def integer(self, dim: Dim) -> str:
        """As an int64 scalar."""
        total = self.name_of(np.int64(dim.constant if isinstance(dim, Linear) else dim))
        for unknown, factor in terms_of(dim):
            size, *others = map(self._symbol, members_of(unknown))
            for other in others:
                size = self("Where", self("Equal", size, np.int64(1)), other, size)
            total = self("Add", total, self("Mul", size, np.int64(factor)))
        return total

    def _symbol(self, symbol: Symbol) -> str:
        if symbol.tensor is None:
            raise NotKnown("it depends on the iteration of an outer loop")
        if symbol.axis is None:
            return self.scalar(self("Cast", symbol.tensor, to=TensorProto.INT64))
        return self("Gather", self("Shape", symbol.tensor), np.int64(symbol.axis))

    def positions(self, first: Dim, count: Dim, stride: int = 1) -> str:
        if isinstance(first, int) and isinstance(count, int):
            return self.name_of(first + stride * np.arange(count, dtype=np.int64))
        # ONNX Runtime turns a Gather by a Range into a Slice, in which an end of -1 means the last step.
        return self("Add" if stride == 1 else "Sub", self.integer(first), self._count_to(count))

    def _count_to(self, count: Dim) -> str:
        if self.scope.opset >= 11:
            return self("Range", np.int64(0), self.integer(count), np.int64(1))
        if not is_size(count):
            raise NotKnown("the number of steps may be negative")
        one = numpy_helper.from_array(np.ones(1, np.int64))
        ones = self("ConstantOfShape", self.unsqueeze(self.integer(count), 0), value=one)
        return self.squeeze(self("NonZero", ones), 0)

    def window(self, sequence: Tensor, axis: int, first: Dim, count: Dim, stride: int = 1) -> str:
        """The steps that are read, and no others: those may hold anything, such as ids that no table has."""
        if (first, count, stride) == (0, (sequence.shape or ())[axis], 1):
            return self.name_of(sequence)
        return self("Gather", sequence, self.positions(first, count, stride), axis=axis)
