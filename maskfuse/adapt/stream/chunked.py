"""Writes the streamed model, node by node.

A node that cannot run in chunks is only an obstacle if an output needs it, since exports are full of shape arithmetic
that the new graph has no use for.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto

from maskfuse.adapt.padding.hidden_counts import HiddenCounts
from maskfuse.adapt.padding.hidden_places import require_plain_places
from maskfuse.adapt.stream.clock import ChunkSpeller
from maskfuse.adapt.stream.crossings import padded_unit_axes, pads_by_length
from maskfuse.adapt.stream.fixed_steps import CountedSteps, require_same_in_a_longer_run
from maskfuse.adapt.stream.frames import FrameWriter
from maskfuse.adapt.stream.hops import Pace, name_of_axis, pace_of, refusing_other_lengths, without_unread_states
from maskfuse.adapt.stream.layers import LayerWriter
from maskfuse.adapt.stream.operands import in_step
from maskfuse.adapt.stream.sorting import skips_sorting
from maskfuse.adapt.stream.states import StateStore
from maskfuse.adapt.stream.sums import has_running_sum, label_of_range, write_range
from maskfuse.adapt.stream.timing import axis_of_steps
from maskfuse.adapt.stream.tracking import ChunkTracker, NotAlongTime, require_last_step, require_no_padding_in_front
from maskfuse.adapt.stream.windows import write_crossing
from maskfuse.adapt.time import Reading
from maskfuse.graph.axes import operands_of
from maskfuse.graph.counting import is_range_from_zero
from maskfuse.graph.labels import BATCH, STEPS, Axis, Label, holds, labels_in
from maskfuse.graph.layout import cut_of
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.operators import POSITION_CARRIERS, STEP_PICKERS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import copy_without, names_read
from maskfuse.graph.tracking import AxisLabels, Obstacle, Untraceable
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.sequences import Sequences, in_turn
from maskfuse.match.timeline import TimeAxes, input_labels
from maskfuse.parity.feeding import Chunking
from maskfuse.parity.inputs.usage import batch_axis_beside

# For each test of `position < lengths` or its opposite, the side that the position is on.
_LENGTH_TESTS = {"Less": 0, "GreaterOrEqual": 0, "Greater": 1, "LessOrEqual": 1}


@dataclass(frozen=True)
class Stream:
    """A model that runs in chunks, how to feed it, and which axes were taken for time."""

    model: Model
    chunking: Chunking
    layers: list[Recurrence]
    warnings: list[str]
    # None for a model of one step, which has no axis of time.
    reading: Reading | None
    # As in `Pace`.
    is_causal: bool = True


def stream_along(model: Model, layers: list[Recurrence], time_axes: TimeAxes, refusals: Mapping[Node, str]) -> Stream:
    """Streams the model along the given axes of time, with a dynamic batch if the graph allows that.

    `refusals` has the reason for each layer that cannot be rewritten. Raises the most useful Obstacle.
    """
    if is_one_frame(time_axes):
        return Attempt(model, layers, time_axes, frees_batch=False).run(refusals)
    with_free_batch = Attempt(model, layers, time_axes, frees_batch=True)
    try:
        return with_free_batch.run(refusals)
    except Obstacle as obstacle:
        # Sorting by length can only be left out by following the batch, so a second attempt is of no use.
        if with_free_batch.tracker.sorted_by:
            raise
        first_obstacle = obstacle
    try:
        return Attempt(model, layers, time_axes, frees_batch=False).run(refusals)
    except Untraceable:
        # The second attempt has failed only for want of the batch's size, so the first obstacle says more.
        raise first_obstacle from None


def is_one_frame(time_axes: Mapping[Tensor, int]) -> bool:
    """Whether the first input has a single step, and another axis of size 1 too.

    Exporters drop the Transposes between such axes, so the graph cannot show which of them is time.
    """
    first_input, time_axis = next(iter(time_axes.items()))
    return first_input.dims[time_axis] == 1 and first_input.dims.count(1) > 1


def next_values(source: Model, states: list[ValueInfoProto]) -> list[ValueInfoProto]:
    """The outputs that give the states' next values, as far as the source does not have them."""
    outputs = [ValueInfoProto(name=state.name + STATE_SUFFIX, type=state.type) for state in states]
    return [output for output in outputs if output.name not in source.outputs]


def _is_compared(positions: Tensor) -> bool:
    """Whether the numbers of the steps go into a test such as `position < lengths`."""
    carried = (user.outputs[0] for user in positions.users if user.op in POSITION_CARRIERS)
    return any(user.op in _LENGTH_TESTS for user in positions.users) or any(map(_is_compared, carried))


class Attempt:
    """One try at writing the streamed model. With `frees_batch`, the batch becomes dynamic as well as the steps."""

    def __init__(self, model: Model, layers: list[Recurrence], time_axes: TimeAxes, frees_batch: bool) -> None:
        self.model = model
        self.scope = model.scope
        self.layers = layers
        self.time_axes = time_axes
        self.tracker = ChunkTracker()
        self.patch = Patch(model.scope)
        inputs = [self.scope.tensors[name] for name in model.inputs]
        for tensor, labels in input_labels(inputs, time_axes, frees_batch).items():
            self.tracker.start(tensor, labels)
        first_input, time_axis = next(iter(time_axes.items()))
        batch_axis = batch_axis_beside(time_axis)
        self.builder = self.patch.builder
        sizes = {
            STEPS.name: self.builder.axis_size(first_input, time_axis),
            BATCH.name: self.builder.axis_size(first_input, batch_axis),
        }
        self.speller = ChunkSpeller(self.tracker, self.builder, sizes)
        self.store = StateStore(self.patch, BATCH if frees_batch else first_input.dims[batch_axis])
        self.frames = FrameWriter(self.speller, self.store)
        self.writer = LayerWriter(self.tracker, self.frames, self.patch, layers)
        self._layer_states: set[str] = set()
        self._counted_steps = CountedSteps(self.tracker)
        self._hidden_counts = HiddenCounts(self._counted_steps, Sequences(model.scope, layers))

    def run(self, refusals: Mapping[Node, str]) -> Stream:
        self.write_all(refusals)
        return self._finish()

    def write_all(self, refusals: Mapping[Node, str]) -> None:
        """Writes every layer and node in turn. An obstacle is stored for the results, and raised when one is needed."""
        layouts = self.tracker.layouts
        inside_layers: set[Tensor] = set()
        for layer in self.layers:
            inside_layers.update(layer.interior)
        for item in in_turn(self.scope, self.layers):
            results = [output.tensor for output in item.outputs] if isinstance(item, Recurrence) else item.outputs
            try:
                if isinstance(item, Recurrence):
                    self._write_layer(item)
                elif item in refusals:
                    raise Obstacle(refusals[item]).at(item, " ")
                elif any(tensor in layouts or tensor in inside_layers for tensor in results):
                    self._leave_out(item)
                else:
                    self._write_node(item)
            except Obstacle as obstacle:
                self.stop_at(item, results, obstacle)

    def stop_at(self, item: Node | Recurrence, results: list[Tensor], obstacle: Obstacle) -> None:
        """Stores the obstacle that keeps a node or a layer from being written."""
        self.tracker.layouts |= dict.fromkeys(results, obstacle)

    def _leave_out(self, node: Node) -> None:
        """Drops a node of a layer that is written anew. Its sizes stay available, and any other use is an obstacle."""
        self._write_sizes(node)
        for tensor in node.outputs:
            if tensor not in self.tracker.layouts and not self.tracker.is_sizes(tensor):
                obstacle = Obstacle(f"{tensor.name!r}, an inner value of a layer, is used")
                self.tracker.layouts[tensor] = obstacle.at(node, " ")

    def _write_layer(self, layer: Recurrence) -> None:
        """Writes a layer. An obstacle gets the layer's name."""
        earlier_states = len(self.store.declared)
        try:
            self.writer.write(layer)
            self._hidden_counts.require_none_in_cell(layer)
            self._hidden_counts.note_results(layer.operands, [output.tensor for output in layer.outputs])
            self._layer_states.update(state.name for state in self.store.declared[earlier_states:])
        except Obstacle as obstacle:
            raise obstacle.at(layer.node, f"layer {layer.name!r}") from None

    def _write_node(self, node: Node) -> None:
        """Writes a node outside the layers, whether it computes sizes or values. An obstacle gets the node's name."""
        tracker = self.tracker
        try:
            if all(map(tracker.is_sizes, node.outputs)):
                self._write_sizes(node)
            elif not skips_sorting(tracker, self.patch, node):
                self._write_values(node)
        except NotKnown as error:
            raise Untraceable(f"cannot be followed: {error}").at(node) from None
        except Obstacle as obstacle:
            raise obstacle.at(node) from None

    def _write_values(self, node: Node) -> None:
        """Writes a node that computes values, and follows the steps and the batch into its results."""
        tracker = self.tracker
        order = tracker.row_order(operands_of(node).values())
        counted = label_of_range(tracker, node)
        if self._takes_last_step(node):
            self._write_last_step(node)
        elif counted and has_running_sum(self.scope) and not _is_compared(node.outputs[0]):
            self.patch.define(node.outputs[0], write_range(self.frames.clock, node, counted))
            tracker.record(node.outputs[0], AxisLabels(((counted,),)))
        elif self._numbers_the_steps(node):
            self._write_step_numbers(node)
        else:
            self._follow_positions(node)
            with in_step(tracker, self.frames, self.patch, node):
                tracker.follow(node)
                tracker.require_no_obstacle(node.outputs[0])
                self._respell(node)
        tracker.require_chunkable(node)
        self._hidden_counts.note_results(node.reads, node.outputs)
        self._hidden_counts.require_none_in_arithmetic(node)
        require_plain_places(self._counted_steps, node)
        if order:
            tracker.sorted_by |= dict.fromkeys(node.outputs, order)

    def _write_sizes(self, node: Node) -> None:
        """Computes the node's sizes from the model's inputs, so that they keep no tensor of the old layers alive."""
        if all(read.is_constant for read in node.reads):
            return
        for tensor in filter(self.tracker.is_sizes, node.outputs):
            if tensor.symbolic:
                self.patch.define(tensor, self.speller.name_of(tensor))
            elif tensor.value is not None:
                self.patch.define(tensor, np.asarray(tensor.value))

    def _respell(self, node: Node) -> None:
        """Writes a node for any number of steps. One that pads or windows the steps gets a state for its past."""
        if self.tracker.fixed(STEPS) == 1 and self.tracker.labelled(node.outputs[0]):
            self._require_no_other_frames(node)
        crossing = self.tracker.crossings.get(node)
        if crossing:
            require_same_in_a_longer_run(self.tracker, crossing)
            self.patch.define(node.outputs[0], write_crossing(self.frames, crossing))
            return
        # There are no new results if the node can stay as it is.
        results = self.speller.respelled(node) or []
        for tensor, name in zip(node.outputs, results, strict=False):
            self.patch.define(tensor, name)

    def _require_no_other_frames(self, node: Node) -> None:
        """For a source of one step: raises if the node pads another axis of size 1 in front, as that may be time."""
        for data, axis in padded_unit_axes(node):
            layout = self.tracker.labelled(data)
            if layout and not holds([layout.axes[axis]], STEPS):
                raise Obstacle("pads an axis of size 1, which may be time as well; export the model with more steps")

    def _takes_last_step(self, node: Node) -> bool:
        """Whether the node picks the last step of a sequence, or squeezes the only step away."""
        if node.op not in STEP_PICKERS:
            return False
        data = node.input(0)
        layout = self.tracker.labelled(data)
        steps_axis = axis_of_steps(layout.axes) if layout else None
        if not layout or steps_axis is None or data in self.tracker.positions:
            return False
        if node.op == "Squeeze":
            squeezed = node.integers("axes", 1) or []
            return [axis % len(layout.axes) for axis in squeezed] == [steps_axis]
        steps = layout.axes[steps_axis]
        cut = cut_of(node.outputs[0])
        steps_up_to_pick = cut.position + 1 if cut and cut.axis == steps_axis else 0
        return steps_up_to_pick == data.dims[steps_axis] or self.tracker.factors(steps_up_to_pick) == steps

    def _write_last_step(self, node: Node) -> None:
        """Takes the last step of the chunk. After the last chunk, that is the last step of the whole run."""
        data = node.input(0)
        result = node.outputs[0]
        axes = self.tracker.layout(data).axes
        steps_axis = axis_of_steps(axes)
        assert steps_axis is not None
        require_last_step(labels_in([axes[steps_axis]])[0])
        # The result may have axes of size 1 where the steps were.
        unit_axes = (result.rank or 0) - len(axes) + 1
        last_index = np.full([1] * unit_axes, -1)
        self.patch.define(result, self.builder.op("Gather", data, last_index, axis=steps_axis))
        unlabelled: list[Axis] = [()] * unit_axes
        self.tracker.record(result, AxisLabels((*axes[:steps_axis], *unlabelled, *axes[steps_axis + 1 :])))
        self.tracker.finals.add(result)

    def _numbers_the_steps(self, node: Node) -> bool:
        """Whether the node is a Range from 0 up to the number of steps."""
        if not is_range_from_zero(node):
            return False
        limit = node.input(1).integer
        return limit is not None and self.tracker.factors(limit) == (STEPS,)

    def _write_step_numbers(self, node: Node) -> None:
        """Writes a Range that numbers the steps of the chunk, and marks its result as positions."""
        result = node.outputs[0]
        numbers = self.builder.count(self.speller.size((STEPS,)))
        self.patch.define(result, self.builder.cast(numbers, result.dtype))
        self.tracker.record(result, AxisLabels(((STEPS,),)))
        self.tracker.positions.add(result)

    def _follow_positions(self, node: Node) -> None:
        """If the node reads the positions of the steps, it may only move them about, or compare them with lengths.

        Such lengths then count within the chunk. Any other use raises.
        """
        positions = self.tracker.positions
        result = node.outputs[0]
        if positions.isdisjoint(operands_of(node).values()):
            return
        side = _LENGTH_TESTS.get(node.op)
        if side is not None and node.input(side) in positions:
            lengths = node.input(1 - side)
            chunk_lengths = self.speller.reshaped(self.writer.within_chunk(lengths), lengths)
            self.patch.redirect(node, lengths, chunk_lengths)
        elif node.op in POSITION_CARRIERS and result.dtype != TensorProto.BOOL:
            positions.add(result)
        else:
            raise Obstacle("depends on the position of a step")

    def _finish(self) -> Stream:
        """Builds the graph with its states as inputs and outputs. Raises any obstacle that an output depends on."""
        writer = self.writer
        inputs = [self._declared(value) for value in self.model.graph.input]
        outputs = [self._declared(value) for value in self.model.graph.output]
        writer.finish()
        self.frames.clock.finish()
        states = self._states_among(inputs) + self.store.declared
        graph = self.patch.graph([*inputs, *self.store.declared], outputs + next_values(self.model, states))
        graph = without_unread_states(graph, [state.name for state in self.store.declared], self._layer_states)
        del graph.value_info[:]
        if not writer.along_time and len(graph.input) == len(inputs):
            raise NotAlongTime("no recurrent layer runs along the steps of an input")
        self._require_no_other_use_of_lengths(graph)
        self._require_no_obstacle_left(graph)
        if not is_one_frame(self.time_axes):
            writer.require_states_without_steps()
        has_sequence_output = any(map(self.tracker.has_steps, self.scope.outputs))
        reading = Reading(self.time_axes, writer.crossing, writer.apart, has_sequence_output)
        pace = pace_of(self.tracker, self.scope, graph)
        chunking = self._chunking(states, graph, pace)
        model = chunking.noted_in(refusing_other_lengths(self.model.with_graph(graph), chunking))
        return Stream(model, chunking, self.layers, self._warnings(), reading, pace.is_causal)

    def _states_among(self, inputs: list[ValueInfoProto]) -> list[ValueInfoProto]:
        """The source's own inputs that now carry states from chunk to chunk."""
        names = {tensor.name for tensor, finals in self.writer.own_states.items() if all(finals)}
        return [value for value in inputs if value.name in names]

    def _chunking(self, states: list[ValueInfoProto], graph: GraphProto, pace: Pace) -> Chunking:
        """Describes how the new graph is to be fed: its states, its axes of time, and its hop and delays."""
        inputs = {value.name for value in graph.input}
        return Chunking(
            states=[state.name for state in states if state.name in inputs],
            time_axes={tensor.name: axis for tensor, axis in self.time_axes.items()},
            lengths=[tensor.name for tensor in self.writer.lengths],
            hop=pace.hop,
            output_axes=pace.output_axes,
            delays=pace.delays,
            unfinished=pace.unfinished,
            warm_up=pace.warm_up,
        )

    def _warnings(self) -> list[str]:
        """The layers' warnings, and one if the length of a chunk or the batch could not be made dynamic."""
        warnings = list(self.writer.warnings)
        if is_one_frame(self.time_axes):
            warnings.append("a chunk stays one step long, since the source has more than one axis of size 1")
        elif BATCH.name not in self.tracker.sizes and isinstance(self.store.batch, int):
            warnings.append("the batch stays fixed, since the graph depends on its size")
        for node, crossing in self.tracker.crossings.items():
            if pads_by_length(crossing):
                warnings.append(f"{node.mention} pads by the signal's length; the stream is that of whole hops")
        return warnings

    def _declared(self, source: ValueInfoProto) -> ValueInfoProto:
        """The declaration of an input or an output, with its steps and its batch dynamic."""
        tensor = self.scope.tensors[source.name]
        for index in range(len(self.tracker.layout(tensor).axes)):
            self.tracker.merge_into_steps(tensor, index)
        layout = self.tracker.layout(tensor)
        try:
            self._require_fit_for_caller(tensor, layout)
        except Obstacle as obstacle:
            raise Obstacle(f"output {source.name!r} {obstacle}") from None
        value = copy_without(source)
        dims = value.type.tensor_type.shape.dim
        frees_sizes = len(dims) == len(layout.axes) and not is_one_frame(self.time_axes)
        for dim, axis in zip(dims, layout.axes, strict=False):
            if axis and frees_sizes:
                dim.Clear()
                if len(axis) == 1 and isinstance(axis[0], Label):
                    dim.dim_param = name_of_axis(axis[0])
            elif dim.dim_param == STEPS.name:
                # From now on this name means the steps of a chunk, so no other axis may keep it.
                dim.Clear()
        return value

    def _require_fit_for_caller(self, tensor: Tensor, layout: AxisLabels) -> None:
        """Raises unless the tensor's values in each chunk can be put together into those of the whole run."""
        tracker = self.tracker
        require_no_padding_in_front(layout.labels)
        unknown_sizes = tuple(tracker.unknowns_in(tensor.symbolic or ()))
        if tensor in tracker.positions or labels_in([unknown_sizes]):
            raise Obstacle("depends on the position or the number of the steps")
        self._hidden_counts.require_none_in_output(tensor)
        if tensor in tracker.sorted_by:
            raise Obstacle("has its rows sorted by length, which differs in each chunk")
        for axis in layout.axes:
            # An axis with several factors merges the steps or the rows with another size. If the source's batch is 1,
            # its output does not show that the axis holds rows, so more rows would give it a layout that no caller
            # expects.
            if len(axis) > 1 and (holds([axis], STEPS) or tracker.fixed(BATCH) == 1):
                merged = "steps" if holds([axis], STEPS) else "rows"
                raise Obstacle(f"has its {merged} flattened together with another axis")

    def _require_no_obstacle_left(self, graph: GraphProto) -> None:
        """Raises if the new graph still reads a tensor that cannot be computed in chunks, even for sizes or bounds."""
        for node in graph.node:
            for name in names_read(node):
                if name in self.scope.tensors and not self.patch.defines(name):
                    self.tracker.require_no_obstacle(self.scope.tensors[name])

    def _require_no_other_use_of_lengths(self, graph: GraphProto) -> None:
        """Raises if lengths that now count within a chunk are read by any node but a Shape or their own copy."""
        for lengths, copy in self.writer.lengths.items():
            for node in graph.node:
                if lengths.name in names_read(node) and node.op_type != "Shape" and copy not in node.output:
                    raise Obstacle(
                        f"the {node.op_type} node {node.name or node.output[0]!r} also reads the lengths "
                        f"{lengths.name!r}, which would count the steps of one chunk only"
                    )
