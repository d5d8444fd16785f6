"""Follows labelled axes, such as the steps and the batch, from node to node by the map in `axes.py`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from maskfuse.graph.axes import AxisLink, AxisLinks, keeps_axis, links_of, operands_of
from maskfuse.graph.dims import Dim, Linear, Symbol, dim_of, members_of, size_symbols, symbols_in, terms_of
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import BATCH, STEPS, Axis, Factor, Label, holds, labels_in, regrouped
from maskfuse.graph.operators import REPEATS, operator_of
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
        mirrored = replace(label, mirrored=True)
        for index, axis in enumerate(self.axes):
            if axis in ((label,), (mirrored,)):
                return index
        return None


class Carried(NamedTuple):
    """An axis of a node's result, and what it holds."""

    axis: int
    holds: Axis


class Obstacle(Exception):
    """Why the labels cannot be followed to a tensor. It only matters if something needs that tensor."""

    def __init__(self, what: str, label: Label | None = None) -> None:
        """`what` is the end of a sentence about a node, such as "looks across time"."""
        super().__init__(what)
        self.what = what
        self.label = label
        # The node at which the obstacle arose, and the words for that node in a message. `at` fills these in.
        self.node: Node | None = None
        self.place = ""

    def at(self, node: Node, place: str = "") -> Obstacle:
        """Notes the node as where the obstacle arose, unless an earlier one is noted already. Returns the obstacle."""
        if not self.node:
            self.node = node
            self.place = place or node.mention
        return self

    def __str__(self) -> str:
        return f"{self.place} {self.what}".strip()


class Mixed(Obstacle):
    """A node's results depend on other positions of a labelled axis."""

    def __init__(self, label: Label) -> None:
        axis = "time" if label.name == STEPS.name else f"the {label.name}"
        super().__init__(f"looks across {axis}", label)


class Untraceable(Obstacle):
    """The graph does not show enough of its sizes."""


class Tracker:
    """Records the labels on each tensor's axes, as `follow` is called for one node after another.

    This class follows only axes that are simply kept. Subclasses let more pass, such as padding or mirroring.
    """

    def __init__(self) -> None:
        self.layouts: dict[Tensor, AxisLabels | Obstacle] = {}
        # The size of each label in the source, by its name.
        self.sizes: dict[str, Dim] = {}
        # The factors that the symbol of a size is known to stand for.
        self._symbols: dict[Symbol, Axis] = {}

    def start(self, tensor: Tensor, labels: Mapping[int, Label]) -> None:
        """Puts labels on some axes of a tensor, from which they are to be followed."""
        for axis, label in labels.items():
            self.sizes.setdefault(label.name, tensor.dim(axis))
        axes = tuple((labels[axis],) if axis in labels else () for axis in range(len(tensor.dims)))
        self.record(tensor, AxisLabels(axes))

    def record(self, tensor: Tensor, layout: AxisLabels) -> None:
        """Stores what the tensor's axes hold. An axis without a label is stored empty, and only explains its size."""
        for axis, size in zip(layout.axes, tensor.dims, strict=False):
            if not axis or size in axis:
                continue
            for symbol in size_symbols(size):
                if labels_in([axis]) or symbol.tensor is tensor:
                    self._symbols.setdefault(symbol, axis)
        labelled_axes = tuple(axis if labels_in([axis]) else () for axis in layout.axes)
        self.layouts[tensor] = replace(layout, axes=labelled_axes)

    def layout(self, tensor: Tensor) -> AxisLabels:
        """The labels on the tensor's axes. Raises the Obstacle that kept them from being followed there, if any."""
        found = self.layouts.get(tensor) or self.layouts.get(tensor.origin)
        if isinstance(found, Obstacle):
            raise found.with_traceback(None)
        return found or AxisLabels(_no_labels(tensor))

    def labelled(self, tensor: Tensor) -> AxisLabels | None:
        """The labels on the tensor's axes. None if it has no label, or lies behind an obstacle."""
        found = self.layouts.get(tensor) or self.layouts.get(tensor.origin)
        return found if isinstance(found, AxisLabels) and found.labels else None

    # Sizes.

    def factors(self, dim: Dim, depth: int = _MAX_PRODUCT_DEPTH) -> Axis:
        """The labels and plain sizes that a size is the product of. A size that nothing explains is its one factor."""
        terms = terms_of(dim)
        if not isinstance(dim, Linear) or dim.constant or len(terms) != 1:
            return (dim,)
        [(unknown, count)] = terms
        factors: Axis = (dim_of(unknown),)
        for symbol in members_of(unknown):
            explained = self._symbols.get(symbol) or self._product(symbol, depth)
            if explained:
                factors = explained
                break
        return factors if count == 1 else (count, *factors)

    def _product(self, symbol: Symbol, depth: int) -> Axis:
        """The factors of a symbol that is the result of a multiplication of sizes. Empty for any other symbol.

        The view keeps no product of unknown sizes, so the factors are read from the node that multiplies them.
        """
        if depth == 0 or symbol.axis is not None or symbol.tensor is None or symbol.tensor.node is None:
            return ()
        factors: list[Factor] = []
        for size in _multiplied_sizes(symbol.tensor.node):
            if size != 1:
                factors += self.factors(size, depth - 1)
        return tuple(factors)

    def fixed(self, factor: Factor) -> int | None:
        """The size of a factor in the source model, if that is a number."""
        size = self.sizes[factor.name] + factor.lead + factor.trail if isinstance(factor, Label) else factor
        return size if isinstance(size, int) else None

    def width(self, tensor: Tensor) -> int | None:
        """The size of the last axis, if it is a number."""
        factors = self.factors(tensor.shape[-1]) if tensor.shape else ()
        numbers = [factor for factor in factors if isinstance(factor, int)]
        return math.prod(numbers) if numbers and len(numbers) == len(factors) else None

    def unknowns_in(self, dims: Iterable[Dim]) -> list[Factor]:
        """The labels and the unknown sizes that the numbers are made of."""
        factors: list[Factor] = []
        for dim in dims:
            for unknown, _ in terms_of(dim):
                factors += self.factors(dim_of(unknown))
        return [factor for factor in factors if not isinstance(factor, int)]

    def is_sizes(self, tensor: Tensor) -> bool:
        """Whether the tensor's elements follow from constants and shapes alone. Its node need not be followed then."""
        if tensor.is_constant:
            return True
        if not tensor.symbolic:
            return False
        unknowns = self.unknowns_in(tensor.symbolic)
        return all(isinstance(unknown, Label) or size_symbols(unknown) for unknown in unknowns)

    def require_free(self, dims: Iterable[Dim]) -> None:
        """Raises an Obstacle if one of the numbers changes, or might change, with the size of a labelled axis."""
        for unknown in self.unknowns_in(dims):
            if isinstance(unknown, Label):
                raise Obstacle(f"counts the {unknown.name}, and its results depend on that", unknown)
            for symbol in symbols_in([unknown]):
                if symbol.tensor:
                    self.layout(symbol.tensor)  # raises if the number comes from behind an obstacle

    def _require_free_elements(self, tensors: Iterable[Tensor]) -> None:
        """Applies `require_free` to the symbolic elements of the tensors."""
        for tensor in tensors:
            if tensor.symbolic:
                self.require_free(tensor.symbolic)

    # Nodes.

    def follow(self, node: Node) -> None:
        """Records the labels of each of the node's outputs, or the obstacle that stands in their way."""
        for index, tensor in enumerate(node.outputs):
            try:
                if not self.is_sizes(tensor):
                    self.record(tensor, self._layout_after(node, index))
            except Obstacle as obstacle:
                self.layouts[tensor] = obstacle.at(node)

    def passed(self, label: Label, link: AxisLink) -> Label:
        """The label after a link that mirrors, shifts or mixes its axis. This class allows none, and raises."""
        raise Mixed(label)

    def meets_values(self, tensor: Tensor, label: Label) -> None:
        """Raises, unless a subclass allows an unlabelled operand to differ from one position of a label to the next."""
        raise Obstacle(f"reads {tensor.name!r}, whose values differ along the {label.name}", label)

    def links(self, node: Node, output: int = 0) -> dict[int, AxisLinks]:
        """Like `links_of`, but it also understands the bounds of a Slice that are computed from a label's size."""
        found = links_of(node, output)
        if node.op != "Slice":
            return found
        for axis, (start, end, step) in slice_ranges(node).items():
            factors = self.layout(node.input(0)).axes[axis]
            if not factors:
                self.require_free([start, end, step])
            elif step == 1:
                found[0][axis] = self._cut_to_label(axis, factors, start, end) or found[0][axis]
        return found

    def _cut_to_label(self, axis: int, factors: Axis, start: Dim, end: Dim) -> AxisLink | None:
        """The link for `y[:steps]` or `y[-steps:]` along a labelled axis. These cut off a convolution's padding."""
        if isinstance(start, int) and start >= 0:
            surplus = self._surplus(factors, end)
            if surplus is not None:
                return AxisLink(axis, front=-start, end=-max(surplus, 0))
        if is_endless(end):
            surplus = self._surplus(factors, -start)
            if surplus is not None:
                return AxisLink(axis, front=-max(surplus, 0))
        return None

    def _surplus(self, axis: Axis, count: Dim) -> int | None:
        """How much longer a labelled axis is than `count`. None unless `count` is that label's size plus 0 or more."""
        added = count.constant if isinstance(count, Linear) else 0
        counted = self.factors(count - added)
        if len(axis) != 1 or len(counted) != 1 or added < 0:
            return None
        [own] = axis
        [other] = counted
        if not isinstance(own, Label) or not isinstance(other, Label) or own.name != other.name:
            return None
        return (own.lead + own.trail) - (other.lead + other.trail + added)

    def _layout_after(self, node: Node, output: int) -> AxisLabels:
        """Works out the labels of one output from those of the node's operands. Raises an Obstacle if it cannot."""
        rule = operator_of(node.op).rule
        result = node.outputs[output]
        operands = node.reads if rule == "unknown" else list(operands_of(node).values())
        layouts = [self.layout(tensor) for tensor in operands]
        label = next((layout.labels[0] for layout in layouts if layout.labels), None)
        if label is None and result.fill is not None and result.shape is not None:
            return AxisLabels(self._repeated(result, _no_labels(result)))

        # The target shape of a repeat, or of a labelled tensor, may count a label. Nothing else that a node reads may.
        self._require_free_elements(operands if label or rule == "repeat" else node.reads)
        try:
            layout = self._layout_by_rule(node, output, label)
        except NotKnown as error:
            raise Untraceable(f"cannot be followed: {error}", label) from None
        mixed_before = next((earlier.mixed_by for earlier in layouts if earlier.mixed_by), None)
        return replace(layout, mixed_by=mixed_before) if mixed_before else layout

    def _layout_by_rule(self, node: Node, output: int, label: Label | None) -> AxisLabels:
        """The labels of one output. `label` is the first label on the node's operands, if they have any."""
        result = node.outputs[output]
        if operator_of(node.op).rule == "repeat":
            return AxisLabels(self._repeated(result, self.linked(node, output).axes))
        if label is None:
            return AxisLabels(_no_labels(result))
        if self.regroups(node):
            return AxisLabels(_on_the_axis_that_users_keep(self._regrouped(node, label), result))
        return self.linked(node, output)

    def regroups(self, node: Node) -> bool:
        """Whether the node is a reshape that does more than add or drop axes without a label."""
        if operator_of(node.op).rule != "reshape" or node.op == "Unsqueeze":
            return False
        dropped = node.integers("axes", 1) if node.op == "Squeeze" else None
        if not dropped:
            return True
        axes = self.layout(node.input(0)).axes
        return any(axes[axis] for axis in dropped)

    def swaps(self, node: Node) -> bool:
        """Whether a reshape stands for a Transpose of two labelled axes. Optimisers write that if one has size 1."""
        old = node.input(0).dims
        swapped = (*reversed(old[:2]), *old[2:])
        if 1 not in old[:2] or swapped == old or node.outputs[0].shape != swapped:
            return False
        return len(labels_in(self.layout(node.input(0)).axes[:2])) == 2

    def linked(self, node: Node, output: int) -> AxisLabels:
        """The labels of an output, by where the map of axes sends the labels of the node's inputs."""
        rank = node.outputs[output].rank
        if rank is None:
            raise NotKnown("the rank of its result is not known")
        links = self.links(node, output)
        axes: list[Axis] = [()] * rank
        mixes = False
        for position, index, axis, link in self._input_axes(node, links):
            if not axis:
                continue
            carried = Carried(link.axis, axis) if link and link.is_kept else self.across(node, position, index, link)
            if carried is None:
                continue
            if axes[carried.axis] not in ((), carried.holds):
                raise Mixed(labels_in([axis])[0])  # two different labels meet on one axis
            axes[carried.axis] = carried.holds
            if link and (link.mixes or link.reach):
                mixes = True
        self._require_each_label_once(axes)
        if self._meets_uneven_operands(node, links, axes):
            mixes = True
        return AxisLabels(tuple(axes), node if mixes else None)

    def _input_axes(self, node: Node, links: dict[int, AxisLinks]) -> Iterator[tuple[int, int, Axis, AxisLink | None]]:
        """Each axis of each operand: the operand's position, the axis' index, what the axis holds, and its link."""
        for position, operand_links in links.items():
            axes = self.layout(node.input(position)).axes
            for index, (axis, link) in enumerate(zip(axes, operand_links, strict=False)):
                yield position, index, axis, link

    def _meets_uneven_operands(self, node: Node, links: dict[int, AxisLinks], axes: list[Axis]) -> bool:
        """Calls `meets_values` for each unlabelled operand that differs along a label. True if there was one."""
        found = False
        for position, index, axis in self.without_labels(node, links, axes):
            operand = node.input(position)
            if not is_even(operand, index):
                self.meets_values(operand, labels_in([axis])[0])
                found = True
        return found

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
        """The operands' axes that have no label but go to an axis of the result that has one. `axes` are the result's.

        Each is given as the operand's position, the index of its axis, and what the result's axis holds.
        """
        results = list(axes)
        found = []
        for position, index, axis, link in self._input_axes(node, links):
            if link and results[link.axis] and not axis:
                found.append((position, index, results[link.axis]))
        return found

    def _repeated(self, result: Tensor, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """The axes of a filled or repeated tensor. One that is made as long as a labelled axis gets that label."""
        found = [axis or self.factors(size) for axis, size in zip(axes, result.dims, strict=True)]
        for index, size in enumerate(result.dims):
            if result.node and not labels_in([found[index]]) and _is_own_size(size, result):
                found[index] = self.factors(self._asked_size(result.node, index - len(found)))
        for axis in found:
            self.require_free(factor for factor in axis if not isinstance(factor, Label))
        return tuple(found)

    def _asked_size(self, node: Node, axis_from_end: int) -> Dim:
        """The size that a node's last input, a shape, asks for an axis. The axis is given as a negative index."""
        shape = node.reads[-1]
        self.layout(shape)  # raises if the shape comes from behind an obstacle
        sizes: list[Dim] | None = shape.listed
        if not sizes or node.op == "Tile" or len(sizes) < -axis_from_end:
            raise Untraceable("cannot be followed: its sizes are not known")
        return sizes[axis_from_end]

    def _regrouped(self, node: Node, label: Label) -> tuple[Axis, ...]:
        """The factors of each axis of a reshape's result. If the reshape cuts a label up, `label` is blamed."""
        data = node.input(0)
        if data.shape is None or node.outputs[0].shape is None:
            raise NotKnown("a rank is not known")
        before = [axis or self.factors(size) for axis, size in zip(self.layout(data).axes, data.shape, strict=True)]
        if self.swaps(node):
            return before[1], before[0], *before[2:]
        target = self._target_axes(node, before)
        try:
            return tuple(regrouped(_joined(before), target, self.fixed))
        except NotKnown:
            if target.count(None) > 1:
                raise
            raise self._why_cut_up(before, target, label) from None

    def _target_axes(self, node: Node, before: list[Axis]) -> list[Axis | None]:
        """The factors that a reshape asks for each axis of its result. None stands for the axis that gets the rest."""
        if node.op == "Flatten":
            return [_joined(before[: node.attributes.get("axis", 1)]), None]
        result = node.outputs[0]
        asked = node.input(1).listed if node.op == "Reshape" else None
        target: list[Axis | None] = []
        for axis, size in enumerate(result.dims):
            if _is_own_size(size, result):
                # The view trusts no size that may turn out to be 0. A label has positions, so it is taken as asked.
                size = asked[axis] if asked else -1
            if size == -1:
                target.append(None)
            elif size == 0:
                target.append(before[axis])
            else:
                target.append(self.factors(size))
        return target

    def _why_cut_up(self, before: list[Axis], target: list[Axis | None], label: Label) -> Obstacle:
        """The obstacle for a reshape that cuts a label up. It gives advice if a dynamic time axis meets fixed sizes."""
        for steps in labels_in(before):
            is_dynamic_time = steps.name != BATCH.name and self.fixed(steps) is None
            if is_dynamic_time and not holds(filter(None, target), steps):
                # PyTorch's exporters can leave the traced length in the graph.
                built_in = "or has one number of steps built in; if so, export the model with fixed steps"
                return Obstacle(f"looks across time, {built_in}", steps)
        return Mixed(label)


def _no_labels(tensor: Tensor) -> tuple[Axis, ...]:
    """An empty entry for each axis of the tensor."""
    return ((),) * len(tensor.dims)


def _joined(axes: Iterable[Axis]) -> Axis:
    """The one axis that results from merging these axes."""
    return tuple(factor for axis in axes for factor in axis)


def _is_own_size(size: Dim, tensor: Tensor) -> bool:
    """Whether the size has a symbol that this tensor introduced, because the view could not tie it to any other."""
    return any(symbol.tensor is tensor for symbol in size_symbols(size))


def _multiplied_sizes(node: Node) -> Sequence[Dim]:
    """The numbers that a Mul, a ReduceProd or a Size multiplies. Empty for other nodes, or if one is not known."""
    if node.op == "Size":
        return node.input(0).dims
    if node.op == "ReduceProd":
        return node.input(0).listed or []
    if node.op == "Mul":
        left = node.input(0).listed
        right = node.input(1).listed
        if left is not None and right is not None:
            return left + right
    return []


def _on_the_axis_that_users_keep(axes: tuple[Axis, ...], tensor: Tensor) -> tuple[Axis, ...]:
    """Moves a label from the first axis to the second, if both have size 1 and more users keep the second.

    After a reshape, a label of size 1 may stand on either. Keras normalises a row as a channel, on the second axis.
    """
    if tensor.dims[:2] != (1, 1) or not labels_in(axes[:1]) or labels_in(axes[1:2]):
        return axes
    if _count_users_that_keep(tensor, 1) > _count_users_that_keep(tensor, 0):
        return axes[1], axes[0], *axes[2:]
    return axes


def _count_users_that_keep(tensor: Tensor, axis: int) -> int:
    users = [user for user in tensor.users if not user.bodies]
    return sum(keeps_axis(user, user.inputs.index(tensor), axis) is not None for user in users)


def is_even(tensor: Tensor, axis: int) -> bool:
    """Whether all the tensor's slices along an axis are proved to be equal."""
    tensor = tensor.origin
    if tensor.dim(axis) == 1 or tensor.fill is not None:
        return True
    if tensor.value is not None:
        first_slice = tensor.value.take([0], axis)
        return bool((tensor.value == first_slice).all())
    if tensor.node is None or tensor.op not in REPEATS:
        return False
    source = tensor.node.input(0).shape
    if source is None:
        return False
    added_axes = len(tensor.dims) - len(source)
    source_in_full_rank = (1,) * added_axes + source
    return source_in_full_rank[axis] == 1
