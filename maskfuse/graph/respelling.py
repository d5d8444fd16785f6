"""Writes nodes again for other sizes of their labelled axes. Exporters bake those sizes into shapes and constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from maskfuse.graph.axes import BROADCASTING_NORMS, operands_of, window_pads, with_explicit_pads
from maskfuse.graph.builder import END, Builder, Operand
from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import Axis, Factor, Label
from maskfuse.graph.operators import operator_of
from maskfuse.graph.tracking import Tracker
from maskfuse.graph.view import Node, Tensor

_BROADCASTING_RULES = ("elementwise", "matmul", "gemm")


@dataclass
class Respeller:
    """For nodes that the tracker has followed. The new tensors never have a label's trail."""

    tracker: Tracker
    builder: Builder
    # The new size of each label, by its name: a number, or a one-element vector.
    sizes: Mapping[str, int | str]
    # The tensors that have been written again. Any other is read as it is.
    names: dict[Tensor, str] = field(default_factory=dict)

    def name_of(self, tensor: Tensor) -> str:
        if tensor in self.names or tensor.origin in self.names:
            return self.names.get(tensor) or self.names[tensor.origin]
        if tensor.symbolic and self.tracker.is_sizes(tensor):
            sizes = self.builder.concat([self.size(self.tracker.factors(dim)) for dim in tensor.symbolic], 0)
            return self.builder.cast(self.builder.op("Reshape", sizes, list(tensor.fixed_shape)), tensor.dtype)
        return self.builder.name(tensor)

    def write(self, node: Node) -> None:
        """Writes a copy that reads the new tensors."""
        results = self.respelled(node) or self.builder.copy(node, [t and self.name_of(t) for t in node.inputs])
        self.names |= dict(zip(node.outputs, results, strict=True))

    def respelled(self, node: Node) -> list[str] | None:
        """The node's results for the new sizes, or None if the node is right for them as it is."""
        tracker = self.tracker
        builder = self.builder
        result = node.outputs[0]
        if node.op == "CastLike" and result.dtype:
            return [builder.cast(self.name_of(node.input(0)), result.dtype)]
        if not (layout := tracker.labelled(result)):
            return None
        if name := self._without_old_sizes(node):
            return [name]
        inputs = [tensor and self.name_of(tensor) for tensor in node.inputs]
        if node.op == "Resize" and node.optional(3):
            return builder.copy(node, [*inputs[:3], builder.name(self.shape(result))])
        fitted = list(inputs)
        for position, index, axis in tracker.without_labels(node, tracker.links(node), layout.axes):
            fitted[position] = self._fitted(node, fitted[position] or "", position, index, axis)
        return None if fitted == inputs else builder.copy(node, fitted)

    def _without_old_sizes(self, node: Node) -> str | None:
        """The result of a node whose settings spell out the size of a labelled axis. None for any other node."""
        tracker = self.tracker
        result = node.outputs[0]
        if result.fill is not None and not any(map(tracker.labelled, operands_of(node).values())):
            return self._filled(result, result.fill)
        if tracker.regroups(node):
            data = self.name_of(node.input(0))
            return self.builder.swap(data, result.rank or 0) if tracker.swaps(node) else self.reshaped(data, result)
        if node.op in ("Expand", "Tile"):
            return self._repeated(node)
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
        builder = self.builder
        if isinstance(fill, (int, float)):
            return builder.full(self.shape(tensor), fill, tensor.dtype)
        value = builder.cast(self.size(self.tracker.factors(fill)), tensor.dtype)
        return builder.op("Expand", value, self.shape(tensor))

    def _fitted(self, node: Node, name: str, position: int, index: int, axis: Axis) -> str:
        """An operand whose slices along the axis are alike, and as many as the source had."""
        shape = node.input(position).shape or ()
        if shape[index] != 1:
            name = self.builder.slice(name, [0], [1], [index])
        if operator_of(node.op).rule in _BROADCASTING_RULES or node.op in BROADCASTING_NORMS:
            return name
        sizes = [self.size(axis) if at == index else [1] for at in range(len(shape))]
        return self.builder.op("Expand", name, self.builder.concat(sizes, 0))

    def _number(self, factor: Factor) -> int | None:
        size = self.sizes[factor.name] if isinstance(factor, Label) else factor
        return size + (factor.lead if isinstance(factor, Label) else 0) if isinstance(size, int) else None

    def size(self, axis: Axis) -> Operand:
        """As a one-element vector."""
        builder = self.builder
        numbers = [self._number(factor) for factor in axis]
        number = math.prod(each for each in numbers if each is not None)
        parts: list[Operand] = [[number]] if number != 1 or None not in numbers else []
        for factor in (factor for factor, known in zip(axis, numbers, strict=True) if known is None):
            if isinstance(factor, Label):
                size = self.sizes[factor.name]
                parts.append(builder.op("Add", size, factor.lead) if factor.lead else size)
            else:
                parts.append(builder.sizes(factor, renamed=self.names))
        return functools.reduce(functools.partial(builder.op, "Mul"), parts)

    def axes(self, tensor: Tensor) -> list[Axis]:
        pairs = zip(self.tracker.layout(tensor).axes, tensor.shape or (), strict=True)
        return [axis or self.tracker.factors(size) for axis, size in pairs]

    def shape(self, tensor: Tensor) -> Operand:
        return self.builder.concat([*map(self.size, self.axes(tensor))] or [[]], 0)

    def reshaped(self, data: str, like: Tensor) -> str:
        """Data that has the elements of a tensor, in its shape. A lone unknown size is left to the Reshape."""
        axes = self.axes(like)
        unknown = [axis for axis in axes if None in map(self._number, axis)]
        # A size that only the tensor itself shows cannot be read before the tensor exists.
        own = [axis for axis in unknown if _is_size_of(like, axis)]
        if len(own) == 1:
            unknown = own
        sizes = [[-1] if unknown == [axis] else self.size(axis) for axis in axes]
        return self.builder.op("Reshape", data, self.builder.concat(sizes or [[]], 0))

    def _repeated(self, node: Node) -> str:
        data = node.input(0)
        result = node.outputs[0]
        if node.op == "Expand":
            return self.builder.op("Expand", self.name_of(data), self.shape(result))
        counts: list[Operand] = []
        for link, old, axis in zip(self.tracker.links(node)[0], self.axes(data), self.axes(result), strict=True):
            counts.append([1] if link else self.builder.op("Div", self.size(axis), self.size(old)))
        return self.builder.op("Tile", self.name_of(data), self.builder.concat(counts, 0))

    def _sliced(self, node: Node) -> str:
        axes = self.tracker.layout(node.input(0)).axes
        links = self.tracker.links(node)[0]
        bounds = list[Any]()
        for axis, (start, end, step) in slice_ranges(node).items():
            if not axes[axis]:
                bounds.append((start, end, axis, step))
            elif (link := links[axis]) and (link.front or link.reach):
                bounds.append((-link.front, -link.reach or END, axis, 1))
        if not bounds:
            return self.name_of(node.input(0))
        starts, ends, sliced, steps = zip(*bounds, strict=True)
        sizes = self.builder.sizes
        return self.builder.slice(self.name_of(node.input(0)), sizes(*starts), sizes(*ends), sliced, steps)


def _is_size_of(tensor: Tensor, axis: Axis) -> bool:
    sizes = (factor for factor in axis if not isinstance(factor, Label))
    return any(symbol.tensor is tensor for symbol in symbols_in(sizes))


@dataclass(frozen=True, eq=False)
class RowWise:
    """A part of a graph that is proved to keep rows apart, so that it can be written again for any rows."""

    tracker: Tracker
    # Tensors that are known to equal others.
    same: Mapping[Tensor, Tensor] = field(default_factory=dict)

    def resolved(self, tensor: Tensor) -> Tensor:
        return self.same.get(tensor) or self.same.get(tensor.origin) or tensor.origin

    def parts(self, results: Iterable[Tensor], given: Iterable[Tensor]) -> tuple[list[Node], list[Tensor]]:
        """The nodes that lead from the given tensors to the results, in order, and the other tensors that they read."""
        seen = set(given)
        pending = [self.resolved(tensor) for tensor in results]
        nodes: set[Node] = set()
        others: list[Tensor] = []
        while pending:
            if (tensor := pending.pop()) in seen:
                continue
            seen.add(tensor)
            if tensor.node and tensor in self.tracker.layouts:
                nodes.add(tensor.node)
                is_filled = tensor.fill is not None and self.tracker.labelled(tensor)
                operands = operands_of(tensor.node).values() if self.tracker.labelled(tensor) else tensor.node.reads
                pending += [self.resolved(t) for t in operands if not is_filled or self.tracker.labelled(t)]
            elif not tensor.symbolic or not self.tracker.is_sizes(tensor):
                others.append(tensor)
        return sorted(nodes, key=lambda node: node.position), others

    def write(self, speller: Respeller, results: Iterable[Tensor]) -> list[str]:
        """The speller has the names of what is given, and of what was written before."""
        results = list(results)
        for node in self.parts(results, speller.names)[0]:
            speller.names |= {t: speller.name_of(self.resolved(t)) for t in node.reads if self._is_renamed(t, speller)}
            speller.write(node)
        return [speller.name_of(self.resolved(tensor)) for tensor in results]

    def _is_renamed(self, tensor: Tensor, speller: Respeller) -> bool:
        same = self.resolved(tensor)
        return same is not tensor.origin and (same in speller.names or same.is_constant)
