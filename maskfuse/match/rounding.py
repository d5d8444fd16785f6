"""Where folding a step's constants into the weights is right on paper, and wrong in floating point.

The source computes `(x - mean) / std @ W` with an exact subtraction. Folded, that is `x @ (W / std)` minus a bias
of `mean / std @ W`: two large numbers, whose rounding is all that their difference keeps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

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


_SINGLE, _HALF = _Limits(8.0, 256.0, 2.0**60), _Limits(1.0, 16.0, 2.0**10)


def _limits(dtype: int) -> _Limits:
    return _HALF if dtype == TensorProto.FLOAT16 else _SINGLE


def _inexact() -> Refusal:
    return Refusal(
        "weights",
        "the step shifts, scales or subtracts its values so that folding that into the weights would lose precision; "
        "do it before the layer",
    )


def require_foldable_product(value: Value, matrix: Array, dtype: int) -> None:
    if value.is_constant:
        return
    limits = _limits(dtype)
    if () in value.terms and (np.abs(value.offset) @ np.abs(matrix)).max() > limits.shift:
        raise _inexact()
    for product, weight in value.terms.items():
        if product and weight.ndim == 2 and product[0].kind == LEAF and _combines_features(weight):
            raise _inexact()
        if product and weight.ndim == 1:
            factors = np.abs(weight[weight != 0])
            if factors.max() > limits.factor or factors.min() < 1 / limits.factor:
                raise _inexact()


def _combines_features(matrix: Array) -> bool:
    """Whether some column is a plain sum or difference, as in `end - start`, which is exact however large they are."""
    sizes = np.abs(matrix)
    largest = (sizes == sizes.max(axis=0)) & (sizes > 0)
    return bool(((largest.sum(axis=0) > 1) & (largest == (sizes > 0)).all(axis=0)).any())


def require_foldable_arithmetic(op: str, operands: tuple[Value, ...], result: Value, dtype: int) -> None:
    varying = [operand for operand in operands if not operand.is_constant]
    if not varying:
        return
    if op != "Where" and len(varying) > 1 and any(map(_is_centred_leaf, varying)):
        raise _inexact()
    if op in ("Mul", "Div") and len(varying) == 1:
        before, after = np.abs(varying[0].offset), np.abs(result.offset)
        if ((after > _limits(dtype).shift) & (after > before * _SINGLE.shift)).any():
            raise _inexact()
    if op in ("Add", "Sub", "Sum") and _cancelled(operands, result) > _limits(dtype).cancelled:
        raise _inexact()


def _is_centred_leaf(value: Value) -> bool:
    """An input or a state far from zero, before any product has rounded it."""
    if () not in value.terms or np.abs(value.offset).max() <= _SINGLE.shift:
        return False
    return all(weight.ndim == 1 for weight in value.terms.values()) and all(a.kind == LEAF for a in value.atoms())


def _cancelled(operands: tuple[Value, ...], result: Value) -> float:
    """By how much any coefficient of the sum is smaller than in an operand."""
    most = 0.0
    for operand in operands:
        for product, weight in operand.terms.items():
            left = result.terms.get(product, np.zeros(1))
            if left is not weight:
                lost = np.abs(weight) - (np.abs(left) if left.shape == weight.shape else np.abs(left).max())
                most = max(most, float(lost.max()))
    return most
