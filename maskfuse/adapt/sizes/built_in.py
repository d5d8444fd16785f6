"""Finds the axes that a model declares dynamic, though a node has one size for them built in."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from maskfuse.graph.dims import Dim, size_symbols, terms_of
from maskfuse.graph.free_axes import FreeAxis
from maskfuse.graph.model import Model
from maskfuse.graph.native import Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.view import Node, NotKnown
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.sequences import Place, Sequences


class BuiltIn(NamedTuple):
    """The one size at which a node runs, or is right."""

    size: int
    node: Node


def built_in_sizes(model: Model, layers: list[Recurrence]) -> dict[FreeAxis, BuiltIn]:
    """For each dynamic axis of an input that has a size built in: that size, and the first node that has it."""
    demands: list[tuple[Place, BuiltIn]] = []
    for node in model.scope.live_nodes():
        with contextlib.suppress(NotKnown):
            demands += [(place, BuiltIn(size, node)) for place, size in _demands_of(node)]
    if not demands:
        return {}
    sequences = Sequences(model.scope, layers)
    found: dict[FreeAxis, BuiltIn] = {}
    for place, built_in in demands:
        for tensor, axis in sequences.inputs_as_long_as(place):
            if _is_dynamic(tensor.dim(axis)):
                found.setdefault(FreeAxis(tensor.name, axis), built_in)
    return found


def _is_dynamic(size: Dim) -> bool:
    return not isinstance(size, int)


def _demands_of(node: Node) -> Iterator[tuple[Place, int]]:
    """The dynamic axes that the node takes at one size only, each with that size."""
    if node.op in NATIVE_OPS and not Native(node).is_batch_major:
        yield from _demands_of_native(Native(node))
    elif node.op == "Reshape":
        yield from _demands_of_reshape(node)
    elif node.op == "Split":
        place = Place(node.input(0), node.attributes.get("axis", 0) % (node.input(0).rank or 1))
        parts = node.integers("split", 1)
        if parts and _is_dynamic(place.size) and not any(map(_is_dynamic, parts)):
            yield place, sum(parts)


def _demands_of_native(native: Native) -> Iterator[tuple[Place, int]]:
    """Constant lengths fix the steps, and lengths or states with a fixed number of rows fix the batch."""
    x = native.x
    lengths = native.lengths
    if lengths and _is_dynamic(x.dim(0)) and isinstance(lengths.uniform, int) and lengths.uniform > 0:
        yield Place(x, 0), lengths.uniform
    if not _is_dynamic(x.dim(1)):
        return
    row_counts = [state.dim(1) for state in native.initial if state]
    if lengths:
        row_counts.append(lengths.dim(0))
    for rows in row_counts:
        if isinstance(rows, int):
            yield Place(x, 1), rows


def _demands_of_reshape(node: Node) -> Iterator[tuple[Place, int]]:
    """A target without -1 fixes each dynamic axis that it has a number for, if all the other sizes add up."""
    data = node.input(0)
    target = node.input(1).listed
    if not target or -1 in target:
        return
    demands = {}
    for axis, (old, new) in enumerate(zip(data.dims, target, strict=False)):
        if size_symbols(old) and isinstance(new, int) and new > 0:
            demands[axis] = new
    old_sizes = [demands.get(axis, size) for axis, size in enumerate(data.dims)]
    new_sizes = [data.dim(axis) if size == 0 else size for axis, size in enumerate(target)]
    has_same_dynamic_axes = sum(map(_is_dynamic, old_sizes)) == sum(map(_is_dynamic, new_sizes))
    if has_same_dynamic_axes and _fixed_product(old_sizes) == _fixed_product(new_sizes):
        for axis, size in demands.items():
            yield Place(data, axis), size


def _fixed_product(sizes: list[Dim]) -> int:
    """The product of the sizes without their unknowns, such as 16 for 8 and `2 * batch`."""
    numbers = [size for size in sizes if isinstance(size, int)]
    numbers += [factor for size in sizes for _, factor in terms_of(size)]
    return math.prod(numbers)
