"""Where folding a step's constants into the weights is right on paper, and wrong in floating point.

The source computes `(x - mean) / std @ W` with an exact subtraction. Folded, that is `x @ (W / std)` minus a bias
of `mean / std @ W`: two large numbers, whose rounding is all that their difference keeps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.operators import SCALINGS, SUMS_AND_DIFFERENCES
from maskfuse.graph.protos import Array
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import LEAF, Value


class _Limits(NamedTuple):
    # The most that a folded shift may add to a gate. The gate's error is this times the type's precision.
    shift: float
    # The most that may cancel in a sum, as it does where `x + big - big` is meant to round x.
    cancelled: float
    # A factor beyond this, or below its inverse, could take the weights out of the type's range.
    factor: float


_SINGLE = _Limits(shift=8.0, cancelled=256.0, factor=2.0**60)
_HALF = _Limits(shift=1.0, cancelled=16.0, factor=2.0**10)


def _limits(dtype: int) -> _Limits:
    return _HALF if dtype == TensorProto.FLOAT16 else _SINGLE


def _inexact() -> Refusal:
    return Refusal(
        "weights",
        "the step shifts, scales or subtracts its values so that folding that into the weights would lose precision; "
        "do it before the layer",
    )


def require_foldable_product(value: Value, matrix: Array, dtype: int) -> None:
    """Raises if `value @ matrix` would lose precision once the value's offset and factors are folded into it."""
    if value.is_constant:
        return
    limits = _limits(dtype)
    if _has_offset(value) and (np.abs(value.offset) @ np.abs(matrix)).max() > limits.shift:
        raise _inexact()
    for product, weight in value.terms.items():
        if not product:
            continue
        if weight.ndim == 2 and product[0].kind == LEAF and _combines_features(weight):
            raise _inexact()
        if weight.ndim == 1:
            factors = np.abs(weight[weight != 0])
            if factors.max() > limits.factor or factors.min() < 1 / limits.factor:
                raise _inexact()


def _has_offset(value: Value) -> bool:
    """Whether a value has a constant term, which is the one whose product of atoms is empty."""
    return () in value.terms


def _combines_features(matrix: Array) -> bool:
    """Whether some column is a plain sum or difference, as in `end - start`, which is exact however large they are.

    Such a column has several entries that are not zero, and all of those have one magnitude.
    """
    sizes = np.abs(matrix)
    is_used = sizes > 0
    is_largest = (sizes == sizes.max(axis=0)) & is_used
    has_several = is_largest.sum(axis=0) > 1
    has_one_magnitude = (is_largest == is_used).all(axis=0)
    return bool((has_several & has_one_magnitude).any())


def require_foldable_arithmetic(op: str, operands: tuple[Value, ...], result: Value, dtype: int) -> None:
    """Raises if an element-wise operator would lose precision once its `result` is folded into the weights."""
    varying = [operand for operand in operands if not operand.is_constant]
    if not varying:
        return
    limits = _limits(dtype)
    if op != "Where" and len(varying) > 1 and any(_is_shifted_leaf(operand) for operand in varying):
        raise _inexact()
    if op in SCALINGS and len(varying) == 1 and _blows_up_offset(varying[0], result, limits):
        raise _inexact()
    if op in SUMS_AND_DIFFERENCES and _cancelled(operands, result) > limits.cancelled:
        raise _inexact()


def _blows_up_offset(operand: Value, scaled: Value, limits: _Limits) -> bool:
    """Whether scaling an operand makes some element of its offset much larger, and too large to fold."""
    before = np.abs(operand.offset)
    after = np.abs(scaled.offset)
    return bool(((after > limits.shift) & (after > before * _SINGLE.shift)).any())


def _is_shifted_leaf(value: Value) -> bool:
    """Whether a value is an input or a state plus a large constant, before any product has rounded it."""
    if not _has_offset(value) or np.abs(value.offset).max() <= _SINGLE.shift:
        return False
    has_no_matrix = all(weight.ndim == 1 for weight in value.terms.values())
    return has_no_matrix and all(atom.kind == LEAF for atom in value.atoms())


def _cancelled(operands: tuple[Value, ...], total: Value) -> float:
    """The most by which any coefficient of a sum is smaller than it was in one of the operands."""
    most = 0.0
    for operand in operands:
        for product, weight in operand.terms.items():
            remaining = total.terms.get(product, np.zeros(1))
            if remaining is weight:
                continue
            remaining_size = np.abs(remaining)
            if remaining.shape != weight.shape:
                remaining_size = remaining_size.max()
            most = max(most, float((np.abs(weight) - remaining_size).max()))
    return most
