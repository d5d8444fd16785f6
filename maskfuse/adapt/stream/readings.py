"""Streams a model along the axis of time that the user names, or along the only one that the graph leaves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from maskfuse.adapt.stream.chunked import Stream, is_one_frame, stream_along
from maskfuse.adapt.stream.tracking import LooksAhead, NotAlongTime
from maskfuse.adapt.time import ask_for_the_axis, axes_with, named_places, only_reading
from maskfuse.errors import MaskfuseError
from maskfuse.graph.protos import QUANTISED_LSTM
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence, layer_name
from maskfuse.match.sequences import Place, Sequences, rows_place, steps_place
from maskfuse.match.timeline import TimeAxes, time_readings
from maskfuse.prepare.findings import Findings


class _Blocked(NamedTuple):
    time_axes: TimeAxes
    obstacle: Obstacle
    # Whether a recurrent layer runs along these axes, as far as the graph shows.
    has_layers: bool


def stream(findings: Findings, time_axis: Mapping[str, int]) -> Stream:
    model = findings.model
    if any(node.is_ours for node in model.scope.all_nodes()):
        raise MaskfuseError("cannot stream a model that maskfuse has fused; convert the original one with --stream")
    layers = findings.layers_in(model.scope)
    sequences = Sequences(model.scope, layers)
    named = named_places(model, time_axis)
    refusals = _refusals(findings)
    streams: list[Stream] = []
    blocked: list[_Blocked] = []
    candidates = [axes_with(named, sequences)] if named else time_readings(sequences, layers)
    for time_axes in candidates:
        # Readings of one frame all keep the source's sizes, so they give one and the same model.
        if is_one_frame(time_axes) and any(is_one_frame(made.reading.time_axes) for made in streams):
            continue
        try:
            streams.append(stream_along(model, layers, time_axes, refusals))
        except Obstacle as obstacle:
            cause = _misplaced_batch(time_axes, layers, sequences) or obstacle
            blocked.append(_Blocked(time_axes, cause, _has_layers(time_axes, layers, sequences)))
    if not streams:
        raise _why_not(blocked, findings, layers)
    readings = [made.reading for made in streams]
    chosen = readings[0] if named else only_reading(readings, sequences)
    if chosen is None:
        rivals = [each.time_axes for each in blocked if each.has_layers]
        raise ask_for_the_axis("stream the model", [*(reading.time_axes for reading in readings), *rivals])
    return streams[readings.index(chosen)]


def _refusals(findings: Findings) -> dict[Node, str]:
    """Why a node that is a recurrent layer cannot be streamed."""
    refusals = {
        kept.node: f"layer {kept.name!r} cannot be rewritten: {kept.refusal.reason}"
        for kept in (*findings.kept, *findings.refused_natives)
        if not kept.recurrence and kept.refusal.code != "not-recurrent"
    }
    for node in findings.model.scope.nodes:
        if node.op == QUANTISED_LSTM:
            name = layer_name(node, NATIVE_FORM)
            refusals[node] = f"layer {name!r} is quantised; stream the model before that is done"
    return refusals


def _has_layers(time_axes: TimeAxes, layers: list[Recurrence], sequences: Sequences) -> bool:
    tensor, axis = next(iter(time_axes.items()))
    for layer in layers:
        places = sequences.inputs_along(steps_place(layer.input))
        if Place(tensor, axis) in places or (not places and (tensor.shape or ())[axis] == layer.steps):
            return True
    return False


def _misplaced_batch(time_axes: TimeAxes, layers: list[Recurrence], sequences: Sequences) -> Obstacle | None:
    """States get their rows from the input's first axis beside time, so a dynamic batch must lie there."""
    tensor, time = next(iter(time_axes.items()))
    expected = 1 if time == 0 else 0
    for layer in layers:
        if Place(tensor, time) not in sequences.inputs_along(steps_place(layer.input)):
            continue
        axes = [place.axis for place in sequences.inputs_along(rows_place(layer.input)) if place.tensor is tensor]
        if axes and expected not in axes and not isinstance((tensor.shape or ())[axes[0]], int):
            return Obstacle(
                f"input {tensor.name!r} has a dynamic batch on axis {axes[0]}; "
                f"export the model with the batch on axis {expected}, or with a fixed batch"
            )
    return None


def _vagueness(blocked: _Blocked) -> tuple[bool, ...]:
    obstacle = blocked.obstacle
    return not blocked.has_layers, isinstance(obstacle, NotAlongTime), not isinstance(obstacle, LooksAhead)


def _why_not(blocked: list[_Blocked], findings: Findings, layers: list[Recurrence]) -> MaskfuseError:
    """What stops an axis that the layers run along is the cause. The other readings would only mislead."""
    if not blocked:
        return MaskfuseError("cannot stream the model: no input has an axis of time")
    telling = min(blocked, key=_vagueness)
    advice = ""
    if findings.model.states:
        advice = ". If --stream made this model, convert the original one again"
    elif layers and all(layer.steps == 1 for layer in layers):
        advice = ". An export of one step may hide which axis is time, so try one of more steps"
    return MaskfuseError(f"cannot stream the model: {telling.obstacle}{advice}")
