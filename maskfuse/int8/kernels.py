"""What the int8 LSTM and the int8 product share.

Their weights are made from the stored ones by nodes that are folded on loading, so the file holds each matrix once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.protos import Array

DOMAIN = "com.microsoft"
LSTM = "DynamicQuantizeLSTM"
PRODUCT = "DynamicQuantizeMatMul"
# A divisor in place of zero.
TINY = np.array(1e-30, np.float32)
LARGEST_FLOAT = np.array(np.finfo(np.float32).max, np.float32)
# Without VNNI, x86 adds neighbouring products in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
# The weights of one feature may be this many times another's, and still share a scale with them.
MAX_GAIN_RATIO = 8


class Int8Weights(NamedTuple):
    """A matrix as int8 `steps`, with a scale and a zero point for each column."""

    steps: str
    scales: str
    zero_points: str


def int8_weights(builder: Builder, matrix: Operand, rows_axis: int) -> Int8Weights:
    """Writes nodes that round a constant matrix to int8. `rows_axis` is the axis that a product sums over."""
    op = builder.op
    largest = op("ReduceMax", op("Abs", matrix), axes=[rows_axis])
    scale = op("Div", op("Max", largest, TINY), np.array(_LARGEST_WEIGHT, np.float32))
    steps = builder.cast(op("Round", op("Div", matrix, scale)), TensorProto.INT8)
    scales = builder.squeeze(scale, rows_axis)
    zero_points = builder.cast(op("Sub", scales, scales), TensorProto.INT8)
    return Int8Weights(steps, scales, zero_points)


def feature_gains(weights: Array) -> Array:
    """The largest weight of each feature. The features are along the last axis.

    Multiplying the features by these gains, and dividing the weights, changes no product. It brings a large raw feature
    with small weights to the size of the others, so that one scale fits all features and one fits all weights.
    """
    largest = np.abs(weights).reshape(-1, weights.shape[-1]).max(axis=0)
    return np.asarray(np.maximum(largest, TINY), np.float32)


def without_nan(builder: Builder, x: Operand) -> str:
    """`x` with zero for each NaN, which would ruin the scale of all rows. `x` must hold no negative infinity."""
    return builder.op("ThresholdedRelu", x, alpha=-float(LARGEST_FLOAT))


def kernel_node(builder: Builder, op: str, inputs: Sequence[Operand], count: int, **settings: Any) -> list[str]:
    """Writes a node of one of ONNX Runtime's own operators, and returns the names of its `count` outputs."""
    results = builder.node(op, inputs, count, **settings)
    builder.nodes[-1].domain = DOMAIN
    return results
