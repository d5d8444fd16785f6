"""What each element-wise operator does to a value of the algebra."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from maskfuse.graph.protos import type_name
from maskfuse.graph.view import Node
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import Value
from maskfuse.match.reasons import unproved_mask, unsupported
from maskfuse.match.weights import not_constant

_PLAIN_ACTIVATIONS = {"Sigmoid", "Tanh", "Softsign", "Softplus"}
_DEFAULT_ALPHAS = {"LeakyRelu": 0.01, "Elu": 1.0, "ThresholdedRelu": 1.0}
_ARITHMETIC = {"Add": operator.add, "Sum": operator.add, "Sub": operator.sub, "Mul": operator.mul, "And": operator.mul}
# Those that `combine` knows.
COMBINING = {*_ARITHMETIC, "Or", "Div", "Where", "Min", "Max"}


def unary(node: Node, cell_dtype: int) -> Callable[[Value], Value]:
    op, attributes = node.op, node.attributes
    if op == "Cast":
        return functools.partial(_cast, cell_dtype, node.outputs[0].dtype)
    if op in ("Not", "Neg"):
        return (lambda value: 1 - value) if op == "Not" else operator.neg
    if op in _PLAIN_ACTIVATIONS:
        return lambda value: value.through(op)
    if op in _DEFAULT_ALPHAS:
        return lambda value: value.through(op, float(attributes.get("alpha", _DEFAULT_ALPHAS[op])))
    if op == "Relu":
        return lambda value: value.clip(0, math.inf)
    if op == "HardSigmoid":
        return lambda value: (value * attributes.get("alpha", 0.2) + attributes.get("beta", 0.5)).clip(0, 1)
    if op == "Clip":
        low, high = _bound(node, "min", 1, -math.inf), _bound(node, "max", 2, math.inf)
        return lambda value: value.clip(low, high)
    raise unsupported(node)


def _cast(cell_dtype: int, dtype: int, value: Value) -> Value:
    keeps_precision = dtype == cell_dtype or dtype in (TensorProto.FLOAT, TensorProto.DOUBLE)
    if value.scalar in (0, 1) or keeps_precision:
        return value
    raise Refusal("dtype", f"the cell rounds its values to {type_name(dtype)}, which no native operator does")


def widen(value: Value, width: int) -> Value:
    if value.width == width:
        return value
    if value.width == 1 and value.is_constant:
        return Value.constant(value.offset, width)
    raise unproved_mask()


def combine(op: str, *values: Value) -> Value:
    first, last = values[0], values[-1]
    if op == "Mul" and any(_is_swish(a, b) for a, b in (values, values[::-1])):
        raise Refusal("activation", "activation swish has no native form")
    if op in _ARITHMETIC:
        return functools.reduce(_ARITHMETIC[op], values)
    if op == "Or":
        return first + last - first * last
    if op == "Where" and first.scalar is not None:
        return values[1] if first.scalar else last
    if op == "Div" and last.is_constant and last.offset.all() and not first.is_constant:
        return first * (1 / last.offset)
    if op in ("Min", "Max") and len(values) == 2:
        for value, bound in (values, values[::-1]):
            if bound.scalar is not None:
                return value.clip(-math.inf, bound.scalar) if op == "Min" else value.clip(bound.scalar, math.inf)
    raise Refusal("operator", f"the cell applies {op} to its own values, which no native recurrent operator does")


def _is_swish(value: Value, gate: Value) -> bool:
    atoms = gate.atoms()
    return len(atoms) == 1 and atoms[0].kind == "Sigmoid" and value.equals(atoms[0].argument or gate)


def _bound(node: Node, name: str, index: int, default: float) -> float:
    tensor = node.optional(index)
    if tensor and tensor.value is None:
        raise not_constant(tensor)
    bound = float(tensor.value.item() if tensor and tensor.value is not None else node.attributes.get(name, default))
    return default if abs(bound) >= np.finfo(np.float32).max and bound * default > 0 else bound
