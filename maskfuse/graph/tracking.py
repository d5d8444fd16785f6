"""Follows labelled axes, such as the steps and the batch, from node to node by the map in `axes.py`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from maskfuse.graph.axes import AxisLink, AxisLinks, keeps_axis, links_of, operands_of
from maskfuse.graph.dims import Dim, Linear, Symbol, dim_of, members_of, size_symbols, terms_of
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import BATCH, STEPS, Axis, Factor, Label, holds, labels_in, regrouped
from maskfuse.graph.operators import operator_of
from maskfuse.graph.shapes import is_endless
from maskfuse.graph.view import Node, NotKnown, Tensor

# Products of sizes that nest deeper are taken for unknown sizes. Each level can double the number of factors.
_MAX_PRODUCT_DEPTH = 6


@dataclass(frozen=True)
class AxisLabels:
    """What each axis of a tensor holds. An axis without a label is empty."""

    axes: tuple[Axis, ...] = ()
    # The first node on the way that mixed a labelled axis and kept its positions, if the tracker lets that pass.
    mixed_by: Node | None = None

    @property
    def labels(self) -> list[Label]:
        return labels_in(self.axes)

    def axis_of(self, label: Label) -> int | None:
        """The axis that holds this label and nothing else, in either direction."""
        return next(
            (at for at, axis in enumerate(self.axes) if axis in ((label,), (replace(label, mirrored=True),))), None
        )


class Carried(NamedTuple):
    """An axis of a node's result, and what it holds."""

    axis: int
    holds: Axis


class Obstacle(Exception):
    """Why the labels cannot be followed to a tensor. It only matters if something needs that tensor."""

    def __init__(self, what: str, label: Label | None = None) -> None:
        super().__init__(what)
        self.what, self.label = what, label
        # Where it stands. The first node to meet it fills these in.
        self.node: Node | None = None
        self.place = ""

    def at(self, node: Node, place: str = "") -> Obstacle:
        if not self.node:
            self.node, self.place = node, place or node.mention
        return self

    def __str__(self) -> str:
        return f"{self.place} {self.what}".strip()


class Mixed(Obstacle):
    def __init__(self, label: Label) -> None:
        super().__init__("looks across " + ("time" if label.name == STEPS.name else f"the {label.name}"), label)


class Untraceable(Obstacle):
    """The graph does not show enough of its sizes."""


class Tracker:
    """As it is, it follows only axes that are kept. Subclasses let more pass."""

    def __init__(self) -> None:
        self.layouts: dict[Tensor, AxisLabels | Obstacle] = {}
        # The size of each label in the source, by its name.
        self.sizes: dict[str, Dim] = {}
        self._symbols: dict[Symbol, Axis] = {}

    def start(self, tensor: Tensor, labels: Mapping[int, Label]) -> None:
        for axis, label in labels.items():
            self.sizes.setdefault(label.name, (tensor.shape or ())[axis])
        self.record(tensor, AxisLabels(tuple((labels[at],) if at in labels else () for at in range(tensor.rank or 0))))

    def record(self, tensor: Tensor, layout: AxisLabels) -> None:
        """The axes may list any factors. Those without a label are only remembered as sizes."""
        for axis, dim in zip(layout.axes, tensor.shape or (), strict=False):
            for symbol in size_symbols(dim) if axis and dim not in axis else ():
                if labels_in([axis]) or symbol.tensor is tensor:
                    self._symbols.setdefault(symbol, axis)
        self.layouts[tensor] = replace(layout, axes=tuple(axis if labels_in([axis]) else () for axis in layout.axes))

    def layout(self, tensor: Tensor) -> AxisLabels:
        """Raises what stands in the way of the tensor."""
        found = self.layouts.get(tensor) or self.layouts.get(tensor.origin) or AxisLabels(((),) * (tensor.rank or 0))
        if isinstance(found, Obstacle):
            raise found.with_traceback(None)
        return found

    def labelled(self, tensor: Tensor) -> AxisLabels | None:
        """None if the tensor has no label, or cannot be reached."""
        found = self.layouts.get(tensor) or self.layouts.get(tensor.origin)
        return found if isinstance(found, AxisLabels) and found.labels else None

    # Sizes.

    def factors(self, dim: Dim, depth: int = _MAX_PRODUCT_DEPTH) -> Axis:
        """What a size is the product of."""
        terms = terms_of(dim)
        if not isinstance(dim, Linear) or dim.constant or len(terms) != 1:
            return (dim,)
        ((unknown, count),) = terms
        known = (self._symbols.get(symbol) or self._product(symbol, depth) for symbol in members_of(unknown))
        return (*([count] if count != 1 else []), *next(filter(None, known), (dim_of(unknown),)))

    def _product(self, symbol: Symbol, depth: int) -> Axis:
        """The view keeps no product of unknown sizes, so it is read from the node that multiplies them."""
        node = symbol.tensor.node if symbol.tensor and symbol.axis is None else None
        if not depth or not node or node.op not in ("Mul", "ReduceProd", "Size"):
            return ()
        operands = node.reads if node.op == "Mul" else node.reads[:1]
        known = [tensor.shape if node.op == "Size" else tensor.listed for tensor in operands]
        sizes = [dim for dims in known for dim in dims or () if dim != 1]
        return () if None in known else tuple(factor for dim in sizes for factor in self.factors(dim, depth - 1))

    def fixed(self, factor: Factor) -> int | None:
        size = self.sizes[factor.name] + factor.lead + factor.trail if isinstance(factor, Label) else factor
        return size if isinstance(size, int) else None

    def width(self, tensor: Tensor) -> int | None:
        """The size of the last axis, if it is a number."""
        factors = self.factors(tensor.shape[-1]) if tensor.shape else ()
        numbers = [factor for factor in factors if isinstance(factor, int)]
        return math.prod(numbers) if numbers and len(numbers) == len(factors) else None

    def unknowns_in(self, dims: Iterable[Dim]) -> list[Factor]:
        each = (factor for dim in dims for unknown, _ in terms_of(dim) for factor in self.factors(dim_of(unknown)))
        return [factor for factor in each if not isinstance(factor, int)]

    def is_sizes(self, tensor: Tensor) -> bool:
        """Whether its elements are known from shapes alone, so that its own node need not be followed."""
        if tensor.is_constant or not tensor.symbolic:
            return tensor.is_constant
        return all(isinstance(each, Label) or size_symbols(each) for each in self.unknowns_in(tensor.symbolic))

    def require_free(self, dims: Iterable[Dim]) -> None:
        """For sizes that a node computes with. They must not change with a label's."""
        for unknown in self.unknowns_in(dims):
            if isinstance(unknown, Label):
                raise Obstacle(f"counts the {unknown.name}, and its results depend on that", unknown)
            for symbol in (symbol for term, _ in terms_of(unknown) for symbol in members_of(term)):
                if symbol.tensor:
                    self.layout(symbol.tensor)

    # Nodes.

    def follow(self, node: Node) -> None:
        for index, tensor in enumerate(node.outputs):
            try:
                if not self.is_sizes(tensor):
                    self.record(tensor, self._layout_after(node, index))
            except Obstacle as obstacle:
                self.layouts[tensor] = obstacle.at(node)

    def passed(self, label: Label, link: AxisLink) -> Label:
        """What a label becomes over a link that does not simply keep it."""
        raise Mixed(label)

    def meets_values(self, tensor: Tensor, label: Label) -> None:
        """Called for an operand without the label that has other values for each of the label's positions."""
        raise Obstacle(f"reads {tensor.name!r}, whose values differ along the {label.name}", label)

    def links(self, node: Node, output: int = 0) -> dict[int, AxisLinks]:
        found = links_of(node, output)
        for axis, (start, end, step) in slice_ranges(node).items() if node.op == "Slice" else ():
            own = self.layout(node.input(0)).axes[axis]
            if not own:
                self.require_free([start, end, step])
            elif step == 1 and isinstance(start, int) and start >= 0 and (spare := self._surplus(own, end)) is not None:
                # As in `y[:steps]`, which cuts off what a convolution has padded at the end.
                found[0][axis] = AxisLink(axis, front=-start, end=-max(spare, 0))
            elif step == 1 and is_endless(end) and (spare := self._surplus(own, -start)) is not None:
                found[0][axis] = AxisLink(axis, front=-max(spare, 0))
        return found

    def _surplus(self, axis: Axis, count: Dim) -> int | None:
        """How much longer a label's axis is than a count of that label, to which a number may have been added."""
        added = count.constant if isinstance(count, Linear) else 0
        factors = (*axis, *self.factors(count - added))
        own, other = factors[0], factors[-1]
        if len(factors) == 2 and isinstance(own, Label) and isinstance(other, Label) and own.name == other.name:
            return own.lead + own.trail - other.lead - other.trail - added if added >= 0 else None
        return None

    def _layout_after(self, node: Node, output: int) -> AxisLabels:
        rule, result = operator_of(node.op).rule, node.outputs[output]
        operands = node.reads if rule == "unknown" else list(operands_of(node).values())
        layouts = [self.layout(tensor) for tensor in operands]
        labels = [label for layout in layouts for label in layout.labels]
        mixed_by = next((layout.mixed_by for layout in layouts if layout.mixed_by), None)
        if result.fill is not None and not labels and result.shape is not None:
            return AxisLabels(self._repeated(result, [()] * len(result.shape)))
        for tensor in operands if labels or rule in ("reshape", "repeat") else node.reads:
            self.require_free(tensor.symbolic or ())
        try:
            if rule == "repeat":
                return AxisLabels(self._repeated(result, self.linked(node, output).axes), mixed_by)
            if not labels:
                for tensor in node.reads:
                    self.require_free(tensor.symbolic or ())
                return AxisLabels(((),) * (result.rank or 0), mixed_by)
            if self.regroups(node):
                return AxisLabels(_where_it_is_kept(self._regrouped(node, labels[0]), result), mixed_by)
            layout = self.linked(node, output)
            return replace(layout, mixed_by=mixed_by or layout.mixed_by)
        except NotKnown as error:
            raise Untraceable(f"cannot be followed: {error}", labels[0] if labels else None) from None

    def regroups(self, node: Node) -> bool:
        """Whether it is a reshape that does more than add or drop axes without a label."""
        if operator_of(node.op).rule != "reshape" or node.op == "Unsqueeze":
            return False
        dropped = node.integers("axes", 1) if node.op == "Squeeze" else None
        return not dropped or any(self.layout(node.input(0)).axes[axis] for axis in dropped)

    def swaps(self, node: Node) -> bool:
        """Whether a reshape stands for a Transpose of two labels. Optimisers write that if one has size 1."""
        old, new = node.input(0).shape or (), node.outputs[0].shape
        is_turned = 1 in old[:2] and new == (*old[1::-1], *old[2:]) != old
        return is_turned and len(labels_in(self.layout(node.input(0)).axes[:2])) == 2

    def linked(self, node: Node, output: int) -> AxisLabels:
        """The layout of a result, by where the map of axes sends the labels of the node's inputs."""
        rank = node.outputs[output].rank
        if rank is None:
            raise NotKnown("the rank of its result is not known")
        links = self.links(node, output)
        axes: list[Axis] = [()] * rank
        mixes = False
        for position, own in links.items():
            for index, (axis, link) in enumerate(zip(self.layout(node.input(position)).axes, own, strict=False)):
                if not axis:
                    continue
                carried = (
                    Carried(link.axis, axis) if link and link.is_kept else self.across(node, position, index, link)
                )
                if carried is None:
                    continue
                if axes[carried.axis] not in ((), carried.holds):
                    raise Mixed(labels_in([axis])[0])
                axes[carried.axis] = carried.holds
                mixes = mixes or bool(link and (link.mixes or link.reach))
        self._require_each_label_once(axes)
        for position, axis_index, axis in self.without_labels(node, links, axes):
            if not is_even(node.input(position), axis_index):
                self.meets_values(node.input(position), labels_in([axis])[0])
                mixes = True
        return AxisLabels(tuple(axes), node if mixes else None)

    def across(self, node: Node, position: int, index: int, link: AxisLink | None) -> Carried | None:
        """What becomes of a labelled axis of an input that the node does not simply keep. None if it is gone."""
        axis = self.layout(node.input(position)).axes[index]
        label = labels_in([axis])[0]
        if link is None or len(axis) > 1:
            raise Mixed(label)
        return Carried(link.axis, (self.passed(label, link),))

    def may_repeat(self, label: Label) -> bool:
        """Whether a tensor may have the label on two of its axes."""
        return False

    def _require_each_label_once(self, axes: list[Axis]) -> None:
        names = [label.name for label in labels_in(axes)]
        for label in labels_in(axes):
            if names.count(label.name) > 1 and not self.may_repeat(label):
                raise Mixed(label)

    def without_labels(
        self, node: Node, links: dict[int, AxisLinks], axes: Iterable[Axis]
    ) -> list[tuple[int, int, Axis]]:
        """The inputs' axes that have no label and meet one: the input's position, its axis, and the result's."""
        results = list(axes)
        return [
            (position, index, results[link.axis])
            for position, own in links.items()
            for index, (axis, link) in enumerate(zip(self.layout(node.input(position)).axes, own, strict=False))
            if link and results[link.axis] and not axis
        ]

    def _repeated(self, result: Tensor, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """An axis that was made as long as a label's has that label."""
        found = tuple(axis or self.factors(size) for axis, size in zip(axes, result.shape or (), strict=True))
        for axis, size in zip(found, result.shape or (), strict=True):
            # A size of its own is one that the view could not tie to any other.
            if not labels_in([axis]) and any(symbol.tensor is result for symbol in size_symbols(size)) and result.node:
                asked = result.node.reads[-1]
                self.layout(asked)
                position = found.index(axis) - len(found)
                if not asked.listed or result.op == "Tile" or len(asked.listed) < -position:
                    raise Untraceable("cannot be followed: its sizes are not known")
                found = (*found[:position], self.factors(asked.listed[position]), *found[position:][1:])
        self.require_free(factor for axis in found for factor in axis if not isinstance(factor, Label))
        return found

    def _regrouped(self, node: Node, label: Label) -> tuple[Axis, ...]:
        data, result = node.input(0), node.outputs[0]
        if data.shape is None or result.shape is None:
            raise NotKnown("a rank is not known")
        before = [axis or self.factors(size) for axis, size in zip(self.layout(data).axes, data.shape, strict=True)]
        if self.swaps(node):
            return before[1], before[0], *before[2:]
        target: list[Axis | None] = []
        asked = node.input(1).listed if node.op == "Reshape" else None
        for position, size in enumerate(result.shape):
            is_own = any(symbol.tensor is result for symbol in size_symbols(size))
            size = asked[position] if asked and is_own else -1 if is_own else size
            # The view trusts no size that may turn out to be 0. A label has positions, so here it is taken as asked.
            target.append(None if size == -1 else before[position] if size == 0 else self.factors(size))
        if node.op == "Flatten":
            cut = node.attributes.get("axis", 1)
            target = [tuple(factor for axis in before[:cut] for factor in axis), None]
        try:
            return tuple(regrouped([factor for axis in before for factor in axis], target, self.fixed))
        except NotKnown:
            if target.count(None) > 1:
                raise
            for steps in (each for each in labels_in(before) if each.name != BATCH.name):
                if self.fixed(steps) is None and not holds(filter(None, target), steps):
                    # PyTorch's exporters can leave the traced length in the graph.
                    built_in = "or has one number of steps built in; if so, export the model with fixed steps"
                    raise Obstacle(f"looks across time, {built_in}", steps) from None
            raise Mixed(label) from None


def _where_it_is_kept(axes: tuple[Axis, ...], tensor: Tensor) -> tuple[Axis, ...]:
    """A label of size 1 may stand on either of two such axes. Keras normalises a row as a channel, on the second."""
    if (tensor.shape or ())[:2] != (1, 1) or not labels_in(axes[:1]) or labels_in(axes[1:2]):
        return axes
    first, second = (
        sum(keeps_axis(user, user.inputs.index(tensor), axis) is not None for user in tensor.users if not user.bodies)
        for axis in (0, 1)
    )
    return (axes[1], axes[0], *axes[2:]) if second > first else axes


def is_even(tensor: Tensor, axis: int) -> bool:
    """Whether all its slices along an axis are alike."""
    tensor = tensor.origin
    if (tensor.shape or ())[axis] == 1 or tensor.fill is not None:
        return True
    if tensor.value is not None:
        return bool((tensor.value == tensor.value.take([0], axis)).all())
    if tensor.node and tensor.op in ("Expand", "Tile") and (shape := tensor.node.input(0).shape) is not None:
        return ((1,) * ((tensor.rank or 0) - len(shape)) + shape)[axis] == 1
    return False
