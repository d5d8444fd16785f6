"""Takes NaN and infinity out of what goes into an op that runs several rows or layers together.

In such an op, a NaN in one row or layer would reach another. `nans.py` puts the NaN back where the source has it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import InitialState, Recurrence
from maskfuse.lower.states import States

_OPSET_WITH_THRESHOLDED_RELU = 10
_OPSET_WITH_EQUAL_FLOATS = 11


def is_finite(state: InitialState | None) -> bool:
    """Whether an initial state is known to hold no NaN and no infinity. None is a state of zeros."""
    if state is None:
        return True
    values = state.tensor.value
    return values is not None and bool(np.isfinite(values).all())


def has_finite_input(block: Block) -> bool:
    """Whether the block's input is an embedding whose values are all too small to make `x W` overflow."""
    largest = block.finite_embedding
    return largest is not None and bool(largest <= _input_limit(block))


def made_finite(builder: Builder, block: Block, x: str) -> str:
    """The features `x` with zero for each NaN, and clipped so that `x W` cannot overflow."""
    if has_finite_input(block):
        return x
    return _clipped_without_nan(builder, x, _input_limit(block))


def states_made_finite(builder: Builder, member: Recurrence, states: Sequence[str]) -> States:
    """A layer's initial states with zero for each NaN, and the hidden state clipped so that `h R` cannot overflow.

    No matrix multiplies an LSTM's cell state, so that state may stay infinite.
    """
    hidden = states[0]
    if not is_finite(member.initial[0]):
        limit = _largest_factor((gate.recurrent for gate in member.gated_cell.gates), member.dtype)
        hidden = _clipped_without_nan(builder, hidden, limit)
    if len(states) == 1:
        return (hidden,)
    cell_state = states[1]
    if not is_finite(member.initial[1]):
        cell_state = _without_nan(builder, cell_state, member.dtype)
    return hidden, cell_state


def _input_limit(block: Block) -> Array:
    """The largest feature with which the first layer's `x W` cannot overflow."""
    kernels: list[Array] = []
    for member in block.stages[0].recurrences:
        kernels.extend(gate.kernel for gate in member.gated_cell.gates)
    return _largest_factor(kernels, block.dtype)


def _largest_factor(matrices: Iterable[Array], dtype: int) -> Array:
    """The largest magnitude that a vector's elements may have, if its product with each matrix is to stay finite."""
    column_sums = [float(abs(matrix).sum(axis=0).max()) for matrix in matrices]
    gain = max(1.0, *column_sums)
    # Runtimes add up products of float16 in float32.
    limit = float(np.finfo(np.float32).max) / (4 * gain)
    largest_of_type = float(np.finfo(numpy_type(dtype)).max)
    return np.array(min(limit, largest_of_type), numpy_type(dtype))


def _clipped_without_nan(builder: Builder, values: str, limit: Array) -> str:
    """The values clipped to [-limit, limit], with zero for each NaN."""
    clipped = builder.op("Clip", values, min=np.array(-limit), max=limit)
    if builder.opset < _OPSET_WITH_THRESHOLDED_RELU:
        return builder.op("Where", builder.op("IsNaN", clipped), np.zeros_like(limit), clipped)
    # The threshold passes all but NaN, and is faster than Where.
    return builder.op("ThresholdedRelu", clipped, alpha=-2 * float(limit))


def _without_nan(builder: Builder, values: str, dtype: int) -> str:
    """The values with zero for each NaN."""
    zero = np.zeros((), numpy_type(dtype))
    if builder.opset < _OPSET_WITH_EQUAL_FLOATS:
        return builder.op("Where", builder.op("IsNaN", values), zero, values)
    # More releases of the CUDA provider have Equal than IsNaN.
    return builder.op("Where", builder.op("Equal", values, values), values, zero)
