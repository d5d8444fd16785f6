"""Spells a layer out, step after step, with no recurrent op and no control flow. The number of steps must be fixed.

p = x W + b, for all steps at once
h0 --> [ Gather(p, 0) + h R --> gates --> Where(valid, new, old) ] --> h1 --> [ Gather(p, 1) ... ] --> ...
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.layout import before_reshapes, joined_parts, step_slice_of
from maskfuse.graph.operators import PLAIN_PRODUCTS
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Cell, CustomCell, Emit, InitialState, Recurrence
from maskfuse.lower import custom
from maskfuse.lower.equations import advance
from maskfuse.lower.mask import valid_steps
from maskfuse.lower.native import States
from maskfuse.lower.outputs import in_final_form, merge, stack_finals
from maskfuse.lower.packing import state_rows
from maskfuse.lower.unmasked import time_major_input

# A step is some fifteen nodes, and converters take minutes over graphs much larger than this gives.
MAX_STEPS = 2048
# From the number of a step and the states before it to those after it.
_StepAt = Callable[[int, States], States]


def can_spell_out(block: Block) -> bool:
    return isinstance(block.steps, int) and 0 < block.steps <= MAX_STEPS


def suits_unusual(block: Block) -> bool:
    """Whether it has a cell that is not one of cuDNN's, and can be spelled out instead."""
    return can_spell_out(block) and not all(member.cell.is_usual for member in block.recurrences)


def is_spelled_out(block: Block) -> bool:
    """Whether the source is plain steps already, with the input product taken out of them."""
    nodes = [tensor.node for member in block.recurrences for tensor in member.interior if tensor.node]
    products = (node for node in nodes if node.op in PLAIN_PRODUCTS)
    reads_input = any(step_slice_of(before_reshapes(x)) for node in products for x in joined_parts(node.input(0)))
    return all(member.form == "unrolled" for member in block.recurrences) and not reads_input


def lower_plain_steps(builder: Builder, block: Block) -> dict[Tensor, str]:
    assert isinstance(block.steps, int)
    flags = [""] * block.steps
    if block.mask:
        by_step = builder.unsqueeze(builder.swap(valid_steps(builder, block, block.mask), 2), 2)
        flags = [builder.op("Gather", by_step, step) for step in range(block.steps)]
    chains: dict[Recurrence, _Chain] = {}

    def sequence(output: BlockOutput) -> str:
        return merge(builder, output, [chains[member].sequence(output.emit) for member in output.members])

    def value_of(output: BlockOutput) -> str:
        if output.is_final:
            return stack_finals(builder, output, [chains[member].final(output) for member in output.members])
        whole = builder.swap(sequence(output), 3) if output.batch_major else sequence(output)
        return in_final_form(builder, output, whole)

    for stage in block.stages:
        x = sequence(stage.source) if stage.source else time_major_input(builder, block)
        for member in stage.recurrences:
            builder.names.layer = member.name
            chains[member] = _Chain(builder, block, member, x, flags)
    return {tensor: value_of(output) for tensor, output in block.outputs.items()}


class _Chain:
    """The steps of one direction. Its lists are in the order that they run."""

    def __init__(self, builder: Builder, block: Block, member: Recurrence, x: str, flags: list[str]) -> None:
        self.builder, self.member, cell = builder, member, member.cell
        self.order = range(len(flags))[:: -1 if member.input.reverse else 1]
        self.flags = [flags[step] for step in self.order]
        self.blank = [builder.full(builder.sizes(block.batch, size), 0, block.dtype) for size in cell.state_sizes]
        self.zeros = self.blank[0]
        if isinstance(cell, CustomCell):
            step_at = _custom_steps(builder, block, cell, x, flags)
        else:
            step_at = _steps(builder, block, cell, x)
        initial = zip(member.initial, self.blank, strict=True)
        self.states = tuple(state_rows(builder, block, state) if state else zeros for state, zeros in initial)
        self.computed: list[str] = []
        self.held: list[str] = []
        for step, flag in zip(self.order, self.flags, strict=True):
            new = step_at(step, self.states)
            self.states = tuple(self._select(flag, *pair) for pair in zip(new, self.states, strict=True))
            self.computed.append(new[0])
            self.held.append(self.states[0])

    def _select(self, flag: str, valid: str, masked: str) -> str:
        return self.builder.op("Where", flag, valid, masked) if flag else valid

    def _emitted(self, emit: Emit) -> list[str]:
        if emit == "state" or (emit == "previous" and not self.member.initial[0]):
            return self.held
        shown = [self.zeros]
        for flag, value in zip(self.flags, self.computed, strict=True):
            shown.append(self._select(flag, value, shown[-1] if emit == "previous" else self.zeros))
        return shown[1:]

    def sequence(self, emit: Emit) -> str:
        """As [steps, batch, hidden], in the block's order of time."""
        emitted = self._emitted(emit)
        return self.builder.concat([self.builder.unsqueeze(emitted[step], 0) for step in self.order], 0)

    def final(self, output: BlockOutput) -> str:
        if output.part != "state":
            return self._emitted(output.emit)[-1]
        if output.emit == "state" or not self.flags[0]:
            return self.states[output.state]
        has_run = functools.reduce(functools.partial(self.builder.op, "Or"), self.flags)
        return self._select(has_run, self.states[output.state], self.blank[output.state])


def _steps(builder: Builder, block: Block, cell: Cell, x: str) -> _StepAt:
    weights = _Weights(builder, cell, numpy_type(block.dtype))
    projected = builder.op("Add", builder.op("MatMul", x, weights.kernel), weights.bias)
    return lambda step, states: advance(
        builder, cell, block.dtype, _Products(weights, builder.op("Gather", projected, step)), states
    )


def _custom_steps(builder: Builder, block: Block, cell: CustomCell, x: str, flags: list[str]) -> _StepAt:
    rows = block.batch if isinstance(block.batch, int) else builder.name(builder.sizes(block.batch))
    count = builder.sizes(block.batch)
    all_rows = builder.rows_of(x, cell.input_size)
    if block.mask and custom.may_raise(cell):
        of_input = {cell.x: all_rows}
    else:
        prepared = custom.prepared(builder, cell, all_rows, builder.op("Mul", count, builder.sizes(block.steps)))
        of_input = dict(zip(custom.input_work(cell), prepared, strict=True))
    contexts = {tensor: state_rows(builder, block, InitialState(tensor)) for tensor in cell.contexts}

    def step_at(step: int, states: States) -> States:
        start, end = (builder.op("Mul", count, number) for number in (step, step + 1))
        given = {tensor: builder.slice(each, start, end, [0]) for tensor, each in of_input.items()}
        return custom.advance(builder, cell, contexts | given, states, rows, is_valid=flags[step])

    return step_at


class _Weights:
    """Stored once for all steps."""

    def __init__(self, builder: Builder, cell: Cell, dtype: np.dtype[np.generic]) -> None:
        def stored(*arrays: Array) -> str:
            return builder.weight(np.concatenate(arrays, axis=-1).astype(dtype))

        self.builder, self.cell = builder, cell
        self.kernel, self.bias = stored(*(g.kernel for g in cell.gates)), stored(*(g.bias for g in cell.gates))
        # A GRU's candidate needs the reset gate first, so it has a product of its own.
        self.joint_count = 2 if cell.kind == "GRU" else len(cell.gates)
        self.joint = stored(*(gate.recurrent for gate in cell.gates[: self.joint_count]))
        self.candidate = stored(cell.gates[-1].recurrent)
        self.reset_bias = "" if cell.reset_bias is None else stored(cell.reset_bias)


@dataclass(frozen=True)
class _Products:
    weights: _Weights
    projected: str

    def gate(self, index: int, hidden: str) -> str:
        weights, builder = self.weights, self.weights.builder
        if index >= weights.joint_count:
            return builder.op("Add", self.of_input(index), builder.op("MatMul", hidden, weights.candidate))
        recurrent = builder.op("MatMul", hidden, weights.joint)
        if weights.cell.kind == "GRU":
            return builder.op("Add", self.of_input(index), builder.split(recurrent, 2, axis=1)[index])
        return builder.split(builder.op("Add", self.projected, recurrent), weights.joint_count, axis=1)[index]

    def of_input(self, index: int) -> str:
        return self.weights.builder.split(self.projected, len(self.weights.cell.gates), axis=1)[index]

    def before_reset(self, hidden: str) -> str:
        weights, builder = self.weights, self.weights.builder
        return builder.op("Add", builder.op("MatMul", hidden, weights.candidate), weights.reset_bias)
