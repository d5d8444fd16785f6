"""Takes sizes that nothing proves out of a graph's declarations.

A model that was made dynamic by hand still declares its old sizes. ONNX Runtime believes them, carries them downstream
and folds Shape nodes to them. That does no harm to a loop which never asks, and would misdirect a rewrite's indices.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import GraphProto, ValueInfoProto, helper

from maskfuse.graph.protos import all_names, declared_shape, rename
from maskfuse.graph.view import Scope, Tensor


def forget_unproved_sizes(graph: GraphProto, scope: Scope, measured: Iterable[Tensor]) -> None:
    """In the rewritten graph of a scope, for the tensors whose sizes new nodes may read, and for all before them."""
    upstream = set(measured)
    for node in reversed(scope.nodes):
        if not upstream.isdisjoint(node.outputs):
            upstream.update(node.reads)
    tensors = {tensor.name: tensor for tensor in upstream if tensor.scope is scope}
    # ONNX Runtime holds a model's inputs to what they declare, and its outputs are not ours to change.
    _forget([*graph.value_info, *([*graph.input, *graph.output] if scope.parent else [])], tensors)
    for proto in graph.node:
        producer = next((tensors[name].node for name in proto.output if name in tensors), None)
        for attribute in proto.attribute if producer else ():
            if producer and attribute.name in producer.bodies:
                body = producer.bodies[attribute.name]
                forget_unproved_sizes(attribute.g, body, body.outputs)
    for value in graph.output if not scope.parent else ():
        if (tensor := tensors.get(value.name)) and tensor.node and _unproved_axes(value, tensor):
            _detach_output(graph, value.name)


def correct_ranks(graph: GraphProto, scope: Scope) -> None:
    """PyTorch declares an axis too many for all that follows `unbind`. Without the loop, onnx's checker sees that."""
    for value in (*graph.value_info, *graph.output):
        tensor, declared = scope.tensors.get(value.name), declared_shape(value)
        if tensor and tensor.rank is not None and declared is not None and len(declared) != tensor.rank:
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, [None] * tensor.rank))


def correct_sizes(scope: Scope, values: Iterable[ValueInfoProto]) -> None:
    """Once the inputs are pinned, ONNX Runtime refuses a stale size, and tract even a symbolic one."""
    for value in values:
        tensor = scope.tensors.get(value.name)
        for dim, size in zip(value.type.tensor_type.shape.dim, (tensor and tensor.shape) or (), strict=False):
            if isinstance(size, int):
                dim.dim_value = size


def _unproved_axes(value: ValueInfoProto, tensor: Tensor) -> list[int]:
    sizes = tensor.shape or ()
    declared = enumerate(value.type.tensor_type.shape.dim)
    return [axis for axis, dim in declared if dim.HasField("dim_value") and sizes[axis : axis + 1] != (dim.dim_value,)]


def _forget(values: Iterable[ValueInfoProto], tensors: dict[str, Tensor]) -> None:
    for value in values:
        for axis in _unproved_axes(value, tensors[value.name]) if value.name in tensors else ():
            value.type.tensor_type.shape.dim[axis].ClearField("dim_value")


def _detach_output(graph: GraphProto, name: str) -> None:
    """The output becomes a copy, so that what it declares reaches nothing else."""
    inner, taken = name, all_names(graph)
    while inner in taken:
        inner += "/inner"
    rename(graph.node, {name: inner})
    graph.node.append(helper.make_node("Identity", [inner], [name], inner + "/copy"))
