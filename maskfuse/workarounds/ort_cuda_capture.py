"""ONNX Runtime 1.32 cannot capture a CUDA graph with a Concat of over 32 inputs, or with a node that runs on the CPU.

    Concat of 50 tensors         becomes        a Concat of two Concats
    Tile of bools or bytes       becomes        Expand, or else a Tile of int32 between two Casts

Its CUDA provider has no Tile for those types.
"""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import subgraphs
from maskfuse.graph.view import Node

_MOST_CONCAT_INPUTS = 32
# The types that have no Tile on the GPU, and whose values all fit into int32.
_TILED_ON_THE_CPU = (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_FIRST_OPSET_WITH_EXPAND = 8


def made_capturable(model: Model) -> Model:
    """The model without the nodes that stop its capture. With dynamic sizes or control flow, nothing would help."""
    nodes = model.graph.node
    if not model.has_fixed_sizes or any(subgraphs(node) for node in nodes) or not any(map(_may_stop_capture, nodes)):
        return model
    patch = Patch(model.scope)
    for node in model.scope.live_nodes():
        patch.names.follow(node.proto.name)
        if node.op == "Concat" and len(node.inputs) > _MOST_CONCAT_INPUTS:
            patch.define(node.outputs[0], _narrow_concats(patch.builder, node))
        elif node.op == "Tile" and node.input(0).dtype in _TILED_ON_THE_CPU and node.input(0).varies:
            patch.define(node.outputs[0], _tile_on_the_gpu(patch.builder, node))
    return patch.applied_to(model)


def _may_stop_capture(node: NodeProto) -> bool:
    """A quick test that saves building the view of most models."""
    return node.op_type == "Tile" or len(node.input) > _MOST_CONCAT_INPUTS


def _narrow_concats(builder: Builder, concat: Node) -> str:
    """Writes a Concat as a tree of Concats, each with few enough inputs to be captured."""
    axis = concat.attributes["axis"]
    parts = [tensor.name for tensor in concat.reads]
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_CONCAT_INPUTS)
        parts = [builder.concat(parts[start : start + _MOST_CONCAT_INPUTS], axis) for start in starts]
    return parts[0]


def _tile_on_the_gpu(builder: Builder, tile: Node) -> str:
    """Writes a Tile as an Expand if it repeats only axes of size 1, and otherwise as a Tile of int32 between Casts."""
    data = tile.input(0)
    result = tile.outputs[0]
    if data.size and result.size and builder.opset >= _FIRST_OPSET_WITH_EXPAND:
        sizes = zip(data.fixed_shape, result.fixed_shape, strict=True)
        if all(old in (1, new) for old, new in sizes):
            return builder.op("Expand", data, result.fixed_shape)
    (tiled,) = builder.copy(tile, [builder.cast(data, TensorProto.INT32), *tile.inputs[1:]])
    return builder.cast(tiled, data.dtype)
