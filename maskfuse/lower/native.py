"""Writes the LSTM, GRU or RNN node.

    x [steps, rows, inputs] --+
    W, R, B ------------------+--> LSTM --> Y [steps, directions, rows, hidden], Y_h, Y_c
    lengths, initial states --+

Every output is named here. What becomes of those that nothing reads is up to `workarounds/`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import SMALL, Scope
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Cell, Recurrence
from maskfuse.lower.states import States


class Weights(NamedTuple):
    """The names of a native op's inputs W, R, B and P."""

    kernel: str
    recurrent: str
    bias: str
    # The empty name for a cell without peepholes.
    peepholes: str


@dataclass(frozen=True)
class NativeOp:
    """A native operator with its weights in place. Two cells make it bidirectional, the forward one first."""

    layer: str
    cells: Sequence[Cell]
    weights: Weights

    @staticmethod
    def store(builder: Builder, layer: str, cells: Sequence[Cell], dtype: int) -> NativeOp:
        """Stores the weights of the cells as new initializers, and returns the op that reads them."""
        by_weight = zip(*(_arrays(cell) for cell in cells), strict=True)
        kernel, recurrent, bias, peepholes = (np.stack(parts).astype(numpy_type(dtype)) for parts in by_weight)
        weights = Weights(
            builder.weight(kernel),
            builder.weight(recurrent),
            builder.weight(bias),
            builder.weight(peepholes) if cells[0].has_peepholes else "",
        )
        return NativeOp(layer, cells, weights)

    def widened(self, builder: Builder, columns: Array) -> NativeOp:
        """The op with more input channels, whose weights `columns` are [directions, gates * hidden, channels]."""
        kernel = builder.concat([self.weights.kernel, columns], 2)
        return replace(self, weights=self.weights._replace(kernel=kernel))

    def write(self, builder: Builder, x: str, lengths: str, initial: States) -> tuple[str, States]:
        """Writes the node, and returns its output Y and its final states.

        `x` is [steps, rows, inputs], and states are [directions, rows, hidden]. `lengths` and `initial` may be empty.
        """
        cell = self.cells[0]
        weights = self.weights
        hidden = initial[0] if initial else ""
        cell_state = initial[1] if len(initial) > 1 else ""
        inputs = [x, weights.kernel, weights.recurrent, weights.bias, lengths, hidden, cell_state, weights.peepholes]
        output_count = 1 + len(cell.state_sizes)
        sequence, *final = builder.node(cell.kind, inputs, output_count, self.layer, **node_attributes(self.cells))
        return sequence, tuple(final)


class WeightStore:
    """Where a block's weights come from.

    Each node normally has initializers of its own, which is what quantisation tools look for. The branches of an If
    share one copy instead, and derive the rest by nodes that ONNX Runtime folds when it loads the model.
    """

    def __init__(self, builder: Builder, block: Block, shared: bool = False, computes_in_int8: bool = False) -> None:
        """`shared` keeps one copy in the graph of `builder`. `computes_in_int8` says that int8 kernels may run."""
        self.builder = builder
        self.dtype = block.dtype
        self.shared = shared
        self.computes_in_int8 = computes_in_int8
        # Whether the weights will be stored as int8 again, which takes each matrix as the source has it.
        self.source_is_int8 = has_int8_weights(block.recurrences[0].node.scope)
        self._stored: dict[Recurrence, Weights] = {}

    def op_for(self, builder: Builder, members: Sequence[Recurrence]) -> NativeOp:
        """The native op for one direction or for two, with weights that the graph of `builder` can read."""
        cells = [member.gated_cell for member in members]
        layer = members[0].name
        if not self.shared:
            return NativeOp.store(builder, layer, cells, self.dtype)
        by_direction = [self._shared_weights(member) for member in members]
        joined = []
        for names in zip(*by_direction, strict=True):
            joined.append(builder.concat(names, 0) if names[0] else "")
        weights = Weights(*joined)
        # ONNX Runtime packs a matrix beforehand only if it is stored at most one graph further out. A Reshape is
        # folded into such a copy. `quantize_dynamic` too crashes on an LSTM in a branch whose W is stored outside it.
        kernel = builder.op("Reshape", weights.kernel, [0, 0, -1])
        recurrent = builder.op("Reshape", weights.recurrent, [0, 0, -1])
        return NativeOp(layer, cells, weights._replace(kernel=kernel, recurrent=recurrent))

    def _shared_weights(self, member: Recurrence) -> Weights:
        """The weights of one direction, which are stored when they are first asked for."""
        if member not in self._stored:
            self._stored[member] = NativeOp.store(self.builder, member.name, [member.gated_cell], self.dtype).weights
        return self._stored[member]


def has_int8_weights(scope: Scope) -> bool:
    """Whether this graph, or one around it, holds a large constant of 8-bit integers."""
    for tensor in scope.tensors.values():
        is_int8 = tensor.dtype in (TensorProto.INT8, TensorProto.UINT8)
        if is_int8 and tensor.is_constant and (tensor.size or 0) > SMALL:
            return True
    return scope.parent is not None and has_int8_weights(scope.parent)


def widened(cell: Cell, columns: list[Array]) -> Cell:
    """The cell with more inputs. `columns` has each gate's weights for them, as [new inputs, hidden]."""
    gates = []
    for gate, added in zip(cell.gates, columns, strict=True):
        gates.append(replace(gate, kernel=np.vstack([gate.kernel, added])))
    return replace(cell, gates=tuple(gates))


def node_attributes(cells: Sequence[Cell]) -> dict[str, Any]:
    """The attributes of the native op for one cell, or for a forward and a backward one. None leaves one out."""
    first = cells[0]
    attributes: dict[str, Any] = {"hidden_size": first.hidden_size}
    if len(cells) == 2:
        attributes["direction"] = "bidirectional"
    if first.reset_bias is not None:
        attributes["linear_before_reset"] = 1
    # The CUDA provider hands a node back to the CPU if it so much as has an alpha, so defaults are left out.
    if first.activations != DEFAULT_ACTIVATIONS[first.kind]:
        activations = first.activations * len(cells)
        attributes["activations"] = [activation.name for activation in activations]
        # These lists have an entry only for each activation that takes the parameter.
        alphas = [activation.alpha for activation in activations if activation.alpha is not None]
        betas = [activation.beta for activation in activations if activation.beta is not None]
        attributes["activation_alpha"] = alphas or None
        attributes["activation_beta"] = betas or None
    return attributes


def _arrays(cell: Cell) -> tuple[Array, Array, Array, Array]:
    """One direction's W, R, B and P, laid out as the native op wants them."""
    zeros = np.zeros(cell.hidden_size)
    kernel = np.concatenate([gate.kernel.T for gate in cell.gates])
    recurrent = np.concatenate([gate.recurrent.T for gate in cell.gates])
    # B has two biases for each gate. The second is zero, except for a GRU's reset bias.
    first_biases = [gate.bias for gate in cell.gates]
    second_biases = [zeros] * len(cell.gates)
    if cell.reset_bias is not None:
        second_biases[-1] = cell.reset_bias
    # An LSTM's fourth gate, the candidate, has no peephole.
    peepholes = [zeros if gate.peephole is None else gate.peephole for gate in cell.gates[:3]]
    return kernel, recurrent, np.concatenate(first_biases + second_biases), np.concatenate(peepholes)
