"""Takes the initializers of an old model for constants, although it lists them as inputs.

Up to opset 8 a model had to list them. tf2onnx still does so there, but marks the file with a later IR version, in
which a listed initializer is only a default.
"""

from __future__ import annotations

from onnx import ModelProto

from maskfuse.graph.protos import copy_without, opset_of, required_inputs

_LAST_OPSET_THAT_LISTS = 8


def unlisted(model: ModelProto) -> ModelProto | None:
    inputs = required_inputs(model.graph)
    if model.ir_version < 4 or opset_of(model) > _LAST_OPSET_THAT_LISTS or len(inputs) == len(model.graph.input):
        return None
    result = copy_without(model)
    del result.graph.input[:]
    result.graph.input.extend(inputs)
    return result


def relist(fused: ModelProto, source: ModelProto) -> None:
    """Gives the fused model the inputs of its source again, each with its default."""
    graph, listed = fused.graph, {value.name for value in source.graph.input}
    missing = listed - {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in missing)
    del graph.input[:]
    graph.input.extend(source.graph.input)
