"""Writes what the rules need to know of a sequence's valid steps, and lines that up with the axes of any tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.labels import BATCH, Axis, Label
from maskfuse.graph.view import NotKnown
from maskfuse.lower.mask import Stepped

INT64 = TensorProto.INT64


class Resizing(NamedTuple):
    """What a window makes of a number of steps: `(steps * times + added) // over`."""

    added: int
    times: int = 1
    over: int = 1

    def applied_to(self, steps: int) -> int:
        """The number of steps that the window makes of `steps`."""
        return (steps * self.times + self.added) // self.over

    def written(self, builder: Builder, steps: str) -> str:
        """Writes `applied_to` as nodes, for a number of steps that is known only at run time."""
        if self.times != 1:
            steps = builder.op("Mul", steps, self.times)
        if self.added:
            steps = builder.op("Add", steps, self.added)
        if self.over != 1:
            steps = builder.op("Div", steps, self.over)
        return steps


@dataclass(frozen=True)
class ValidSteps:
    """Which steps of a sequence are valid, as tensors that are written when they are first asked for.

    Each property is the name of a tensor. A grid is [batch, steps], and a column is [batch, 1].
    """

    builder: Builder
    flags: Stepped
    # Whether the valid steps are the first ones of each row.
    come_first: bool
    # The windows that lie between the model's input and these steps.
    resizings: tuple[Resizing, ...] = ()

    @cached_property
    def grid(self) -> str:
        """True at the valid steps."""
        return self.flags.name if self.flags.axis == 1 else self.builder.swap(self.flags.name, 2)

    @cached_property
    def grid_with_empty_rows(self) -> str:
        """A grid that is true at the valid steps, and at every step of a row that has no valid one."""
        return self.builder.op("Or", self.grid, self.builder.op("Equal", self.lengths, 0))

    @cached_property
    def size(self) -> str:
        """The number of steps with the padding, as a one-element vector."""
        return self.builder.axis_size(*self.flags)

    @cached_property
    def positions(self) -> str:
        """The step numbers 0, 1, 2 and so on, padding included."""
        return self.builder.count(self.size)

    @cached_property
    def lengths(self) -> str:
        """A column of the number of valid steps."""
        return self.builder.row_sums(self.builder.cast(self.grid, INT64))

    @cached_property
    def lengths_from_one(self) -> str:
        """The column of lengths with 0 raised to 1, so that it can be divided by and counted back from."""
        return self.builder.floored(self.lengths, 1)

    @cached_property
    def places(self) -> str:
        """A grid of where each step goes when the valid ones are moved to the front, and the others after them."""
        builder = self.builder
        # tract has CumSum for int32, and not for int64.
        counted = builder.op("CumSum", builder.cast(self.grid, TensorProto.INT32), np.array(1, np.int32))
        valid_so_far = builder.cast(counted, INT64)
        masked_before = builder.op("Sub", self.positions, valid_so_far)
        if_valid = builder.op("Sub", valid_so_far, 1)
        if_masked = builder.op("Add", self.lengths, masked_before)
        return builder.op("Where", self.grid, if_valid, if_masked)

    @cached_property
    def order(self) -> str:
        """A grid of the positions of a row's valid steps, and then of its masked ones: the inverse of `places`."""
        builder = self.builder
        positions = builder.op("Expand", self.positions, builder.op("Shape", self.places))
        return builder.op("ScatterElements", positions, self.places, positions, axis=1)

    def mirrored(self) -> ValidSteps:
        """The valid steps of the sequence after each whole row has been reversed."""
        flags = Stepped(self.builder.flip(*self.flags), self.flags.axis)
        return ValidSteps(self.builder, flags, come_first=False, resizings=self.resizings)

    def moved_to_the_front(self) -> ValidSteps:
        """The valid steps of the sequence after those of each row have been moved to its front."""
        flags = Stepped(self.builder.op("Less", self.positions, self.lengths), 1)
        return ValidSteps(self.builder, flags, come_first=True)

    def resized(self, resizing: Resizing) -> ValidSteps:
        """The valid steps after a window has changed their number. They must come first in their rows."""
        builder = self.builder
        positions = builder.count(resizing.written(builder, self.size))
        flags = Stepped(builder.op("Less", positions, resizing.written(builder, self.lengths)), 1)
        return ValidSteps(builder, flags, come_first=True, resizings=(*self.resizings, resizing))


class Placed(NamedTuple):
    """A tensor's name, with what each of its axes holds."""

    name: str
    axes: Sequence[Axis]


def aligned(builder: Builder, values: str, like: Placed, time_axis: int | None = None) -> str:
    """Reshapes a [batch, steps] grid, or without `time_axis` a [batch, 1] column, to broadcast against `like`.

    A tensor without an axis for the batch must be that of a model whose batch is fixed at 1.
    """
    batch_axis = next((index for index, axis in enumerate(like.axes) if BATCH in axis), None)
    # An axis that merges the batch or the steps with other sizes is first written out as one axis for each factor.
    repeats: list[int] = []
    batch_place = None
    time_place = None
    for index, axis in enumerate(like.axes):
        if index not in (batch_axis, time_axis):
            repeats.append(1)
            continue
        for factor in axis:
            if factor == BATCH:
                batch_place = len(repeats)
            elif isinstance(factor, Label) and index == time_axis and time_place is None:
                time_place = len(repeats)
            elif not isinstance(factor, int):
                raise NotKnown("its rows or steps are merged with another dynamic axis")
            repeats.append(factor if isinstance(factor, int) else 1)
    values = _at_places(builder, values, batch_place, time_place, len(repeats))
    if len(repeats) == len(like.axes):
        return values
    sizes: list[Operand] = [[1]] * len(like.axes)
    for index in range(len(like.axes)):
        if index in (batch_axis, time_axis):
            sizes[index] = builder.axis_size(like.name, index)
    return builder.op("Reshape", builder.op("Expand", values, repeats), builder.concat(sizes, 0))


def _at_places(builder: Builder, matrix: str, batch_place: int | None, time_place: int | None, rank: int) -> str:
    """Reshapes a [batch, steps] matrix to `rank` axes, with its two at the given places and all others of size 1.

    A place is None where the matrix has size 1 along that axis.
    """
    if batch_place is None or time_place is None:
        sizes = [-1 if place in (batch_place, time_place) else 1 for place in range(rank)]
        return builder.op("Reshape", matrix, np.array(sizes, np.int64))
    if time_place < batch_place:
        matrix = builder.swap(matrix, 2)
    added = [place for place in range(rank) if place not in (batch_place, time_place)]
    return builder.unsqueeze(matrix, *added) if added else matrix


def rearranged(builder: Builder, data: Placed, time_axis: int, index_grid: str) -> str:
    """The tensor with each row's steps in the order that a grid of positions gives."""
    if len(data.axes[time_axis]) != 1:
        raise NotKnown("its steps are merged with another axis")
    index = aligned(builder, index_grid, data, time_axis)
    index = builder.op("Expand", index, builder.op("Shape", data.name))
    return builder.op("GatherElements", data.name, index, axis=time_axis)
