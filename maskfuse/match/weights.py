"""Reads the cell out of a native LSTM, GRU or RNN node."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from maskfuse.graph.native import BIAS, KERNEL, PEEPHOLES, RECURRENT, Native
from maskfuse.graph.protos import Array
from maskfuse.graph.view import MAX_FOLDED_ELEMENTS, Node, Tensor, upstream
from maskfuse.ir.activations import native_activations
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Cell, Gate
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.match.rows import not_rows

GATE_COUNT = {"LSTM": 4, "GRU": 3, "RNN": 1}
# The steps of an unrolled layer share one copy of each matrix.
_converted: WeakKeyDictionary[Tensor, Array] = WeakKeyDictionary()


def weights_of(tensor: Tensor) -> Array:
    """A constant as float64, in which folding slopes and biases into it rounds nothing that matters."""
    if (tensor := tensor.origin) not in _converted:
        if tensor.value is None:
            raise not_constant(tensor)
        weights = tensor.value.astype(np.float64)
        if not np.isfinite(weights).all():
            raise Refusal("weights", f"the weights {tensor.name!r} hold a NaN or an infinity")
        _converted[tensor] = weights
    return _converted[tensor]


def not_constant(tensor: Tensor) -> Refusal:
    name = tensor.origin.name
    if tensor.value is not None:
        return not_rows(tensor.origin)
    if tensor.is_constant and any((each.size or 0) > MAX_FOLDED_ELEMENTS for each in upstream([tensor])):
        return Refusal("limit", f"the constant {name!r} is too large to fold")
    if tensor.is_constant:
        return Refusal("weights", f"maskfuse could not work out the value of the constant {name!r}")
    if tensor.varies:
        return Refusal(
            "weights", f"the cell uses {mention(tensor.origin)}, which is neither a constant nor one step of a sequence"
        )
    source = tensor.origin
    while source.node and (unknown := [read for read in source.node.reads if not read.is_constant]):
        source = unknown[0].origin
    if source.node:
        return Refusal("weights", f"the weights {name!r} are computed by {source.op}, which maskfuse cannot fold")
    return Refusal(
        "weights",
        f"the initializer {source.name!r} is also a model input, so callers can override it; remove that input",
    )


def cell_from_rows(kind: str, kernels: Array, recurrents: Array, biases: Array, resets_after: bool) -> Cell:
    """From `[gates, units, inputs]`, `[gates, units, units]` and `[2, gates, units]`, in the operator's order."""
    summed, reset_bias = biases.sum(axis=0), None
    if kind == "GRU" and resets_after:
        summed[2], reset_bias = biases[:, 2]
    gates = tuple(Gate(w.T, r.T, b) for w, r, b in zip(kernels, recurrents, summed, strict=True))
    return Cell(kind, gates, DEFAULT_ACTIVATIONS[kind], reset_bias)


def native_cells(node: Node) -> list[Cell]:
    """The cell of each direction of a native node."""
    options = [name for name in ("input_forget", "layout") if node.attributes.get(name)]
    directions = {"forward": 1, "reverse": 1, "bidirectional": 2}.get(Native(node).direction)
    if options or "clip" in node.attributes or not directions:
        raise Refusal("operator", f"it has the option {(options or ['clip' if directions else 'direction'])[0]}")
    count, kernels, recurrents = GATE_COUNT[node.op], weights_of(node.input(KERNEL)), weights_of(node.input(RECURRENT))
    units = recurrents.shape[-1] if recurrents.ndim else 0
    biases = weights_of(given) if (given := node.optional(BIAS)) else np.zeros((directions, 2 * count * units))
    peepholes = weights_of(given) if (given := node.optional(PEEPHOLES)) else np.zeros((directions, 3 * units))
    rows = (directions, count * units)
    found = (kernels.shape[:-1], recurrents.shape[:-1], biases.shape, peepholes.shape)
    if not kernels.size or found != (rows, rows, (directions, 2 * count * units), (directions, 3 * units)):
        raise Refusal("malformed", "its weights do not fit one another")
    activations, cells = native_activations(node), []
    for kernel, recurrent, bias, peeped in zip(kernels, recurrents, biases, peepholes, strict=True):
        by_gate = kernel.reshape(count, units, -1), recurrent.reshape(count, units, -1), bias.reshape(2, count, units)
        cell = cell_from_rows(node.op, *by_gate, bool(node.attributes.get("linear_before_reset")))
        gates = list(cell.gates)
        if peepholes.any():
            gates[:3] = [replace(gate, peephole=own) for gate, own in zip(gates, np.split(peeped, 3), strict=False)]
        cells.append(replace(cell, gates=tuple(gates), activations=activations))
    return cells
