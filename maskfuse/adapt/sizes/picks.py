"""The rules for nodes that take some of the steps, or reverse them. A position must be known to count from one end."""

from __future__ import annotations

from maskfuse.adapt.padding.hidden_places import doubtful_cut, require_plain_places
from maskfuse.adapt.padding.tracker import Crossing, MayBeTheSteps
from maskfuse.adapt.sizes.crossings import require_steps_alone, shifted
from maskfuse.adapt.sizes.measures import Measures
from maskfuse.adapt.sizes.tracker import SizeTracker
from maskfuse.graph.builder import END
from maskfuse.graph.dims import Dim
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import BATCH, Axis, Label, holds
from maskfuse.graph.operators import CONVOLUTIONS, ELEMENTWISE
from maskfuse.graph.shapes import ENDLESS, is_endless
from maskfuse.graph.tracking import AxisLabels, Carried, Mixed, Untraceable
from maskfuse.graph.view import Node, before


def reverse(tracker: SizeTracker, node: Node, axis: int) -> None:
    """Writes a Gather or a ReverseSequence that turns all the steps round, so that it takes any number of them."""
    data = node.input(0)
    tracker.patch.define(node.outputs[0], tracker.patch.builder.flip(data.name, axis))
    tracker.record(node.outputs[0], tracker.layout(data))


def gathered(tracker: SizeTracker, measures: Measures, node: Node, crossing: Crossing) -> Carried | None:
    """A Gather along the steps. A constant index must be the first step, or count from the last."""
    require_steps_alone(tracker, node, crossing)
    index = node.input(1)
    steps = tracker.fixed(crossing.label)
    if steps is None or not index.is_constant or index in measures or tracker.labelled(index):
        return None
    position = index.integer
    if not isinstance(position, int):
        raise MayBeTheSteps("takes a list of steps")
    if not -steps < position <= 0:
        raise MayBeTheSteps(f"takes step {position} of {steps}")
    return None


class Cut:
    """One Slice. Its bounds stay wherever they hold for any size, and are written anew elsewhere."""

    def __init__(self, tracker: SizeTracker, measures: Measures, node: Node) -> None:
        self._tracker = tracker
        self._measures = measures
        self._node = node
        self._result = node.outputs[0]
        self._ranges = slice_ranges(node)
        self._new_ends: dict[int, int] = {}

    def follow(self) -> None:
        """Records the labels of the result, and writes the node again if one of its ends is an old size."""
        axes = list(self._tracker.layout(self._node.input(0)).axes)
        for number, axis in enumerate(self._ranges):
            if self._is_measured(number):
                axes[axis] = self._by_measured_bounds(number, axis, axes[axis])
            elif axes[axis]:
                axes[axis] = self._by_constant_bounds(axis, axes[axis])
        self._tracker.record(self._result, AxisLabels(tuple(axes)))
        if self._new_ends:
            self._write()

    def _measured_bound(self, position: int, number: int) -> Axis:
        """The sizes that a start (position 1) or an end (position 2) is read from. Empty if it is a constant."""
        bounds = self._node.optional(position)
        if bounds is None or bounds not in self._measures:
            return ()
        return self._measures.sizes_in(bounds)[number]

    def _is_measured(self, number: int) -> bool:
        return bool(self._measured_bound(1, number) or self._measured_bound(2, number))

    def _by_measured_bounds(self, number: int, axis: int, held: Axis) -> Axis:
        """What an axis holds after a cut such as `table[:steps]` or `y[steps - 1 : steps]`."""
        start, end, stride = self._ranges[axis]
        measured_start = self._measured_bound(1, number)
        measured_end = self._measured_bound(2, number)
        if start == 0 and stride == 1 and not measured_start:
            return measured_end
        if holds([held], BATCH):
            raise Mixed(BATCH)
        if measured_start and (measured_end or is_endless(end)) and self._result.dim(axis) == 1:
            return ()
        raise Untraceable("cannot be followed: its bounds are computed from the number of steps")

    def _by_constant_bounds(self, axis: int, contents: Axis) -> Axis:
        """What an axis of rows or steps holds after a Slice with constant bounds. `contents` is what it held before."""
        start, end, stride = self._ranges[axis]
        goes_to_the_end = is_endless(end)
        if start == 0 and stride == 1 and goes_to_the_end:
            return contents
        if holds([contents], BATCH):
            return self._all_rows(axis, contents)
        [label, *others] = contents
        if others or not isinstance(label, Label) or not isinstance(start, int) or not isinstance(end, int):
            raise Untraceable("cannot be followed: it cuts an axis that holds more than the steps")
        # Reversing the whole axis keeps its size.
        if stride == -1 and (start == -1 or is_endless(start)) and end <= -ENDLESS:
            return contents
        return self._some_steps(axis, label, start, end, stride)

    def _all_rows(self, axis: int, held: Axis) -> Axis:
        """A slice along the batch must take every row."""
        start, _, stride = self._ranges[axis]
        if start != 0 or stride != 1 or self._result.dim(axis) != self._node.input(0).dim(axis):
            raise Mixed(BATCH)
        self._new_ends[axis] = END
        return held

    def _some_steps(self, axis: int, label: Label, start: int, end: int, stride: Dim) -> Axis:
        """What is left of the steps after a cut with constant bounds."""
        steps = self._tracker.fixed(label)
        is_to_the_end = end < 0 or is_endless(end)
        if steps is not None:
            if (start, stride) == (0, 1) and end < steps and end == self._length_before_convolution(axis, label):
                # A causal convolution pads both ends, and cuts its result to the length of its input.
                self._new_ends[axis] = end - steps
                return (shifted(label, end - steps),)
            _require_bounds_from_the_ends(start, end, stride, steps)
            require_plain_places(self._tracker, self._node)
        if start >= 0 and is_to_the_end and stride == 1:
            return (shifted(label, min(end, 0) - start),)
        takes_a_fixed_count = (start < 0) == is_to_the_end
        return () if takes_a_fixed_count else (self._tracker.own_label(self._result, axis),)

    def _length_before_convolution(self, axis: int, label: Label) -> int | None:
        """If the Slice cuts the result of a convolution without a stride: the steps in that node's input."""
        maker = before(self._node.input(0), lambda node: node.op in ELEMENTWISE).node
        if maker is None or maker.op not in CONVOLUTIONS:
            return None
        # After a stride, the steps have a label of another name.
        earlier = self._tracker.steps_axes(maker.input(0)).get(axis)
        return self._tracker.fixed(earlier) if earlier and earlier.name == label.name else None

    def _write(self) -> None:
        """Writes the Slice again, one axis at a time, with new ends in place of those that were an old size."""
        if any(tensor in self._measures for tensor in self._node.reads[1:]):
            raise Untraceable("cannot be followed: only some of its bounds are computed from shapes")
        builder = self._tracker.patch.builder
        value = self._node.input(0).name
        for axis, (start, end, stride) in self._ranges.items():
            new_end = self._new_ends.get(axis, end)
            value = builder.slice(value, builder.sizes(start), builder.sizes(new_end), [axis], [stride])
        self._tracker.patch.define(self._result, value)


def _require_bounds_from_the_ends(start: int, end: int, stride: Dim, steps: int) -> None:
    """Raises if a bound may have been computed from the number of steps, as the 11 of `y[:11]` among 12 may."""
    is_first_step = (start, end) == (0, 1) and steps > 2
    # A start in the later half is as likely to be `steps - k` as a number of steps to skip.
    has_plain_start = -steps < start <= (steps - 1) // 2
    has_plain_end = is_endless(end) or -steps // 2 < end < 0
    is_forward = isinstance(stride, int) and stride > 0
    if not is_forward or not (is_first_step or (has_plain_start and has_plain_end)):
        raise doubtful_cut(start, end, steps)
