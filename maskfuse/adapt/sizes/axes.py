"""Decides which axes of a model's inputs are the batch and which are steps. Axes share a label only by proof."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from maskfuse.graph.labels import BATCH, STEPS, Label
from maskfuse.graph.model import Model
from maskfuse.graph.protos import declared_shape, required_inputs
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.sequences import Place, Sequences, rows_place
from maskfuse.match.timeline import TimeAxes

# For each input, by its name, the label on each of its axes that has one.
InputAxes = Mapping[str, Mapping[int, Label]]


def input_axes(sequences: Sequences, layers: list[Recurrence], readings: Sequence[TimeAxes]) -> InputAxes:
    """A label for each of the sequences in `readings`, and one for their batch."""
    labels: dict[str, dict[int, Label]] = {}
    for number, reading in enumerate(readings, 1):
        label = STEPS if number == 1 else Label(f"{STEPS.name}_{number}")
        for tensor, axis in reading.items():
            labels.setdefault(tensor.name, {}).setdefault(axis, label)
    batch = _batch_of(sequences, layers, readings[0])
    for tensor, axis in (batch, *sequences.inputs_along(batch)):
        by_axis = labels.setdefault(tensor.name, {})
        if BATCH not in by_axis.values():
            by_axis.setdefault(axis, BATCH)
    return labels


def _batch_of(sequences: Sequences, layers: list[Recurrence], reading: TimeAxes) -> Place:
    """The axis of the leading input that a layer has its rows from, or else the first one beside time."""
    lead, time_axis = next(iter(reading.items()))
    for layer in layers:
        for place in sequences.inputs_along(rows_place(layer.input)):
            if place.tensor is lead and place.axis != time_axis:
                return place
    return Place(lead, 1 if time_axis == 0 else 0)


def labels_of(axes: InputAxes) -> list[Label]:
    return list(dict.fromkeys(label for by_axis in axes.values() for label in by_axis.values()))


def only(axes: InputAxes, labels: Iterable[Label]) -> InputAxes:
    """The axes that have one of these labels."""
    wanted = set(labels)
    kept = {}
    for name, by_axis in axes.items():
        kept[name] = {axis: label for axis, label in by_axis.items() if label in wanted}
    return kept


def places_of(axes: InputAxes, label: Label) -> list[tuple[str, int]]:
    """The name of each input that has the label, and the axis."""
    return [(name, axis) for name, by_axis in axes.items() for axis, each in by_axis.items() if each == label]


def fixed_size(model: Model, axes: InputAxes, label: Label) -> int | None:
    """The size that some input of the model declares for the label. None if all leave it dynamic."""
    for name, axis in places_of(axes, label):
        sizes = declared_shape(model.inputs[name])
        if sizes and sizes[axis]:
            return sizes[axis]
    return None


def unproved_axes(model: Model, axes: InputAxes, label: Label) -> list[tuple[str, int]]:
    """For each input without the label: its name, and its first unlabelled axis that has the label's fixed size."""
    size = fixed_size(model, axes, label)
    found = []
    for value in required_inputs(model.graph):
        labels = axes.get(value.name, {})
        sizes = declared_shape(value) or ()
        alike = [axis for axis, each in enumerate(sizes) if each == size and axis not in labels]
        if size and alike and label not in labels.values():
            found.append((value.name, alike[0]))
    return found


def axis_names(model: Model, axes: InputAxes) -> dict[Label, str]:
    """What to call each label: as the model calls one of its axes, or else by a name that no other axis has."""
    values = [*model.graph.input, *model.graph.output]
    taken = {dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim}
    names = {}
    for label in labels_of(axes):
        dims = [model.inputs[name].type.tensor_type.shape.dim[axis] for name, axis in places_of(axes, label)]
        new_name = label.name
        while new_name in taken:
            new_name += "_"
        names[label] = next((dim.dim_param for dim in dims if dim.dim_param), new_name)
    return names
