"""Rounds a matrix to int8, so that each of its rows and columns keeps its digits.

One scale for each row serves most matrices. It would round to zero the small weights of a large raw feature, which are
a column. Such a matrix gets a scale for each column too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from maskfuse.graph.protos import Array

_LARGEST_STEP = 127
# Shorter rows are not worth a scale each, so the columns get them.
_MIN_FOR_A_SCALE = 32
# A row or a column that is off by more than this share of its size calls for second scales.
_MAX_RELATIVE_ERROR = 1 / 32


class Levels(NamedTuple):
    """A matrix is `(steps + zero) * scale * cross_scale`.

    `zero` and `scale` have one number for each row, and `cross_scale` one for each column, or the other way round.
    """

    steps: Array
    scale: Array
    zero: Array | None = None
    cross_scale: Array | None = None


def rounded(matrix: Array) -> Levels:
    """Rounds a matrix to int8 with one set of scales, or with two if one would cost a row or a column its digits."""
    has_long_rows = matrix.shape[1] >= min(_MIN_FOR_A_SCALE, len(matrix))
    axis = 1 if has_long_rows else 0
    plain = _with_scales(matrix, axis)
    if _relative_errors(matrix, plain.steps * plain.scale).max() <= _MAX_RELATIVE_ERROR:
        return plain
    magnitudes = np.abs(matrix).astype(np.float32)
    cross_axis = 1 - axis
    # With a scale for each row, absolute peaks suit a column of far larger weights than the rest. Peaks that are
    # relative to their row suit a column of far smaller ones.
    absolute_peaks = _peaks(magnitudes, cross_axis)
    relative_peaks = _peaks(magnitudes / _peaks(magnitudes, axis), cross_axis)
    candidates = [_with_cross_scales(matrix, axis, peaks) for peaks in (absolute_peaks, relative_peaks)]
    return min(candidates, key=_coarseness)


def _coarseness(levels: Levels) -> float:
    """The mean logarithm of the size of a step, in which small rows and columns count as much as large ones."""
    scales = (scale for scale in (levels.scale, levels.cross_scale) if scale is not None)
    return sum(float(np.log(scale.astype(float)).mean()) for scale in scales)


def _with_scales(matrix: Array, axis: int) -> Levels:
    """Rounds each vector along `axis` with a scale of its own, so that its largest magnitude becomes 127."""
    scale = _nonzero(_peaks(np.abs(matrix), axis) / _LARGEST_STEP, matrix.dtype)
    steps = np.clip(np.rint(matrix / scale), -_LARGEST_STEP, _LARGEST_STEP)
    return Levels(steps.astype(np.int8), scale)


def _with_cross_scales(matrix: Array, axis: int, peaks: Array) -> Levels:
    """Evens the matrix out by scales in proportion to `peaks`, and then rounds it as `_with_scales` does."""
    cross_scale = _nonzero(peaks / peaks.max(), matrix.dtype)
    return _with_scales(matrix / cross_scale, axis)._replace(cross_scale=cross_scale)


def _peaks(magnitudes: Array, axis: int) -> Array:
    """The largest magnitude along an axis, raised above zero so that it can be divided by."""
    return _nonzero(magnitudes.max(axis=axis, keepdims=True), magnitudes.dtype)


def _nonzero(scales: Array, dtype: np.dtype[Any]) -> Array:
    """The scales in the given type, and raised to the smallest number that is safe to divide by."""
    # ONNX Runtime computes float16 in float32, where its subnormal numbers are ordinary ones.
    smallest = max(float(np.finfo(dtype).smallest_subnormal), float(np.finfo(np.float32).tiny))
    return np.asarray(np.maximum(scales, smallest), dtype)


def _relative_errors(matrix: Array, restored: Array) -> Array:
    """For each column and each row: the sum of its errors over the sum of its magnitudes."""
    errors = np.abs(restored - matrix)
    magnitudes = np.abs(matrix)
    shares = []
    for axis in (0, 1):
        sizes = magnitudes.sum(axis=axis, dtype=float)
        shares.append(errors.sum(axis=axis, dtype=float) / np.where(sizes > 0, sizes, 1))
    return np.concatenate(shares)
