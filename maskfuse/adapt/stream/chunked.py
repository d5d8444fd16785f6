"""Writes the streamed model, node by node.

A node that cannot run in chunks is only an obstacle if an output needs it, since exports are full of shape arithmetic
that the new graph has no use for.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto

from maskfuse.adapt.stream.layers import LayerWriter
from maskfuse.adapt.stream.sorting import skips_sorting
from maskfuse.adapt.stream.states import StateStore
from maskfuse.adapt.stream.tracking import ChunkTracker, NotAlongTime, require_plain_steps
from maskfuse.adapt.stream.windows import data_position, write_window
from maskfuse.adapt.time import Reading
from maskfuse.graph.axes import operands_of
from maskfuse.graph.counting import is_range_from_zero
from maskfuse.graph.labels import BATCH, STEPS, Label, holds, labels_in
from maskfuse.graph.layout import cut_of
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.operators import RESHAPES, operator_of
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import copy_without, names_read
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import AxisLabels, Obstacle, Untraceable
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.sequences import in_turn
from maskfuse.match.timeline import TimeAxes, input_labels
from maskfuse.parity.chunks import Chunking

_KEEPS_POSITIONS = RESHAPES | {"Cast", "Identity", "Transpose", "Expand", "Tile"}
# For each test of `position < lengths` or its opposite, the side that the position is on.
_LENGTH_TESTS = {"Less": 0, "GreaterOrEqual": 0, "Greater": 1, "LessOrEqual": 1}


@dataclass(frozen=True)
class Stream:
    model: Model
    chunking: Chunking
    layers: list[Recurrence]
    warnings: list[str]
    reading: Reading


def stream_along(model: Model, layers: list[Recurrence], time_axes: TimeAxes, refusals: Mapping[Node, str]) -> Stream:
    """Frees the batch too, if the graph allows that. Raises the obstacle that says most."""
    if is_one_frame(time_axes):
        return _Attempt(model, layers, time_axes, frees_batch=False).run(refusals)
    with_batch = _Attempt(model, layers, time_axes, frees_batch=True)
    try:
        return with_batch.run(refusals)
    except Obstacle as obstacle:
        if with_batch.tracker.sorted_by:  # only by following the batch can the sorting be left out
            raise
        first = obstacle
    try:
        return _Attempt(model, layers, time_axes, frees_batch=False).run(refusals)
    except Untraceable:
        # It has failed only for want of the batch's size.
        raise first from None


def is_one_frame(time_axes: Mapping[Tensor, int]) -> bool:
    """Whether it is one step beside another axis of size 1. Exporters drop the Transposes that tell them apart."""
    lead, time = next(iter(time_axes.items()))
    return (shape := lead.shape or ())[time] == 1 and shape.count(1) > 1


class _Attempt:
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
        lead, time = next(iter(time_axes.items()))
        self.builder = builder = self.patch.builder
        sizes = {STEPS.name: builder.axis_size(lead, time), BATCH.name: builder.axis_size(lead, int(time == 0))}
        self.speller = Respeller(self.tracker, builder, sizes)
        self.store = StateStore(self.patch, BATCH if frees_batch else (lead.shape or ())[time == 0])
        self.writer = LayerWriter(self.tracker, self.speller, self.patch, self.store, layers)

    def run(self, refusals: Mapping[Node, str]) -> Stream:
        layouts = self.tracker.layouts
        inner = {tensor for layer in self.layers for tensor in layer.interior}
        for item in in_turn(self.scope, self.layers):
            results = [output.tensor for output in item.outputs] if isinstance(item, Recurrence) else item.outputs
            try:
                if isinstance(item, Recurrence):
                    self._write_layer(item)
                elif item in refusals:
                    raise Obstacle(refusals[item]).at(item, " ")
                elif any(tensor in layouts or tensor in inner for tensor in results):
                    self._leave_out(item)
                else:
                    self._write_node(item)
            except Obstacle as obstacle:
                layouts |= dict.fromkeys(results, obstacle)
        return self._finish()

    def _leave_out(self, node: Node) -> None:
        """For a node of a layer that is written anew. Besides the layer's outputs, only its sizes may be read."""
        self._write_sizes(node)
        for tensor in node.outputs:
            if tensor not in self.tracker.layouts and not self.tracker.is_sizes(tensor):
                obstacle = Obstacle(f"{tensor.name!r}, an inner value of a layer, is used")
                self.tracker.layouts[tensor] = obstacle.at(node, " ")

    def _write_layer(self, layer: Recurrence) -> None:
        try:
            self.writer.write(layer)
        except Obstacle as obstacle:
            raise obstacle.at(layer.node, f"layer {layer.name!r}") from None

    def _write_node(self, node: Node) -> None:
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
        tracker = self.tracker
        order = tracker.row_order(operands_of(node).values())
        if not self._write_last_step(node) and not self._write_positions(node):
            tracker.follow(node)
            tracker.layout(node.outputs[0])
            self._respell(node)
        tracker.require_chunkable(node)
        if order:
            tracker.sorted_by |= dict.fromkeys(node.outputs, order)

    def _write_sizes(self, node: Node) -> None:
        """Sizes are read from the inputs, so that they keep no tensor of the old layers alive."""
        if all(read.is_constant for read in node.reads):
            return
        for tensor in filter(self.tracker.is_sizes, node.outputs):
            if tensor.symbolic:
                self.patch.define(tensor, self.speller.name_of(tensor))
            elif tensor.value is not None:
                self.patch.define(tensor, np.asarray(tensor.value))

    def _respell(self, node: Node) -> None:
        may_pad = operator_of(node.op).rule in ("window", "pad") or (node.op == "Concat" and len(node.reads) == 2)
        position = data_position(node)
        layout = self.tracker.labelled(node.input(position)) if may_pad else None
        axis = next((at for at, own in enumerate(layout.axes if layout else ()) if holds([own], STEPS)), None)
        if layout and self.tracker.fixed(STEPS) == 1:
            self._require_no_other_frames(node, position, axis)
        link = None if axis is None else self.tracker.links(node)[position][axis]
        if axis is not None and link and not link.is_kept:
            results: list[str] | None = [write_window(self.speller, self.store, node, axis, link)]
        else:
            results = self.speller.respelled(node)
        for tensor, name in zip(node.outputs, results or (), strict=False):
            self.patch.define(tensor, name)

    def _require_no_other_frames(self, node: Node, position: int, steps_axis: int | None) -> None:
        """In a source of one step, any other axis of size 1 may be the one of time."""
        sizes = zip(node.input(position).shape or (), self.tracker.links(node)[position], strict=True)
        if any(size == 1 and link and link.front > 0 and at != steps_axis for at, (size, link) in enumerate(sizes)):
            raise Obstacle("pads an axis of size 1, which may be time as well; export the model with more steps")

    def _write_last_step(self, node: Node) -> bool:
        """The last step of the whole run is that of its last chunk. So is the only step of a window of one."""
        tracker = self.tracker
        result = node.outputs[0]
        layout = tracker.labelled(node.input(0)) if node.op in ("Gather", "Slice", "Squeeze") else None
        if not layout or (STEPS,) not in layout.axes or node.input(0) in tracker.positions:
            return False
        data = node.input(0)
        axis = layout.axes.index((STEPS,))
        if node.op == "Squeeze":
            is_last = [each % len(layout.axes) for each in node.integers("axes", 1) or ()] == [axis]
        else:
            cut = cut_of(result)
            count = cut.position + 1 if cut and cut.axis == axis else 0
            is_last = count == (data.shape or ())[axis] or tracker.factors(count) == (STEPS,)
        if not is_last:
            return False
        kept = (result.rank or 0) - len(layout.axes) + 1
        self.patch.define(result, self.builder.op("Gather", data, np.full([1] * kept, -1), axis=axis))
        tracker.record(result, AxisLabels((*layout.axes[:axis], *[()] * kept, *layout.axes[axis + 1 :])))
        tracker.finals.add(result)
        return True

    def _write_positions(self, node: Node) -> bool:
        """Returns whether the node is done with. Positions may only be moved about, and compared with lengths."""
        tracker = self.tracker
        result = node.outputs[0]
        if is_range_from_zero(node):
            limit = node.input(1).integer
            if limit is not None and tracker.factors(limit) == (STEPS,):
                self.patch.define(
                    result, self.builder.cast(self.builder.count(self.speller.size((STEPS,))), result.dtype)
                )
                tracker.record(result, AxisLabels(((STEPS,),)))
                tracker.positions.add(result)
                return True
        if tracker.positions.isdisjoint(operands_of(node).values()):
            return False
        side = _LENGTH_TESTS.get(node.op)
        if side is not None and node.input(side) in tracker.positions:
            lengths = node.input(1 - side)
            own = self.speller.reshaped(self.writer.within_chunk(lengths), lengths)
            self.patch.redirect(node, lengths, own)
        elif node.op in _KEEPS_POSITIONS and result.dtype != TensorProto.BOOL:
            tracker.positions.add(result)
        else:
            raise Obstacle("depends on the position of a step")
        return False

    def _finish(self) -> Stream:
        tracker = self.tracker
        writer = self.writer
        source = self.model.graph
        inputs, outputs = ([self._declared(value) for value in values] for values in (source.input, source.output))
        if not writer.along_time and not self.store.declared:
            raise NotAlongTime("no recurrent layer runs along the steps of an input")
        writer.finish()
        own_states = [tensor.name for tensor, finals in writer.own_states.items() if all(finals)]
        states = [*(value for value in inputs if value.name in own_states), *self.store.declared]
        outputs += [
            ValueInfoProto(name=s.name + STATE_SUFFIX, type=s.type)
            for s in states
            if s.name + STATE_SUFFIX not in self.model.outputs
        ]
        graph = self.patch.graph([*inputs, *self.store.declared], outputs)
        del graph.value_info[:]
        self._require_no_other_use(graph)
        self._require_no_obstacle_left(graph)
        if not is_one_frame(self.time_axes):
            writer.require_states_without_steps()
        warnings = [*writer.warnings]
        if is_one_frame(self.time_axes):
            warnings.append("a chunk stays one step long, since the source has more than one axis of size 1")
        elif BATCH.name not in tracker.sizes and isinstance(self.store.batch, int):
            warnings.append("the batch stays fixed, since the graph depends on its size")
        time_axes = {tensor.name: axis for tensor, axis in self.time_axes.items()}
        chunking = Chunking([state.name for state in states], time_axes, [tensor.name for tensor in writer.lengths])
        has_sequence_output = any(map(tracker.has_steps, self.scope.outputs))
        reading = Reading(self.time_axes, writer.crossing, writer.apart, has_sequence_output)
        return Stream(self.model.with_graph(graph), chunking, self.layers, warnings, reading)

    def _declared(self, source: ValueInfoProto) -> ValueInfoProto:
        """An input or an output, with its steps and its batch dynamic."""
        tensor = self.scope.tensors[source.name]
        value = copy_without(source)
        layout = self.tracker.layout(tensor)
        dims = value.type.tensor_type.shape.dim
        try:
            require_plain_steps(layout.labels)
            if tensor in self.tracker.positions or labels_in([tuple(self.tracker.unknowns_in(tensor.symbolic or ()))]):
                raise Obstacle("depends on the position or the number of the steps")
            if tensor in self.tracker.sorted_by:
                raise Obstacle("has its rows sorted by length, which differs in each chunk")
            for position, axis in enumerate(layout.axes):
                if len(axis) > 1 and (holds([axis], STEPS) or self.tracker.fixed(BATCH) == 1):
                    raise Obstacle("has its steps flattened together with another axis")
                if axis and len(dims) == len(layout.axes) and not is_one_frame(self.time_axes):
                    dims[position].Clear()
                    if len(axis) == 1 and isinstance(axis[0], Label):
                        dims[position].dim_param = axis[0].name
                elif dims[position:] and dims[position].dim_param == STEPS.name:
                    dims[position].Clear()
        except Obstacle as obstacle:
            raise Obstacle(f"output {value.name!r} {obstacle}") from None
        return value

    def _require_no_obstacle_left(self, graph: GraphProto) -> None:
        """A node that cannot run in chunks must be gone, even if it only gives another node its sizes or bounds."""
        for node in graph.node:
            for name in names_read(node):
                if name in self.scope.tensors and not self.patch.defines(name):
                    self.tracker.layout(self.scope.tensors[name])

    def _require_no_other_use(self, graph: GraphProto) -> None:
        for tensor, copy in self.writer.lengths.items():
            readers = (node for node in graph.node if tensor.name in names_read(node) and node.op_type != "Shape")
            if other := next((node for node in readers if copy not in node.output), None):
                raise Obstacle(
                    f"the {other.op_type} node {other.name or other.output[0]!r} also reads the lengths "
                    f"{tensor.name!r}, which would count the steps of one chunk only"
                )
