"""Counts the valid steps of each row, and works out the place to which each step moves.

    valid           0  1  0  1  1  0
    valid before    0  0  1  1  2  3      CumSum
    steps after     5  4  3  2  1  0
    place           5  0  4  1  2  3      valid before; a masked step adds the steps after it, to fill the row's end

No two steps share a place: the standard leaves that undefined, and MNN and DirectML get it wrong. No place is
negative either, which MNN misreads.

Counts and places are int32, on which ONNX Runtime is several times faster, and tract has no other CumSum. The native
ops count their steps and rows in that type too. Sizes, which shapes are made of, are int64.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array
from maskfuse.ir.block import Block

COUNT = TensorProto.INT32


def as_count(number: int | list[int]) -> Array:
    """A constant of the type that counts have."""
    return np.array(number, np.int32)


ZERO = as_count(0)
ONE = as_count(1)


def step_numbers(builder: Builder, steps: str) -> str:
    """The counts from 1 to `steps`, as a column."""
    return builder.unsqueeze(builder.cast(builder.count(steps, first=1), COUNT), 1)


class StepCounts:
    """The counts of one mask. A grid is [batch, steps], and a column [batch, 1]."""

    def __init__(self, builder: Builder, block: Block, is_valid: str, has_rows: bool) -> None:
        """An empty sequence gets a dummy step. Without `has_rows`, an empty batch gets a dummy row."""
        self._builder = builder
        self._block = block
        self._is_valid = is_valid
        self._has_rows = has_rows
        # Two grids that are 1 at the valid steps and at the masked ones, and 0 elsewhere. Neither needs a Not.
        marks = builder.before_negation(is_valid)
        marked = builder.cast(marks, COUNT)
        unmarked = builder.op("Sub", ONE, marked)
        self.valid, self._masked = (marked, unmarked) if marks == is_valid else (unmarked, marked)

    @cached_property
    def shape(self) -> str:
        """The grid's shape with the dummies."""
        builder = self._builder
        block = self._block
        if isinstance(block.batch, int) and isinstance(block.steps, int):
            shape = builder.name([block.batch, block.steps])
        else:
            shape = builder.op("Shape", builder.before_negation(self._is_valid))
        return builder.floored(shape, 1)

    def size(self, axis: int) -> str:
        """One size of `shape`, as a one-element vector."""
        fixed = self._fixed_size(axis)
        return self._builder.name([fixed]) if fixed else self._builder.op("Gather", self.shape, [axis])

    def _fixed_size(self, axis: int) -> int | None:
        size = (self._block.batch, self._block.steps)[axis]
        return max(size, 1) if isinstance(size, int) else None

    @cached_property
    def row_count(self) -> str:
        """The number of rows, with the dummy, as a scalar."""
        builder = self._builder
        return builder.cast(self._fixed_size(0) or builder.op("Gather", self.shape, 0), COUNT)

    @cached_property
    def row_numbers(self) -> str:
        """The vector 0, 1, ... with an entry for each row."""
        return self._builder.op("Range", ZERO, self.row_count, ONE)

    @cached_property
    def valid_so_far(self) -> str:
        """A grid with the number of valid steps in the row, up to and including this one."""
        return self._builder.op("CumSum", self.valid, 1)

    @cached_property
    def totals(self) -> str:
        """A column with the number of valid steps in each row."""
        return self._builder.row_sums(self.valid)

    @cached_property
    def true_lengths(self) -> str:
        """The totals as a vector. A dummy row adds an entry that is below 1."""
        builder = self._builder
        if self._has_rows:
            return builder.squeeze(self.totals, 1)
        # Moving the steps changes no row's sum, and is the quickest way to add the dummy row.
        return builder.op("ReduceSum", self.moved(self.valid, self.places, COUNT), axes=[1], keepdims=0)

    @cached_property
    def lengths(self) -> str:
        """A vector with the number of steps that each row runs.

        A row without valid steps runs one of filler. In int8, a length of 0 would corrupt the other rows.
        """
        return self._builder.maximum(self.true_lengths, ONE)

    @cached_property
    def places(self) -> str:
        """A grid that says where each step goes: valid steps to the front in their order, and padding to the end."""
        op = self._builder.op
        valid_before = op("CumSum", self.valid, 1, exclusive=1)
        # A product takes less time than a Where.
        return op("Add", valid_before, op("Mul", self._masked, self._steps_after()))

    @cached_property
    def mirrored_places(self) -> str:
        """The same, with each row's valid steps in the opposite order."""
        builder = self._builder
        from_end = builder.op("Sub", self.totals, self.valid_so_far)
        return builder.where(self._is_valid, from_end, self.places)

    def moved(self, grid: str, places: str, dtype: int) -> str:
        """A grid of this type with each step at its place, and with the dummies. Those hold -1, which any table has."""
        blank = self._builder.full(self.shape, -1, dtype)
        return self._builder.op("ScatterElements", blank, places, grid, axis=1)

    def _steps_after(self) -> str:
        """For each step, the number of steps after it."""
        op = self._builder.op
        steps = self._fixed_size(1)
        if steps:
            return op("Range", as_count(steps - 1), as_count(-1), as_count(-1))
        # These ones have no dummies. onnxslim would take a product of grids with and without them for equal sizes.
        ones = op("Add", self.valid, self._masked)
        return op("CumSum", ones, 1, exclusive=1, reverse=1)
