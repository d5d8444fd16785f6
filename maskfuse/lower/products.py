"""The matrix products of one step, for `equations.py`. Where the step stands decides which nodes serve it best.

    MatMulProducts    x Wi + bi + h Ri                   a Loop that the matcher is to read again
    JointProducts     Split(projected + h R)             plain steps, where each node is repeated for every step
    GemmProducts      Gemm(h, Ri, Gemm(x, Wi, bi))       the lean Loop, where a Split would cost time in every step

Gates are numbered in the operator's order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.recurrence import Cell
from maskfuse.lower.native import NativeOp


class Products(ABC):
    """The sums that a cell's activations are applied to, for the input of one step."""

    @abstractmethod
    def gate(self, index: int, hidden: str) -> str:
        """`x W + hidden R + b` for one gate."""

    @abstractmethod
    def of_input(self, index: int) -> str:
        """`x W + b` for one gate."""

    @abstractmethod
    def before_reset(self, hidden: str) -> str:
        """`hidden R + reset_bias`, for the candidate of a GRU that resets after the product."""


@dataclass(frozen=True)
class MatMulProducts(Products):
    """A MatMul for each matrix of each gate. A matrix is stored where it is used."""

    builder: Builder
    cell: Cell
    dtype: int
    x: str

    def gate(self, index: int, hidden: str) -> str:
        of_input = self.of_input(index)
        return self.builder.op("Add", of_input, self._times(hidden, self.cell.gates[index].recurrent))

    def of_input(self, index: int) -> str:
        gate = self.cell.gates[index]
        product = self._times(self.x, gate.kernel)
        return self.builder.op("Add", product, self._stored(gate.bias))

    def before_reset(self, hidden: str) -> str:
        assert self.cell.reset_bias is not None
        product = self._times(hidden, self.cell.gates[-1].recurrent)
        return self.builder.op("Add", product, self._stored(self.cell.reset_bias))

    def _times(self, rows: str, matrix: Array) -> str:
        return self.builder.op("MatMul", rows, self._stored(matrix))

    def _stored(self, array: Array) -> str:
        return self.builder.weight(array.astype(numpy_type(self.dtype)))


class JointWeights:
    """A cell's weights with the gates side by side, stored once for all steps."""

    def __init__(self, builder: Builder, cell: Cell, dtype: int) -> None:
        def stored(arrays: list[Array]) -> str:
            return builder.weight(np.concatenate(arrays, axis=-1).astype(numpy_type(dtype)))

        self.cell = cell
        self.kernel = stored([gate.kernel for gate in cell.gates])
        self.bias = stored([gate.bias for gate in cell.gates])
        # The gates that share one recurrent product. A GRU's candidate needs the reset gate first, so it has its own.
        self.joint_count = 2 if cell.kind == "GRU" else len(cell.gates)
        self.recurrent = stored([gate.recurrent for gate in cell.gates[: self.joint_count]])
        self.candidate_recurrent = stored([cell.gates[-1].recurrent])
        self.reset_bias = "" if cell.reset_bias is None else stored([cell.reset_bias])


@dataclass(frozen=True)
class JointProducts(Products):
    """One MatMul for several gates, and a Split. The builder writes a node that is asked for again only once."""

    builder: Builder
    weights: JointWeights
    # This step's `x W + b`, for all gates side by side.
    projected: str

    def gate(self, index: int, hidden: str) -> str:
        """`x W + hidden R + b` for one gate, cut from a product that the gates share.

        A gate past `joint_count` is a GRU's candidate, which has a product of its own.
        """
        builder = self.builder
        weights = self.weights
        if index >= weights.joint_count:
            of_input = self.of_input(index)
            return builder.op("Add", of_input, builder.op("MatMul", hidden, weights.candidate_recurrent))
        of_hidden = builder.op("MatMul", hidden, weights.recurrent)
        if weights.cell.kind == "GRU":
            # `projected` also holds the candidate, so the two are split before they are added.
            of_input = self.of_input(index)
            return builder.op("Add", of_input, builder.split(of_hidden, weights.joint_count, axis=1)[index])
        all_gates = builder.op("Add", self.projected, of_hidden)
        return builder.split(all_gates, weights.joint_count, axis=1)[index]

    def of_input(self, index: int) -> str:
        return self.builder.split(self.projected, len(self.weights.cell.gates), axis=1)[index]

    def before_reset(self, hidden: str) -> str:
        product = self.builder.op("MatMul", hidden, self.weights.candidate_recurrent)
        return self.builder.op("Add", product, self.weights.reset_bias)


class GateWeights:
    """Each gate's part of a native op's weights, cut out by nodes that are folded when the model is loaded."""

    def __init__(self, builder: Builder, op: NativeOp) -> None:
        gate_count = len(op.cells[0].gates)
        kernel = builder.squeeze(op.weights.kernel, 0)
        recurrent = builder.squeeze(op.weights.recurrent, 0)
        bias = builder.squeeze(op.weights.bias, 0)
        self.kernels = builder.split(kernel, gate_count, 0)
        self.recurrents = builder.split(recurrent, gate_count, 0)
        # The second half is zero, except for a GRU's reset bias at its end.
        self.biases = builder.split(bias, 2 * gate_count, 0)

    def input_product(self, builder: Builder, x: str, index: int) -> str:
        """Writes `x W + b` for one gate."""
        return builder.op("Gemm", x, self.kernels[index], self.biases[index], transB=1)


@dataclass(frozen=True)
class GemmProducts(Products):
    """A Gemm for each gate, which adds the recurrent product to the input's."""

    builder: Builder
    weights: GateWeights
    # This step's `x W + b` for each gate.
    input_products: list[str]

    def gate(self, index: int, hidden: str) -> str:
        return self.builder.op("Gemm", hidden, self.weights.recurrents[index], self.input_products[index], transB=1)

    def of_input(self, index: int) -> str:
        return self.input_products[index]

    def before_reset(self, hidden: str) -> str:
        return self.builder.op("Gemm", hidden, self.weights.recurrents[-1], self.weights.biases[-1], transB=1)
