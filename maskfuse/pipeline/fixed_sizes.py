"""Pins a model's input sizes, and folds the shape arithmetic that this decides."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.declarations import correct_sizes
from maskfuse.graph.protos import copy_without, declared_shape, names_read, required_inputs
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.graph.view import Scope, Tensor
from maskfuse.options import Shapes


def pinned(skeleton: ModelProto, large_weights: LargeWeights, sizes: Shapes) -> ModelProto:
    """A size that has a name is pinned wherever the name appears, and outputs get the sizes that follow."""
    model = copy_without(skeleton)
    inputs = {value.name: value for value in required_inputs(model.graph)}
    named: dict[str, int] = {}
    for name, shape in sizes.items():
        if name not in inputs:
            raise MaskfuseError(f"sizes to fix were given for {name!r}, but the model's inputs are {list(inputs)}")
        _pin(inputs[name], list(shape), named)
    for value in inputs.values():
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in named:
                dim.dim_value = named[dim.dim_param]
    scope = analyse(model, large_weights)
    correct_sizes(model.graph, scope)
    _declare_outputs(model, scope)
    return model


def _pin(value: ValueInfoProto, sizes: list[int], named: dict[str, int]) -> None:
    if not value.type.HasField("tensor_type"):
        raise MaskfuseError(f"input {value.name!r} is not a tensor, so it has no sizes to fix")
    if not all(isinstance(size, (int, np.integer)) and 0 < size < 2**31 for size in sizes):
        raise MaskfuseError(f"the sizes to fix for {value.name!r} must be positive whole numbers, not {sizes}")
    declared, dims = declared_shape(value), value.type.tensor_type.shape.dim
    if declared is None:
        dims.extend(helper.make_tensor_type_proto(1, [None] * len(sizes)).tensor_type.shape.dim)
    elif len(declared) != len(sizes) or any(own not in (None, size) for own, size in zip(declared, sizes, strict=True)):
        shown = ", ".join(str(size or "?") for size in declared)
        raise MaskfuseError(f"input {value.name!r} cannot be fixed to {sizes}: the model takes [{shown}]")
    for dim, size in zip(dims, sizes, strict=True):
        # Some exporters give every unknown size the same placeholder, which says nothing of their being equal.
        if dim.dim_param.isidentifier() and dim.dim_param != "None":
            named.setdefault(dim.dim_param, int(size))
        dim.dim_value = int(size)


def _declare_outputs(model: ModelProto, scope: Scope) -> None:
    for value, tensor in zip(model.graph.output, scope.outputs, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, tensor.shape or (), strict=False):
            if isinstance(size, int):
                dim.dim_value = size


def has_fixed_sizes(model: ModelProto) -> bool:
    return all(None not in (declared_shape(value) or []) for value in required_inputs(model.graph))


def with_shapes_folded(model: ModelProto, large_weights: LargeWeights) -> ModelProto:
    """Small constants that come of a Shape become initializers, and what only served them goes."""
    scope = analyse(model, large_weights)
    correct_sizes(model.graph, scope)
    measured: set[Tensor] = set()
    for node in scope.nodes:
        if node.op in ("Shape", "Size") or not measured.isdisjoint(node.reads):
            known = (t for t in node.outputs if t.compute and t.elements is not None and t not in scope.outputs)
            measured.update(known if len(node.outputs) == 1 else ())
    if not measured or model.ir_version < 4:
        return model

    needed, staying = {value.name for value in model.graph.output}, []
    for node in reversed(scope.nodes):
        is_folded = node.outputs[0] in measured if node.outputs else False
        if not is_folded and (not needed.isdisjoint(node.proto.output) or scope.live.isdisjoint(node.outputs)):
            staying.append(node.proto)
            needed.update(names_read(node.proto))
    constants = [t for t in scope.tensors.values() if t in measured and t.name in needed and t.value is not None]
    gone = {tensor.name for tensor in scope.live if tensor.name not in needed} - {
        value.name for value in model.graph.input
    }
    gone -= {name for node in staying for name in node.output}

    result = copy_without(model, ["graph"])
    result.graph.CopyFrom(copy_without(model.graph, ["node", "initializer", "value_info"]))
    result.graph.node.extend(reversed(staying))
    result.graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name not in gone)
    result.graph.initializer.extend(numpy_helper.from_array(np.asarray(t.value), t.name) for t in constants)
    result.graph.value_info.extend(value for value in model.graph.value_info if value.name not in gone)
    return result
