"""Moves the frames of a chunk in time, by states that hold earlier frames.

Concat(state, x)        the frames of this chunk, with their past in front
its last frames         the next state
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.stream.clock import Clock
from maskfuse.adapt.stream.states import StateStore
from maskfuse.adapt.stream.timing import Shift, delay_of, overlap_of, shift_between, steps_label
from maskfuse.graph.builder import END, Builder
from maskfuse.graph.labels import Axis, Label
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, numpy_type
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Untraceable
from maskfuse.graph.view import Node, Tensor
from maskfuse.lower.mask import Stepped


@dataclass(frozen=True)
class Frames:
    """A value of the new graph that has steps."""

    name: str
    dtype: int
    # The factors of each of its axes, and which of those is time.
    axes: tuple[Axis, ...]
    axis: int

    @property
    def label(self) -> Label:
        label = steps_label(self.axes[self.axis])
        assert label is not None
        return label

    def axes_with(self, time: Axis) -> tuple[Axis, ...]:
        """The axes, with something else along time."""
        return (*self.axes[: self.axis], time, *self.axes[self.axis + 1 :])


class FrameWriter:
    """Writes the states and the nodes that delay frames, and that hide those from before the signal's start."""

    def __init__(self, speller: Respeller, store: StateStore) -> None:
        self.speller = speller
        self.builder = speller.builder
        self.store = store
        self.clock = Clock(speller, store)

    def frames_of(self, tensor: Tensor, axis: int) -> Frames:
        if not tensor.dtype:
            raise Untraceable("reads a tensor whose type is not known")
        return Frames(self.builder.name(tensor), tensor.dtype, tuple(self.speller.axes(tensor)), axis)

    def owner(self, node: Node) -> str:
        """What a node's states are named after: "conv1" for a node "model/conv1/Conv", or else its operator."""
        *scopes, _ = node.proto.name.split("/")
        return self.store.stem_for(node, scopes[-1] if scopes and scopes[-1] else node.op.lower())

    def shifted(self, frames: Frames, shift: Shift, owner: Node | str) -> str:
        """The frames with their past in front, from a new state of zeros, and without those that are held back."""
        value = frames.name
        if shift.past > 0:
            value = self._with_past(frames, shift.past, owner if isinstance(owner, str) else self.owner(owner))
        start = max(-shift.past, 0)
        if not start and not shift.held:
            return value
        return self.builder.slice(value, [start], [-shift.held or END], [frames.axis])

    def _with_past(self, frames: Frames, count: int, owner: str) -> str:
        """Puts the `count` frames before this chunk in front of it, and hands the state on."""
        name, past = self.store.new(owner, frames.dtype, frames.axes_with((count,)))
        joined = self.builder.concat([past, frames.name], frames.axis)
        # Frames that an earlier padding put in front are computed again in the next chunk, so they are not its past.
        overlap = overlap_of(frames.label)
        self.store.hand_on(name, self.builder.slice(joined, [-count - overlap], [-overlap or END], [frames.axis]))
        return joined

    def held_back(self, frames: Frames, later: Label, owner: Node | str) -> str:
        """The frames, as late as those of a tensor with the label `later`."""
        return self.shifted(frames, shift_between(frames.label, later), owner)

    def silent_before_start(self, frames: Frames) -> Frames:
        """The frames, with zeros for those from before the signal's start, which may hold anything."""
        if not delay_of(frames.label):
            return frames
        has_begun = self.clock.has_begun(frames.axes)
        return replace(frames, name=_where(self.builder, has_begun, frames.name, 0, frames.dtype))

    def valid_since_start(self, valid: Stepped | None, mask_steps: Label, steps: Label, rows: Axis) -> Stepped | None:
        """The valid steps of a layer that is late: its own mask, as late as its input, and none before the start.

        `mask_steps` is the label of the mask's steps, and `rows` is what the mask's rows hold.
        """
        if not delay_of(steps):
            return valid
        if valid is None:
            return Stepped(self.clock.has_begun([(steps,), rows]), 0)
        axes = ((mask_steps,), rows) if valid.axis == 0 else (rows, (mask_steps,))
        mask = Frames(valid.name, TensorProto.BOOL, axes, valid.axis)
        late_mask = self.held_back(mask, steps, self.store.stem_for(object(), "mask"))
        has_begun = self.clock.has_begun(mask.axes_with((steps,)))
        return Stepped(self.builder.op("And", late_mask, has_begun), valid.axis)


def filled_where_unseen(builder: Builder, frames: str, seen: str, fill: float, dtype: int) -> str:
    """`frames`, with `fill` at each element where `seen` is 0."""
    if dtype in FLOATS | INDEX_TYPES:
        is_there = builder.op("Greater", seen, np.zeros((), numpy_type(dtype)))
    else:  # runtimes have no Greater for booleans and for most other integers
        is_there = builder.op("Greater", builder.cast(seen, TensorProto.INT64), 0)
    return _where(builder, is_there, frames, fill, dtype)


def _where(builder: Builder, condition: str, frames: str, fill: float, dtype: int) -> str:
    """`frames` where the condition holds, and `fill` elsewhere."""
    value = np.array(fill, numpy_type(dtype))
    if dtype in FLOATS | INDEX_TYPES:
        return builder.op("Where", condition, frames, value)
    # Runtimes have no Where for booleans and for most other integers.
    wide = builder.op("Where", condition, builder.cast(frames, TensorProto.INT64), value.astype(np.int64))
    return builder.cast(wide, dtype)
