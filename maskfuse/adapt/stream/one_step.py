"""Streams a model that takes a single step and has no axis of time, such as a recurrent policy.

Only its layers are written anew, with their states as inputs and outputs. All sizes stay as they are.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx import GraphProto

from maskfuse.adapt.stream.chunked import Stream, next_values
from maskfuse.adapt.stream.crossings import padded_unit_axes
from maskfuse.adapt.stream.frames import FrameWriter
from maskfuse.adapt.stream.layers import LayerWriter
from maskfuse.adapt.stream.states import StateStore
from maskfuse.adapt.stream.tracking import ChunkTracker
from maskfuse.graph.labels import STEPS
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import names_read
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, NotKnown
from maskfuse.ir.recurrence import Recurrence, StepMask
from maskfuse.match.sequences import Sequences, steps_place
from maskfuse.parity.feeding import Chunking


def is_one_step(model: Model, layers: list[Recurrence], sequences: Sequences) -> bool:
    """Whether every layer takes one step along an axis that no input has, and nothing pads an axis of size 1."""
    if not layers or any(layer.steps != 1 or layer.input.length != 1 for layer in layers):
        return False
    if any(sequences.inputs_along(steps_place(layer.input)) for layer in layers):
        return False
    try:
        return not any(place for node in model.scope.live_nodes() for place in padded_unit_axes(node))
    except NotKnown:
        return False


def stream_one_step(model: Model, layers: list[Recurrence], refusals: Mapping[Node, str]) -> Stream:
    """Gives each layer its states as inputs and outputs. Raises an Obstacle for a layer that cannot have them."""
    for reason in refusals.values():
        raise Obstacle(reason)
    patch = Patch(model.scope)
    tracker = ChunkTracker()
    store = StateStore(patch, layers[0].input.batch)
    writer = LayerWriter(tracker, FrameWriter(Respeller(tracker, patch.builder, {STEPS.name: 1}), store), patch, layers)
    for layer in layers:
        try:
            _write_layer(writer, layer)
        except Obstacle as obstacle:
            raise obstacle.at(layer.node, f"layer {layer.name!r}") from None
    writer.finish()
    own_states = [model.inputs[tensor.name] for tensor, finals in writer.own_states.items() if all(finals)]
    states = own_states + store.declared
    graph = patch.graph([*model.graph.input, *store.declared], [*model.graph.output, *next_values(model, states)])
    del graph.value_info[:]
    _require_old_layers_gone(graph, patch, layers)
    chunking = Chunking([state.name for state in states], {}, delays=dict.fromkeys(model.outputs, 0))
    return Stream(chunking.noted_in(model.with_graph(graph)), chunking, layers, writer.warnings, reading=None)


def _write_layer(writer: LayerWriter, layer: Recurrence) -> None:
    """Writes a layer as one along time. Its one step is labelled only meanwhile, since no other node has steps."""
    tracker = writer.tracker
    tracker.start(layer.input.tensor, {layer.input.steps_axis: STEPS})
    if isinstance(layer.mask, StepMask):
        tracker.start(layer.mask.tensor, {layer.mask.sequence.steps_axis: STEPS})
    writer.store.batch = layer.input.batch
    writer.write(layer)
    for output in layer.outputs:
        tracker.require_no_obstacle(output.tensor)
    tracker.layouts.clear()
    tracker.finals.clear()


def _require_old_layers_gone(graph: GraphProto, patch: Patch, layers: list[Recurrence]) -> None:
    """Raises if the graph still reads a value from inside a layer of the source, which would know no earlier step."""
    read = {name for node in graph.node for name in names_read(node)} | {value.name for value in graph.output}
    for layer in layers:
        for tensor in layer.interior:
            is_value = tensor.varies and not tensor.symbolic and tensor.fill is None
            if is_value and tensor.name in read and not patch.defines(tensor.name):
                raise Obstacle(f"{tensor.name!r}, an inner value of layer {layer.name!r}, is used")
