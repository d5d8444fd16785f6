"""Recognises the nodes that cross time by a known number of steps, and says which window each of them is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from maskfuse.adapt.stream.timing import Window, after_window, finer, overlap_of
from maskfuse.graph.axes import AxisLink, links_of, pad_amounts, window_pads
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import Label
from maskfuse.graph.operators import RESHAPES, operator_of
from maskfuse.graph.shapes import is_endless
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, NotKnown, before
from maskfuse.match.sequences import Place

# The pairs of a Resize's coordinate mode and rounding with which a whole scale repeats each frame.
_REPEATING_MODES = (
    (b"asymmetric", b"floor"),
    (b"tf_half_pixel_for_nn", b"floor"),
    (b"half_pixel", b"round_prefer_floor"),
    (b"half_pixel", b"round_prefer_ceil"),
)


@dataclass(frozen=True)
class Crossing:
    """What one node does along the steps."""

    node: Node
    # The position of the input that has the steps, its axis of time, and the label on that axis.
    position: int
    axis: int
    label: Label
    # The axis of time of the node's result.
    result_axis: int
    window: Window
    # Before the window, each frame becomes `factor` frames, and the last becomes `tail` more.
    factor: int = 1
    tail: int = 0
    # The Pad that has put frames of the signal itself in front of the input, and how many frames of the window's reach
    # are only waited for, since its first position reads them as padding.
    mirror: Crossing | None = None
    waits: int = 0

    @property
    def pads_with_own_frames(self) -> bool:
        is_constant = self.node.attributes.get("mode", b"constant") == b"constant"
        return self.node.op == "Pad" and self.window.front > 0 and not is_constant

    @property
    def upsampled(self) -> Label:
        """The label of what the window reads."""
        label = finer(self.label, self.factor)
        return replace(label, trail=label.trail + self.tail)

    @property
    def result(self) -> Label:
        return after_window(self.upsampled, self.window)


def crossing_of(node: Node, position: int, axis: int, label: Label, link: AxisLink | None) -> Crossing | None:
    """What the node does along an axis of time that it does not simply keep. None if it needs the whole run."""
    crossing = Crossing(node, position, axis, label, result_axis=axis, window=Window())
    if node.op == "Concat":
        return _joined_with_padding(crossing)
    if position != 0:
        return None
    if operator_of(node.op).rule == "window":
        return _convolution_or_pooling(crossing) if axis >= 2 else None
    if link and not link.mirrored and not link.mixes:
        return replace(crossing, window=Window(link.front, link.end, link.reach))
    recognise = _RECOGNISERS.get(node.op)
    return recognise(crossing) if recognise else None


def with_mirror(crossing: Crossing, earlier: Mapping[Node, Crossing]) -> Crossing:
    """The crossing as one that also does the padding before it, if that is made of the signal's first frames."""
    node = crossing.node
    is_window = operator_of(node.op).rule in ("window", "spectra", "gather")
    if not is_window or node.op == "ConvTranspose" or node.attributes.get("ceil_mode") or crossing.window.front > 0:
        return crossing
    padded = before(node.input(0), lambda other: other.op in RESHAPES and other not in earlier)
    pad = earlier.get(padded.node) if padded.node else None
    if pad is None or not pad.pads_with_own_frames or pad.result != crossing.label or pad.label.lead > 0:
        return crossing
    if pad.window.end < 0:
        return crossing
    # The first position reads as far as the frame that the padding begins with.
    needed = pad.window.front * (2 if pad.node.attributes["mode"] == b"reflect" else 1)
    window = crossing.window
    waits = max(needed - window.reach, 0)
    longer = window._replace(reach=window.reach + waits, end=window.end + waits)
    return replace(crossing, window=longer, mirror=pad, waits=waits)


def reaches_and_pads(crossing: Crossing) -> tuple[list[int], list[int]]:
    """As `window_pads`. Where the padding depends on a dynamic length, it is that of a signal of whole hops."""
    if isinstance(crossing.node.input(0).dim(crossing.axis), int):
        return window_pads(crossing.node)
    return window_pads(crossing.node, {crossing.axis: crossing.label.lead + crossing.label.trail})


def pads_by_length(crossing: Crossing) -> bool:
    """Whether the node would pad another amount in front of a signal that is not a whole number of hops."""
    node = crossing.node
    if not node.attributes.get("auto_pad", b"").startswith(b"SAME") or node.op == "ConvTranspose":
        return False
    if isinstance(node.input(0).dim(crossing.axis), int):
        return False
    sizes = range(crossing.window.stride)
    fronts = {window_pads(node, {crossing.axis: size})[1][crossing.axis - 2] for size in sizes}
    return len(fronts) > 1


def padded_unit_axes(node: Node) -> Iterator[Place]:
    """The axes of size 1 that the node pads in front. In a source of one step, each of them may be time."""
    if operator_of(node.op).rule not in ("window", "pad", "concat"):
        return
    for position, links in links_of(node).items():
        data = node.input(position)
        for axis, (size, link) in enumerate(zip(data.dims, links, strict=False)):
            if size == 1 and link and link.front > 0:
                yield Place(data, axis)


def _convolution_or_pooling(crossing: Crossing) -> Crossing:
    """The crossing, completed with the window that its convolution or pooling slides along time."""
    node = crossing.node
    reaches, pads = reaches_and_pads(crossing)
    index = crossing.axis - 2
    reach = reaches[index]
    front = pads[index]
    end = pads[len(reaches) + index]
    stride = node.attributes.get("strides", [1] * len(reaches))[index]
    if node.op == "ConvTranspose":
        added = node.attributes.get("output_padding", [0] * len(reaches))[index]
        if stride == 1:  # it pads by its whole reach, and its pads cut
            return replace(crossing, window=Window(reach - front, reach - end + added, reach))
        return replace(crossing, window=Window(-front, added - end), factor=stride, tail=reach + 1 - stride)
    if node.attributes.get("ceil_mode") and not node.attributes.get("auto_pad", b"").startswith(b"SAME"):
        # It adds a last window that overhangs the end, unless that would start after the last frame.
        end = max(end, min(end + stride - 1, reach))
    return replace(crossing, window=Window(front, end, reach, stride))


def _joined_with_padding(crossing: Crossing) -> Crossing | None:
    """For a Concat whose other parts are blocks of one value: one in front of the steps, and any number after them."""
    parts = crossing.node.reads
    in_front = parts[: crossing.position]
    at_end = parts[crossing.position + 1 :]
    for block in (*in_front, *at_end):
        if not isinstance(block.dim(crossing.axis), int) or not isinstance(block.uniform, (int, float)):
            return None
    if len(in_front) > 1:
        return None
    front = sum(block.dim(crossing.axis) for block in in_front)
    end = sum(block.dim(crossing.axis) for block in at_end)
    assert isinstance(front, int) and isinstance(end, int)
    return replace(crossing, window=Window(front, end))


def _padded_with_own_frames(crossing: Crossing) -> Crossing | None:
    """For a Pad that mirrors or repeats frames. In front, only the window right after it may read those."""
    node = crossing.node
    amounts = pad_amounts(node)
    front = amounts[crossing.axis]
    end = amounts[len(amounts) // 2 + crossing.axis]
    if front > 0 and node.attributes["mode"] not in (b"reflect", b"edge"):
        raise Obstacle("pads in front with frames from the end of the signal", crossing.label)
    return replace(crossing, window=Window(front, end))


def _every_nth_frame(crossing: Crossing) -> Crossing | None:
    """For a Slice with a step."""
    size = crossing.node.input(0).dim(crossing.axis)
    start, end, step = slice_ranges(crossing.node)[crossing.axis]
    if not isinstance(start, int) or not isinstance(step, int) or start < 0 or step < 2:
        return None
    if is_endless(end) or end == size:
        cut = 0
    elif isinstance(end, int) and end < 0:
        cut = -end
    elif isinstance(end, int) and isinstance(size, int):
        cut = max(size - end, 0)
    else:
        return None
    return replace(crossing, window=Window(-start, -cut, stride=step))


def _unfolded(crossing: Crossing) -> Crossing | None:
    """For a Gather whose indices are `i * stride + offsets`, as `unfold` writes them.

    Indices of two axes fit that form along either. Time is the axis that leaves the shorter window.
    """
    indices = crossing.node.input(1).value
    size = crossing.node.input(0).dim(crossing.axis)
    if indices is None or not isinstance(size, int) or indices.size == 0 or indices.min() < 0:
        return None
    found = []
    for axis, count in enumerate(indices.shape):
        strides = np.unique(np.diff(indices, axis=axis))
        if count < 2 or len(strides) != 1 or strides[0] < 1:
            continue
        stride = int(strides[0])
        offsets = indices.take(0, axis)
        # Frames that are too few for another window count as unread, and not as cut off.
        cut = (size - 1 - int(indices.max())) // stride * stride
        window = Window(-int(offsets.min()), -cut, int(offsets.max() - offsets.min()), stride)
        found.append(replace(crossing, result_axis=crossing.axis + axis, window=window))
    return min(found, key=lambda each: each.window.reach, default=None)


def _spectra(crossing: Crossing) -> Crossing | None:
    """For an STFT, whose frames are as long as its window or its `frame_length` says."""
    node = crossing.node
    stride = node.input(1).integer
    weights = node.optional(2)
    length = weights.dim(0) if weights else node.input(3).integer
    if not isinstance(stride, int) or not isinstance(length, int) or stride < 1:
        raise NotKnown("the length of its frames, or the step between them, is not known")
    return replace(crossing, window=Window(reach=length - 1, stride=stride)) if crossing.axis == 1 else None


def _running_sum(crossing: Crossing) -> Crossing | None:
    is_backwards = crossing.node.attributes.get("reverse")
    return None if is_backwards or overlap_of(crossing.label) else crossing


def _repeated_frames(crossing: Crossing) -> Crossing | None:
    """For a Resize that repeats each frame a whole number of times."""
    node = crossing.node
    coordinates = node.attributes.get("coordinate_transformation_mode", b"half_pixel")
    rounding = node.attributes.get("nearest_mode", b"round_prefer_floor")
    if node.attributes.get("mode", b"nearest") != b"nearest":
        return None
    if node.scope.opset >= 11 and (coordinates, rounding) not in _REPEATING_MODES:
        return None
    scales = node.optional(1 if node.scope.opset < 11 else 2)
    if not scales or scales.value is None or scales.size != node.input(0).rank:
        return None
    scale = float(scales.value[crossing.axis])
    return replace(crossing, factor=int(scale)) if scale.is_integer() and scale > 1 else None


_RECOGNISERS: dict[str, Callable[[Crossing], Crossing | None]] = {
    "Pad": _padded_with_own_frames,
    "Slice": _every_nth_frame,
    "Gather": _unfolded,
    "STFT": _spectra,
    "CumSum": _running_sum,
    "Resize": _repeated_frames,
}
