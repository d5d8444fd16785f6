"""Moves each row's valid steps to the front where a sequence enters the model, and back where results leave it.

    input    .  a  .  b  c        inside    a  b  c  .  .        output    .  A  .  B  C

An output whose number of steps a window has changed has no places to go back to, and keeps its valid steps first.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ValueInfoProto

from maskfuse.adapt.padding.marks import StepsMark
from maskfuse.adapt.padding.masking import Masking
from maskfuse.adapt.padding.valid import ValidSteps, rearranged
from maskfuse.graph.builder import Builder
from maskfuse.graph.labels import Label
from maskfuse.graph.model import Model
from maskfuse.graph.names import Names
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_names, copy_without, rename
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import NotKnown


def with_compaction(inner: Model, masking: Masking) -> Model:
    """Wraps a model in nodes that move the valid steps of its inputs to the front, and those of its outputs back.

    `inner` is the model that `masking` has made, which is right for rows that are padded at the end.
    """
    sequences = [sequence for sequence in masking.sequences if isinstance(sequence.mark, StepsMark)]
    moved_inputs = [tensor.name for sequence in sequences for tensor in sequence.time_axes]
    results = [tensor.name for tensor in inner.scope.outputs if tensor.node]
    names = Names(lambda: all_names(inner.graph))
    inner_names = {name: names.tensor() for name in (*moved_inputs, *results)}
    patch = Patch(_renamed(inner, inner_names).scope, names)
    # The flags are read from tensors of the source, which a builder for the renamed graph would not have in sight.
    patch.builder = builder = Builder(inner.opset, names)
    valid: dict[Label, ValidSteps] = {}
    for sequence in sequences:
        valid[sequence.label] = ValidSteps(builder, sequence.flags(builder), come_first=False)
        for tensor, axis in sequence.time_axes.items():
            given = masking.placed(tensor.name, masking.tracker.layout(tensor).axes)
            patch.define(inner_names[tensor.name], rearranged(builder, given, axis, valid[sequence.label].order))
    for name in results:
        patch.define(name, _moved_back(builder, masking, name, inner_names[name], valid))
    return inner.with_graph(patch.graph(inner.graph.input, inner.graph.output))


def _renamed(model: Model, new_names: Mapping[str, str]) -> Model:
    """A copy of the model with tensors renamed. A renamed input is declared under both its old and its new name."""
    graph = copy_without(model.graph)
    rename(graph.node, new_names)
    for value in graph.output:
        if value.name not in model.inputs:
            value.name = new_names.get(value.name, value.name)
    for name, value in model.inputs.items():
        if name in new_names:
            graph.input.append(ValueInfoProto(name=new_names[name], type=value.type))
    return model.with_graph(graph)


def _moved_back(builder: Builder, masking: Masking, output: str, value: str, valid: Mapping[Label, ValidSteps]) -> str:
    """Writes nodes that return the steps of `value`, the compacted form of an output, to their original positions."""
    source = masking.model.scope.tensors[output]
    axes = masking.tracker.layout(source).axes
    try:
        for axis, label in masking.tracker.steps_axes(source).items():
            if label in valid:
                value = rearranged(builder, masking.placed(value, axes), axis, valid[label].places)
    except (NotKnown, Obstacle) as error:
        raise Obstacle(f"output {output!r} cannot have its steps moved back to their places: {error}") from None
    return value
