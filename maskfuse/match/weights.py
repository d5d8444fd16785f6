"""Reads the cell out of a native LSTM, GRU or RNN node."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np

from maskfuse.graph.protos import NATIVE_OPS, Array
from maskfuse.graph.view import Node, Tensor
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
    if tensor.compute:
        return Refusal("limit", f"the constant {name!r} is too large to fold, or its data cannot be read")
    if tensor.varies:
        return Refusal(
            "weights", f"the cell uses {mention(tensor.origin)}, which is neither a constant nor one step of a sequence"
        )
    source = tensor.origin
    while source.node and (unknown := [read for read in source.node.reads if not read.compute]):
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


def is_plain_step(node: Node) -> bool:
    """Whether it is a native op that takes one step forward for every row."""
    is_forward = node.attributes.get("direction", b"forward") == b"forward" and not node.attributes.get("layout")
    return node.op in NATIVE_OPS and is_forward and (node.input(0).shape or ())[:1] == (1,) and not node.optional(4)


def plain_cell(node: Node) -> Cell:
    """For a forward node with default activations, as PyTorch writes for one scripted LSTMCell step."""
    allowed = {"hidden_size": node.attributes.get("hidden_size"), "direction": b"forward", "layout": 0}
    allowed |= {"activations": [activation.name.encode() for activation in DEFAULT_ACTIVATIONS[node.op]]}
    options = {name: value for name, value in node.attributes.items() if name != "linear_before_reset"}
    if (
        any(allowed.get(name, 0) != value or name == "clip" for name, value in options.items())
        or node.optional(4)
        or node.optional(7)
    ):
        raise Refusal("operator", f"each step runs a native {node.op} with options that maskfuse does not merge")
    count = GATE_COUNT[node.op]
    kernels, recurrents = weights_of(node.input(1)), weights_of(node.input(2))
    units = recurrents.shape[2]
    biases = weights_of(bias) if (bias := node.optional(3)) else np.zeros(2 * count * units)
    return cell_from_rows(
        node.op,
        kernels.reshape(count, units, -1),
        recurrents.reshape(count, units, units),
        biases.reshape(2, count, units),
        bool(node.attributes.get("linear_before_reset")),
    )
