"""Makes a native op hold or reset its state at chosen steps, with input channels that saturate its gates.

x        a   b   0   0        the features are zero where it is steered
channel  0   0   1   1        times weights that outweigh R h + b
hold c   .   .   i shut, f open
reset    .   .   LSTM: i, o and f shut.  GRU: z and r shut, and the candidate's bias cancelled
swamp    .   .   a reset in which a second channel drives a GRU's candidate to 1
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.recurrence import Activation, AnyCell, Cell, Recurrence
from maskfuse.lower.native import Kernel, Kernels, widened

# Which way each gate is pushed, in the operator's order.
HOLD_CELL = {"LSTM": (-1, -1, 1, 0)}
RESET = {"LSTM": (-1, -1, -1, 0), "GRU": (-1, -1, 0)}

# Past this, a sigmoid is 0 or 1 in float32, with room for the error of int8.
_SATURATED = 24.0
# int8 has one scale for W and one for x, and a single large number would ruin it. So the push is shared out.
_QUANTISABLE_CHANNELS = 16
_BOUNDED = ("Tanh", "Sigmoid", "Softsign", "HardSigmoid")


def saturates(gate: Activation) -> bool:
    return gate.name == "Sigmoid" or (gate.name == "HardSigmoid" and (gate.alpha or 0) > 0)


def has_saturating_gates(cell: AnyCell) -> bool:
    return isinstance(cell, Cell) and cell.kind in ("LSTM", "GRU") and saturates(cell.activations[0])


def has_bounded_state(cell: Cell) -> bool:
    """Whether the gates see nothing but x and a hidden state within [-1, 1]."""
    squashed = all(activation.name in _BOUNDED for activation in cell.activations)
    return has_saturating_gates(cell) and squashed and not cell.has_peepholes


def can_reset(cell: AnyCell) -> bool:
    """A GRU's reset state is its candidate's activation of zero."""
    squashes = ("Tanh",) if leaks(cell) else ("Tanh", "Softsign")
    if not isinstance(cell, Cell):
        return False
    return has_bounded_state(cell) and (cell.kind == "LSTM" or cell.activations[1].name in squashes)


def leaks(cell: AnyCell) -> bool:
    """The GRU kernel's sigmoid stops at -2.4e-7, so a reset lets that much of the state through.

    After two swamping steps the state is the same to the last bit, whatever it was before.
    """
    return isinstance(cell, Cell) and cell.kind == "GRU" and cell.activations[0].name == "Sigmoid"


@dataclass(frozen=True)
class Steered:
    kernel: Kernel
    # The channels' values at a steered step.
    channels: Array

    def inputs(self, builder: Builder, x: str, flags: str, *swamps: str) -> str:
        """`flags` is [steps, rows, 1], in x's type, and 1 where x is zero and the op is to be steered."""
        is_plain = self.channels.tolist() == [1]
        return builder.concat([x, flags if is_plain else builder.op("Mul", flags, self.channels), *swamps], 2)


def steer(
    builder: Builder, kernels: Kernels, members: Sequence[Recurrence], pushes: Mapping[str, tuple[int, ...]]
) -> Steered:
    cells, dtype = [member.gated_cell for member in members], numpy_type(kernels.dtype)
    is_bounded = has_bounded_state(cells[0])
    # ONNX Runtime quantises only an LSTM, and only if its W is an initializer.
    is_lstm = is_bounded and cells[0].kind == "LSTM"
    is_quantisable = is_lstm and not kernels.shared and not kernels.are_int8
    if is_quantisable or (is_lstm and kernels.computes_in_int8):
        count, (weight, value) = _QUANTISABLE_CHANNELS, quantisable_push(cells)
    elif is_bounded:
        count, weight, value = 1, max(map(_push_needed, cells)), 1.0
    else:
        # Nothing bounds the state, so the push is as large as the type allows.
        count, weight = 1, 2.0**15 if kernels.dtype == TensorProto.FLOAT16 else 2.0**60
        value = weight
    # Without VNNI, x86 adds neighbouring int8 products in 16 bits. Two of the largest would overflow if of one sign.
    signs = np.resize([1, -1], count)
    columns = [_columns(cell, pushes[cell.kind], weight * signs) for cell in cells]
    if is_quantisable:
        kernel = Kernel.store(builder, members[0].name, [*map(widened, cells, columns)], kernels.dtype)
    else:
        added = np.array([np.hstack(each).T for each in columns], dtype)
        kernel = kernels.of(builder, members).widened(builder, added, is_nested=kernels.shared)
    return Steered(kernel, (value * signs).astype(dtype))


def quantisable_push(cells: Sequence[Cell]) -> tuple[float, float]:
    """Each channel's weight and value."""
    weight = max(0.25, *(abs(gate.kernel).max() for cell in cells for gate in cell.gates))
    return weight, max(map(_push_needed, cells)) / (_QUANTISABLE_CHANNELS * weight)


def _push_needed(cell: Cell) -> float:
    """The most that `R h + b` can reach, and then enough to saturate."""
    reach = max(float((abs(gate.recurrent).sum(axis=0) + abs(gate.bias)).max()) for gate in cell.gates[:-1])
    gate = cell.activations[0]
    return 1.05 * reach + (_SATURATED if gate.name == "Sigmoid" else (2 + abs(gate.beta or 0)) / (gate.alpha or 1))


def _columns(cell: Cell, pushes: tuple[int, ...], weights: Array) -> list[Array]:
    """Each gate's weights for the channels, as [channels, hidden]."""
    columns = [np.outer(push * weights, np.ones(cell.hidden_size)) for push in pushes]
    if cell.kind == "GRU":
        columns[2] = -cell.gates[2].bias[None]
    if leaks(cell):
        swamps = np.outer([0, 0, _SATURATED], np.ones(cell.hidden_size))
        return [np.vstack(pair) for pair in zip(columns, swamps, strict=True)]
    return columns
