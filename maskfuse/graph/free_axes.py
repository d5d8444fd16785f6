"""Proves that a size follows a dynamic axis of an input. One that the view merely does not know may well be fixed."""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.axes import links_of
from maskfuse.graph.dims import Dim, Shape, Symbol, size_symbols
from maskfuse.graph.operators import MERGING_RESHAPES, operator_of
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.graph.walk import walk


class FreeAxis(NamedTuple):
    """An axis of an input of the model, whose size is the caller's to choose."""

    input: str
    axis: int


def free_axis_behind(size: Dim) -> FreeAxis | None:
    """The dynamic axis of a model's input that the size grows with. None if no such axis is found."""
    for symbol in walk(reversed(size_symbols(size)), _earlier_symbols):
        tensor = symbol.tensor
        if tensor and symbol.axis is not None and tensor.node is None and tensor.scope.parent is None:
            return FreeAxis(tensor.name, symbol.axis)
    return None


def _earlier_symbols(symbol: Symbol) -> list[Symbol]:
    """The symbols of the sizes, one node upstream, that the size with this symbol grows with."""
    if symbol.tensor is None or symbol.axis is None:
        return []
    earlier = []
    for size in _sizes_before(symbol.tensor, symbol.axis):
        earlier += size_symbols(size)
    return earlier


def _sizes_before(tensor: Tensor, axis: int) -> list[Dim]:
    """The sizes of a node's inputs that an axis of its result grows with."""
    node = tensor.node
    data = node.optional(0) if node else None
    if not node or not data or not data.shape or not tensor.shape:
        return []
    rule = operator_of(node.op).rule
    if rule == "window" and axis >= 2:
        return list(data.shape[axis : axis + 1])
    if rule == "concat":
        return [part.shape[axis] for part in node.reads if part.shape]
    if node.op in MERGING_RESHAPES:
        return _regrouped_sizes(data.shape, tensor.shape, axis)
    try:
        return _linked_sizes(node, node.outputs.index(tensor), axis)
    except NotKnown:
        return []


def _regrouped_sizes(before: Shape, after: Shape, axis: int) -> list[Dim]:
    """The old sizes that one axis of a Reshape's result takes up. Empty unless every other axis is explained."""
    left = list(before)
    for size in (*after[:axis], *after[axis + 1 :]):
        if size in left:
            left.remove(size)
        elif not isinstance(size, int):
            return []
    return left


def _linked_sizes(node: Node, output: int, axis: int) -> list[Dim]:
    """The sizes of all the input axes that go to this axis of the node's output."""
    sizes = []
    for position, links in links_of(node, output).items():
        for size, link in zip(node.input(position).dims, links, strict=False):
            if link and link.axis == axis:
                sizes.append(size)
    return sizes
