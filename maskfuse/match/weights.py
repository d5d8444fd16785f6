"""Reads constants as weights, and the cells out of a native LSTM, GRU or RNN node."""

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
_DIRECTION_COUNT = {"forward": 1, "reverse": 1, "bidirectional": 2}
# An LSTM's first three gates may have peepholes. Its candidate has none.
_PEEPHOLE_COUNT = 3
# The steps of an unrolled layer share one copy of each matrix.
_converted: WeakKeyDictionary[Tensor, Array] = WeakKeyDictionary()


def weights_of(tensor: Tensor) -> Array:
    """A constant as float64, in which folding slopes and biases into it rounds nothing that matters."""
    tensor = tensor.origin
    if tensor not in _converted:
        if tensor.value is None:
            raise not_constant(tensor)
        weights = tensor.value.astype(np.float64)
        if not np.isfinite(weights).all():
            raise Refusal("weights", f"the weights {tensor.name!r} hold a NaN or an infinity")
        _converted[tensor] = weights
    return _converted[tensor]


def not_constant(tensor: Tensor) -> Refusal:
    """Says why a tensor that a cell uses cannot be taken as its weights."""
    name = tensor.origin.name
    if tensor.value is not None:
        return not_rows(tensor.origin)
    if tensor.is_constant:
        if any((source.size or 0) > MAX_FOLDED_ELEMENTS for source in upstream([tensor])):
            return Refusal("limit", f"the constant {name!r} is too large to fold")
        return Refusal("weights", f"maskfuse could not work out the value of the constant {name!r}")
    if tensor.varies:
        reason = f"the cell uses {mention(tensor.origin)}, which is neither a constant nor one step of a sequence"
        return Refusal("weights", reason)
    source = _first_unknown(tensor.origin)
    if source.node:
        return Refusal("weights", f"the weights {name!r} are computed by {source.op}, which maskfuse cannot fold")
    reason = f"the initializer {source.name!r} is also a model input, so callers can override it; remove that input"
    return Refusal("weights", reason)


def _first_unknown(tensor: Tensor) -> Tensor:
    """Follows operands that are not constant upstream, to a graph input or to a node that reads only constants."""
    while tensor.node:
        unknown = [operand for operand in tensor.node.reads if not operand.is_constant]
        if not unknown:
            break
        tensor = unknown[0].origin
    return tensor


def cell_from_rows(kind: str, kernels: Array, recurrents: Array, biases: Array, resets_after: bool) -> Cell:
    """A cell with the default activations, from weights whose gates are in the operator's order.

    The kernels are [gates, units, inputs] and the recurrent matrices [gates, units, units]. The biases are
    [2, gates, units], for the input product and then for the recurrent one.
    """
    input_biases, recurrent_biases = biases
    summed = biases.sum(axis=0)
    reset_bias = None
    if kind == "GRU" and resets_after:
        # The reset gate scales the candidate's recurrent bias, so that one cannot be added to the other.
        summed[2] = input_biases[2]
        reset_bias = recurrent_biases[2]
    gates = []
    for kernel, recurrent, bias in zip(kernels, recurrents, summed, strict=True):
        gates.append(Gate(kernel.T, recurrent.T, bias))
    return Cell(kind, tuple(gates), DEFAULT_ACTIVATIONS[kind], reset_bias)


def native_cells(node: Node) -> list[Cell]:
    """The cell of each direction of a native node."""
    _refuse_rare_options(node)
    kernels, recurrents, biases, peepholes = _native_weights(node)
    activations = native_activations(node)
    gates = GATE_COUNT[node.op]
    units = recurrents.shape[-1]
    cells = []
    for direction in range(len(kernels)):
        cell = cell_from_rows(
            node.op,
            kernels[direction].reshape(gates, units, -1),
            recurrents[direction].reshape(gates, units, -1),
            biases[direction].reshape(2, gates, units),
            resets_after=bool(node.attributes.get("linear_before_reset")),
        )
        if peepholes.any():
            cell = _with_peepholes(cell, peepholes[direction])
        cells.append(replace(cell, activations=activations))
    return cells


def _refuse_rare_options(node: Node) -> None:
    """Raises for an attribute of a native node that a `Cell` or a `Recurrence` has no place for."""
    for option in ("input_forget", "layout"):
        if node.attributes.get(option):
            raise Refusal("operator", f"it has the option {option}")
    if Native(node).direction not in _DIRECTION_COUNT:
        raise Refusal("operator", "it has the option direction")
    if "clip" in node.attributes:
        raise Refusal("operator", "it has the option clip")


def _native_weights(node: Node) -> tuple[Array, Array, Array, Array]:
    """A native node's W, R, B and P, with zeros for those that it omits. Raises unless their shapes fit."""
    directions = _DIRECTION_COUNT[Native(node).direction]
    kernels = weights_of(node.input(KERNEL))
    recurrents = weights_of(node.input(RECURRENT))
    units = recurrents.shape[-1] if recurrents.ndim else 0
    rows = GATE_COUNT[node.op] * units
    bias_shape = (directions, 2 * rows)
    peephole_shape = (directions, _PEEPHOLE_COUNT * units)
    biases = _weights_or_zeros(node.optional(BIAS), bias_shape)
    peepholes = _weights_or_zeros(node.optional(PEEPHOLES), peephole_shape)
    matrices_fit = kernels.size > 0 and kernels.shape[:-1] == recurrents.shape[:-1] == (directions, rows)
    if not matrices_fit or biases.shape != bias_shape or peepholes.shape != peephole_shape:
        raise Refusal("malformed", "its weights do not fit one another")
    return kernels, recurrents, biases, peepholes


def _weights_or_zeros(tensor: Tensor | None, shape: tuple[int, int]) -> Array:
    return weights_of(tensor) if tensor else np.zeros(shape)


def _with_peepholes(cell: Cell, peepholes: Array) -> Cell:
    """An LSTM cell with the peepholes of its first three gates, which lie end to end in one vector."""
    gates = list(cell.gates)
    for index, peephole in enumerate(np.split(peepholes, _PEEPHOLE_COUNT)):
        gates[index] = replace(gates[index], peephole=peephole)
    return replace(cell, gates=tuple(gates))
