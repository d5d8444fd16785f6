"""Proves that a size follows a dynamic axis of an input. One that the view merely does not know may well be fixed."""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.axes import links_of
from maskfuse.graph.dims import Dim, Shape, size_symbols
from maskfuse.graph.operators import operator_of
from maskfuse.graph.view import Node, NotKnown, Tensor


class FreeAxis(NamedTuple):
    """An axis of an input of the model, whose size is the caller's to choose."""

    input: str
    axis: int


def free_axis_behind(size: Dim) -> FreeAxis | None:
    """The axis that the size grows with."""
    pending = size_symbols(size)[::-1]
    seen = set()
    while pending:
        symbol = pending.pop()
        if symbol in seen or symbol.tensor is None or symbol.axis is None:
            continue
        seen.add(symbol)
        tensor = symbol.tensor
        if tensor.node is None and tensor.scope.parent is None:
            return FreeAxis(tensor.name, symbol.axis)
        for earlier in _sizes_before(tensor, symbol.axis):
            pending += size_symbols(earlier)
    return None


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
    if node.op in ("Reshape", "Flatten"):
        return _regrouped_sizes(data.shape, tensor.shape, axis)
    try:
        return _linked_sizes(node, node.outputs.index(tensor), axis)
    except NotKnown:
        return []


def _regrouped_sizes(before: Shape, after: Shape, axis: int) -> list[Dim]:
    """If every other axis of a Reshape is accounted for, this one takes up the sizes that are left."""
    left = list(before)
    for size in (*after[:axis], *after[axis + 1 :]):
        if size in left:
            left.remove(size)
        elif not isinstance(size, int):
            return []
    return left


def _linked_sizes(node: Node, output: int, axis: int) -> list[Dim]:
    sizes = []
    for position, links in links_of(node, output).items():
        for size, link in zip(node.input(position).shape or (), links, strict=False):
            if link and link.axis == axis:
                sizes.append(size)
    return sizes
