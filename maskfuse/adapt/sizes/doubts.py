"""Raises for a node whose constants show a sign of having been computed from a fixed number of steps."""

from __future__ import annotations

import numpy as np

from maskfuse.adapt.padding.hidden_places import LARGEST_USUAL_WINDOW
from maskfuse.adapt.padding.tracker import Crossing, MayBeTheSteps
from maskfuse.adapt.sizes.tracker import SizeTracker
from maskfuse.graph.operators import POOLINGS
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.view import Node, Tensor


def require_no_count_as_operand(tracker: SizeTracker, node: Node) -> None:
    """For an element-wise node without steps. Lengths are often clipped to their number, or compared with each."""
    counts = tracker.fixed_counts()
    last_steps = {count - 1 for count in counts}
    for tensor in node.reads:
        suspects = (counts | last_steps) - {1} if tensor.dtype in INDEX_TYPES else counts - {2}
        if tensor.uniform in suspects:
            raise MayBeTheSteps(f"computes with {tensor.uniform:g}")
        if tensor.size in counts and _is_evenly_spaced(tensor):
            raise MayBeTheSteps(f"computes with a list of {tensor.size} positions")


def _is_evenly_spaced(tensor: Tensor) -> bool:
    """Whether a constant rises or falls in equal steps. Any two floats do, so they do not count."""
    values = tensor.value
    if values is None or values.dtype.kind not in "iuf" or (values.size == 2 and tensor.dtype not in INDEX_TYPES):
        return False
    with np.errstate(invalid="ignore"):
        gaps = np.diff(values.astype(np.float64).ravel())
    return bool(gaps[0] != 0 and np.allclose(gaps, gaps[0], rtol=1e-2, atol=0))


def require_no_count_as_depth(tracker: SizeTracker, node: Node) -> None:
    """For a OneHot, whose new axis may have a place for each step."""
    depth = node.input(1).uniform
    if depth in tracker.fixed_counts():
        raise MayBeTheSteps(f"has a depth of {depth:g}")


def require_plain_reshape(tracker: SizeTracker, node: Node) -> None:
    """For a Reshape with a constant target, in which a width may have been taken for the steps."""
    data = node.input(0)
    result = node.outputs[0]
    target = node.input(1).listed or []
    axes = tracker.layout(result).axes
    if len(target) != len(axes):
        return
    widths = [result.dim(index) for index, axis in enumerate(axes) if not axis]
    has_spare_axis = any(size == -1 and not axes[index] and result.dim(index) == 1 for index, size in enumerate(target))
    for index in tracker.steps_axes(result):
        # A Reshape that changes nothing has a purpose at other sizes, as `view(batch, width, steps)` has.
        may_swap = result.shape == data.shape and result.dim(index) in widths and target[index] != 0
        # `view(batch, -1, 2 * width)` at two steps looks like a Flatten.
        may_stack = has_spare_axis and len(axes[index]) > 1
        if may_swap or may_stack:
            raise MayBeTheSteps(f"makes an axis of {result.dim(index)}")


def require_plain_global_pooling(node: Node) -> None:
    """For a pooling with one window of all the steps."""
    [window] = node.attributes["kernel_shape"]
    if window <= LARGEST_USUAL_WINDOW:
        raise MayBeTheSteps(f"has a window of {window}")


def require_plain_window(tracker: SizeTracker, node: Node, crossing: Crossing) -> None:
    """Raises for a pooling into a few equal parts, as an adaptive one is exported, or over all the steps so far."""
    steps = tracker.fixed(crossing.label)
    if node.op not in POOLINGS or steps is None:
        return
    window = node.attributes["kernel_shape"][crossing.axis - 2]
    parts = node.outputs[0].dim(crossing.axis)
    makes_few_parts = isinstance(parts, int) and parts * window == steps and parts < window
    spans_unpadded_steps = window == steps - crossing.label.lead and window > LARGEST_USUAL_WINDOW
    if makes_few_parts or spans_unpadded_steps:
        raise MayBeTheSteps(f"has a window of {window}")
