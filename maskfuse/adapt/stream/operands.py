"""Brings the operands of a node into step: the earlier ones wait for the latest, and counts run on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from maskfuse.adapt.stream.frames import FrameWriter
from maskfuse.adapt.stream.sums import counted_axis, has_running_sum, write_counts
from maskfuse.adapt.stream.timing import delay_of, is_as_long, steps_label
from maskfuse.adapt.stream.tracking import ChunkTracker
from maskfuse.graph.axes import operands_of
from maskfuse.graph.labels import STEPS, Axis, Label, holds
from maskfuse.graph.operators import DIVISIONS, SCALINGS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.tracking import AxisLabels, Obstacle
from maskfuse.graph.view import Node, Tensor


class _Timed(NamedTuple):
    """An operand with an axis that holds the steps alone."""

    tensor: Tensor
    axis: int
    label: Label


class _StandIn(NamedTuple):
    """What one node reads in place of an operand."""

    name: str
    axes: tuple[Axis, ...]


@contextlib.contextmanager
def in_step(tracker: ChunkTracker, writer: FrameWriter, patch: Patch, node: Node) -> Iterator[None]:
    """Within the `with` block, all operands of the node that have the same frames in the source have the same label."""
    timed = _timed_operands(tracker, node)
    stand_ins = {}
    if timed:
        latest = _latest(timed)
        _require_no_late_divisor(tracker, node, latest)
        stand_ins = _held_back(tracker, writer, node, timed, latest) | _counts(writer, node, timed[0], latest)
    layouts = {tensor: tracker.layout(tensor) for tensor in stand_ins}
    for tensor, stand_in in stand_ins.items():
        tracker.layouts[tensor] = AxisLabels(stand_in.axes)
        writer.speller.names[tensor] = stand_in.name
        patch.redirect(node, tensor, stand_in.name)
    try:
        yield
    finally:
        tracker.layouts |= layouts
        for tensor in stand_ins:
            del writer.speller.names[tensor]


def _timed_operands(tracker: ChunkTracker, node: Node) -> list[_Timed]:
    """The operands that have steps. Steps that were multiplied by a Reshape may meet those of a finer period."""
    places = []
    for tensor in dict.fromkeys(operands_of(node).values()):
        layout = tracker.labelled(tensor)
        if layout:
            places += [(tensor, index) for index, axis in enumerate(layout.axes) if holds([axis], STEPS)]
    if len({tracker.layout(tensor).axes[index] for tensor, index in places}) > 1:
        for tensor, index in places:
            tracker.merge_into_steps(tensor, index)
    timed = []
    for tensor, index in places:
        label = steps_label(tracker.layout(tensor).axes[index])
        if label:
            timed.append(_Timed(tensor, index, replace(label, size=tracker.fixed(label))))
    return timed


def _latest(timed: list[_Timed]) -> Label:
    """The label that all the operands can be held back to."""
    lead = min(each.label.lead for each in timed)
    extra = min(each.label.lead + each.label.trail for each in timed)
    return replace(timed[0].label, lead=lead, trail=extra - lead)


def _require_no_late_divisor(tracker: ChunkTracker, node: Node, latest: Label) -> None:
    """Raises if the node would divide by integers from before the signal's start. A zero there stops the runtime."""
    if node.op not in DIVISIONS or not delay_of(latest):
        return
    divisor = node.input(1)
    if divisor.dtype and divisor.dtype not in FLOATS and tracker.has_steps(divisor):
        raise Obstacle("divides by integers after a look-ahead, and those may be zero before the signal starts", latest)


def _held_back(
    tracker: ChunkTracker, writer: FrameWriter, node: Node, timed: list[_Timed], latest: Label
) -> dict[Tensor, _StandIn]:
    """The operands that are earlier than the latest, delayed. Empty if they differ in more than their delay."""
    if not all(is_as_long(each.label, timed[0].label) for each in timed):
        return {}
    stand_ins = {}
    for tensor, axis, label in timed:
        if label != latest:
            name = writer.held_back(writer.frames_of(tensor, axis), latest, node)
            axes = tracker.layout(tensor).axes
            stand_ins[tensor] = _StandIn(name, (*axes[:axis], (latest,), *axes[axis + 1 :]))
    return stand_ins


def _counts(writer: FrameWriter, node: Node, timed: _Timed, label: Label) -> dict[Tensor, _StandIn]:
    """The constant operands that count the steps of a running sum, which an export with fixed sizes has folded."""
    stand_ins = {}
    if node.op in SCALINGS:
        for tensor in node.reads:
            axis = counted_axis(tensor) if tensor.size == label.size else None
            if axis is None or not has_running_sum(node.scope):
                continue
            if axis - len(tensor.dims) == timed.axis - len(timed.tensor.dims):
                axes = tuple((label,) if index == axis else () for index in range(len(tensor.dims)))
                stand_ins[tensor] = _StandIn(write_counts(writer.clock, tensor, label), axes)
    return stand_ins
