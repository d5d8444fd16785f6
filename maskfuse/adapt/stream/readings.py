"""Streams a model along the axis of time that the user names, or along the only one that the graph leaves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from maskfuse.adapt.stream.chunked import Stream, is_one_frame, stream_along
from maskfuse.adapt.stream.obstacles import in_words
from maskfuse.adapt.stream.one_step import is_one_step, stream_one_step
from maskfuse.adapt.stream.tracking import NotAlongTime
from maskfuse.adapt.time import Reading, ask_for_the_axis, axes_with, named_places, only_reading
from maskfuse.errors import MaskfuseError
from maskfuse.graph.operators import operator_of
from maskfuse.graph.protos import QUANTISED_LSTM
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence, layer_name
from maskfuse.match.sequences import Place, Sequences, rows_place, steps_place
from maskfuse.match.timeline import TimeAxes, time_readings
from maskfuse.prepare.findings import Findings


class _Blocked(NamedTuple):
    """A choice of the axes of time along which the model could not be streamed, and why."""

    time_axes: TimeAxes
    obstacle: Obstacle
    # Whether a recurrent layer runs along these axes, as far as the graph shows.
    has_layers: bool


def stream(findings: Findings, time_axis: Mapping[str, int]) -> Stream:
    """Makes the model run in chunks. Raises if it cannot, or if the user must say which axis is time."""
    model = findings.model
    if any(node.is_ours for node in model.scope.all_nodes()):
        raise MaskfuseError("cannot stream a model that maskfuse has fused; convert the original one instead")
    layers = findings.layers_in(model.scope)
    sequences = Sequences(model.scope, layers)
    named = named_places(model, time_axis)
    candidates = [axes_with(named, sequences)] if named else time_readings(sequences, layers)
    streams, blocked = _try_each(candidates, findings, layers, sequences)
    if not streams and not named and is_one_step(model, layers, sequences):
        try:
            return stream_one_step(model, layers, _refusals(findings))
        except Obstacle as obstacle:
            raise MaskfuseError(f"cannot stream the model: {obstacle}") from None
    if not streams:
        raise _why_not(blocked, findings, layers)
    by_reading = {made.reading: made for made in streams if made.reading}
    chosen = next(iter(by_reading)) if named else _only_stream(by_reading, layers, sequences)
    if chosen is None:
        choices = [reading.time_axes for reading in by_reading]
        choices += [each.time_axes for each in blocked if each.has_layers]
        raise ask_for_the_axis("stream the model", choices)
    return by_reading[chosen]


def _only_stream(streams: Mapping[Reading, Stream], layers: list[Recurrence], sequences: Sequences) -> Reading | None:
    """The one reading that the graph leaves, if there is just one.

    A convolution along frequency looks ahead just as one along time may. So padding in front alone is a sign of time,
    as are a recurrent layer and a dynamic size. Without any of these, the windows must have just one axis.
    """
    causal = only_reading([reading for reading, made in streams.items() if made.is_causal], sequences)
    if causal and not any(other.outweighs(causal) for other in streams):
        return causal
    chosen = only_reading(list(streams), sequences)
    if chosen is None or streams[chosen].is_causal or chosen.is_dynamic:
        return chosen
    has_layer_along_it = len(chosen.crossing) + len(chosen.apart) < len(layers)
    return chosen if has_layer_along_it or not _has_windows_over_planes(chosen) else None


def _has_windows_over_planes(reading: Reading) -> bool:
    """Whether a convolution or a pooling has several axes to slide along, any of which may be time."""
    scope = next(iter(reading.time_axes)).scope
    windows = (node for node in scope.live_nodes() if operator_of(node.op).rule == "window")
    return any(sum(size != 1 for size in node.input(0).dims[2:]) > 1 for node in windows)


def _try_each(
    candidates: Iterable[TimeAxes], findings: Findings, layers: list[Recurrence], sequences: Sequences
) -> tuple[list[Stream], list[_Blocked]]:
    """Streams the model along each choice of the axes of time. Returns the streams, and the choices that failed."""
    refusals = _refusals(findings)
    streams: list[Stream] = []
    blocked: list[_Blocked] = []
    has_one_frame = False
    for time_axes in candidates:
        # All choices with a single frame keep the source's sizes, so they give one and the same model.
        if is_one_frame(time_axes) and has_one_frame:
            continue
        try:
            streams.append(stream_along(findings.model, layers, time_axes, refusals))
            has_one_frame = has_one_frame or is_one_frame(time_axes)
        except Obstacle as obstacle:
            cause = _misplaced_batch(time_axes, layers, sequences) or obstacle
            blocked.append(_Blocked(time_axes, cause, _has_layers(time_axes, layers, sequences)))
    return streams, blocked


def _refusals(findings: Findings) -> dict[Node, str]:
    """For each node that is a recurrent layer and cannot be rewritten, the reason."""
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
    """Whether some layer runs along this axis of time. Where the graph does not show it, equal sizes count."""
    tensor, axis = next(iter(time_axes.items()))
    for layer in layers:
        places = sequences.inputs_along(steps_place(layer.input))
        if Place(tensor, axis) in places or (not places and tensor.dims[axis] == layer.steps):
            return True
    return False


def _misplaced_batch(time_axes: TimeAxes, layers: list[Recurrence], sequences: Sequences) -> Obstacle | None:
    """The obstacle, if a dynamic batch is not on the first axis beside time, where states get their rows from."""
    tensor, time = next(iter(time_axes.items()))
    expected = 1 if time == 0 else 0
    for layer in layers:
        if Place(tensor, time) not in sequences.inputs_along(steps_place(layer.input)):
            continue
        axes = [place.axis for place in sequences.inputs_along(rows_place(layer.input)) if place.tensor is tensor]
        if axes and expected not in axes and not isinstance(tensor.dims[axes[0]], int):
            return Obstacle(
                f"input {tensor.name!r} has a dynamic batch on axis {axes[0]}; "
                f"export the model with the batch on axis {expected}, or with a fixed batch"
            )
    return None


def _vagueness(blocked: _Blocked) -> tuple[bool, ...]:
    """A sort key that puts the most useful failure first.

    Best is an axis that layers run along, then any obstacle but a wrong axis.
    """
    is_wrong_axis = isinstance(blocked.obstacle, NotAlongTime)
    return not blocked.has_layers, is_wrong_axis


def _why_not(blocked: list[_Blocked], findings: Findings, layers: list[Recurrence]) -> MaskfuseError:
    """The error for a model that streams along no axis. It lists all that stops the likeliest one, with advice."""
    if not blocked:
        return MaskfuseError("cannot stream the model: no input has an axis of time")
    most_useful = min(blocked, key=_vagueness)
    advice = ""
    if findings.model.states:
        advice = ". If --stream made this model, convert the original one again"
    elif layers and all(layer.steps == 1 for layer in layers):
        advice = ". An export of one step may hide which axis is time, so try one of more steps"
    reasons = in_words(findings.model, layers, most_useful.time_axes, _refusals(findings), most_useful.obstacle)
    return MaskfuseError(f"cannot stream the model: {reasons}{advice}")
