"""Writes a window whose input was padded in front with frames of the signal itself, as a centred STFT's is.

Those frames are not there yet when the padding is due. So the window takes the frames from before the Pad, waits until
it has all that its first position needs, and puts them in the place of those from before the signal's start.
"""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from maskfuse.adapt.stream.crossings import Crossing
from maskfuse.adapt.stream.frames import FrameWriter
from maskfuse.adapt.stream.timing import delay_of, overlap_of, shift_for
from maskfuse.graph.tracking import Untraceable


def mirrored_frames(writer: FrameWriter, crossing: Crossing, pad: Crossing, x: str) -> str:
    """The frames that the window of `crossing` reads in this chunk. `x` is the Pad's input, padded along other axes."""
    builder = writer.builder
    padded = writer.frames_of(pad.node.outputs[0], pad.axis)
    frames = replace(padded, name=x, axes=padded.axes_with((pad.label,)))
    window = crossing.window._replace(
        front=crossing.window.front + pad.window.front, end=crossing.window.end + pad.window.end
    )
    shift = shift_for(pad.label, window)
    extra = overlap_of(pad.label) + shift.past - shift.held
    if extra < 0:
        raise Untraceable("skips frames of a signal that is padded with its own frames")
    x = writer.shifted(frames, shift, crossing.node)

    label = replace(pad.label, lead=extra)
    before_start = writer.clock.distances_to_start(frames.axes_with((label,)), delay_of(pad.label) + shift.past)
    if pad.node.attributes["mode"] == b"reflect":
        before_start = builder.op("Add", before_start, before_start)
    count = writer.speller.size((label,))
    along_time = [-1 if axis == pad.axis else 1 for axis in range(len(frames.axes))]
    positions = builder.op("Reshape", builder.count(count), along_time)
    wanted = builder.op("Add", positions, builder.cast(before_start, TensorProto.INT64))
    # A frame that is not there yet is only read by windows from before the signal's start.
    indices = builder.op("Expand", builder.minimum(wanted, builder.op("Sub", count, 1)), builder.op("Shape", x))
    x = builder.op("GatherElements", x, indices, axis=pad.axis)
    if crossing.waits:
        x = builder.slice(x, [0], [-crossing.waits], [pad.axis])

    data = crossing.node.input(0)
    if data.origin is pad.node.outputs[0]:
        return x
    sizes = [writer.speller.size(axis) for axis in writer.speller.axes(data)]
    sizes[crossing.axis] = [-1]
    return builder.op("Reshape", x, builder.concat(sizes, 0))
