"""Writes an LSTM with a projection as a plain LSTM, with a Dense layer after it.

    m = o * tanh(c);  h = m P;  gates = x W + h R        becomes        gates = x W + m (P R);  and outside, h = m P

A fed h0 need not be any `m P`. It comes in as further features of the first valid step, with R as their weights.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.operators import PLAIN_PRODUCTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Loop, Node
from maskfuse.ir.recurrence import Cell, CustomCell, Recurrence
from maskfuse.lower import plain_loop
from maskfuse.lower.mask import Stepped
from maskfuse.lower.native import widened
from maskfuse.lower.plain_loop import Run
from maskfuse.match import cells
from maskfuse.match.forms.loop import recurrences_of
from maskfuse.match.loop_cells import Body
from maskfuse.match.reads import Read
from maskfuse.match.weights import weights_of
from maskfuse.prepare.loops import stands_for


def fold_projection(patch: Patch, node: Node, loop: Loop, step_overhead: int) -> None:
    layers = recurrences_of(node)
    if len(layers) != 1 or node.scope.opset < 11 or not (found := _projected_lstm(loop, layers[0], step_overhead)):
        return
    builder, layer, (cell, projection) = patch.builder, layers[0], found
    folded = replace(cell, gates=tuple(replace(gate, recurrent=projection @ gate.recurrent) for gate in cell.gates))
    x, valid = plain_loop.whole_operands(builder, layer)
    hidden, memory = plain_loop.initial_states(builder, layer, x)
    rank = ""
    if layer.initial[0]:
        folded = widened(folded, [gate.recurrent for gate in cell.gates])
        x, rank = _with_initial_output(builder, layer, x, valid, hidden)
    zeros = plain_loop.zero_rows(builder, x, cell.hidden_size, layer.dtype)
    run = plain_loop.write_loop(builder, replace(layer, cell=folded), x, valid, (zeros, memory))
    stands_for(builder.nodes[-1], node)
    matrix = builder.weight(projection.astype(numpy_type(layer.dtype)))
    sequences, last = ({emit: builder.op("MatMul", m, matrix) for emit, m in each.items()} for each in run[:2])
    if rank:
        has_run = builder.op("Gather", builder.with_zeros(rank, 3, before=1), -1)
        before = builder.op("Expand", hidden, builder.op("Shape", sequences["state"]))
        sequences["state"] = builder.op("Where", plain_loop.is_positive(builder, rank), sequences["state"], before)
        last["state"] = builder.op("Where", plain_loop.is_positive(builder, has_run), last["state"], hidden)
    projected = Run(sequences, last, run.final)
    plain_loop.define_outputs(patch, [(each, plain_loop.value_of(builder, each, projected)) for each in layer.outputs])


def _projected_lstm(loop: Loop, layer: Recurrence, step_overhead: int) -> tuple[Cell, Array] | None:
    """The cell, with recurrent matrices as wide as the projection, and that projection."""
    custom = layer.cell
    if (
        not isinstance(custom, CustomCell)
        or len(custom.states) != 2
        or custom.states[0] is None
        or custom.states[1] is None
    ):
        return None
    product = custom.step.resolved(custom.updates[0]).node
    if not product or product.op not in PLAIN_PRODUCTS or product.attributes.get("transA"):
        return None
    body = Body(loop, layer.steps, [slot for slot in loop.slots if slot.before in custom.states])
    h, c, x = (body.value(tensor).true for tensor in (*custom.states[:1], custom.states[1], custom.x) if tensor)
    (state,), (leaf,) = h.leaves(), x.leaves()
    is_whole_input = isinstance(leaf.tag, Read) and leaf.tag.tensor is layer.input.tensor
    match = cells.recognise(body.value(product.input(0)).true, leaf, projected=state)
    new_h, new_c = (body.value(custom.step.resolved(update)).true for update in custom.updates)
    projection = weights_of(product.input(1)).T if product.attributes.get("transB") else weights_of(product.input(1))
    is_lstm = match.h is state and match.new_c and match.new_c.equals(new_c) and [match.c] == c.leaves()
    if not (is_whole_input and is_lstm and new_h.equals(match.new_h @ projection)):
        return None
    (units, width), inputs = projection.shape, match.cell.input_size
    folded, own = units * (4 * units + 4 * inputs + width), units * (5 * width + 4 * inputs)
    return (match.cell, projection) if folded <= 1.25 * own + step_overhead else None


def _with_initial_output(
    builder: Builder, layer: Recurrence, x: Stepped, valid: Stepped | None, hidden: str
) -> tuple[Stepped, str]:
    """The wider input, and the number of valid steps so far, in the order that the steps run."""
    grid = builder.concat([builder.axis_size(x.name, 1), builder.axis_size(x.name, 0)], 0)
    flags = valid.name if valid else builder.full(grid, 1, TensorProto.BOOL)
    flags = builder.flip(flags, 1) if layer.input.reverse else flags
    rank = plain_loop.valid_so_far(builder, Stepped(flags, 1))
    # A masked step that has the same count is never read.
    is_first = builder.op("Equal", rank, np.ones((), np.float32))
    extra = builder.op("Where", is_first, hidden, np.zeros((), numpy_type(layer.dtype)))
    extra = builder.flip(extra, 0) if layer.input.reverse else extra
    return Stepped(builder.concat([x.name, extra], 2), 0), rank
