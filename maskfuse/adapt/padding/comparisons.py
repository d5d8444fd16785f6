"""Recognises the masks that a model makes of its lengths, as in `arange(steps) < lengths[:, None]`."""

from __future__ import annotations

from maskfuse.adapt.padding.held import Held
from maskfuse.adapt.padding.masking import Masking
from maskfuse.adapt.padding.valid import aligned
from maskfuse.graph.counting import count_of
from maskfuse.graph.labels import BATCH, Axis, Label
from maskfuse.graph.operators import REPEATS_AND_CAST, RESHAPES
from maskfuse.graph.tracking import AxisLabels
from maskfuse.graph.view import Node, Tensor, before

# For each comparison: the side that has the positions, and what it gives at a masked step.
_COMPARISONS = {"Less": (0, False), "Greater": (1, False), "GreaterOrEqual": (0, True), "LessOrEqual": (1, True)}


def follow_comparison(masking: Masking, node: Node) -> bool:
    """Handles a node that compares step numbers with a sequence's lengths.

    Returns False for any other node. Where the valid steps need not come first, the node's result is replaced by the
    sequence's real mask.
    """
    if node.op not in _COMPARISONS:
        return False
    side, at_masked_steps = _COMPARISONS[node.op]
    label = masking.steps_counted_by(node.input(1 - side))
    if label is None:
        return False
    time_axis = _axis_of_positions(masking, node.input(side), label)
    axes = _axes_with_steps(masking, node, node.input(1 - side), time_axis, label)
    if time_axis is None or axes is None:
        return False
    result = node.outputs[0]
    masking.tracker.record(result, AxisLabels(axes))
    masking.held.record(result, len(axes) + time_axis, Held(at_masked_steps))
    valid = masking.valid(label)
    if not valid.come_first:
        grid = masking.builder.op("Not", valid.grid) if at_masked_steps else valid.grid
        like = masking.placed(result.name, axes)
        masking.patch.define(result, aligned(masking.builder, grid, like, len(axes) + time_axis))
    return True


def _axis_of_positions(masking: Masking, tensor: Tensor, label: Label) -> int | None:
    """The axis, counted from the end, along which a tensor holds the step numbers 0, 1, 2 and so on.

    None if it holds anything else. The numbers may be repeated for each row.
    """
    unrepeated = before(tensor, lambda node: node.op in REPEATS_AND_CAST)
    numbers = before(unrepeated, lambda node: node.op in RESHAPES or node.op == "Cast")
    sizes = unrepeated.dims
    long_axes = [axis for axis, size in enumerate(sizes) if size != 1]
    if len(long_axes) != 1:
        return None
    axis = long_axes[0] - len(sizes)
    if not _numbers_the_steps(masking, numbers, label) or tensor.dim(axis) != sizes[axis]:
        return None
    return axis


def _numbers_the_steps(masking: Masking, numbers: Tensor, label: Label) -> bool:
    """Whether the tensor holds 0, 1, 2 and so on, with one number for each step."""
    count = count_of(numbers)
    if count is None:
        return False
    return count == masking.tracker.fixed(label) or masking.tracker.factors(count) == (label,)


def _axes_with_steps(
    masking: Masking, node: Node, lengths: Tensor, time_axis: int | None, label: Label
) -> tuple[Axis, ...] | None:
    """What each axis of a comparison's result holds. None unless it has only rows, steps and axes of size 1."""
    sizes = node.outputs[0].shape
    if time_axis is None or sizes is None:
        return None
    lengths_axes = masking.tracker.layout(lengths).axes
    axes: list[Axis] = [*[()] * (len(sizes) - len(lengths_axes)), *lengths_axes]
    if axes[time_axis]:
        return None
    axes[time_axis] = (label,)
    is_plain = all(axis in ((BATCH,), (label,)) or size == 1 for axis, size in zip(axes, sizes, strict=True))
    return tuple(axes) if is_plain else None
