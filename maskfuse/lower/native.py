"""Writes the LSTM, GRU or RNN node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.block import NeededOutputs
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Cell


class States(NamedTuple):
    """Names of a hidden state and a cell state. The empty name is a zero state, or one that is not wanted."""

    hidden: str = ""
    cell: str = ""


@dataclass(frozen=True)
class Kernel:
    """A native operator with its weights in place. It can be called more than once, also from a subgraph."""

    cells: Sequence[Cell]
    weights: list[str]
    peepholes: str
    reverse: bool = False

    @property
    def cell(self) -> Cell:
        return self.cells[0]

    @staticmethod
    def create(builder: Builder, cells: Sequence[Cell], dtype: int, reverse: bool = False) -> Kernel:
        """Two cells make a bidirectional node, the forward one first."""
        arrays = [np.stack(parts).astype(numpy_type(dtype)) for parts in zip(*map(_arrays, cells), strict=True)]
        kernel, recurrent, bias, peepholes = arrays
        weights = [builder.weight(array) for array in (kernel, recurrent, bias)]
        return Kernel(cells, weights, builder.weight(peepholes) if cells[0].has_peepholes else "", reverse)

    def forwards(self, builder: Builder) -> list[Kernel]:
        """Each direction as a forward node. The file holds the weights once: the runtime cuts them when it loads."""

        def part(name: str, index: int) -> str:
            return builder.slice(name, [index], [index + 1], [0]) if name and len(self.cells) == 2 else name

        return [
            Kernel([cell], [part(name, index) for name in self.weights], part(self.peepholes, index))
            for index, cell in enumerate(self.cells)
        ]

    def call(
        self, builder: Builder, x: str, lengths: str, initial: States, needed: NeededOutputs
    ) -> tuple[str, States]:
        """x is [steps, rows, inputs], and states are [directions, rows, hidden]."""
        inputs = [x, *self.weights, lengths, *initial, self.peepholes]
        attributes = node_attributes(self.cells, self.reverse)
        sequence, *final = builder.node(self.cell.kind, inputs, needed, **attributes)
        return sequence, States(*final)


def node_attributes(cells: Sequence[Cell], reverse: bool = False) -> dict[str, Any]:
    first = cells[0]
    attributes: dict[str, Any] = {"hidden_size": first.hidden_size}
    if len(cells) == 2 or reverse:
        attributes["direction"] = "bidirectional" if len(cells) == 2 else "reverse"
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
