"""Follows the steps of a model's inputs through the whole graph, recurrent layers included."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from maskfuse.graph.axes import AxisLink
from maskfuse.graph.dims import Dim
from maskfuse.graph.labels import BATCH, STEPS, Axis, Label
from maskfuse.graph.operators import MOVES, NATIVE_OPS, SLICES
from maskfuse.graph.protos import FLOATS, required_inputs
from maskfuse.graph.tracking import AxisLabels, Mixed, Obstacle, Tracker
from maskfuse.graph.view import Node, Scope, Tensor, upstream
from maskfuse.ir.recurrence import Output, Recurrence, Sequence
from maskfuse.match.sequences import Place, Sequences, in_turn, steps_place

# For each input that holds a sequence, its axis of time. The first input leads: sizes are read from it.
TimeAxes = Mapping[Tensor, int]


def axes_of(output: Output, steps: Axis, rows: Axis) -> tuple[Axis, ...]:
    """What each axis of a layer's output holds, given what the axes of the layer's steps and rows hold."""
    axes = [rows, ()]
    if output.part == "sequence":
        axes.insert(1 if output.batch_major else 0, steps)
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
        """A label after a node. A window that gives as many steps as it takes counts as standing at each of them."""
        moved = label.after(link)
        if moved.lead < 0 and moved.lead + moved.trail == 0:
            return replace(moved, lead=0, trail=0)
        return moved

    def meets_values(self, tensor: Tensor, label: Label) -> None:
        """Allows values that differ from step to step, since they leave each step in its place."""

    def follow(self, node: Node) -> None:
        """Labels a node's outputs. One of the `mirrors` that works along the steps reverses them."""
        found = self.labelled(node.input(0)) if node in self._mirrors else None
        time_axis = node.attributes.get("time_axis", 0)
        if not found or found.axis_of(STEPS) != time_axis:
            super().follow(node)
            return
        axes = list(found.axes)
        axes[time_axis] = (self.passed(found.labels[0], AxisLink(time_axis, mirrored=True)),)
        self.record(node.outputs[0], replace(found, axes=tuple(axes)))

    def steps_of(self, tensor: Tensor, axis: int) -> Label | None:
        """The steps along an axis, if it holds them and nothing else. Raises what stands in the way of the tensor."""
        layout = self.layout(tensor)
        return layout.labels[0] if layout.axis_of(STEPS) == axis else None

    def _follow_layer(self, layer: Recurrence) -> None:
        """Labels a layer's outputs. Whatever its lengths and states come from, it leaves each step in its place."""
        try:
            layout = self._input_layout(layer)
        except Obstacle as obstacle:
            located = obstacle.at(layer.node)
            for output in layer.outputs:
                self.layouts[output.tensor] = located
            return
        source = layer.input
        rows = layout.axes[source.batch_axis]
        mixed_by = self.mixing_at(layer, layout)
        for output in layer.outputs:
            steps = layout.axes[source.steps_axis]
            if output.reverse != source.reverse:
                steps = _mirrored(steps)
            self.record(output.tensor, AxisLabels(axes_of(output, steps, rows), mixed_by))

    def _input_layout(self, layer: Recurrence) -> AxisLabels:
        """The labels of a layer's input. Raises if the layer has some among its features, or skips labelled steps."""
        layout = self.layout(layer.input.tensor)
        if not layout.labels:
            return layout
        steps = layout.axes[layer.input.steps_axis]
        if any(layout.axes[2:]) or (steps and not runs_whole(self, layer)):
            raise Mixed(layout.labels[0])
        return layout

    def mixing_at(self, layer: Recurrence, layout: AxisLabels) -> Node | None:
        """The node that has mixed the padding into a layer's results. A layer without a mask does so itself."""
        if layout.mixed_by:
            return layout.mixed_by
        if layout.axes[layer.input.steps_axis] and not layer.mask:
            return layer.node
        return None


def _mirrored(axis: Axis) -> Axis:
    """What an axis holds after it is reversed."""
    reversal = AxisLink(0, mirrored=True)
    return tuple(factor.after(reversal) if isinstance(factor, Label) else factor for factor in axis)


def runs_whole(tracker: Tracker, layer: Recurrence, sequence: Sequence | None = None) -> bool:
    """Whether a layer reads all the steps of its input, or of another sequence such as its mask."""
    sequence = sequence or layer.input
    steps = tracker.layout(sequence.tensor).axes[sequence.steps_axis]
    is_as_long = sequence.length == layer.steps or tracker.factors(layer.steps) == steps
    starts = (sequence.length - 1, layer.steps - 1) if sequence.reverse else (0,)
    return len(steps) <= 1 and is_as_long and sequence.first in starts


def input_labels(
    inputs: list[Tensor], time_axes: Mapping[Tensor, int], with_batch: bool
) -> dict[Tensor, dict[int, Label]]:
    """Labels the inputs' axes of time and, if asked, of the batch. The batch is the leading input's first other one."""
    labels = {tensor: {axis: STEPS} for tensor, axis in time_axes.items()}
    if not with_batch:
        return labels
    lead, lead_time_axis = next(iter(time_axes.items()))
    batch = Place(lead, 1 if lead_time_axis == 0 else 0)
    for tensor in dict.fromkeys((lead, *inputs)):
        by_axis = labels.setdefault(tensor, {})
        batch_axis = _batch_axis_of(tensor, time_axes.get(tensor), batch)
        if batch_axis is not None:
            by_axis[batch_axis] = BATCH
    return labels


def _batch_axis_of(tensor: Tensor, time_axis: int | None, batch: Place) -> int | None:
    """An input's axis of the batch: the only one with the batch's name, or else the first that may be as long."""
    named = [axis for axis in _axes_named_like(tensor, batch) if axis != time_axis]
    if len(named) == 1:
        return named[0]
    rows = batch.tensor.dim(batch.axis)
    fitting = [axis for axis, size in enumerate(tensor.dims[:2]) if axis != time_axis and is_like(size, rows)]
    if len(fitting) == 2 and _may_be_stacked_states(tensor):
        return 1
    return fitting[0] if fitting else None


def _may_be_stacked_states(tensor: Tensor) -> bool:
    """Whether an input is used as PyTorch uses its states, which are [layers, batch, units]."""
    return tensor.rank == 3 and any(user.op in SLICES or user.op in NATIVE_OPS for user in tensor.users)


def _axes_named_like(tensor: Tensor, other: Place) -> list[int]:
    """The axes of an input that are declared with the same name as an axis of another input."""
    name = declared_names(other.tensor)[other.axis]
    if not name:
        return []
    return [axis for axis, own_name in enumerate(declared_names(tensor)) if own_name == name]


def declared_names(model_input: Tensor) -> list[str]:
    """The name that the graph declares for each axis of an input. It is empty for an axis without one."""
    declarations = {value.name: value for value in model_input.scope.graph.input}
    return [dim.dim_param for dim in declarations[model_input.name].type.tensor_type.shape.dim]


def time_readings(sequences: Sequences, layers: list[Recurrence]) -> list[TimeAxes]:
    """Each set of the inputs' axes that may be time, the likeliest first. The axes of one set are proved equal."""
    readings: list[TimeAxes] = []
    taken: set[Place] = set()
    for lead in _candidates_for_time(sequences, layers):
        if lead in taken:
            continue
        reading = {lead.tensor: lead.axis}
        for place in sequences.inputs_along(lead):
            reading.setdefault(place.tensor, place.axis)
            taken.add(place)
        readings.append(reading)
    return readings


def _candidates_for_time(sequences: Sequences, layers: list[Recurrence]) -> list[Place]:
    """The axes of the model's inputs that may be time, the likeliest first."""
    # For each layer, the axes of inputs that it is proved to step along.
    along_layers = [sequences.inputs_along(steps_place(layer.input)) for layer in layers]
    stepped = {place for places in along_layers for place in places}
    # A layer may start from one step of its own input, which is a sequence all the same.
    states = _sources_of_states(layers) - {place.tensor for place in stepped}
    places = [place for place in sequences.input_axes if len(place.tensor.dims) > 1 and place.tensor not in states]
    if along_layers and all(along_layers):
        # Every layer is accounted for, so only another axis of the same inputs is left to consider.
        leads = {along[0].tensor for along in along_layers}
        places = [place for place in places if place in stepped or place.tensor in leads]
    step_counts = {layer.steps for layer in layers}
    return sorted(places, key=lambda place: _doubts(place, stepped, step_counts))


def _sources_of_states(layers: list[Recurrence]) -> set[Tensor]:
    """The layers' initial states, and the tensors that those are moved or cut out of."""
    states = [state.tensor for layer in layers for state in layer.given_states]
    return set(upstream(states, lambda node: node.op in MOVES))


def _doubts(place: Place, stepped: set[Place], step_counts: set[Dim]) -> tuple[bool, ...]:
    """What speaks against an axis being time, from the weightiest reason to the lightest. It is a sort key."""
    tensor, axis = place
    size = tensor.dim(axis)
    is_features = tensor.dtype in FLOATS and axis == len(tensor.dims) - 1
    is_fixed = isinstance(size, int)
    return place not in stepped, size not in step_counts, axis == 0, is_fixed, is_features, axis != 1


def is_like(size: Dim, other: Dim) -> bool:
    """Whether two sizes may be one axis: they are equal, or both are dynamic."""
    both_dynamic = not isinstance(size, int) and not isinstance(other, int)
    return size == other or both_dynamic
