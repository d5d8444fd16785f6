"""One step of a cell in plain operators.

    products.gate(i, h) = x Wi + h Ri + bi  -->  activations  -->  h', c'

How the products are computed is the caller's choice: all gates at once, or one Gemm for each.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import numpy_type
from maskfuse.ir.recurrence import Activation, Cell
from maskfuse.lower.native import States


class Products(Protocol):
    """Gates are numbered in the operator's order."""

    def gate(self, index: int, hidden: str) -> str:
        """`x W + hidden R + b`"""

    def of_input(self, index: int) -> str:
        """`x W + b`"""

    def before_reset(self, hidden: str) -> str:
        """`hidden R + reset_bias`, for the candidate of a GRU that resets after the product."""


def advance(builder: Builder, cell: Cell, dtype: int, products: Products, states: States) -> States:
    op, hidden, memory = builder.op, states[0], states[-1]

    def activate(which: int, value: str) -> str:
        return _activate(builder, cell.activations[which], dtype, value)

    def gate(index: int, peeped: str = "") -> str:
        total, peephole = products.gate(index, hidden), cell.gates[index].peephole
        if peephole is not None:
            total = op("Add", total, op("Mul", peeped, peephole.astype(numpy_type(dtype))))
        return activate(0, total)

    if cell.kind == "RNN":
        return (gate(0),)
    if cell.kind == "LSTM":
        admitted = op("Mul", gate(0, memory), activate(1, products.gate(3, hidden)))
        memory = op("Add", op("Mul", gate(2, memory), memory), admitted)
        return op("Mul", gate(1, memory), activate(2, memory)), memory
    if cell.reset_bias is None:
        total = products.gate(2, op("Mul", gate(1), hidden))
    else:
        total = op("Add", products.of_input(2), op("Mul", gate(1), products.before_reset(hidden)))
    candidate = activate(1, total)
    return (op("Add", candidate, op("Mul", gate(0), op("Sub", hidden, candidate))),)


def _activate(builder: Builder, activation: Activation, dtype: int, value: str) -> str:
    def apply(op: str, operand: str, number: float | None, neutral: float) -> str:
        return operand if number in (None, neutral) else builder.op(op, operand, np.array(number, numpy_type(dtype)))

    name, alpha, beta = activation.name, activation.alpha, activation.beta
    if name == "Affine":
        return apply("Add", apply("Mul", value, alpha, 1), beta, 0)
    if name == "ScaledTanh":
        return apply("Mul", builder.op("Tanh", apply("Mul", value, beta, 1)), alpha, 1)
    # OpenVINO computes HardSigmoid wrongly with some parameters, and few runtimes have ThresholdedRelu.
    if name == "HardSigmoid":
        line = apply("Add", apply("Mul", value, alpha, 1), beta, 0)
        return builder.op("Clip", line, min=np.array(0, numpy_type(dtype)), max=np.array(1, numpy_type(dtype)))
    if name == "ThresholdedRelu":
        zero, threshold = (np.array(number, numpy_type(dtype)) for number in (0, alpha))
        return builder.op("Where", builder.op("Greater", value, threshold), value, zero)
    return builder.op(name, value, alpha=alpha)
