"""Follows the steps of a model's inputs through the whole graph, recurrent layers included."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from maskfuse.graph.axes import AxisLink
from maskfuse.graph.dims import Dim
from maskfuse.graph.labels import BATCH, STEPS, Axis, Label
from maskfuse.graph.operators import MOVES, NATIVE_OPS
from maskfuse.graph.protos import FLOATS, required_inputs
from maskfuse.graph.tracking import AxisLabels, Mixed, Obstacle, Tracker
from maskfuse.graph.view import Node, Scope, Tensor, upstream
from maskfuse.ir.recurrence import Output, Recurrence, Sequence
from maskfuse.match.sequences import Place, Sequences, in_turn, steps_place

# For each input that holds a sequence, its axis of time. The first input leads: sizes are read from it.
TimeAxes = Mapping[Tensor, int]


def axes_of(output: Output, steps: Axis, rows: Axis) -> tuple[Axis, ...]:
    """What each axis of a layer's output holds."""
    axes = [rows, ()]
    if output.part == "sequence":
        axes.insert(int(output.batch_major), steps)
    if output.stack_axis is not None:
        axes.insert(output.stack_axis, ())
    return tuple(axes)


class Timeline(Tracker):
    """Knows which step stands at each position. A node may mix the steps, as long as it leaves each in its place."""

    def __init__(
        self,
        scope: Scope,
        layers: Iterable[Recurrence],
        time_axes: Mapping[Tensor, int],
        mirrors: Collection[Node] = (),
        follows_batch: bool = False,
    ) -> None:
        """`mirrors` are ReverseSequence nodes that are taken to turn all the steps round."""
        super().__init__()
        self._mirrors = mirrors
        inputs = [scope.tensors[value.name] for value in required_inputs(scope.graph)]
        for tensor, labels in input_labels(inputs, time_axes, follows_batch).items():
            self.start(tensor, labels)
        for item in in_turn(scope, layers):
            if isinstance(item, Recurrence):
                self._follow_layer(item)
            elif not any(tensor in self.layouts for tensor in item.outputs):
                self.follow(item)

    def passed(self, label: Label, link: AxisLink) -> Label:
        moved = label.after(link)
        # A window that gives as many steps as it takes counts as standing at each of them.
        return replace(moved, lead=0, trail=0) if moved.lead < 0 and moved.lead + moved.trail == 0 else moved

    def meets_values(self, tensor: Tensor, label: Label) -> None:
        return

    def follow(self, node: Node) -> None:
        found = self.labelled(node.input(0)) if node in self._mirrors else None
        time = node.attributes.get("time_axis", 0)
        if not found or found.axis_of(STEPS) != time:
            return super().follow(node)
        turned = (self.passed(found.labels[0], AxisLink(time, mirrored=True)),)
        return self.record(node.outputs[0], replace(found, axes=(*found.axes[:time], turned, *found.axes[time + 1 :])))

    def steps_of(self, tensor: Tensor, axis: int) -> Label | None:
        """The steps along an axis, if it holds them and nothing else. Raises what stands in the way of the tensor."""
        layout = self.layout(tensor)
        return layout.labels[0] if layout.axis_of(STEPS) == axis else None

    def _follow_layer(self, layer: Recurrence) -> None:
        """Whatever its lengths and its states come from, a layer leaves each step in its place."""
        source = layer.input
        try:
            layout = self.layout(source.tensor)
            steps, rows = layout.axes[source.batch_major], layout.axes[not source.batch_major]
            if layout.labels and (any(layout.axes[2:]) or (steps and not runs_whole(self, layer))):
                raise Mixed(layout.labels[0])
        except Obstacle as obstacle:
            self.layouts |= dict.fromkeys((output.tensor for output in layer.outputs), obstacle.at(layer.node))
            return
        mixed_by = self.mixing_at(layer, layout)
        for output in layer.outputs:
            is_turned = output.reverse != source.reverse
            own = tuple(f.after(AxisLink(0, mirrored=True)) if is_turned and isinstance(f, Label) else f for f in steps)
            self.record(output.tensor, AxisLabels(axes_of(output, own, rows), mixed_by))

    def mixing_at(self, layer: Recurrence, layout: AxisLabels) -> Node | None:
        """What has mixed the padding into a layer's results. A layer without a mask does so itself."""
        return layout.mixed_by or (layer.node if layout.axes[layer.input.batch_major] and not layer.mask else None)


def runs_whole(tracker: Tracker, layer: Recurrence, sequence: Sequence | None = None) -> bool:
    """Whether a layer reads all the steps of its input, or of another sequence such as its mask."""
    sequence = sequence or layer.input
    own = tracker.layout(sequence.tensor).axes[sequence.batch_major]
    is_as_long = sequence.length == layer.steps or tracker.factors(layer.steps) == own
    starts = (sequence.length - 1, layer.steps - 1) if sequence.reverse else (0,)
    return len(own) <= 1 and is_as_long and sequence.first in starts


def input_labels(
    inputs: list[Tensor], time_axes: Mapping[Tensor, int], with_batch: bool
) -> dict[Tensor, dict[int, Label]]:
    """The batch is the first other axis of the first sequence, and in each input the first axis that may be as long."""
    labels = {tensor: {axis: STEPS} for tensor, axis in time_axes.items()}
    lead, time = next(iter(time_axes.items()))
    batch = (lead.shape or ())[time == 0]
    for tensor in (lead, *inputs) if with_batch else ():
        own, shape = labels.setdefault(tensor, {}), tensor.shape or ()
        fitting = [axis for axis, size in enumerate(shape[:2]) if axis not in own and is_like(size, batch)]
        # PyTorch has its states as [layers, batch, units].
        is_stacked = (
            len(fitting) == 2
            and len(shape) == 3
            and any(user.op in ("Slice", "Split", *NATIVE_OPS) for user in tensor.users)
        )
        named = [axis for axis in _axes_named_like(tensor, lead, 1 if time == 0 else 0) if axis not in own]
        if len(named) == 1 and BATCH not in own.values():
            own[named[0]] = BATCH
        elif fitting and BATCH not in own.values():
            own[fitting[is_stacked]] = BATCH
    return labels


def _axes_named_like(tensor: Tensor, other: Tensor, other_axis: int) -> list[int]:
    """The axes of an input that are declared with the same name as this axis of another input."""
    declared = {value.name: value.type.tensor_type.shape.dim for value in tensor.scope.graph.input}
    name = declared[other.name][other_axis].dim_param
    return [axis for axis, dim in enumerate(declared[tensor.name]) if name and dim.dim_param == name]


def time_readings(sequences: Sequences, layers: list[Recurrence]) -> list[TimeAxes]:
    """Each set of the inputs' axes that may be time, the likeliest first. The axes of one set are proved equal."""
    lengths = {layer.steps for layer in layers}
    given_states = [state.tensor for layer in layers for state in layer.given_states]
    states = set(upstream(given_states, lambda node: node.op in MOVES))
    along_layers = [sequences.inputs_along(steps_place(layer.input)) for layer in layers]
    stepped = {place for places in along_layers for place in places}
    # A layer may start from one step of its own input, which is a sequence all the same.
    states -= {place.tensor for place in stepped}

    def unlikelihood(place: Place) -> tuple[bool, ...]:
        tensor, axis = place
        size = (tensor.shape or ())[axis]
        is_features = tensor.dtype in FLOATS and axis == (tensor.rank or 0) - 1
        return place not in stepped, size not in lengths, axis == 0, isinstance(size, int), is_features, axis != 1

    places = [place for place in sequences.input_axes if (place.tensor.rank or 0) > 1 and place.tensor not in states]
    if along_layers and all(along_layers):
        # Every layer is accounted for, so only another axis of the same inputs is left to consider.
        leads = {places[0].tensor for places in along_layers}
        places = [place for place in places if place in stepped or place.tensor in leads]
    readings: list[TimeAxes] = []
    taken: set[Place] = set()
    for lead in sorted(places, key=unlikelihood):
        if lead in taken:
            continue
        reading = {lead.tensor: lead.axis}
        for place in sequences.inputs_along(lead):
            reading.setdefault(place.tensor, place.axis)
            taken.add(place)
        readings.append(reading)
    return readings


def is_like(size: Dim, other: Dim) -> bool:
    return size == other or not (isinstance(size, int) or isinstance(other, int))
