"""Writes a recurrence as a Loop that assumes nothing of the batch or the number of steps.

for each step:  new = cell(x[step], state);  state = Where(valid[step], new, state)
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.draft import Draft
from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Cell, Emit, Recurrence, State
from maskfuse.lower.equations import advance
from maskfuse.lower.loop_body import LoopBody
from maskfuse.lower.native import States


class Stepped(NamedTuple):
    """A tensor's name, and its axis of time."""

    name: str
    axis: int


class Lengths(NamedTuple):
    """A column of int64. The steps below it are valid, or with `inverted` the others."""

    name: str
    inverted: bool


class Run(NamedTuple):
    # As [steps, batch, hidden], in the order that the steps ran.
    sequences: dict[Emit, str]
    final: States


def flags_of(builder: Builder, tensor: Tensor, padding: float | None, inverted: bool) -> str:
    """A matrix that is true at the valid steps, with the tensor's first two axes."""
    flags = builder.op("Reshape", tensor.name, [0, 0]) if tensor.rank == 3 else tensor.name
    if padding:
        flags, inverted = builder.op("Equal", flags, np.array(padding, numpy_type(tensor.dtype))), not inverted
    elif tensor.dtype != TensorProto.BOOL:
        flags = builder.cast(flags, TensorProto.BOOL)
    return builder.op("Not", flags) if inverted else flags


def matrix_of(builder: Builder, state: State) -> str:
    if state.slice_at is None:
        return state.tensor.name
    return builder.op("Gather", state.tensor.name, state.slice_at[1], axis=state.slice_at[0])


def zero_state(builder: Builder, recurrence: Recurrence, x: Stepped) -> str:
    shape = builder.concat([builder.axis_size(x.name, 1 - x.axis), [recurrence.cell.hidden_size]], 0)
    return builder.full(shape, 0, recurrence.dtype)


def write_loop(
    draft: Draft,
    recurrence: Recurrence,
    x: Stepped,
    valid: Stepped | Lengths | None,
    initial: States,
    emits: Collection[Emit],
) -> Run:
    outer, dtype = draft.builder, recurrence.dtype
    steps = outer.op("Gather", outer.op("Shape", x.name), x.axis)
    zeros = zero_state(outer, recurrence, x)
    loop = LoopBody(outer, dtype)
    builder, index = loop.builder, loop.step
    if recurrence.input.reverse:
        index = builder.op("Sub", builder.op("Sub", steps, 1), index)

    def unless_masked(new: str, otherwise: str) -> str:
        if isinstance(valid, Stepped):
            is_valid = builder.unsqueeze(builder.op("Gather", valid.name, index, axis=valid.axis), 1)
            return builder.op("Where", is_valid, new, otherwise)
        if isinstance(valid, Lengths):
            below, above = (otherwise, new) if valid.inverted else (new, otherwise)
            return builder.op("Where", builder.op("Less", index, valid.name), below, above)
        return new

    before = States(*(name and loop.carry(name) for name in initial))
    products = _Products(builder, recurrence.cell, dtype, builder.op("Gather", x.name, index, axis=x.axis))
    new = advance(builder, recurrence.cell, dtype, products, before)
    for old, value in zip(before, new, strict=True):
        if old:
            loop.update(old, unless_masked(value, old))
    shown: dict[Emit, str] = {}
    for emit in emits:
        otherwise = builder.name(np.zeros((), numpy_type(dtype))) if emit == "zero" else before.hidden
        if emit == "previous":
            otherwise = loop.carry(zeros)
            loop.update(otherwise, unless_masked(new.hidden, otherwise))
        shown[emit] = unless_masked(new.hidden, otherwise)
        loop.stack(shown[emit])
    loop.close(steps, recurrence.name)
    draft.loops[outer.nodes[-1].name] = recurrence
    final = States(*(name and loop.final[name] for name in before))
    return Run({emit: loop.stacked[value] for emit, value in shown.items()}, final)


@dataclass(frozen=True)
class _Products:
    builder: Builder
    cell: Cell
    dtype: int
    x: str

    def gate(self, index: int, hidden: str) -> str:
        return self.builder.op("Add", self.of_input(index), self._times(hidden, self.cell.gates[index].recurrent))

    def of_input(self, index: int) -> str:
        gate = self.cell.gates[index]
        return self.builder.op("Add", self._times(self.x, gate.kernel), self._weight(gate.bias))

    def before_reset(self, hidden: str) -> str:
        assert self.cell.reset_bias is not None
        product = self._times(hidden, self.cell.gates[2].recurrent)
        return self.builder.op("Add", product, self._weight(self.cell.reset_bias))

    def _times(self, rows: str, matrix: Array) -> str:
        return self.builder.op("MatMul", rows, self._weight(matrix))

    def _weight(self, array: Array) -> str:
        return self.builder.weight(array.astype(numpy_type(self.dtype)))
