"""Writes an LSTM with a projection as a plain LSTM, with a Dense layer after it.

    m = o * tanh(c);  h = m P;  gates = x W + h R        becomes        gates = x W + m (P R);  and outside, h = m P

A fed h0 need not be any `m P`. It comes in as further features of the first valid step, with R as their weights.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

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

_OPSET_WITH_CUMSUM = 11
# The folded cell may do this many times the source's multiplications, since a native op does them faster.
_MAX_EXTRA_WORK = 1.25


class _ProjectedLstm(NamedTuple):
    # Its recurrent matrices take the projected state, so they have a row for each column of the projection.
    cell: Cell
    # As [units, projected width].
    projection: Array


def fold_projection(patch: Patch, node: Node, loop: Loop, step_overhead: int) -> None:
    """If a loop is one LSTM with a projection, replaces it by a loop of a plain LSTM and a product after that loop.

    `step_overhead` is what one step of a loop costs on the target, counted in multiplications.
    """
    layers = recurrences_of(node)
    if len(layers) != 1 or node.scope.opset < _OPSET_WITH_CUMSUM:
        return
    layer = layers[0]
    lstm = _match_projected_lstm(loop, layer)
    if lstm is None or not _is_worth_folding(lstm, step_overhead):
        return
    builder = patch.builder
    run = _write_folded_layer(builder, node, layer, lstm)
    values = [(output, plain_loop.value_of(builder, output, run)) for output in layer.outputs]
    plain_loop.define_outputs(patch, values)


def _match_projected_lstm(loop: Loop, layer: Recurrence) -> _ProjectedLstm | None:
    """Reads a custom cell as an LSTM whose new hidden state is multiplied by a matrix. None if it is something else."""
    custom = layer.cell
    if not isinstance(custom, CustomCell) or len(custom.states) != 2:
        return None
    old_h, old_c = custom.states
    new_h, new_c = map(custom.step.resolved, custom.updates)
    product = new_h.node
    if old_h is None or old_c is None or not product or not _multiplies_rows(product):
        return None

    # Each tensor of the step is evaluated as a formula, whose leaves are the input and the two old states.
    body = Body(loop, layer.steps, [slot for slot in loop.slots if slot.before in custom.states])
    (h,) = body.value(old_h).true.leaves()
    c_leaves = body.value(old_c).true.leaves()
    (x,) = body.value(custom.x).true.leaves()
    before_projection = body.value(product.input(0)).true
    match = cells.recognise(before_projection, x, projected=h)
    new_h_value = body.value(new_h).true
    new_c_value = body.value(new_c).true
    projection = _right_matrix(product)

    reads_layer_input = isinstance(x.tag, Read) and x.tag.tensor is layer.input.tensor
    has_same_states = match.h is h and [match.c] == c_leaves
    if not reads_layer_input or not has_same_states or not match.new_c:
        return None
    if match.new_c.equals(new_c_value) and new_h_value.equals(match.new_h @ projection):
        return _ProjectedLstm(match.cell, projection)
    return None


def _multiplies_rows(node: Node) -> bool:
    """Whether a node is a matrix product that takes its first input as it is."""
    return node.op in PLAIN_PRODUCTS and not node.attributes.get("transA")


def _right_matrix(product: Node) -> Array:
    """The constant matrix that a MatMul or a Gemm multiplies its rows by."""
    matrix = weights_of(product.input(1))
    return matrix.T if product.attributes.get("transB") else matrix


def _is_worth_folding(lstm: _ProjectedLstm, step_overhead: int) -> bool:
    """Whether the loop that is saved outweighs the larger recurrent matrices, which are `units` wide after folding."""
    units, width = lstm.projection.shape
    input_work = 4 * units * lstm.cell.input_size
    projection_work = units * width
    source_work = input_work + 4 * units * width + projection_work
    folded_work = input_work + 4 * units * units + projection_work
    return bool(folded_work <= _MAX_EXTRA_WORK * source_work + step_overhead)


def _write_folded_layer(builder: Builder, source: Node, layer: Recurrence, lstm: _ProjectedLstm) -> Run:
    """Writes the loop of the plain LSTM, and returns its results with the projection applied."""
    gates = tuple(replace(gate, recurrent=lstm.projection @ gate.recurrent) for gate in lstm.cell.gates)
    cell = replace(lstm.cell, gates=gates)
    x, valid = plain_loop.whole_operands(builder, layer)
    initial_h, initial_c = plain_loop.initial_states(builder, layer, x)
    valid_counts = None
    if layer.initial[0]:
        cell = widened(cell, [gate.recurrent for gate in lstm.cell.gates])
        valid_counts = _count_valid_steps(builder, layer, x, valid)
        x = _with_initial_h_as_features(builder, layer, x, valid_counts, initial_h)
    zeros = plain_loop.zero_rows(builder, x, lstm.cell.hidden_size, layer.dtype)
    run = plain_loop.write_loop(builder, replace(layer, cell=cell), x, valid, (zeros, initial_c))
    stands_for(builder.nodes[-1], source)
    run = _projected(builder, run, lstm.projection.astype(numpy_type(layer.dtype)))
    if valid_counts:
        run = _with_initial_h_until_first_step(builder, run, valid_counts, initial_h)
    return run


def _count_valid_steps(builder: Builder, layer: Recurrence, x: Stepped, valid: Stepped | None) -> str:
    """As [steps, batch, 1]: how many valid steps have run up to each step, in the order that the steps run."""
    batch_by_steps = builder.concat([builder.axis_size(x.name, 1), builder.axis_size(x.name, 0)], 0)
    flags = valid.name if valid else builder.full(batch_by_steps, 1, TensorProto.BOOL)
    if layer.input.reverse:
        flags = builder.flip(flags, 1)
    return plain_loop.valid_so_far(builder, Stepped(flags, 1))


def _with_initial_h_as_features(
    builder: Builder, layer: Recurrence, x: Stepped, valid_counts: str, initial_h: str
) -> Stepped:
    """The input with further features: the initial hidden state at the first valid step, and zeros elsewhere."""
    # The masked steps right after the first valid one have the same count, but the cell never reads them.
    is_first = builder.op("Equal", valid_counts, np.ones((), np.float32))
    features = builder.op("Where", is_first, initial_h, np.zeros((), numpy_type(layer.dtype)))
    if layer.input.reverse:
        features = builder.flip(features, 0)
    return Stepped(builder.concat([x.name, features], 2), 0)


def _projected(builder: Builder, run: Run, projection: Array) -> Run:
    """The results of a loop, with each output multiplied by the projection."""
    matrix = builder.weight(projection)
    sequences = {emit: builder.op("MatMul", value, matrix) for emit, value in run.sequences.items()}
    last = {emit: builder.op("MatMul", value, matrix) for emit, value in run.last.items()}
    return Run(sequences, last, run.final)


def _with_initial_h_until_first_step(builder: Builder, run: Run, valid_counts: str, initial_h: str) -> Run:
    """The results with the initial hidden state wherever no valid step has run yet. The new loop has zeros there."""
    # A zero goes in front, so that there is a last count even for a sequence without steps.
    final_count = builder.op("Gather", builder.with_zeros(valid_counts, 3, before=1), -1)
    initial_at_each_step = builder.op("Expand", initial_h, builder.op("Shape", run.sequences["state"]))
    has_started = plain_loop.is_positive(builder, valid_counts)
    sequence = builder.op("Where", has_started, run.sequences["state"], initial_at_each_step)
    has_ever_started = plain_loop.is_positive(builder, final_count)
    last = builder.op("Where", has_ever_started, run.last["state"], initial_h)
    return Run({**run.sequences, "state": sequence}, {**run.last, "state": last}, run.final)
