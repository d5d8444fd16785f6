"""Makes a native op hold or reset its state at chosen steps, with input channels that saturate its gates.

x            a   b   0   0        the features are zero where the op is steered
channel      0   0   1   1        times weights that outweigh R h + b
hold c       .   .   i shut, f open
reset        .   .   LSTM: i, o and f shut.  GRU: z and r shut, and the candidate's bias cancelled
overwrite    .   .   a reset in which a second channel drives a GRU's candidate to 1
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.operators import BOUNDED_ACTIVATIONS
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.recurrence import Activation, AnyCell, Cell, Recurrence
from maskfuse.lower.native import NativeOp, WeightStore, widened

# For each kind of cell, which way each gate is pushed, in the operator's order: -1 shuts it, and 1 opens it.
Pushes = Mapping[str, tuple[int, ...]]
HOLD_CELL = {"LSTM": (-1, -1, 1, 0)}
RESET = {"LSTM": (-1, -1, -1, 0), "GRU": (-1, -1, 0)}

# Past this, a sigmoid is 0 or 1 in float32, with a margin for the error of int8.
_SATURATED = 24.0
# int8 has one scale for W and one for x, and a single large number would ruin it. So the push is shared out.
_QUANTISABLE_CHANNELS = 16


def saturates(gate: Activation) -> bool:
    """Whether the activation is 0 for a very negative input, and 1 for a very positive one."""
    if gate.name == "HardSigmoid":
        return (gate.alpha or 0) > 0
    return gate.name == "Sigmoid"


def has_saturating_gates(cell: AnyCell) -> bool:
    """Whether the cell is an LSTM or a GRU whose gates a large input can shut or open entirely."""
    return isinstance(cell, Cell) and cell.kind != "RNN" and saturates(cell.activations[0])


def has_bounded_state(cell: Cell) -> bool:
    """Whether the gates saturate, and see nothing but x and a hidden state within [-1, 1]."""
    are_bounded = all(activation.name in BOUNDED_ACTIVATIONS for activation in cell.activations)
    return has_saturating_gates(cell) and are_bounded and not cell.has_peepholes


def can_reset(cell: AnyCell) -> bool:
    """Whether steering can set the cell's states to zero."""
    if not isinstance(cell, Cell) or not has_bounded_state(cell):
        return False
    if cell.kind == "LSTM":
        return True
    # After a reset, a GRU's state is its candidate's activation of zero, so that has to be zero.
    candidate = cell.activations[1].name
    if candidate == "Softsign":
        # Softsign never reaches 1, so it cannot overwrite what a reset lets through.
        return not reset_leaks(cell)
    return candidate == "Tanh"


def reset_leaks(cell: AnyCell) -> bool:
    """Whether a reset lets a trace of the old state through, as for a GRU with sigmoid gates.

    The sigmoid of ONNX Runtime's GRU kernel stops at -2.4e-7, and not at 0. After two overwriting steps the state is
    the same to the last bit, whatever it was before.
    """
    return isinstance(cell, Cell) and cell.kind == "GRU" and cell.activations[0].name == "Sigmoid"


@dataclass(frozen=True)
class Steered:
    """A native op that has steering channels after its features."""

    op: NativeOp
    # The channels' values at a steered step.
    channels: Array

    def inputs(self, builder: Builder, x: str, flags: str, overwrites: str = "") -> str:
        """The op's input: the features `x`, followed by the steering channels.

        `flags` is [steps, rows, 1], in x's type, and 1 where x is zero and the op is to be steered. `overwrites` marks
        the overwriting steps in the same way, for a cell whose reset leaks.
        """
        is_single_one = self.channels.tolist() == [1]
        parts = [x, flags if is_single_one else builder.op("Mul", flags, self.channels)]
        if overwrites:
            parts.append(overwrites)
        return builder.concat(parts, 2)


class _Channels(NamedTuple):
    """The steering channels. Together they push a gate by `number * weight * value`."""

    number: int
    weight: float
    value: float


def steer(builder: Builder, store: WeightStore, members: Sequence[Recurrence], pushes: Pushes) -> Steered:
    """The native op for one direction or two, with added input channels that push its gates as `pushes` says."""
    cells = [member.gated_cell for member in members]
    dtype = numpy_type(store.dtype)
    is_bounded_lstm = has_bounded_state(cells[0]) and cells[0].kind == "LSTM"
    # ONNX Runtime quantises only an LSTM, and only if its W is an initializer.
    is_quantisable = is_bounded_lstm and not store.shared and not store.source_is_int8
    if is_quantisable or (is_bounded_lstm and store.computes_in_int8):
        channels = _channels_for_int8(cells)
    else:
        channels = _single_channel(cells, store.dtype)
    # Without VNNI, x86 adds neighbouring int8 products in 16 bits. Two of the largest would overflow if of one sign.
    signs = np.resize([1, -1], channels.number)
    columns = [_channel_weights(cell, pushes[cell.kind], channels.weight * signs) for cell in cells]
    if is_quantisable:
        wider_cells = [widened(cell, added) for cell, added in zip(cells, columns, strict=True)]
        op = NativeOp.store(builder, members[0].name, wider_cells, store.dtype)
    else:
        added_weights = np.array([np.hstack(by_gate).T for by_gate in columns], dtype)
        op = store.op_for(builder, members).widened(builder, added_weights)
    return Steered(op, (channels.value * signs).astype(dtype))


def _channels_for_int8(cells: Sequence[Cell]) -> _Channels:
    """Many channels whose weights are about as large as the cells' own, so that one int8 scale suits them all."""
    weight = 0.25
    for cell in cells:
        weight = max(weight, *(abs(gate.kernel).max() for gate in cell.gates))
    push = max(_push_needed(cell) for cell in cells)
    return _Channels(_QUANTISABLE_CHANNELS, weight, push / (_QUANTISABLE_CHANNELS * weight))


def _single_channel(cells: Sequence[Cell], dtype: int) -> _Channels:
    """One channel that saturates the cells' gates on its own."""
    if has_bounded_state(cells[0]):
        return _Channels(1, weight=max(_push_needed(cell) for cell in cells), value=1.0)
    # Nothing bounds the state, so the push is as large as the type allows.
    huge = 2.0**15 if dtype == TensorProto.FLOAT16 else 2.0**60
    return _Channels(1, weight=huge, value=huge)


def _push_needed(cell: Cell) -> float:
    """The push that saturates every gate: the most that `R h + b` can reach, plus what the activation needs."""
    # The last entry of `gates` is the candidate, which is not pushed.
    reach = max(float((abs(gate.recurrent).sum(axis=0) + abs(gate.bias)).max()) for gate in cell.gates[:-1])
    activation = cell.activations[0]
    if activation.name == "Sigmoid":
        to_saturate = _SATURATED
    else:
        to_saturate = (2 + abs(activation.beta or 0)) / (activation.alpha or 1)
    return 1.05 * reach + to_saturate


def _channel_weights(cell: Cell, pushes: tuple[int, ...], weights: Array) -> list[Array]:
    """Each gate's weights for the steering channels, as [channels, hidden]."""
    ones = np.ones(cell.hidden_size)
    by_gate = [np.outer(push * weights, ones) for push in pushes]
    if cell.kind == "GRU":
        # The channel cancels the candidate's bias, so that the new state is zero.
        by_gate[2] = -cell.gates[2].bias[None]
    if not reset_leaks(cell):
        return by_gate
    # One more channel drives the candidate to 1, for the overwriting steps.
    overwriting = np.outer([0, 0, _SATURATED], ones)
    return [np.vstack(pair) for pair in zip(by_gate, overwriting, strict=True)]
