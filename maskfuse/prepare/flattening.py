"""Converts between the shapes that exporters give a step and the matrix of batch by features that matching needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.dims import Shape


class Flattening(Protocol):
    """Writes the nodes that make a matrix of a tensor of one shape, and the nodes that undo that.

    `leading` is the number of further axes, such as time, that come first and stay as they are.
    """

    @property
    def rank(self) -> int:
        """The rank that the tensor has in the source."""

    def to_matrix(self, builder: Builder, data: Operand, leading: int = 0) -> str: ...

    def from_matrix(self, builder: Builder, data: str, leading: int = 0) -> str: ...


@dataclass(frozen=True)
class Vector:
    """[features]: one row, without an axis for the batch."""

    rank = 1

    def to_matrix(self, builder: Builder, data: Operand, leading: int = 0) -> str:
        return builder.unsqueeze(data, leading)

    def from_matrix(self, builder: Builder, data: str, leading: int = 0) -> str:
        return builder.squeeze(data, leading)


@dataclass(frozen=True)
class UnitAxes:
    """A matrix with further axes of size 1, such as [1, batch, features]."""

    axes: tuple[int, ...]

    @property
    def rank(self) -> int:
        return 2 + len(self.axes)

    def to_matrix(self, builder: Builder, data: Operand, leading: int = 0) -> str:
        return builder.squeeze(data, *(leading + axis for axis in self.axes))

    def from_matrix(self, builder: Builder, data: str, leading: int = 0) -> str:
        return builder.unsqueeze(data, *(leading + axis for axis in self.axes))


@dataclass(frozen=True)
class FeatureAxes:
    """The batch, and then several axes of features with fixed sizes, such as [batch, height, width, channels]."""

    sizes: tuple[int, ...]

    @property
    def rank(self) -> int:
        return 1 + len(self.sizes)

    def to_matrix(self, builder: Builder, data: Operand, leading: int = 0) -> str:
        return _with_last_sizes(builder, data, leading + 1, (math.prod(self.sizes),))

    def from_matrix(self, builder: Builder, data: str, leading: int = 0) -> str:
        return _with_last_sizes(builder, data, leading + 1, self.sizes)


@dataclass(frozen=True)
class Columns:
    """[features, batch]: a matrix that has a column for each sequence."""

    rank = 2

    def to_matrix(self, builder: Builder, data: Operand, leading: int = 0) -> str:
        return _with_last_axes_swapped(builder, data, leading)

    def from_matrix(self, builder: Builder, data: str, leading: int = 0) -> str:
        return _with_last_axes_swapped(builder, data, leading)


def flattening_of(shape: Shape | None, is_image: bool = False) -> Flattening | None:
    """How to make a matrix of a tensor whose last axis is features.

    None for a tensor that is a matrix already, and for one with several axes of features that are not all fixed.
    With `is_image`, the first axis is the batch even if its size is 1.
    """
    if not shape or len(shape) == 2:
        return None
    if len(shape) == 1:
        return Vector()
    leading_axes = range(len(shape) - 1)
    longer_axes = [axis for axis in leading_axes if shape[axis] != 1]
    if len(longer_axes) <= 1 and not is_image:
        batch_axis = longer_axes[0] if longer_axes else leading_axes[-1]
        return UnitAxes(tuple(axis for axis in leading_axes if axis != batch_axis))
    fixed_sizes = tuple(size for size in shape[1:] if isinstance(size, int))
    return FeatureAxes(fixed_sizes) if len(fixed_sizes) == len(shape) - 1 else None


def _with_last_sizes(builder: Builder, data: Operand, kept_axes: int, sizes: tuple[int, ...]) -> str:
    """Reshapes all but the first `kept_axes` axes. In a Reshape, a size of 0 keeps the size that the axis has."""
    return builder.op("Reshape", data, [0] * kept_axes + list(sizes))


def _with_last_axes_swapped(builder: Builder, data: Operand, leading: int) -> str:
    return builder.op("Transpose", data, perm=[*range(leading), leading + 1, leading])
