"""The one writer of a step of an LSTM, a GRU or a simple RNN in plain operators.

    products.gate(i, h) = x Wi + h Ri + bi  -->  activations  -->  h', c'

The caller chooses from `products.py` how the matrix products are computed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.recurrence import Activation, Cell
from maskfuse.lower.products import Products
from maskfuse.lower.states import States

# The order of the gates in the ONNX operators.
_LSTM_INPUT, _LSTM_OUTPUT, _LSTM_FORGET, _LSTM_CANDIDATE = range(4)
_GRU_UPDATE, _GRU_RESET, _GRU_CANDIDATE = range(3)


def write_step(builder: Builder, cell: Cell, dtype: int, products: Products, states: States) -> States:
    """Writes one step of the cell, and returns the states after it. `products` knows the step's input."""
    step = _Step(builder, cell, dtype, products)
    if cell.kind == "LSTM":
        return step.lstm(*states)
    if cell.kind == "GRU":
        return (step.gru(*states),)
    return (step.gate(0, *states),)


@dataclass(frozen=True)
class _Step:
    builder: Builder
    cell: Cell
    dtype: int
    products: Products

    def lstm(self, hidden: str, cell_state: str) -> States:
        """The hidden state and the cell state after one step of an LSTM."""
        op = self.builder.op
        _, candidate_activation, output_activation = self.cell.activations
        input_gate = self.gate(_LSTM_INPUT, hidden, cell_state)
        candidate = self._activated(candidate_activation, self.products.gate(_LSTM_CANDIDATE, hidden))
        admitted = op("Mul", input_gate, candidate)
        forget_gate = self.gate(_LSTM_FORGET, hidden, cell_state)
        new_cell_state = op("Add", op("Mul", forget_gate, cell_state), admitted)
        output_gate = self.gate(_LSTM_OUTPUT, hidden, new_cell_state)
        new_hidden = op("Mul", output_gate, self._activated(output_activation, new_cell_state))
        return new_hidden, new_cell_state

    def gru(self, hidden: str) -> str:
        """The hidden state after one step of a GRU."""
        op = self.builder.op
        if self.cell.reset_bias is None:
            reset_hidden = op("Mul", self.gate(_GRU_RESET, hidden), hidden)
            total = self.products.gate(_GRU_CANDIDATE, reset_hidden)
        else:
            of_input = self.products.of_input(_GRU_CANDIDATE)
            reset_gate = self.gate(_GRU_RESET, hidden)
            total = op("Add", of_input, op("Mul", reset_gate, self.products.before_reset(hidden)))
        candidate = self._activated(self.cell.activations[1], total)
        update_gate = self.gate(_GRU_UPDATE, hidden)
        # This is `z * h + (1 - z) * candidate`, with one node less.
        return op("Add", candidate, op("Mul", update_gate, op("Sub", hidden, candidate)))

    def gate(self, index: int, hidden: str, cell_state: str = "") -> str:
        """The value of one gate: its products, plus its peephole on `cell_state`, through the first activation."""
        total = self.products.gate(index, hidden)
        peephole = self.cell.gates[index].peephole
        if peephole is not None:
            of_cell_state = self.builder.op("Mul", cell_state, peephole.astype(numpy_type(self.dtype)))
            total = self.builder.op("Add", total, of_cell_state)
        return self._activated(self.cell.activations[0], total)

    def _activated(self, activation: Activation, value: str) -> str:
        """Applies one of the native ops' activations, with operators that every runtime computes rightly."""
        op = self.builder.op
        alpha = activation.alpha
        beta = activation.beta
        if activation.name == "Affine":
            return self._plus(self._times(value, alpha), beta)
        if activation.name == "ScaledTanh":
            return self._times(op("Tanh", self._times(value, beta)), alpha)
        if activation.name == "HardSigmoid":
            # OpenVINO computes the operator wrongly with some parameters.
            line = self._plus(self._times(value, alpha), beta)
            return op("Clip", line, min=self._number(0), max=self._number(1))
        if activation.name == "ThresholdedRelu":
            # Few runtimes have the operator.
            return op("Where", op("Greater", value, self._number(alpha)), value, self._number(0))
        return op(activation.name, value, alpha=alpha)

    def _times(self, value: str, factor: float | None) -> str:
        """`value * factor`, with no node for a factor of 1 or None."""
        if factor is None or factor == 1:
            return value
        return self.builder.op("Mul", value, self._number(factor))

    def _plus(self, value: str, term: float | None) -> str:
        """`value + term`, with no node for a term of 0 or None."""
        if term is None or term == 0:
            return value
        return self.builder.op("Add", value, self._number(term))

    def _number(self, number: float | None) -> Array:
        return np.array(number, numpy_type(self.dtype))
