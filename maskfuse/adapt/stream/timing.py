"""The arithmetic of delays and strides: where the frames of a chunk stand among those of the whole run.

A label says, of a tensor that has steps:

    period    how many steps of the model's input one frame takes
    lead      above 0: so many frames of padding stand in front, and each chunk computes that many frames again
              below 0: the tensor is late, and the first `-lead` frames of a stream come from before the signal's start
    trail     how many frames at the end of the whole run a stream has not given yet

For a signal of whole hops, the source's tensor has `steps / period + lead + trail` frames.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from maskfuse.graph.labels import STEPS, Axis, Label


class Window(NamedTuple):
    """Result i is made of frames `i * stride` to `i * stride + reach`, after `front` and `end` frames were added.

    A negative `front` or `end` cuts frames off.
    """

    front: int = 0
    end: int = 0
    reach: int = 0
    stride: int = 1


class Shift(NamedTuple):
    """How to change the frames of a chunk before a node reads them."""

    # The number of earlier frames to put in front. A negative number drops frames.
    past: int
    # The number of frames to drop at the end. They come back as the next chunk's past.
    held: int


def steps_label(axis: Axis) -> Label | None:
    """The label of an axis that holds the steps and nothing else."""
    if len(axis) == 1 and isinstance(axis[0], Label) and axis[0].name == STEPS.name:
        return axis[0]
    return None


def axis_of_steps(axes: Sequence[Axis]) -> int | None:
    """The axis that holds the steps and nothing else, if there is one."""
    return next((index for index, axis in enumerate(axes) if steps_label(axis)), None)


def delay_of(label: Label) -> int:
    """How many frames a stream gives before the first one of the whole run."""
    return max(-label.lead, 0)


def overlap_of(label: Label) -> int:
    """How many frames a chunk has in front of its own."""
    return max(label.lead, 0)


def is_as_long(label: Label, other: Label) -> bool:
    """Whether two tensors have the same frames in the source, however late each is in a stream."""
    if label.period != other.period:
        return False
    if label.size is not None and other.size is not None:
        return label.size == other.size
    return label.lead + label.trail == other.lead + other.trail


def _held_by(window: Window, label: Label) -> int:
    """The frames that a window cuts off the end, beyond those which a stream does not have anyway."""
    return max(-window.end - label.trail, 0)


def after_window(label: Label, window: Window) -> Label:
    """The label of a window's result. Each of its frames comes as soon as all that it reads is there."""

    def windows_in(frames: int) -> int:
        return (frames - window.reach - 1) // window.stride + 1

    lead = windows_in(label.lead + window.front - _held_by(window, label))
    extra = windows_in(label.lead + label.trail + window.front + window.end)
    return Label(label.name, lead=lead, trail=extra - lead, period=label.period * window.stride)


def shift_for(label: Label, window: Window) -> Shift:
    """The shift after which the window needs no padding, and starts at the first frame that it is given."""
    result = after_window(label, window)
    past = window.front - delay_of(label) + delay_of(result) * window.stride
    return Shift(past, _held_by(window, label))


def unread_frames(label: Label, window: Window) -> int:
    """How many frames at the end of a shifted chunk come after the last whole window."""
    return (label.lead + window.front - _held_by(window, label) - window.reach - 1) % window.stride


def shift_between(label: Label, later: Label) -> Shift:
    """The shift that holds a tensor back until it is as late as another."""
    return Shift(delay_of(later) - delay_of(label), label.lead - later.lead)


def finer(label: Label, factor: int) -> Label:
    """The label after each frame has become `factor` frames."""
    size = None if label.size is None else label.size * factor
    return replace(label, lead=label.lead * factor, trail=label.trail * factor, period=label.period / factor, size=size)


def stacking(count: int) -> Window:
    """The window that joins each `count` frames into one."""
    return Window(reach=count - 1, stride=count)
