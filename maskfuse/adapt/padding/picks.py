"""The rules for nodes that pick a step, such as `y[:, -1]` or `y[arange(batch), lengths - 1]`.

An index counts a row's valid steps, from the first or, if it is negative, from the last.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskfuse.adapt.padding.counts import Counts
from maskfuse.adapt.padding.masking import Aim, Masking
from maskfuse.adapt.padding.tracker import ReadsPadding, steps_in
from maskfuse.adapt.padding.valid import INT64, Placed, ValidSteps, aligned
from maskfuse.graph.counting import count_of
from maskfuse.graph.dims import Linear
from maskfuse.graph.labels import BATCH, Axis, Label
from maskfuse.graph.layout import cut_of
from maskfuse.graph.operators import FLOORS, INDEXED_PICKS, REPEATS, RESHAPES
from maskfuse.graph.tracking import AxisLabels, Mixed, Obstacle
from maskfuse.graph.view import Node, Tensor, before


class _RowPick(NamedTuple):
    """One step of each row of a tensor whose first two axes are the batch and the steps, in either order."""

    data: Tensor
    time_axis: int
    # One index for each row.
    indices: Tensor


class Picks:
    def __init__(self, masking: Masking, counts: Counts) -> None:
        self._masking = masking
        self._counts = counts
        self._tracker = masking.tracker
        self._builder = masking.builder

    def follow(self, node: Node) -> bool:
        """Handles a node that picks steps by an index. Returns False for any other node."""
        if node.op == "GatherElements":
            return self._gather_elements(node)
        if pick := self._by_pairs(node) or self._by_flat_index(node):
            self._pick_in_each_row(node, pick)
            return True
        return node.op in INDEXED_PICKS and self._pick_in_all_rows(node)

    def _require_valid_step(self, index: Tensor, label: Label) -> None:
        """In a repair, raises unless the index is `length - 1`, since any other may point at a masked step."""
        difference = before(index, _changes_no_index).node
        is_last_step = (
            difference is not None
            and difference.op == "Sub"
            and difference.input(1).uniform == 1
            and self._masking.steps_counted_by(difference.input(0)) == replace(label, mirrored=False)
        )
        if not is_last_step:
            self._masking.require_results_may_change(", since it takes a step that may be masked")

    def _positions(self, valid: ValidSteps, index: str, like: Placed) -> str:
        """Turns indices among each row's valid steps into positions in the padded row. `like` gives their axes."""
        builder = self._builder
        lengths = aligned(builder, valid.lengths_from_one, like)
        index = builder.op("Where", builder.op("Less", index, 0), builder.op("Add", index, lengths), index)
        # The index of a masked step, or of a row without valid steps, may be anything.
        index = builder.minimum(builder.floored(index, 0), builder.op("Sub", lengths, 1))
        if valid.come_first:
            return index
        rows = builder.count(builder.axis_size(valid.grid, 0))
        row_starts = aligned(builder, builder.op("Mul", rows, valid.size), like)
        return builder.op("Gather", builder.flat(valid.order), builder.op("Add", index, row_starts))

    def _step_of_each_row(self, data: Tensor, time_axis: int, label: Label, column: str) -> tuple[str, list[Axis]]:
        """Picks from each row the valid step that `column` gives for it.

        Returns the result and what its axes hold. The axis of time stays, with size 1.
        """
        builder = self._builder
        axes = list(self._tracker.layout(data).axes)
        if len(axes[time_axis]) > 1:
            raise Mixed(label)
        axes[time_axis] = ()
        positions = self._positions(self._masking.valid(label), column, Placed(column, [(BATCH,), ()]))
        index = aligned(builder, positions, self._masking.placed(data.name, axes))
        shape = builder.op("Where", np.arange(len(axes)) == time_axis, 1, builder.op("Shape", data))
        return builder.op("GatherElements", data, builder.op("Expand", index, shape), axis=time_axis), axes

    # One index for all rows.

    def _pick_in_all_rows(self, node: Node) -> bool:
        """Rewrites a node that takes one step by a single index, as in `y[:, -1]`, to count valid steps only.

        Returns False if the node is not of that kind.
        """
        data = node.input(0)
        result = node.outputs[0]
        steps_axes = self._tracker.steps_axes(data)
        if not steps_axes or not (found := self._lone_index(node, steps_axes)):
            return False
        time_axis, column = found
        value, axes = self._step_of_each_row(data, time_axis, steps_axes[time_axis], column)
        added_axes = (result.rank or 0) - len(axes)
        if added_axes < 0:
            value = self._builder.squeeze(value, time_axis)
        elif added_axes > 0:
            value = self._builder.unsqueeze(value, *range(time_axis, time_axis + added_axes))
        axes[time_axis : time_axis + 1] = [()] * (added_axes + 1)
        self._masking.patch.define(result, value)
        self._tracker.record(result, AxisLabels(tuple(axes)))
        return True

    def _lone_index(self, node: Node, steps_axes: dict[int, Label]) -> tuple[int, str] | None:
        """For a node that takes a single step: the axis of time, and the index as a column or a scalar.

        None for any other node.
        """
        if node.op == "Gather" and self._counts.is_derived(node.input(1)):
            axis = node.attributes.get("axis", 0) % (node.input(0).rank or 1)
            column = self._builder.cast(self._counts.column_of(node.input(1)), INT64)
            return (axis, column) if axis in steps_axes else None
        cut = cut_of(node.outputs[0])
        if cut is None or cut.axis not in steps_axes:
            return None
        if isinstance(cut.position, Linear):
            if not self._tracker.counted_steps(cut.position - cut.position.constant):
                return self._index_from_data(node, cut.axis)
            self._masking.require_results_may_change(", since it counts back from the end of the padded row")
            return cut.axis, self._counts.column_for(cut.position)
        if cut.position != 0 or self._masking.aim is Aim.REPAIR_LAYERS:
            self._masking.require_results_may_change(", since it takes a step that may be masked")
        fixed_steps = self._tracker.fixed(steps_axes[cut.axis])
        if fixed_steps is None or cut.position == 0:
            return cut.axis, self._builder.name(cut.position)
        if cut.position != fixed_steps - 1:
            raise Obstacle("takes a fixed step, which may count from either end of a row; export with dynamic steps")
        return cut.axis, self._builder.name(-1)

    def _index_from_data(self, node: Node, axis: int) -> tuple[int, str] | None:
        """The axis and the [1, 1] index of a Gather such as `y[:, length - 1]`, where the batch is fixed at 1."""
        if node.op != "Gather" or self._counts.is_count(node.input(1)):
            return None
        # This raises any obstacle that the index has run into.
        self._tracker.layout(node.input(1))
        self._require_valid_step(node.input(1), self._tracker.steps_axes(node.input(0))[axis])
        return axis, self._builder.op("Reshape", self._builder.cast(node.input(1), INT64), [1, 1])

    # An index for each row.

    def _gather_elements(self, node: Node) -> bool:
        """Follows a GatherElements, and has its indices count valid steps if it picks along the steps.

        Returns False if neither its data nor its indices have steps.
        """
        data, index = node.reads
        axis = node.attributes.get("axis", 0) % (data.rank or 1)
        data_axes = list(self._tracker.layout(data).axes)
        index_axes = self._tracker.layout(index).axes
        if not self._tracker.steps_axes(data) and not self._tracker.steps_axes(index):
            return False
        picked_axis = data_axes[axis]
        data_axes[axis] = index_axes[axis]
        label = steps_in(picked_axis)
        if tuple(data_axes) != index_axes or self._counts.is_count(index) or picked_axis not in ((), (label,)):
            raise ReadsPadding()
        if label:
            self._require_valid_step(index, label)
            like = self._masking.placed(index.name, index_axes)
            wide_index = self._builder.cast(index, INT64)
            self._masking.patch.edit(node).input[1] = self._positions(self._masking.valid(label), wide_index, like)
        self._tracker.record(node.outputs[0], AxisLabels(index_axes))
        return True

    def _pick_in_each_row(self, node: Node, pick: _RowPick) -> None:
        """Replaces a node that picks one step for each row with nodes whose index counts that row's valid steps."""
        builder = self._builder
        axes = self._tracker.layout(pick.data).axes
        label = steps_in(axes[pick.time_axis])
        index_labels = self._tracker.layout(pick.indices).labels
        if label is None or axes[1 - pick.time_axis] != (BATCH,) or index_labels != [BATCH]:
            raise ReadsPadding()
        if self._counts.is_count(pick.indices) or node.outputs[0].rank != len(axes) - 1:
            raise ReadsPadding()
        self._require_valid_step(pick.indices, label)
        column = builder.op("Reshape", builder.cast(pick.indices, INT64), [-1, 1])
        value, _ = self._step_of_each_row(pick.data, pick.time_axis, label, column)
        self._masking.patch.define(node.outputs[0], builder.squeeze(value, pick.time_axis))
        self._tracker.record(node.outputs[0], AxisLabels(((BATCH,), *axes[2:])))

    def _by_pairs(self, node: Node) -> _RowPick | None:
        """Recognises a GatherND that picks one step of each row, by `batch_dims` or by pairs of row and step."""
        if node.op != "GatherND" or not self._tracker.steps_axes(node.input(0)):
            return None
        data, pairs = node.reads
        if node.attributes.get("batch_dims") == 1 and pairs.dims[1:] == (1,):
            return _RowPick(data, 1, pairs)
        joining = pairs.origin.node
        if node.attributes.get("batch_dims") or not joining or joining.op != "Concat":
            return None
        if pairs.dims[1:] != (2,) or joining.attributes["axis"] not in (1, -1) or len(joining.reads) != 2:
            return None
        for time_axis, index in enumerate(joining.reads):
            if self._numbers_the_rows(joining.reads[1 - time_axis]):
                return _RowPick(data, time_axis, _before_reshaping(index))
        return None

    def _by_flat_index(self, node: Node) -> _RowPick | None:
        """Recognises a Gather that picks one step of each row from a tensor with its first two axes flattened.

        TorchScript writes this, with the index `first * size of the second axis + second`.
        """
        flat = node.input(0).origin.node if node.op == "Gather" and not node.attributes.get("axis") else None
        total = node.input(1).origin.node if flat else None
        if not flat or flat.op != "Flatten" or flat.attributes.get("axis") != 2 or not total or total.op != "Add":
            return None
        data = flat.input(0)
        if data.rank != 3 or not self._tracker.steps_axes(data):
            return None
        for product, second in (total.reads, total.reads[::-1]):
            first = _multiplied_by(product, data.dim(1))
            if first and self._numbers_the_rows(first):
                return _RowPick(data, 1, second)
            if first and self._numbers_the_rows(second):
                return _RowPick(data, 0, first)
        return None

    def _numbers_the_rows(self, tensor: Tensor) -> bool:
        """Whether the tensor holds 0, 1, 2 and so on, with one number for each row of the batch."""
        numbers = _before_reshaping(tensor)
        count = count_of(numbers)
        if count is None:
            return False
        if numbers.is_constant:
            return count == self._tracker.sizes.get(BATCH.name)
        return self._tracker.factors(count) == (BATCH,)


def _before_reshaping(index: Tensor) -> Tensor:
    """An index as it was before any reshaping, Expand or cast to int64, which exporters add to broadcast it."""
    return before(index, lambda node: node.op in RESHAPES or node.op == "Expand" or _widens(node))


def _changes_no_index(node: Node) -> bool:
    """True for a node that reshapes or repeats indices, or keeps them from going below 0."""
    is_floor = node.op in FLOORS and [bound.uniform for bound in node.reads[1:]] == [0]
    return is_floor or node.op in RESHAPES or node.op in REPEATS or _widens(node)


def _widens(node: Node) -> bool:
    return node.op == "Cast" and node.outputs[0].dtype == INT64


def _multiplied_by(product: Tensor, size: object) -> Tensor | None:
    """If `product` is a Mul of some tensor and the integer `size`, returns that tensor."""
    node = product.origin.node
    if node is None or node.op != "Mul":
        return None
    for factor, other in (node.reads, node.reads[::-1]):
        if factor.integer == size:
            return other
    return None
