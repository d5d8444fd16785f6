"""Writes the nodes that cross time so that they take their past frames from a state, and pad nothing along time.

    x --> pad L in front --> Conv        becomes        Concat(state, x) --> Conv

The state starts as zeros, which is the source's padding. Padding at the end is left out: a window that would read it
waits for the next chunk, and so its result is late.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from maskfuse.adapt.stream.crossings import Crossing, reaches_and_pads
from maskfuse.adapt.stream.frames import Frames, FrameWriter, filled_where_unseen
from maskfuse.adapt.stream.mirrors import mirrored_frames
from maskfuse.adapt.stream.sums import write_running_sum
from maskfuse.adapt.stream.timing import Shift, shift_for, unread_frames
from maskfuse.graph.axes import pad_amounts, with_explicit_pads
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import PADS_WITH_THIRD_INPUT, RESHAPES, operator_of
from maskfuse.graph.protos import FLOATS, numpy_type
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Untraceable
from maskfuse.graph.view import Node


def write_crossing(writer: FrameWriter, crossing: Crossing) -> str:
    """Writes a node that crosses time, for a chunk. Returns the name of its result."""
    node = crossing.node
    frames = writer.frames_of(node.input(crossing.position), crossing.axis)
    if node.op == "CumSum":
        return write_running_sum(writer, node, frames)
    if node.op == "Resize":
        return writer.builder.copy(node, node.inputs)[0]
    if crossing.factor > 1:
        return _write_upsampling(writer, crossing, frames)
    if crossing.mirror:
        pad = crossing.mirror
        x = _padded_along_other_axes(writer.speller, pad, writer.builder.name(pad.node.input(0)))
        return _without_padding(writer.speller, crossing, mirrored_frames(writer, crossing, pad, x))
    shift = shift_for(crossing.label, crossing.window)
    if node.attributes.get("ceil_mode") or node.op in RESHAPES:
        # These cannot leave frames over. `ceil_mode` would make a window of them, and has to stay for the other axes.
        shift = Shift(shift.past, shift.held + unread_frames(crossing.label, crossing.window))
    if crossing.window.front > 0:
        return _write_padded(writer, crossing, frames, shift)
    return _without_padding(writer.speller, crossing, writer.shifted(frames, shift, node))


def _write_padded(writer: FrameWriter, crossing: Crossing, frames: Frames, shift: Shift) -> str:
    """Writes a node that pads in front. It sees its padding value in all frames from before the signal's start."""
    builder = writer.builder
    speller = writer.speller
    node = crossing.node
    fill = _fill(node)
    x = writer.shifted(writer.silent_before_start(frames), shift, node)
    if fill == 0:
        return _without_padding(speller, crossing, x)
    # A second state tells the frames that were there from the padding before the first of them.
    ones = replace(frames, name=builder.full(builder.op("Shape", frames.name), 1, frames.dtype))
    seen = writer.shifted(writer.silent_before_start(ones), shift, node)
    if fill is None:
        average = _without_padding(speller, crossing, x)
        share_seen = _without_padding(speller, crossing, seen)
        # With ceil_mode, ONNX Runtime 1.18 can add a window that holds nothing, and gives 0 for it.
        divisor = filled_where_unseen(builder, share_seen, share_seen, 1, frames.dtype)
        return builder.op("Div", average, divisor)
    return _without_padding(speller, crossing, filled_where_unseen(builder, x, seen, fill, frames.dtype))


def _write_upsampling(writer: FrameWriter, crossing: Crossing, frames: Frames) -> str:
    """Writes a transposed convolution with a stride. It gives `stride` finished frames for each that it is given."""
    node = crossing.node
    stride = crossing.factor
    reaches, pads = reaches_and_pads(crossing)
    index = crossing.axis - 2
    past = reaches[index] // stride
    x = frames.name
    if past:
        x = writer.shifted(writer.silent_before_start(frames), Shift(past, 0), node)
    # The pads cut off the frames that belong to the chunk before, and those that the next chunk adds to.
    pads[index] = past * stride
    pads[len(reaches) + index] = max(crossing.tail, 0)
    output_padding = list(node.attributes.get("output_padding", [0] * len(reaches)))
    output_padding[index] = max(-crossing.tail, 0)
    attributes = with_explicit_pads(node, pads) | {"output_padding": output_padding}
    upsampled = writer.builder.op(node.op, x, *node.reads[1:], **attributes)

    result = writer.frames_of(node.outputs[0], crossing.axis)
    uncut = replace(result, name=upsampled, axes=result.axes_with((crossing.upsampled,)))
    return writer.shifted(uncut, shift_for(crossing.upsampled, crossing.window), node)


def _without_padding(speller: Respeller, crossing: Crossing, x: str) -> str:
    """Writes the node again for frames `x` that are shifted already, so that it neither pads nor cuts along time."""
    node = crossing.node
    if operator_of(node.op).rule == "window":
        return _convolved(speller, crossing, x)
    if node.op in RESHAPES:
        return speller.reshaped(x, node.outputs[0])
    if node.op == "Pad":
        return _padded_along_other_axes(speller, crossing, x)
    if node.op == "Slice":
        return _sliced(speller, crossing, x)
    if node.op == "Gather":
        return _unfolded(speller, crossing, x)
    if node.op == "STFT":
        return speller.builder.copy(node, [x, *node.inputs[1:]])[0]
    # A Concat did nothing but pad.
    return x


def _convolved(speller: Respeller, crossing: Crossing, x: str) -> str:
    """Writes a convolution or a pooling without its pads along time."""
    node = crossing.node
    reaches, pads = reaches_and_pads(crossing)
    # `pads` lists all fronts and then all ends, and leaves out the axes of the batch and the channels.
    index = crossing.axis - 2
    # A transposed convolution pads by its whole reach, which its own pads cut off again.
    cut = reaches[index] if node.op == "ConvTranspose" else 0
    pads[index] = cut
    pads[len(reaches) + index] = cut
    attributes = with_explicit_pads(node, pads)
    if "output_padding" in attributes:
        attributes["output_padding"] = list(attributes["output_padding"])
        attributes["output_padding"][index] = 0
    weights = (tensor or "" for tensor in node.inputs[1:])
    return speller.builder.op(node.op, x, *weights, **attributes)


def _padded_along_other_axes(speller: Respeller, crossing: Crossing, x: str) -> str:
    """Applies the crossing's Pad to `x` along every axis but time. Returns `x` itself if it pads only time."""
    node = crossing.node
    amounts = pad_amounts(node)
    amounts[crossing.axis] = 0
    amounts[len(amounts) // 2 + crossing.axis] = 0
    if not any(amounts):
        return x
    mode = node.attributes.get("mode", b"constant")
    if mode != b"constant":
        return speller.builder.op("Pad", x, pads=amounts, mode=mode)
    return speller.builder.op("Pad", x, pads=amounts, constant_value=node.optional(2))


def _sliced(speller: Respeller, crossing: Crossing, x: str) -> str:
    """Writes what is left of a Slice: its step along time, and its bounds along the axes without a label."""
    builder = speller.builder
    node = crossing.node
    axes = speller.tracker.layout(node.input(0)).axes
    links = speller.tracker.links(node)[0]
    if crossing.window.stride > 1:
        x = builder.op("Gather", x, _window_starts(speller, crossing), axis=crossing.axis)
    for axis, (start, end, step) in slice_ranges(node).items():
        link = links[axis]
        if axes[axis] or (link and link.is_kept):
            continue
        if not isinstance(step, int):
            raise Untraceable("has a step that is not known")
        x = builder.slice(x, builder.sizes(start), builder.sizes(end), [axis], [step])
    return x


def _window_starts(speller: Respeller, crossing: Crossing) -> str:
    """The position of each window's first frame, among the shifted frames of a chunk."""
    numbers = speller.builder.count(speller.size((crossing.result,)))
    stride = crossing.window.stride
    return speller.builder.op("Mul", numbers, stride) if stride > 1 else numbers


def _unfolded(speller: Respeller, crossing: Crossing, x: str) -> str:
    """Writes a Gather of windows, with indices for as many windows as the chunk has."""
    builder = speller.builder
    indices = np.asarray(crossing.node.input(1).value)
    time = crossing.result_axis - crossing.axis
    first_window = indices.take([0], time).astype(np.int64)
    shape = [-1 if axis == time else 1 for axis in range(indices.ndim)]
    starts = builder.op("Reshape", _window_starts(speller, crossing), shape)
    return builder.op("Gather", x, builder.op("Add", starts, first_window - first_window.min()), axis=crossing.axis)


def _fill(node: Node) -> float | None:
    """What the node pads with in front. None if it leaves the padding out of an average."""
    if node.op == "MaxPool":
        dtype = node.input(0).dtype
        return -np.inf if dtype in FLOATS else int(np.iinfo(numpy_type(dtype)).min)
    if node.op == "AveragePool" and not node.attributes.get("count_include_pad"):
        return None
    if node.op == "Concat":
        value = node.optional(0)
    elif node.op in PADS_WITH_THIRD_INPUT:
        value = node.optional(2)
    else:
        value = None
    fill = value.uniform if value else 0
    if not isinstance(fill, (int, float)):
        raise Untraceable("pads with a value that is not known")
    return fill
