"""Writes a layer as a Loop that assumes nothing of the batch or the number of steps.

    for each step:  new = cell(x[step], state);  state = Where(valid[step], new, state)

That is how a layer is changed on purpose. The new Loop is a source like any other, which every target then fuses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.loop_writer import NewLoop
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import WAS_NATIVE, Tensor
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import NATIVE_FORM, CustomCell, Emit, Output, Recurrence
from maskfuse.lower import custom
from maskfuse.lower.equations import write_step
from maskfuse.lower.mask import Stepped, if_valid, valid_steps
from maskfuse.lower.products import MatMulProducts
from maskfuse.lower.states import States, matrix_of
from maskfuse.lower.unmasked import time_major_input


class Run(NamedTuple):
    """The results of a Loop that `write_loop` wrote, for each thing that a masked step may emit."""

    # As [steps, batch, hidden], in the order that the steps ran.
    sequences: dict[Emit, str]
    # The last step of each of the sequences, which is there even after no steps at all.
    last: dict[Emit, str]
    final: States


def whole_operands(builder: Builder, layer: Recurrence) -> tuple[Stepped, Stepped | None]:
    """The steps that a layer reads, and which of them are valid, both in the order of its input tensor."""
    source = layer.input
    mask = layer.mask
    if source.reverse:
        source = source.mirrored(layer.steps)
        mask = mask.mirrored(layer.steps) if mask else None
    block = Block([Stage([layer])], source, mask)
    valid = Stepped(valid_steps(builder, block, mask), 1) if mask else None
    return Stepped(time_major_input(builder, block), 0), valid


def valid_so_far(builder: Builder, valid: Stepped) -> str:
    """Floats of [steps, batch, 1] that count each row's valid steps, up to and including the step."""
    time_major = valid.name if valid.axis == 0 else builder.swap(valid.name, 2)
    flags = builder.cast(builder.unsqueeze(time_major, 2), TensorProto.FLOAT)
    return builder.op("CumSum", flags, 0)


def is_positive(builder: Builder, counts: str) -> str:
    """Writes `counts > 0` for a tensor of float32."""
    return builder.op("Greater", counts, np.zeros((), np.float32))


def zero_rows(builder: Builder, x: Stepped, width: int, dtype: int) -> str:
    """Zeros of [batch, width], for the batch that the sequence `x` has."""
    shape = builder.concat([_batch_size(builder, x), [width]], 0)
    return builder.full(shape, 0, dtype)


def _batch_size(builder: Builder, x: Stepped) -> str:
    """The size of the one of a sequence's first two axes that is not time."""
    return builder.axis_size(x.name, 1 - x.axis)


def initial_states(builder: Builder, layer: Recurrence, x: Stepped) -> States:
    """The layer's initial states as matrices. Where the source gives none, they are zeros for the batch of `x`."""
    states = []
    for state, width in zip(layer.initial, layer.cell.state_sizes, strict=True):
        states.append(matrix_of(builder, state) if state else zero_rows(builder, x, width, layer.dtype))
    return tuple(states)


def write_loop(outer: Builder, layer: Recurrence, x: Stepped, valid: Stepped | None, initial: States) -> Run:
    """Writes a Loop that runs the layer's cell over all steps of `x`, and holds its states where `valid` is false.

    For a backward layer, the Loop reads both sequences from their end.
    """
    steps = outer.op("Gather", outer.op("Shape", x.name), x.axis)
    loop = NewLoop(outer, layer.dtype)
    body = loop.builder
    position = loop.step
    if layer.input.reverse:
        position = body.op("Sub", body.op("Sub", steps, 1), position)
    is_valid = ""
    if valid:
        is_valid = body.unsqueeze(body.op("Gather", valid.name, position, axis=valid.axis), 1)

    before = tuple(loop.carry(state) for state in initial)
    after = _write_step_at(loop, layer, x, position, before)
    for old, new in zip(before, after, strict=True):
        loop.update(old, if_valid(body, is_valid, new, old))

    # The loop carries one output for each thing that a masked step may emit. Those that nothing reads are dropped.
    zeros = zero_rows(outer, x, layer.cell.hidden_size, layer.dtype)
    carried_outputs: dict[Emit, str] = {"state": before[0], "previous": loop.carry(zeros), "zero": loop.carry(zeros)}
    sequences = {}
    for emit, carried in carried_outputs.items():
        when_masked = body.name(np.zeros((), numpy_type(layer.dtype))) if emit == "zero" else carried
        emitted = if_valid(body, is_valid, after[0], when_masked)
        loop.update(carried, emitted)
        sequences[emit] = loop.stack(emitted)

    loop.close(steps, layer.name)
    # Reports take a layer's name from its Loop, which exporters call "while".
    outer.nodes[-1].name = outer.names.node("while", layer.name)
    if layer.form == NATIVE_FORM or layer.node.was_native:
        outer.nodes[-1].doc_string = WAS_NATIVE
    last = {emit: loop.final(carried) for emit, carried in carried_outputs.items()}
    final = tuple(loop.final(state) for state in before)
    return Run(sequences, last, final)


def _write_step_at(loop: NewLoop, layer: Recurrence, x: Stepped, position: str, states: States) -> States:
    """Writes the layer's cell into the loop's body, for the step of `x` at `position`. Returns the new states."""
    body = loop.builder
    cell = layer.cell
    features = body.op("Gather", x.name, position, axis=x.axis)
    if isinstance(cell, CustomCell):
        given = {context: loop.outer.name(context) for context in cell.contexts}
        given[cell.x] = features
        return custom.write_step(body, cell, given, states, _batch_size(loop.outer, x))
    return write_step(body, cell, layer.dtype, MatMulProducts(body, cell, layer.dtype, features), states)


def value_of(builder: Builder, output: Output, run: Run) -> str:
    """One direction's part of an output of the source, taken from the results of its new Loop."""
    if output.part == "sequence":
        value = run.sequences[output.emit]
        if output.reverse:
            value = builder.flip(value, 0)
        if output.batch_major:
            value = builder.swap(value, 3)
    elif output.step >= 0:
        value = builder.op("Gather", run.sequences[output.emit], output.step)
    elif output.state == 0:
        value = run.last[output.emit]
    else:
        value = run.final[output.state]
    if output.stack_axis is None:
        return value
    return builder.unsqueeze(value, output.stack_axis)


def define_outputs(patch: Patch, values: Sequence[tuple[Output, str]]) -> None:
    """Replaces each output's tensor by its new value. Two directions of one tensor are joined in order."""
    parts: dict[Tensor, list[str]] = {}
    axes: dict[Tensor, int] = {}
    for output, value in values:
        parts.setdefault(output.tensor, []).append(value)
        # Directions that are not stacked lie side by side, along the features.
        axes.setdefault(output.tensor, 2 if output.stack_axis is None else output.stack_axis)
    for tensor, by_direction in parts.items():
        patch.define(tensor, patch.builder.concat(by_direction, axes[tensor]))
