"""The rules for the number of steps as a value, and for the positions that it counts out.

The source reads that number from a shape, where it is the same for all rows. Each row now gets its own.
"""

from __future__ import annotations

from maskfuse.adapt.padding.masking import Aim, Masking
from maskfuse.adapt.padding.valid import Resizing, aligned
from maskfuse.graph.dims import Dim, Linear, dim_of, terms_of
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import Axis, Label
from maskfuse.graph.operators import ELEMENTWISE, RESHAPES
from maskfuse.graph.tracking import AxisLabels, Obstacle
from maskfuse.graph.view import Node, Tensor


class CountsSteps(Obstacle):
    def __init__(self) -> None:
        super().__init__("counts the steps, padding included")


class Counts:
    def __init__(self, masking: Masking) -> None:
        self._masking = masking
        self._tracker = masking.tracker
        self._builder = masking.builder
        # For each lone number that is computed from a count: a column with its value for each row.
        self._columns: dict[Tensor, str] = {}

    def is_count(self, tensor: Tensor) -> bool:
        """Whether a tensor holds the padded number of steps, or a number that is computed from it."""
        return tensor.origin in self._columns or self._tracker.counts_steps(tensor)

    def is_derived(self, tensor: Tensor) -> bool:
        """Whether a tensor is a single number that `Counts` has recomputed for each row.

        Such a number differs from row to row, and so must not be used as a size.
        """
        return tensor.origin in self._columns

    def column_of(self, tensor: Tensor) -> str:
        """The name of a [batch, 1] tensor with each row's own value of a single number that depends on the steps."""
        if tensor.origin in self._columns:
            return self._columns[tensor.origin]
        if tensor.size != 1 or not isinstance(size := tensor.uniform, Linear):
            raise CountsSteps()
        return self._builder.cast(self.column_for(size), tensor.dtype)

    def column_for(self, size: Linear) -> str:
        """Writes a size such as `steps - 1` as a [batch, 1] column, with each row's length in place of `steps`."""
        if self._masking.aim is not Aim.ADD_MASK:
            raise CountsSteps()
        builder = self._builder
        total = builder.name(size.constant)
        for unknown, times in terms_of(size):
            label = self._tracker.counted_steps(dim_of(unknown))
            if label is None:
                raise CountsSteps()
            lengths = self._masking.valid(label).lengths_from_one
            total = builder.op("Add", total, builder.op("Mul", lengths, times))
        return total

    def follow(self, node: Node) -> bool:
        """Handles a node that computes with the number of steps. Returns False for any other node."""
        if node.op == "Range" and any(map(self.is_count, node.reads)):
            self._follow_range(node)
        elif node.op == "Slice" and self._cuts_a_table(node):
            self._cut_table(node)
        elif node.op in RESHAPES and self.is_derived(node.input(0)):
            self._columns[node.outputs[0].origin] = self.column_of(node.input(0))
        elif node.op in ELEMENTWISE and any(map(self.is_count, node.reads)):
            self._compute_by_row(node)
        else:
            return False
        return True

    def _compute_by_row(self, node: Node) -> None:
        """Rewrites an element-wise node so that each row uses its own length in place of the number of steps."""
        result = node.outputs[0]
        counts = {position: tensor for position, tensor in enumerate(node.inputs) if tensor and self.is_count(tensor)}
        other_operands = [tensor for tensor in node.reads if not self.is_count(tensor)]
        if result.size == 1 and all(tensor.is_constant for tensor in other_operands):
            self._columns[result.origin] = self._builder.copy(node, list(map(self._as_column, node.inputs)))[0]
            return
        layout = self._tracker.linked(node, 0)
        like = next((tensor for tensor in other_operands if self._tracker.layout(tensor).axes == layout.axes), None)
        if like is None or node.op == "Clip":  # Clip takes only scalars as its bounds
            raise CountsSteps()
        placed = self._masking.placed(like.name, layout.axes)
        for position, tensor in counts.items():
            self._masking.patch.edit(node).input[position] = aligned(self._builder, self.column_of(tensor), placed)
        self._tracker.record(result, layout)

    def _as_column(self, tensor: Tensor | None) -> str | None:
        """An operand as it broadcasts over rows: a count as its [batch, 1] column, and a constant as a scalar."""
        if tensor is None:
            return None
        if self.is_count(tensor):
            return self.column_of(tensor)
        return self._builder.op("Reshape", tensor, self._builder.name(()))

    # Positions.

    def _steps_between(self, start: Dim | None, end: Dim | None, result: Tensor, axis: int) -> Label | None:
        """The label of an axis that runs from a fixed number to the number of steps, plus some fixed number."""
        if not isinstance(start, int) or not isinstance(end, Linear):
            return None
        label = self._tracker.counted_steps(end - end.constant)
        if label is None:
            return None
        return self._masking.resized(label, Resizing(end.constant - start), result, axis)

    def _follow_range(self, node: Node) -> None:
        """Labels the result of a Range up to the number of steps as an axis of steps. Raises for any other Range."""
        start, end, step = (tensor.integer for tensor in node.reads)
        label = self._steps_between(start, end, node.outputs[0], 0) if step == 1 else None
        if label is None:
            raise CountsSteps()
        self._tracker.record(node.outputs[0], AxisLabels(((label,),)))

    def _cuts_a_table(self, node: Node) -> bool:
        """Whether a Slice cuts a tensor that has no rows or steps, at a bound that depends on the number of steps."""
        return any(map(self.is_count, node.reads[1:])) and not self._tracker.layout(node.input(0)).labels

    def _cut_table(self, node: Node) -> None:
        """Labels the cut axis of a Slice such as `positions[:steps]` as an axis of steps."""
        result = node.outputs[0]
        axes: list[Axis] = [()] * (result.rank or 0)
        for axis, (start, end, step) in slice_ranges(node).items():
            if all(isinstance(bound, int) for bound in (start, end, step)):
                continue
            is_plain = step == 1 and isinstance(start, int) and start >= 0
            label = self._steps_between(start, end, result, axis) if is_plain else None
            if label is None:
                raise CountsSteps()
            axes[axis] = (label,)
        self._tracker.record(result, AxisLabels(tuple(axes)))
