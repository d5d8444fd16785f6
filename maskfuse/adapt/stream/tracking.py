"""Follows the steps and the batch of a model that is to run in chunks. `timing.py` says what their labels mean."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

from maskfuse.adapt.stream.crossings import Crossing, crossing_of, with_mirror
from maskfuse.adapt.stream.timing import after_window, finer, stacking, steps_label
from maskfuse.graph.axes import AxisLink, AxisLinks, operands_of
from maskfuse.graph.dims import Dim, Linear, Symbol, symbols_in
from maskfuse.graph.labels import BATCH, STEPS, Axis, Factor, Label, holds, labels_in, regrouped
from maskfuse.graph.operators import Trait, has_trait
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.tracking import Carried, Mixed, Obstacle, Tracker
from maskfuse.graph.view import Node, NotKnown, Tensor


class NotAlongTime(Obstacle):
    """The layers do not run along the axis that was taken for time, which says little if another axis is left."""


class ChunkTracker(Tracker):
    """Knows which axes of each tensor hold the steps and the batch, and which tensors depend on the whole run."""

    def __init__(self) -> None:
        super().__init__()
        # The tensors that follow from final states, which are the whole run's only after the last chunk.
        self.finals: set[Tensor] = set()
        # The tensors that follow from a random number, which each chunk would draw anew.
        self.draws: set[Tensor] = set()
        # The tensors that number the steps. Numbering starts anew in each chunk, so they may only meet lengths.
        self.positions: set[Tensor] = set()
        # For each tensor whose rows the source sorts, the indices that it sorts them by. The new graph never sorts.
        self.sorted_by: dict[Tensor, Tensor] = {}
        # What each node does that crosses time.
        self.crossings: dict[Node, Crossing] = {}
        # The numbers of steps that the source rounds its length down to a multiple of.
        self.roundings: set[int] = set()

    def fixed(self, factor: Factor) -> int | None:
        """The size of a factor in the source model, if that is a number."""
        if isinstance(factor, Label) and (factor.size is not None or factor.period != 1):
            return factor.size
        return super().fixed(factor)

    def links(self, node: Node, output: int = 0) -> dict[int, AxisLinks]:
        """Where each axis of each input goes in an output. Indices into the steps go nowhere: they are written anew."""
        links = super().links(node, output)
        if node.op == "Gather" and holds([self.layout(node.input(0)).axes[node.attributes.get("axis", 0)]], STEPS):
            links[1] = [None] * len(links[1])
        return links

    def across(self, node: Node, position: int, index: int, link: AxisLink | None) -> Carried:
        """What becomes of a labelled axis that a node does not simply keep. Raises unless that is a window in time."""
        data = node.input(position)
        self.merge_into_steps(data, index)
        axis = self.layout(data).axes[index]
        label = steps_label(axis)
        crossing = crossing_of(node, position, index, label, link) if label else None
        if crossing is None:
            raise Mixed(labels_in([axis])[0])
        crossing = with_mirror(crossing, self.crossings)
        result = self._with_size(crossing.result, node.outputs[0].dim(crossing.result_axis))
        self.crossings[node] = crossing
        return Carried(crossing.result_axis, (result,))

    def _with_size(self, label: Label, size: Dim) -> Label:
        """The label of a window's result, which has this size in the source. Raises if that is no sequence any more."""
        steps = self.fixed(STEPS)
        if steps is None or not isinstance(size, int):
            return label
        is_all_in_one = size == 1 and steps >= 2 * label.period
        if is_all_in_one or steps < label.period:
            raise Mixed(STEPS)
        return replace(label, size=size)

    def merge_into_steps(self, tensor: Tensor, index: int) -> None:
        """If an axis holds the steps times a number, notes it as that many more steps. No element moves."""
        layout = self.layout(tensor)
        label = steps_label(layout.axes[index][:1])
        others = layout.axes[index][1:]
        numbers = [factor for factor in others if isinstance(factor, int)]
        if label and others and len(numbers) == len(others):
            sized = replace(label, size=self.fixed(label))
            axes = (*layout.axes[:index], (finer(sized, math.prod(numbers)),), *layout.axes[index + 1 :])
            self.layouts[tensor] = replace(layout, axes=axes)

    def _product(self, symbol: Symbol, depth: int) -> Axis:
        """The factors of a size that a node computes. Beside products, that may be the steps divided by a number."""
        node = symbol.tensor.node if symbol.tensor and symbol.axis is None else None
        if node is None or node.op != "Div" or depth == 0:
            return super()._product(symbol, depth)
        dividend = node.input(0).integer
        divisor = node.input(1).integer
        if dividend is None or not isinstance(divisor, int) or divisor < 2 or node.input(0).dtype not in INDEX_TYPES:
            return ()
        label = steps_label(self.factors(dividend, depth - 1))
        return (after_window(label, stacking(divisor)),) if label else ()

    def _surplus(self, axis: Axis, count: Dim) -> int | None:
        """How much longer a labelled axis is than `count`. That may be rounded down, as in `steps // 2 * 2`."""
        axis_steps = steps_label(axis)
        added = count.constant if isinstance(count, Linear) else 0
        counted = self.factors(count - added)
        counted_steps = steps_label(tuple(factor for factor in counted if not isinstance(factor, int)))
        if not axis_steps or not counted_steps:
            return super()._surplus(axis, count)
        times = math.prod(factor for factor in counted if isinstance(factor, int))
        if times < 1 or added < 0 or counted_steps.period / times != axis_steps.period:
            return None
        self.roundings.add(counted_steps.period.numerator)
        return (axis_steps.lead + axis_steps.trail) - ((counted_steps.lead + counted_steps.trail) * times + added)

    def _regrouped(self, node: Node, label: Label) -> tuple[Axis, ...]:
        """The factors of each axis of a reshape's result, which may stack several frames into one."""
        try:
            return super()._regrouped(node, label)
        except (Obstacle, NotKnown):
            for axes in self._stackings(node):
                return axes
            raise

    def _stackings(self, node: Node) -> Iterator[tuple[Axis, ...]]:
        """The factors of a reshape's result, for each number of frames that it may stack. Notes the crossing."""
        data = node.input(0)
        if data.shape is None or node.outputs[0].shape is None:
            return
        before = [axis or self.factors(size) for axis, size in zip(self.layout(data).axes, data.shape, strict=True)]
        target = self._target_axes(node, before)
        for time, axis in enumerate(before):
            label = steps_label(axis)
            if not label:
                continue
            for count in self._counts_to_stack(label, before[time + 1 :], target):
                crossing = Crossing(node, 0, time, label, time, stacking(count))
                with contextlib.suppress(NotKnown, Obstacle):
                    axes = self._stacked(crossing, before, target)
                    self.crossings[node] = crossing
                    yield axes

    def _counts_to_stack(self, label: Label, later_axes: list[Axis], target: list[Axis | None]) -> list[int]:
        """The numbers of frames that would fill the last axes of a reshape's result, or that its sizes divide by."""
        counts = [other.period / label.period for other in labels_in(filter(None, target)) if other.name == STEPS.name]
        frame = math.prod(factor for axis in later_axes for factor in axis if isinstance(factor, int))
        numbers = [math.prod(factor for factor in axis or () if isinstance(factor, int)) for axis in target]
        if frame:
            counts += [Fraction(math.prod(numbers[first:]), frame) for first in range(1, len(numbers))]
        return sorted({int(count) for count in counts if count > 1 and count.denominator == 1}, reverse=True)

    def _stacked(self, crossing: Crossing, before: list[Axis], target: list[Axis | None]) -> tuple[Axis, ...]:
        """The factors of a reshape's result if it stacks frames as the crossing says. Raises if it does not."""
        count = crossing.window.stride
        label = crossing.label
        size = self.fixed(label)
        left_over = (label.lead + label.trail if size is None else size) % count
        if left_over:
            raise NotKnown("the frames do not fill the last stack")
        stacks = crossing.result if size is None else self._with_size(crossing.result, size // count)
        parted = [*before[: crossing.axis], (stacks, count), *before[crossing.axis + 1 :]]
        axes = tuple(regrouped([factor for axis in parted for factor in axis], target, self.fixed))
        if (stacks,) not in axes or self.fixed(stacks) == 1:
            raise NotKnown("the stacks have no axis of their own")
        return axes

    def has_steps(self, tensor: Tensor) -> bool:
        layout = self.labelled(tensor)
        return layout is not None and holds(layout.axes, STEPS)

    def require_chunkable(self, node: Node) -> None:
        """Raises if a node needs the whole run in a way that its axes do not show. Marks what its results depend on."""
        result = node.outputs[0]
        if isinstance(result.fill, Linear):
            self.require_no_step_count([result.fill])
        # Sizes do not depend on values, and a CastLike takes only a type from its second input.
        reads = node.reads[:1] if node.op == "CastLike" else node.reads
        values = [tensor for tensor in reads if not self.is_sizes(tensor)]
        operands = operands_of(node).values()
        for tensor in values:
            # An input that only steers the node, such as the bounds of a Slice, must have no steps or rows.
            layout = None if tensor in operands else self.labelled(tensor)
            if layout:
                raise Mixed(layout.labels[0])
        self.mark_results(values, node.outputs)
        if _draws(node):
            self.draws.update(node.outputs)

    def mark_results(self, reads: Collection[Tensor], results: Collection[Tensor]) -> None:
        """Adds the results to `finals` or `draws` if a read is in that set. Raises if such a result has steps."""
        has_steps = any(map(self.has_steps, results))
        if not self.finals.isdisjoint(reads):
            if has_steps:
                raise Obstacle("spreads a layer's last output over the steps, so it looks across time")
            self.finals.update(results)
        if not self.draws.isdisjoint(reads):
            if has_steps:
                raise Obstacle("spreads one random draw over the steps, which each chunk would draw anew")
            self.draws.update(results)

    def require_no_step_count(self, dims: Iterable[Dim]) -> None:
        """Raises if any of these numbers depends on the number of steps. A chunk knows only its own."""
        for unknown in self.unknowns_in(dims):
            if not isinstance(unknown, Label):
                self._require_followed(unknown)
            elif unknown.name == STEPS.name:
                raise Obstacle("counts the steps, and its results depend on that", STEPS)

    def require_no_step_count_in(self, tensor: Tensor) -> None:
        """Raises if the tensor holds sizes that depend on the number of steps."""
        if tensor.symbolic:
            self.require_no_step_count(tensor.symbolic)

    def require_no_obstacle(self, tensor: Tensor) -> None:
        """Raises the obstacle that keeps the tensor from being computed in chunks, if there is one."""
        self.layout(tensor)

    def _require_followed(self, dim: Dim) -> None:
        """Raises if the number comes from a tensor that cannot be computed in chunks."""
        for symbol in symbols_in([dim]):
            if symbol.tensor:
                self.require_no_obstacle(symbol.tensor)

    def row_order(self, operands: Iterable[Tensor]) -> Tensor | None:
        """The indices by which the source has sorted the rows of all these tensors, or None if it has not.

        Raises if their rows are in different orders.
        """
        orders = set()
        for tensor in operands:
            layout = self.labelled(tensor)
            # A tensor that is filled with one value is the same in any order.
            if layout and holds(layout.axes, BATCH) and tensor.fill is None:
                orders.add(self.sorted_by.get(tensor))
        if len(orders) > 1:
            raise Obstacle("reads rows that are sorted beside rows that are not")
        return orders.pop() if orders else None


def _draws(node: Node) -> bool:
    """Whether the node, or one in its subgraphs, may draw random numbers."""
    if node.op == "Dropout":
        training = node.optional(2)
        return training is not None and training.uniform != 0
    if has_trait(node.op, Trait.RANDOM):
        return True
    return any(any(map(_draws, body.nodes)) for body in node.bodies.values())


def require_no_padding_in_front(labels: Iterable[Label]) -> None:
    """Raises if an axis has more frames than the signal has given, which no layer's input and no output may."""
    for label in labels:
        if label.lead > 0:
            raise Obstacle(f"has {label.lead} steps of padding in front, which no convolution has used up", label)


def require_last_step(label: Label) -> None:
    """Raises unless the last frame of a chunk is the last frame of the whole run up to there."""
    if label.trail:
        raise Obstacle("takes the last step, which is computed from padding after the signal's end", label)
