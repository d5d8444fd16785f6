"""Writes a layer as a Loop that assumes nothing of the batch or the number of steps.

    for each step:  new = cell(x[step], state);  state = Where(valid[step], new, state)

That is how a layer is changed on purpose. The new Loop is a source like any other, which every target then fuses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.loop_writer import NewLoop
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Cell, CustomCell, Emit, InitialState, Output, Recurrence
from maskfuse.lower import custom
from maskfuse.lower.equations import advance
from maskfuse.lower.mask import Stepped, valid_steps
from maskfuse.lower.native import States
from maskfuse.lower.unmasked import time_major_input


class Run(NamedTuple):
    # As [steps, batch, hidden], in the order that the steps ran.
    sequences: dict[Emit, str]
    # The last of each of those, which is there even after no steps at all.
    last: dict[Emit, str]
    final: States


def whole_operands(builder: Builder, layer: Recurrence) -> tuple[Stepped, Stepped | None]:
    """The steps that a layer reads, and which of them are valid, both in the order of its input."""
    source = layer.input
    mask = layer.mask
    if source.reverse:
        source = source.mirrored(layer.steps)
        mask = mask and mask.mirrored(layer.steps)
    block = Block([Stage([layer])], source, mask)
    valid = Stepped(valid_steps(builder, block, mask), 1) if mask else None
    return Stepped(time_major_input(builder, block), 0), valid


def valid_so_far(builder: Builder, valid: Stepped) -> str:
    """As [steps, batch, 1]: how many valid steps have come, as a float."""
    flags = builder.unsqueeze(builder.swap(valid.name, 2) if valid.axis else valid.name, 2)
    return builder.op("CumSum", builder.cast(flags, TensorProto.FLOAT), 0)


def is_positive(builder: Builder, counts: str) -> str:
    return builder.op("Greater", counts, np.zeros((), np.float32))


def matrix_of(builder: Builder, state: InitialState, name: str = "") -> str:
    """`name` stands in for the state's tensor."""
    name = name or builder.name(state.tensor)
    return builder.op("Gather", name, state.slice_at[1], axis=state.slice_at[0]) if state.slice_at else name


def zero_rows(builder: Builder, x: Stepped, width: int, dtype: int) -> str:
    return builder.full(builder.concat([builder.axis_size(x.name, 1 - x.axis), [width]], 0), 0, dtype)


def initial_states(builder: Builder, layer: Recurrence, x: Stepped) -> States:
    pairs = zip(layer.initial, layer.cell.state_sizes, strict=True)
    return tuple(
        matrix_of(builder, state) if state else zero_rows(builder, x, size, layer.dtype) for state, size in pairs
    )


def write_loop(outer: Builder, layer: Recurrence, x: Stepped, valid: Stepped | None, initial: States) -> Run:
    """The layer gives the cell and the direction. Both sequences are read whole, and backwards if it runs so."""
    cell = layer.cell
    steps = outer.op("Gather", outer.op("Shape", x.name), x.axis)
    loop = NewLoop(outer, layer.dtype)
    builder = loop.builder
    index = loop.step
    if layer.input.reverse:
        index = builder.op("Sub", builder.op("Sub", steps, 1), index)
    is_valid = valid and builder.unsqueeze(builder.op("Gather", valid.name, index, axis=valid.axis), 1)

    def unless_masked(new: str, otherwise: str) -> str:
        return builder.op("Where", is_valid, new, otherwise) if is_valid else new

    before = tuple(map(loop.carry, initial))
    step = builder.op("Gather", x.name, index, axis=x.axis)
    if isinstance(cell, CustomCell):
        contexts = {tensor: outer.name(tensor) for tensor in cell.contexts}
        new = custom.advance(builder, cell, contexts | {cell.x: step}, before, outer.axis_size(x.name, 1 - x.axis))
    else:
        new = advance(builder, cell, layer.dtype, _Products(builder, cell, layer.dtype, step), before)
    for old, value in zip(before, new, strict=True):
        loop.update(old, unless_masked(value, old))
    zeros = zero_rows(outer, x, cell.hidden_size, layer.dtype)
    shown: dict[Emit, str] = {"state": before[0], "previous": loop.carry(zeros), "zero": loop.carry(zeros)}
    sequences = {}
    for emit, carried in shown.items():
        otherwise = builder.name(np.zeros((), numpy_type(layer.dtype))) if emit == "zero" else carried
        loop.update(carried, value := unless_masked(new[0], otherwise))
        sequences[emit] = loop.stack(value)
    loop.close(steps, layer.name)
    outer.nodes[-1].name = outer.names.node("while", layer.name)
    return Run(
        sequences, {emit: loop.final(carried) for emit, carried in shown.items()}, tuple(map(loop.final, before))
    )


def value_of(builder: Builder, output: Output, run: Run) -> str:
    """One direction's part of an output."""
    if output.part == "sequence":
        value = builder.flip(run.sequences[output.emit], 0) if output.reverse else run.sequences[output.emit]
        value = builder.swap(value, 3) if output.batch_major else value
    elif output.step >= 0:
        value = builder.op("Gather", run.sequences[output.emit], output.step)
    else:
        value = run.final[output.state] if output.state else run.last[output.emit]
    return value if output.stack_axis is None else builder.unsqueeze(value, output.stack_axis)


def define_outputs(patch: Patch, values: Sequence[tuple[Output, str]]) -> None:
    """Where two directions name one tensor, their parts are joined, the forward one first."""
    parts: dict[Tensor, list[tuple[Output, str]]] = {}
    for output, value in values:
        parts.setdefault(output.tensor, []).append((output, value))
    for tensor, own in parts.items():
        axis = own[0][0].stack_axis
        patch.define(tensor, patch.builder.concat([value for _, value in own], 2 if axis is None else axis))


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
