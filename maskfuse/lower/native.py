"""Writes the LSTM, GRU or RNN node.

    x [steps, rows, inputs] --+
    W, R, B ------------------+--> LSTM --> Y [steps, directions, rows, hidden], Y_h, Y_c
    lengths, initial states --+

Every output is named here. What becomes of those that nothing reads is up to `workarounds/`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import SMALL, Scope
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Cell, Recurrence

# A name for each of a cell's states, its output first. The empty name is a zero state, or one that is not wanted.
States = tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    """A native operator with its weights in place. Two cells make it bidirectional, the forward one first."""

    layer: str
    cells: Sequence[Cell]
    # W, R, B and P, which is the empty name without peepholes.
    weights: Sequence[str]

    @staticmethod
    def store(builder: Builder, layer: str, cells: Sequence[Cell], dtype: int) -> Kernel:
        arrays = [np.stack(parts).astype(numpy_type(dtype)) for parts in zip(*map(_arrays, cells), strict=True)]
        names = [builder.weight(array) for array in arrays[:3]]
        return Kernel(layer, cells, [*names, builder.weight(arrays[3]) if cells[0].has_peepholes else ""])

    def widened(self, builder: Builder, columns: Array, is_nested: bool) -> Kernel:
        """With more input channels. Their weights are [directions, gates * hidden, channels]."""
        kernel, recurrent, *others = self.weights
        # ONNX Runtime packs a matrix beforehand only if it is stored at most one graph further out. The Reshape is
        # folded into such a copy.
        recurrent = builder.op("Reshape", recurrent, [0, 0, -1]) if is_nested else recurrent
        return replace(self, weights=[builder.concat([kernel, columns], 2), recurrent, *others])

    def call(self, builder: Builder, x: str, lengths: str, initial: States) -> tuple[str, States]:
        """x is [steps, rows, inputs], and states are [directions, rows, hidden]."""
        kind, (*matrices, peepholes) = self.cells[0].kind, self.weights
        hidden, cell = (*initial, "", "")[:2]
        inputs, count = [x, *matrices, lengths, hidden, cell, peepholes], 1 + len(self.cells[0].state_sizes)
        sequence, *final = builder.node(kind, inputs, count, self.layer, **node_attributes(self.cells))
        return sequence, tuple(final)


class Kernels:
    """Where a block's weights come from.

    Each node normally has initializers of its own, which is what quantisation tools look for. The branches of an If
    share one copy instead, and derive the rest by nodes that ONNX Runtime folds when it loads the model.
    """

    def __init__(self, builder: Builder, block: Block, shared: bool = False, computes_in_int8: bool = False) -> None:
        self.computes_in_int8 = computes_in_int8
        self.builder, self.dtype, self.shared = builder, block.dtype, shared
        # Whether the weights will be stored as int8 again, which takes each matrix as the source has it.
        self.are_int8 = has_int8_weights(block.recurrences[0].node.scope)
        self._stored: dict[Recurrence, Kernel] = {}

    def of(self, builder: Builder, members: Sequence[Recurrence]) -> Kernel:
        cells = [member.gated_cell for member in members]
        if not self.shared:
            return Kernel.store(builder, members[0].name, cells, self.dtype)
        for member in members:
            if member not in self._stored:
                self._stored[member] = Kernel.store(self.builder, member.name, [member.gated_cell], self.dtype)
        by_weight = zip(*(self._stored[member].weights for member in members), strict=True)
        kernel, *others = (names[0] and builder.concat(names, 0) for names in by_weight)
        # `quantize_dynamic` crashes on an LSTM in a branch whose W is stored outside it.
        return Kernel(members[0].name, cells, [builder.op("Reshape", kernel, [0, 0, -1]), *others])


def has_int8_weights(scope: Scope) -> bool:
    stored = (t for t in scope.tensors.values() if t.dtype in (TensorProto.INT8, TensorProto.UINT8) and t.is_constant)
    return any((tensor.size or 0) > SMALL for tensor in stored) or bool(scope.parent and has_int8_weights(scope.parent))


def widened(cell: Cell, columns: list[Array]) -> Cell:
    """With more inputs. Each gate's weights for them are [inputs, hidden]."""
    pairs = zip(cell.gates, columns, strict=True)
    return replace(cell, gates=tuple(replace(gate, kernel=np.vstack([gate.kernel, more])) for gate, more in pairs))


def node_attributes(cells: Sequence[Cell]) -> dict[str, Any]:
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
        # These lists are packed: only an activation that takes a parameter consumes one.
        attributes["activation_alpha"] = [a.alpha for a in activations if a.alpha is not None] or None
        attributes["activation_beta"] = [a.beta for a in activations if a.beta is not None] or None
    return attributes


def _arrays(cell: Cell) -> tuple[Array, Array, Array, Array]:
    zeros = np.zeros(cell.hidden_size)
    recurrent_bias = [zeros] * len(cell.gates) if cell.reset_bias is None else [zeros, zeros, cell.reset_bias]
    return (
        np.concatenate([gate.kernel.T for gate in cell.gates]),
        np.concatenate([gate.recurrent.T for gate in cell.gates]),
        np.concatenate([*(gate.bias for gate in cell.gates), *recurrent_bias]),
        np.concatenate([zeros if gate.peephole is None else gate.peephole for gate in cell.gates[:3]]),
    )
