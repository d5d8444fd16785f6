"""Writes a matrix product in int8, with a scale of its own for each vector that is multiplied.

    peak = the largest magnitude in each vector
    x W        becomes        DynamicQuantizeMatMul(x / peak, int8(W)) * peak

The kernel then sees values in [-1, 1], whatever the other rows and the padding hold.
"""

from __future__ import annotations

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node
from maskfuse.int8.kernels import (
    LARGEST_FLOAT,
    MAX_GAIN_RATIO,
    PRODUCT,
    TINY,
    feature_gains,
    int8_weights,
    kernel_node,
    without_nan,
)

_ZERO = np.array(0, np.float32)
_ONE = np.array(1, np.float32)
# Before this opset, the first input of a Gemm is a matrix.
_GEMM_OF_ANY_RANK = 29


def write_product(patch: Patch, node: Node) -> None:
    """Replaces a MatMul, or a Gemm that scales nothing, by the int8 kernel, if its matrix is known and finite."""
    builder = patch.builder
    values = node.input(1).value
    if values is None or not np.isfinite(values).all():
        return
    x = builder.name(node.input(0))
    matrix = builder.name(node.input(1))
    if node.attributes.get("transB"):
        matrix = builder.swap(matrix, 2)
        values = values.T
    gains = feature_gains(values.T)
    if gains.max() > MAX_GAIN_RATIO * gains.min():
        # The features' weights differ too much in size for one scale, so their sizes are moved into the features.
        x = builder.op("Mul", x, gains)
        matrix = builder.op("Div", matrix, builder.unsqueeze(gains, 1))
    rank = node.input(0).rank
    if node.op == "Gemm" and node.scope.opset < _GEMM_OF_ANY_RANK:
        rank = 2
    normalised, peaks = _normalised(builder, x, rank)
    weights = int8_weights(builder, matrix, rows_axis=0)
    (product,) = kernel_node(builder, PRODUCT, [normalised, *weights], 1)
    result = builder.op("Mul", product, peaks)
    bias = node.optional(2)
    if bias:
        result = builder.op("Add", result, bias)
    patch.define(node.outputs[0], result)


def _normalised(builder: Builder, x: str, rank: int | None) -> tuple[str, str]:
    """Divides each vector of `x` by its peak. Returns the results, within [-1, 1], and the factors that undo that.

    A vector with a NaN has a NaN factor.
    """
    op = builder.op
    magnitudes = op("Abs", x)
    peaks = op("Clip", _over_last_axis(builder, "ReduceMax", magnitudes, rank), min=TINY, max=LARGEST_FLOAT)
    # Only an infinity is clipped here.
    normalised = op("Clip", op("Div", x, peaks), min=np.array(-_ONE), max=_ONE)
    # ReduceMax may skip a NaN, and a sum never does. `nans` is NaN for a vector that has one, and otherwise zero.
    totals = _over_last_axis(builder, "ReduceSum", magnitudes, rank)
    nans = op("Div", _ZERO, op("Add", totals, _ONE))
    return without_nan(builder, normalised), op("Add", peaks, nans)


def _over_last_axis(builder: Builder, reduction: str, values: str, rank: int | None) -> str:
    """Applies a reduction along the last axis, which keeps a size of 1. `rank` is None if it is not known."""
    if rank:
        return builder.op(reduction, values, axes=[rank - 1])
    # ONNX Runtime 1.18 does not reduce a negative axis of an empty tensor, so the Slice gives that axis its size of 1.
    return builder.slice(builder.op(reduction, values, axes=[-1]), [0], [1], [-1])
