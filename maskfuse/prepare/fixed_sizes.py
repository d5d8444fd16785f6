"""Pins a model's input sizes, and folds the shape arithmetic that this decides."""

from __future__ import annotations

import numpy as np
from onnx import ValueInfoProto, helper

from maskfuse.errors import MaskfuseError
from maskfuse.graph.declarations import correct_sizes
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import declared_shape
from maskfuse.graph.view import Tensor
from maskfuse.options import Shapes

# In the sizes to fix, an axis that stays as it is.
FREE = -1


def pinned(source: Model, sizes: Shapes | None) -> Model:
    """A size that has a name is pinned wherever the name appears, and outputs get the sizes that follow."""
    if not sizes:
        return source
    model = source.copy()
    named: dict[str, tuple[int, str]] = {}
    for name, shape in sizes.items():
        if name not in model.inputs:
            raise MaskfuseError(
                f"sizes to fix were given for {name!r}, but the model's inputs are {list(model.inputs)}"
            )
        _pin(model.inputs[name], list(shape), named)
    for value in model.inputs.values():
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in named:
                dim.dim_value = named[dim.dim_param][0]
    result = model.copy()
    correct_sizes(model.scope, [*result.graph.value_info, *result.graph.output])
    return result


def _pin(value: ValueInfoProto, sizes: list[int], named: dict[str, tuple[int, str]]) -> None:
    if not value.type.HasField("tensor_type"):
        raise MaskfuseError(f"input {value.name!r} is not a tensor, so it has no sizes to fix")
    if not all(isinstance(size, (int, np.integer)) and (0 < size < 2**31 or size == FREE) for size in sizes):
        raise MaskfuseError(f"the sizes to fix for {value.name!r} must be positive whole numbers or -1, not {sizes}")
    declared, dims = declared_shape(value), value.type.tensor_type.shape.dim
    if declared is None:
        dims.extend(helper.make_tensor_type_proto(1, [None] * len(sizes)).tensor_type.shape.dim)
    elif len(declared) != len(sizes) or any(
        own not in (None, size) and size != FREE for own, size in zip(declared, sizes, strict=True)
    ):
        shown = ", ".join(str(size or "?") for size in declared)
        raise MaskfuseError(f"input {value.name!r} cannot be fixed to {sizes}: the model takes [{shown}]")
    names = [dim.dim_param for dim in dims]
    for dim, size in zip(dims, sizes, strict=True):
        if size == FREE:
            continue
        # Some exporters give every unknown size the same placeholder, which says nothing of their being equal.
        if dim.dim_param.isidentifier() and dim.dim_param != "None" and names.count(dim.dim_param) == 1:
            known, other = named.setdefault(dim.dim_param, (int(size), value.name))
            if known != size:
                raise MaskfuseError(
                    f"the sizes to fix contradict each other: the axis {dim.dim_param!r} is {known} for {other!r}, "
                    f"and {size} for {value.name!r}"
                )
        dim.dim_value = int(size)


def fold_shapes(patch: Patch) -> None:
    """Small constants that come of a Shape become initializers."""
    scope, measured = patch.scope, set[Tensor]()
    for node in scope.nodes:
        if len(node.outputs) == 1 and (node.op in ("Shape", "Size") or not measured.isdisjoint(node.reads)):
            measured.update(
                t for t in node.outputs if t.is_constant and t.elements is not None and t not in scope.outputs
            )
    for tensor in (tensor for tensor in scope.tensors.values() if tensor in measured and tensor in scope.live):
        patch.define(tensor, np.asarray(tensor.value))
