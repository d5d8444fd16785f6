"""What is known of each tensor while a model is rewritten for chunks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from maskfuse.adapt.axes import BATCH, STEPS, Axis, Flow, Free, Obstacle, require_fixed
from maskfuse.adapt.draft import Draft
from maskfuse.graph.builder import Operand
from maskfuse.graph.dims import Dim, Symbol, size_symbols
from maskfuse.graph.protos import copy_without
from maskfuse.graph.view import Node, Tensor

Axes = Sequence[Axis]


@dataclass
class Tracker:
    draft: Draft
    # The free sizes as the source has them, and the axis of an input to read each from.
    sizes: dict[Free, Dim] = field(default_factory=dict)
    measures: dict[Free, tuple[str, int]] = field(default_factory=dict)
    known: dict[Tensor, Flow | Obstacle] = field(default_factory=dict)
    symbols: dict[Symbol, Axis] = field(default_factory=dict)

    def record(self, tensor: Tensor, flow: Flow) -> None:
        self.known[tensor] = flow
        for axis, dim in zip(flow.axes, tensor.shape or (), strict=False):
            for symbol in size_symbols(dim) if axis else ():
                self.symbols.setdefault(symbol, axis)

    def flow(self, tensor: Tensor) -> Flow:
        """Raises what stands in the way of the tensor."""
        found = self.known.get(tensor, Flow())
        if isinstance(found, Obstacle):
            raise found
        return found

    def axes(self, tensor: Tensor) -> list[Axis]:
        axes = self.flow(tensor).axes
        if not axes and tensor.rank is None:
            raise Obstacle("reads a tensor whose rank is not known")
        return list(axes or [()] * (tensor.rank or 0))

    def row_order(self, operands: Sequence[Tensor]) -> Tensor | None:
        """The order that the source has the rows of all these in."""
        flows = (flow for tensor in operands if isinstance(flow := self.known.get(tensor), Flow))
        orders = {flow.sorted_by for flow in flows if any(BATCH in axis for axis in flow.axes)}
        if len(orders) > 1:
            raise Obstacle("reads rows that are sorted beside rows that are not")
        return next(iter(orders), None)

    def axis_of(self, dim: Dim) -> Axis:
        return next((self.symbols[symbol] for symbol in size_symbols(dim) if symbol in self.symbols), ())

    def size(self, axis: Axis) -> Operand:
        builder = self.draft.builder
        parts = (builder.axis_size(*self.measures[f]) if isinstance(f, Free) else builder.sizes(f) for f in axis)
        return functools.reduce(functools.partial(builder.op, "Mul"), parts)

    def keep(self, node: Node, inputs: Sequence[str] = ()) -> None:
        """With its first inputs replaced, if any are given."""
        for tensor in node.reads:
            self.flow(tensor)
        proto = copy_without(node.proto)
        proto.input[: len(inputs)] = inputs
        self.draft.keep(proto)

    def keep_along(self, node: Node, mixed: slice | Sequence[int]) -> list[Axis]:
        """Keeps a node that mixes its first operand along some axes, and whose other operands are settings."""
        axes = self.axes(node.input(0))
        require_fixed(axes[mixed] if isinstance(mixed, slice) else [axes[position] for position in mixed])
        for tensor in node.reads[1:]:
            require_fixed(self.flow(tensor).axes)
        self.keep(node)
        return axes

    def fitted(self, tensor: Tensor, axes: Axes, expand: bool = False) -> str:
        """An operand of a result with these axes. Where it has one of the source's sizes, all slices must be alike."""
        builder, name, own = self.draft.builder, tensor.name, self.axes(tensor)
        wanted = axes[len(axes) - len(own) :]
        missing = [position for position, axis in enumerate(wanted) if axis and not own[position]]
        for position in missing:
            if (tensor.shape or ())[position] != 1:
                if not _is_even(tensor, position):
                    what = "step" if STEPS in wanted[position] else "row"
                    raise Obstacle(f"reads {tensor.name!r}, which has a value for each {what} of a fixed number")
                name = builder.slice(name, [0], [1], [position])
        if expand and missing:
            sizes = [self.size(axis) if position in missing else [1] for position, axis in enumerate(wanted)]
            return builder.op("Expand", name, builder.concat(sizes, 0))
        return name


Rule = Callable[[Tracker, Node], Axes]


def _is_even(tensor: Tensor, axis: int) -> bool:
    tensor = tensor.origin
    if tensor.value is not None:
        return bool((tensor.value == tensor.value.take([0], axis)).all())
    if tensor.node and tensor.op in ("Expand", "Tile") and (shape := tensor.node.input(0).shape) is not None:
        return ((1,) * ((tensor.rank or 0) - len(shape)) + shape)[axis] == 1
    return tensor.fill is not None


def broadcast(operands: Sequence[Axes]) -> list[Axis]:
    axes = []
    for meeting in itertools.zip_longest(*(own[::-1] for own in operands), fillvalue=()):
        distinct = list(dict.fromkeys(filter(None, meeting)))
        require_fixed(distinct if len(distinct) > 1 else [])
        axes.append(distinct[0] if distinct else ())
    return axes[::-1]
