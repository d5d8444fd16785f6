"""Writes nodes again for other sizes of their labelled axes. Exporters bake those sizes into shapes and constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from maskfuse.graph.axes import operands_of, window_pads, with_explicit_pads
from maskfuse.graph.builder import END, Builder, Operand
from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import Axis, Factor, Label
from maskfuse.graph.operators import BROADCASTING_NORMS, operator_of
from maskfuse.graph.tracking import Tracker
from maskfuse.graph.view import Node, Tensor
from maskfuse.graph.walk import walk

_BROADCASTING_RULES = ("elementwise", "matmul", "gemm")


@dataclass
class Respeller:
    """Writes nodes that the tracker has followed again, for new sizes of the labelled axes.

    The new tensors keep any padding in front of a labelled axis (the label's `lead`), and have none after it.
    """

    tracker: Tracker
    builder: Builder
    # The new size of each label, by its name: a number, or a one-element vector.
    sizes: Mapping[str, int | str]
    # The tensors that have been written again. Any other is read as it is.
    names: dict[Tensor, str] = field(default_factory=dict)

    def name_of(self, tensor: Tensor) -> str:
        """The name to read in place of a tensor: its new copy, its sizes computed anew, or else the tensor itself."""
        for candidate in (tensor, tensor.origin):
            if candidate in self.names:
                return self.names[candidate]
        if not tensor.symbolic or not self.tracker.is_sizes(tensor):
            return self.builder.name(tensor)
        sizes = [self.size(self.tracker.factors(dim)) for dim in tensor.symbolic]
        shaped = self.builder.op("Reshape", self.builder.concat(sizes, 0), list(tensor.fixed_shape))
        return self.builder.cast(shaped, tensor.dtype)

    def _input_names(self, node: Node) -> list[str | None]:
        """`name_of` for each input of the node, and None for one that is left out."""
        return [self.name_of(tensor) if tensor else None for tensor in node.inputs]

    def write(self, node: Node) -> None:
        """Writes the node for the new sizes, reading the new tensors, and remembers the names of its results."""
        results = self.respelled(node) or self.builder.copy(node, self._input_names(node))
        self.names.update(zip(node.outputs, results, strict=True))

    def respelled(self, node: Node) -> list[str] | None:
        """Writes the node for the new sizes and returns its results. None if the node is right for them as it is."""
        tracker = self.tracker
        builder = self.builder
        result = node.outputs[0]
        if node.op == "CastLike" and result.dtype:
            return [builder.cast(self.name_of(node.input(0)), result.dtype)]
        layout = tracker.labelled(result)
        if layout is None:
            return None
        rewritten = self._without_old_sizes(node)
        if rewritten:
            return [rewritten]
        inputs = self._input_names(node)
        if node.op == "Resize" and node.optional(3):
            return builder.copy(node, [*inputs[:3], builder.name(self.shape(result))])
        fitted = list(inputs)
        for position, index, axis in tracker.without_labels(node, tracker.links(node), layout.axes):
            fitted[position] = self._fitted(node, fitted[position] or "", position, index, axis)
        return None if fitted == inputs else builder.copy(node, fitted)

    def _without_old_sizes(self, node: Node) -> str | None:
        """Writes a node whose settings hold the old size of a labelled axis without that size. None for others."""
        tracker = self.tracker
        result = node.outputs[0]
        if result.fill is not None and not any(map(tracker.labelled, operands_of(node).values())):
            return self._filled(result, result.fill)
        if tracker.regroups(node):
            data = self.name_of(node.input(0))
            if tracker.swaps(node):
                return self.builder.swap(data, len(result.dims))
            return self.reshaped(data, result)
        if node.op == "Expand":
            return self.builder.op("Expand", self.name_of(node.input(0)), self.shape(result))
        if node.op == "Tile":
            return self._tiled(node)
        if node.op == "Slice":
            return self._sliced(node)
        if node.op == "Gather" and tracker.layout(node.input(0)).axes[node.attributes.get("axis", 0)]:
            # A label passes a Gather along its own axis only if that lists all the positions in order.
            return self.name_of(node.input(0))
        if "output_shape" in node.attributes and any(tracker.layout(result).axes[2:]):
            _, pads = window_pads(node)
            return self.builder.op(node.op, *map(self.name_of, node.reads), **with_explicit_pads(node, pads))
        return None

    def _filled(self, tensor: Tensor, fill: Dim | float) -> str:
        """Writes a tensor that holds `fill` throughout, in the new shape of `tensor`."""
        builder = self.builder
        if isinstance(fill, (int, float)):
            return builder.full(self.shape(tensor), fill, tensor.dtype)
        value = builder.cast(self.size(self.tracker.factors(fill)), tensor.dtype)
        return builder.op("Expand", value, self.shape(tensor))

    def _fitted(self, node: Node, name: str, position: int, index: int, axis: Axis) -> str:
        """Fits an unlabelled operand, whose slices along axis `index` are all equal, to the label's new size.

        It keeps one slice. If the node does not broadcast, that slice is repeated to the new size of `axis`.
        """
        shape = node.input(position).dims
        if shape[index] != 1:
            name = self.builder.slice(name, [0], [1], [index])
        if operator_of(node.op).rule in _BROADCASTING_RULES or node.op in BROADCASTING_NORMS:
            return name
        sizes = [self.size(axis) if at == index else [1] for at in range(len(shape))]
        return self.builder.op("Expand", name, self.builder.concat(sizes, 0))

    def _number(self, factor: Factor) -> int | None:
        """The new size of a factor, if that is a number."""
        size = self.sizes[factor.name] if isinstance(factor, Label) else factor
        if not isinstance(size, int):
            return None
        return size + factor.lead if isinstance(factor, Label) else size

    def size(self, axis: Axis) -> Operand:
        """The new size of an axis, as a one-element vector: the product of its factors."""
        number = math.prod(size for size in map(self._number, axis) if size is not None)
        dynamic = [self._dynamic_size(factor) for factor in axis if self._number(factor) is None]
        if not dynamic:
            return [number]
        parts: list[Operand] = dynamic if number == 1 else [[number], *dynamic]
        return functools.reduce(functools.partial(self.builder.op, "Mul"), parts)

    def _dynamic_size(self, factor: Factor) -> Operand:
        """The new size of a factor that is only known at run time, as a one-element vector."""
        if not isinstance(factor, Label):
            return self.builder.sizes(factor, renamed=self.names)
        size = self.sizes[factor.name]
        return self.builder.op("Add", size, factor.lead) if factor.lead else size

    def axes(self, tensor: Tensor) -> list[Axis]:
        """The factors of each axis of a tensor, whether or not the axis has a label."""
        pairs = zip(self.tracker.layout(tensor).axes, tensor.dims, strict=True)
        return [axis or self.tracker.factors(size) for axis, size in pairs]

    def shape(self, tensor: Tensor) -> Operand:
        """The new shape of a tensor, as a vector."""
        return self._vector([self.size(axis) for axis in self.axes(tensor)])

    def _vector(self, sizes: list[Operand]) -> str:
        """Joins one-element vectors. No sizes give the empty vector, which is the shape of a scalar."""
        if not sizes:
            return self.builder.name([])
        return self.builder.concat(sizes, 0)

    def reshaped(self, data: str, like: Tensor) -> str:
        """Reshapes the data to the new shape of `like`. If only one size is dynamic, it is written as -1."""
        axes = self.axes(like)
        dynamic = [axis for axis in axes if None in map(self._number, axis)]
        # A size that only the tensor itself shows cannot be read before the tensor exists, so that one gets the -1.
        unreadable = [axis for axis in dynamic if _is_size_of(like, axis)]
        open_axes = unreadable if len(unreadable) == 1 else dynamic
        sizes = [[-1] if open_axes == [axis] else self.size(axis) for axis in axes]
        return self.builder.op("Reshape", data, self._vector(sizes))

    def _tiled(self, node: Node) -> str:
        """Writes a Tile again. Each repeated axis gets the count that brings it to its new size."""
        data = node.input(0)
        links = self.tracker.links(node)[0]
        counts: list[Operand] = []
        for link, before, after in zip(links, self.axes(data), self.axes(node.outputs[0]), strict=True):
            counts.append([1] if link else self.builder.op("Div", self.size(after), self.size(before)))
        return self.builder.op("Tile", self.name_of(data), self.builder.concat(counts, 0))

    def _sliced(self, node: Node) -> str:
        """Writes a Slice again. Along a labelled axis, it cuts amounts off the ends that hold for any size."""
        data = node.input(0)
        axes = self.tracker.layout(data).axes
        links = self.tracker.links(node)[0]
        bounds: list[tuple[Any, Any, int, int]] = []
        for axis, (start, end, step) in slice_ranges(node).items():
            link = links[axis]
            if not axes[axis]:
                bounds.append((start, end, axis, step))
            elif link and (link.front or link.reach):
                new_end = -link.reach if link.reach else END
                bounds.append((-link.front, new_end, axis, 1))
        if not bounds:
            return self.name_of(data)
        starts, ends, sliced_axes, steps = zip(*bounds, strict=True)
        builder = self.builder
        return builder.slice(self.name_of(data), builder.sizes(*starts), builder.sizes(*ends), sliced_axes, steps)


def _is_size_of(tensor: Tensor, axis: Axis) -> bool:
    """Whether one of the axis' factors is a size that can only be measured on this tensor."""
    sizes = (factor for factor in axis if not isinstance(factor, Label))
    return any(symbol.tensor is tensor for symbol in symbols_in(sizes))


@dataclass(frozen=True, eq=False)
class RowWise:
    """A part of a graph that is proved to keep rows apart, so that it can be written again for any rows."""

    tracker: Tracker
    # Tensors that are known to equal others.
    same: Mapping[Tensor, Tensor] = field(default_factory=dict)

    def resolved(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for this one: the one that it is known to equal, or else its origin."""
        return self.same.get(tensor) or self.same.get(tensor.origin) or tensor.origin

    def parts(self, results: Iterable[Tensor], given: Iterable[Tensor]) -> tuple[list[Node], list[Tensor]]:
        """The nodes that lead from the given tensors to the results, in order, and the other tensors that they read."""
        given = set(given)

        def operands(tensor: Tensor) -> list[Tensor]:
            if tensor in given or tensor.node is None or tensor not in self.tracker.layouts:
                return []
            return [self.resolved(operand) for operand in self._operands_needed(tensor.node, tensor)]

        nodes: set[Node] = set()
        others: list[Tensor] = []
        for tensor in walk(map(self.resolved, results), operands):
            if tensor in given:
                continue
            if tensor.node and tensor in self.tracker.layouts:
                nodes.add(tensor.node)
            elif not tensor.symbolic or not self.tracker.is_sizes(tensor):
                others.append(tensor)
        return sorted(nodes, key=lambda node: node.position), others

    def _operands_needed(self, node: Node, result: Tensor) -> list[Tensor]:
        """The inputs that a new copy of the node reads. For a labelled result, sizes and fills are written anew."""
        if not self.tracker.labelled(result):
            return node.reads
        operands = list(operands_of(node).values())
        if result.fill is not None:
            return [operand for operand in operands if self.tracker.labelled(operand)]
        return operands

    def write(self, speller: Respeller, results: Iterable[Tensor]) -> list[str]:
        """Writes the nodes that compute the results from the tensors that `speller` has, and returns the new names."""
        results = list(results)
        nodes, _ = self.parts(results, speller.names)
        for node in nodes:
            replaced = [tensor for tensor in node.reads if self._is_replaced(tensor, speller)]
            speller.names |= {tensor: speller.name_of(self.resolved(tensor)) for tensor in replaced}
            speller.write(node)
        return [speller.name_of(self.resolved(tensor)) for tensor in results]

    def _is_replaced(self, tensor: Tensor, speller: Respeller) -> bool:
        """Whether the tensor is known to equal another one that is a constant, or has been written already."""
        same = self.resolved(tensor)
        return same is not tensor.origin and (same in speller.names or same.is_constant)
