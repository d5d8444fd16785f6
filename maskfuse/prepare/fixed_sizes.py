"""Fixes the sizes of a model's inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorShapeProto, ValueInfoProto

from maskfuse.errors import UsageError
from maskfuse.graph.declarations import correct_sizes
from maskfuse.graph.model import Model
from maskfuse.graph.protos import declared_shape
from maskfuse.options import Shapes

# In the sizes to fix, an axis that stays as it is.
FREE = -1


class _NamedSize(NamedTuple):
    """The size that was given for an axis with a name, such as "batch"."""

    size: int
    # The first input that it was given for.
    input_name: str


def pinned(source: Model, sizes: Shapes | None) -> Model:
    """A copy of the model whose inputs have the given sizes, and whose outputs have the sizes that follow from those.

    The size of an axis with a name also goes to every other input that has an axis of that name.
    """
    if not sizes:
        return source
    model = source.copy()
    named: dict[str, _NamedSize] = {}
    for name, shape in sizes.items():
        if name not in model.inputs:
            raise UsageError(f"sizes to fix were given for {name!r}, but the model's inputs are {list(model.inputs)}")
        value = model.inputs[name]
        _require_possible_sizes(value, list(shape))
        named = _with_named_sizes(named, value, list(shape))
        _set_sizes(value, list(shape))
    for value in model.inputs.values():
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in named:
                dim.dim_value = named[dim.dim_param].size
    # A model keeps its analysis, so the declarations are corrected in a copy that has not been analysed yet.
    result = model.copy()
    correct_sizes(model.scope, [*result.graph.value_info, *result.graph.output])
    return result


def _require_possible_sizes(value: ValueInfoProto, sizes: list[int]) -> None:
    """Raises unless the sizes are valid, and agree with the rank and the sizes that the input declares."""
    if not value.type.HasField("tensor_type"):
        raise UsageError(f"input {value.name!r} is not a tensor, so it has no sizes to fix")
    if not all(map(_is_valid_size, sizes)):
        raise UsageError(f"the sizes to fix for {value.name!r} must be positive whole numbers or -1, not {sizes}")
    declared = declared_shape(value)
    if declared is None:
        return
    fits = len(declared) == len(sizes) and all(map(_may_become, declared, sizes))
    if not fits:
        shown = ", ".join(str(size or "?") for size in declared)
        raise UsageError(f"input {value.name!r} cannot be fixed to {sizes}: the model takes [{shown}]")


def _is_valid_size(size: object) -> bool:
    if not isinstance(size, (int, np.integer)):
        return False
    return bool(0 < size < 2**31 or size == FREE)


def _may_become(declared: int | None, size: int) -> bool:
    """Whether an axis may be fixed to a size. `declared` is None for a dynamic axis."""
    return declared is None or size in (declared, FREE)


def _with_named_sizes(known: dict[str, _NamedSize], value: ValueInfoProto, sizes: list[int]) -> dict[str, _NamedSize]:
    """The known sizes of named axes, and those that `sizes` gives for this input. Raises if the two disagree."""
    named = dict(known)
    axis_names = [dim.dim_param for dim in value.type.tensor_type.shape.dim]
    # An input that declares no shape has no names.
    for name, size in zip(axis_names, sizes, strict=False):
        # Some exporters give every unknown size the same placeholder, which says nothing of their being equal.
        is_placeholder = not name.isidentifier() or name == "None" or axis_names.count(name) > 1
        if size == FREE or is_placeholder:
            continue
        earlier = named.setdefault(name, _NamedSize(int(size), value.name))
        if earlier.size != size:
            raise UsageError(
                f"the sizes to fix contradict each other: the axis {name!r} is {earlier.size} for "
                f"{earlier.input_name!r}, and {size} for {value.name!r}"
            )
    return named


def _set_sizes(value: ValueInfoProto, sizes: list[int]) -> None:
    """Writes the sizes into an input's declaration, and gives it their rank if it declares none."""
    dims = value.type.tensor_type.shape.dim
    if declared_shape(value) is None:
        dims.extend(TensorShapeProto.Dimension() for _ in sizes)
    for dim, size in zip(dims, sizes, strict=True):
        if size != FREE:
            dim.dim_value = int(size)
