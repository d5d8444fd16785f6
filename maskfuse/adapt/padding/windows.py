"""The rules for nodes that move steps along the axis, or look at those nearby. The valid steps must come first.

Past a row's end, such a node sees what it would have padded that row with. Its result then has a length of its own.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from maskfuse.adapt.padding.hidden_places import LARGEST_USUAL_SHIFT, require_no_filling
from maskfuse.adapt.padding.masking import Aim, Masking
from maskfuse.adapt.padding.tracker import Crossing, Outcomes, PaddingTracker, ReadsPadding
from maskfuse.adapt.padding.valid import Resizing, aligned
from maskfuse.graph.axes import links_of, pad_amounts, window_pads
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import CONVOLUTIONS, operator_of
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.shapes import is_endless
from maskfuse.graph.tracking import AxisLabels, Carried, Mixed, Obstacle
from maskfuse.graph.view import Node


def pools_all_steps(tracker: PaddingTracker, node: Node) -> bool:
    """Whether a pooling has one window of all the steps. Exporters write global pooling so if their number is fixed."""
    label = tracker.steps_axes(node.input(0)).get(2)
    if label is None or node.op in CONVOLUTIONS or node.input(0).rank != 3:
        return False
    return node.attributes["kernel_shape"] == [tracker.fixed(label)] and not any(window_pads(node)[1])


def slide(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """The rule for a convolution or a pooling along the steps."""
    outcomes = {}
    for crossing in crossings:
        if crossing.position != 0 or crossing.axis < 2:
            raise Obstacle("has a weight for each step, so it takes only rows of one length")
        _require_plain(masking, node, crossing)
        resizing, sees_past_the_end = _window_along(node, crossing.axis - 2)
        if _has_one_window(masking, node, crossing):
            raise Obstacle("takes all the steps in one window, so it takes only rows of one length")
        if sees_past_the_end:
            _pad_each_row(masking, node, crossing, is_alone=len(crossings) == 1)
        outcomes[crossing] = _resized(masking, node, crossing, resizing)
    return outcomes


def cut(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """The rule for a Slice that drops steps at either end, or takes every n-th."""
    outcomes = {}
    for crossing in crossings:
        _require_plain(masking, node, crossing)
        start, end, stride = slice_ranges(node)[crossing.axis]
        if not isinstance(start, int) or not isinstance(stride, int) or start < 0 or stride < 1:
            raise ReadsPadding()
        if crossing.link:
            added = crossing.link.front + crossing.link.end
            is_fixed_end = isinstance(end, int) and end > 0 and crossing.link.end < 0
            if is_fixed_end and crossing.label.trail + added != 0:
                raise Obstacle("ends at a fixed step, which may or may not count from the end of a row")
            resizing = Resizing(added)
        elif is_endless(end):
            resizing = Resizing(stride - 1 - start, over=stride)
        else:
            raise ReadsPadding()
        outcomes[crossing] = _resized(masking, node, crossing, resizing)
    return outcomes


def pad(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """The rule for a Pad along the steps. What it adds at the end is made to follow each row's last valid step."""
    amounts = pad_amounts(node)
    outcomes = {}
    for crossing in crossings:
        _require_plain(masking, node, crossing)
        front = amounts[crossing.axis]
        end = amounts[len(amounts) // 2 + crossing.axis]
        mode = node.attributes.get("mode", b"constant")
        if crossing.position != 0 or mode == b"wrap" or (end > 0 and mode != b"constant"):
            raise ReadsPadding()
        if abs(front + end) > LARGEST_USUAL_SHIFT:
            require_no_filling(masking.tracker, node, crossing.label, front + end)
        if end > 0:
            masking.fill(node, crossing, node.optional(2) or np.zeros((), numpy_type(node.input(0).dtype)))
        outcomes[crossing] = _resized(masking, node, crossing, Resizing(front + end))
    return outcomes


def extend(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """The rule for a Concat that adds a fixed number of steps in front, as a start token, or a value at the end."""
    if len(crossings) != 1:
        raise ReadsPadding()
    (crossing,) = crossings
    _require_plain(masking, node, crossing)
    others = [tensor for position, tensor in enumerate(node.reads) if position != crossing.position]
    sizes = [tensor.dim(crossing.axis) for tensor in others]
    numbers = [size for size in sizes if isinstance(size, int)]
    values_after = [tensor.uniform for tensor in node.reads[crossing.position + 1 :]]
    if len(numbers) < len(sizes) or len(set(values_after)) > 1:
        raise ReadsPadding()
    if sum(numbers) > LARGEST_USUAL_SHIFT:
        require_no_filling(masking.tracker, node, crossing.label, sum(numbers))
    if values_after:
        if not isinstance(values_after[0], (int, float)):
            raise ReadsPadding()
        masking.fill(node, crossing, np.array(values_after[0], numpy_type(node.outputs[0].dtype)))
    return {crossing: _resized(masking, node, crossing, Resizing(sum(numbers)))}


def stay_in_place(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """The rule for a node that goes by the positions of steps and reads none past a row's end, as a causal mask."""
    for crossing in crossings:
        _require_plain(masking, node, crossing)
    return {crossing: Carried(crossing.axis, (crossing.label,)) for crossing in crossings}


def reverses_all_steps(tracker: PaddingTracker, node: Node) -> bool:
    """Whether a node is a ReverseSequence that has the number of all steps as the length of every row."""
    if node.op != "ReverseSequence":
        return False
    time_axis = node.attributes.get("time_axis", 0)
    link = links_of(node)[0][time_axis]
    return link is not None and time_axis in tracker.steps_axes(node.input(0))


def turn_round(masking: Masking, node: Node, time_axis: int) -> None:
    """Follows a node that reverses the steps. If the valid steps must come first, they are moved to the front again."""
    tracker = masking.tracker
    data = node.input(0)
    result = node.outputs[0]
    axes = list(tracker.layout(data).axes)
    label = tracker.steps_axes(data)[time_axis]
    links = links_of(node)[0]
    moves_others = any(
        axes[axis] and not (link and link.is_kept) for axis, link in enumerate(links) if axis != time_axis
    )
    if len(axes[time_axis]) > 1 or moves_others:
        raise Mixed(label)
    if tracker.valid_steps_come_first:
        turned = masking.placed(masking.patch.former(result), axes)
        masking.patch.define(result, masking.padding_to_the_end(turned, time_axis, label))
    else:
        axes[time_axis] = (replace(label, mirrored=not label.mirrored),)
    tracker.record(result, AxisLabels(tuple(axes)))
    if held := masking.held.at(data, time_axis):
        masking.held.record(result, time_axis, held)


def _has_one_window(masking: Masking, node: Node, crossing: Crossing) -> bool:
    """Whether a node reduces several steps to a single one, since its window spans them all."""
    return node.outputs[0].dim(crossing.axis) == 1 and masking.tracker.fixed(crossing.label) != 1


def _require_plain(masking: Masking, node: Node, crossing: Crossing) -> None:
    """Raises unless the crossed axis holds nothing but steps, and the valid ones come first."""
    if len(masking.tracker.layout(node.input(crossing.position)).axes[crossing.axis]) > 1:
        raise Mixed(crossing.label)
    masking.tracker.require_valid_steps_first()
    assert masking.aim is Aim.ADD_MASK  # a repair leaves the steps where they are


def _resized(masking: Masking, node: Node, crossing: Crossing, resizing: Resizing) -> Carried:
    """The outcome of a crossing whose axis stays in place, with the label of its new number of steps."""
    return Carried(crossing.axis, (masking.resized(crossing.label, resizing, node.outputs[0], crossing.axis),))


def _window_along(node: Node, index: int) -> tuple[Resizing, bool]:
    """What the window does to the number of steps along a spatial axis, and whether it reaches past the last."""
    reaches, pads = window_pads(node)
    reach = reaches[index]
    front = pads[index]
    end = pads[len(reaches) + index]
    stride = node.attributes.get("strides", [1] * len(reaches))[index]
    pads_to_a_size = node.attributes.get("auto_pad", b"").startswith(b"SAME") or "output_shape" in node.attributes
    if stride > 1 and (pads_to_a_size or node.attributes.get("ceil_mode")):
        raise Obstacle("has a stride, and pads a row by an amount that depends on its length")
    if node.op == "ConvTranspose":
        extra = node.attributes.get("output_padding", [0] * len(reaches))[index]
        return Resizing(reach + 1 - stride - front - end + extra, times=stride), True
    return Resizing(front + end - reach + stride - 1, over=stride), end > 0


def _pad_each_row(masking: Masking, node: Node, crossing: Crossing, is_alone: bool) -> None:
    """Makes a window that reaches past a row's last valid step see what it would see at the end of that row alone.

    `is_alone` says that the node slides along only one axis of steps.
    """
    neutral = operator_of(node.op).neutral
    if neutral is None:
        raise ReadsPadding()
    masking.neutralise(node, crossing, neutral)
    leaves_pads_out = node.op == "AveragePool" and not node.attributes.get("count_include_pad")
    if not leaves_pads_out and not math.isinf(neutral):
        return
    if not is_alone:
        raise ReadsPadding()
    _correct_by_valid_share(masking, node, crossing, is_mean=leaves_pads_out)


def _correct_by_valid_share(masking: Masking, node: Node, crossing: Crossing, is_mean: bool) -> None:
    """Corrects a pooling by the share of valid steps in each window, which it gets by pooling the flags.

    A mean is divided by the share, and a window without valid steps gives zero.
    """
    builder = masking.builder
    result = node.outputs[0]
    data = masking.input_of(node, 0)
    flags = aligned(builder, masking.valid(crossing.label).grid, data, crossing.axis)
    ones = builder.op("Expand", builder.cast(flags, result.dtype), builder.op("Shape", data.name))
    share = builder.copy(node, [ones])[0]
    zero = np.zeros((), numpy_type(result.dtype))
    value = masking.patch.former(result)
    if is_mean:
        value = builder.op("Div", value, share)
    masking.patch.define(result, builder.op("Where", builder.op("Greater", share, zero), value, zero))
