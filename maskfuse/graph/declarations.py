"""Takes sizes that nothing proves out of a graph's declarations.

A model that was made dynamic by hand still declares its old sizes. ONNX Runtime believes them, carries them downstream
and folds Shape nodes to them. That does no harm to a loop which never asks, and would misdirect a rewrite's indices.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from maskfuse.graph.protos import all_names, declared_shape, rename
from maskfuse.graph.view import Scope, Tensor


def forget_unproved_sizes(graph: GraphProto, scope: Scope, measured: Iterable[Tensor]) -> None:
    """Clears the declared sizes that the view cannot prove, in `graph`, which is the rewritten graph of `scope`.

    It does so for the `measured` tensors, whose sizes new nodes may read, and for all that those are computed from.
    """
    tensors = {tensor.name: tensor for tensor in scope.needed_for(measured) if tensor.scope is scope}
    _forget(graph.value_info, tensors)
    for proto in graph.node:
        _forget_in_bodies(proto, tensors)
    if scope.parent:
        _forget([*graph.input, *graph.output], tensors)
        return
    # ONNX Runtime holds a model's inputs to what they declare, and what its outputs declare is not ours to change.
    for value in graph.output:
        tensor = tensors.get(value.name)
        if tensor and tensor.node and _unproved_axes(value, tensor):
            _detach_output(graph, value.name)


def _forget_in_bodies(proto: NodeProto, tensors: dict[str, Tensor]) -> None:
    """If the node makes one of the tensors, clears the unproved sizes behind the outputs of its subgraphs."""
    node = next((tensors[name].node for name in proto.output if name in tensors), None)
    if node is None:
        return
    for attribute in proto.attribute:
        body = node.bodies.get(attribute.name)
        if body:
            forget_unproved_sizes(attribute.g, body, body.outputs)


def correct_ranks(graph: GraphProto, scope: Scope) -> None:
    """Declares the inferred rank, with unknown sizes, for each value that declares another rank.

    PyTorch declares an axis too many for all that follows `unbind`. Once the loop is gone, onnx's checker sees that.
    """
    for value in (*graph.value_info, *graph.output):
        tensor = scope.tensors.get(value.name)
        declared = declared_shape(value)
        if tensor is None or tensor.rank is None or declared is None:
            continue
        if len(declared) != tensor.rank:
            dtype = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(dtype, [None] * tensor.rank))


def correct_sizes(scope: Scope, values: Iterable[ValueInfoProto]) -> None:
    """Writes each size that is proved to be a number into the declarations.

    Once the inputs have fixed sizes, ONNX Runtime refuses a stale size, and tract even a symbolic one.
    """
    for value in values:
        tensor = scope.tensors.get(value.name)
        if tensor is None:
            continue
        for dim, size in zip(value.type.tensor_type.shape.dim, tensor.dims, strict=False):
            if isinstance(size, int):
                dim.dim_value = size


def _unproved_axes(value: ValueInfoProto, tensor: Tensor) -> list[int]:
    """The axes for which the value declares a number that the view has not proved."""
    proved = dict(enumerate(tensor.dims))
    declared = enumerate(value.type.tensor_type.shape.dim)
    return [axis for axis, dim in declared if dim.HasField("dim_value") and proved.get(axis) != dim.dim_value]


def _forget(values: Iterable[ValueInfoProto], tensors: dict[str, Tensor]) -> None:
    """Clears the unproved sizes in those of the declarations that belong to one of the tensors."""
    for value in values:
        if value.name in tensors:
            for axis in _unproved_axes(value, tensors[value.name]):
                value.type.tensor_type.shape.dim[axis].ClearField("dim_value")


def _detach_output(graph: GraphProto, name: str) -> None:
    """Makes a graph's output a copy of an inner tensor, so that what the output declares reaches no other node."""
    taken = all_names(graph)
    inner = name
    while inner in taken:
        inner += "/inner"
    rename(graph.node, {name: inner})
    graph.node.append(helper.make_node("Identity", [inner], [name], inner + "/copy"))
