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

# The activations that the algebra keeps whole, each with its default alpha, or None if it takes no alpha.
_ACTIVATIONS: dict[str, float | None] = {
    "Sigmoid": None,
    "Tanh": None,
    "Softsign": None,
    "Softplus": None,
    "LeakyRelu": 0.01,
    "Elu": 1.0,
    "ThresholdedRelu": 1.0,
}


def unary(node: Node, cell_dtype: int) -> Callable[[Value], Value]:
    """The function that a node with one operand applies. Raises a Refusal if the algebra has no form for it."""
    op = node.op
    attributes = node.attributes
    if op == "Cast":
        return functools.partial(_cast, cell_dtype, node.outputs[0].dtype)
    if op == "Not":
        return lambda value: 1 - value
    if op == "Neg":
        return operator.neg
    if op in _ACTIVATIONS:
        default = _ACTIVATIONS[op]
        alpha = None if default is None else float(attributes.get("alpha", default))
        return lambda value: value.through(op, alpha)
    if op == "Relu":
        return lambda value: value.clip(0, math.inf)
    if op == "HardSigmoid":
        return lambda value: (value * attributes.get("alpha", 0.2) + attributes.get("beta", 0.5)).clip(0, 1)
    if op == "Clip":
        low = _clip_bound(node, "min", 1, -math.inf)
        high = _clip_bound(node, "max", 2, math.inf)
        return lambda value: value.clip(low, high)
    raise unsupported(node)


def _cast(cell_dtype: int, dtype: int, value: Value) -> Value:
    """A value after a cast that changes nothing. Raises for a cast that may round it."""
    keeps_precision = dtype in (cell_dtype, TensorProto.FLOAT, TensorProto.DOUBLE)
    if value.scalar in (0, 1) or keeps_precision:
        return value
    raise Refusal("dtype", f"the cell rounds its values to {type_name(dtype)}, which no native operator does")


def _clip_bound(node: Node, attribute: str, input_index: int, unbounded: float) -> float:
    """One bound of a Clip, from its input or, in old opsets, its attribute. `unbounded` is the infinity for none."""
    tensor = node.optional(input_index)
    if tensor is None:
        bound = float(node.attributes.get(attribute, unbounded))
    elif tensor.value is None:
        raise not_constant(tensor)
    else:
        bound = float(tensor.value.item())
    # Exporters write the largest float32 for "no bound".
    is_beyond_range = abs(bound) >= np.finfo(np.float32).max and bound * unbounded > 0
    return unbounded if is_beyond_range else bound


def widen(value: Value, width: int) -> Value:
    """A value broadcast to the given width. Only a constant may be, since any other would gate a whole row."""
    if value.width == width:
        return value
    if value.width == 1 and value.is_constant:
        return Value.constant(value.offset, width)
    raise unproved_mask()


def can_combine(op: str) -> bool:
    """Whether `combine` knows the operator."""
    return op in _COMBINATIONS


def combine(op: str, *values: Value) -> Value:
    """The result of an element-wise operator with several operands. Raises if the algebra has no form for it."""
    result = _COMBINATIONS[op](*values)
    if result is None:
        raise Refusal("operator", f"the cell applies {op} to its own values, which no native recurrent operator does")
    return result


def _sum(*values: Value) -> Value:
    return functools.reduce(operator.add, values)


def _multiply(left: Value, right: Value) -> Value:
    if _is_sigmoid_of(left, right) or _is_sigmoid_of(right, left):
        raise Refusal("activation", "activation swish has no native form")
    return left * right


def _is_sigmoid_of(gate: Value, value: Value) -> bool:
    """Whether the only atom in `gate` is the sigmoid of `value`."""
    atoms = gate.atoms()
    if len(atoms) != 1 or atoms[0].kind != "Sigmoid" or atoms[0].argument is None:
        return False
    return value.equals(atoms[0].argument)


def _either(left: Value, right: Value) -> Value:
    """A logical Or of values that are 0 or 1."""
    return left + right - left * right


def _where(condition: Value, if_true: Value, if_false: Value) -> Value | None:
    """The chosen value, if the condition is one known number, as a mask is in each of its branches."""
    if condition.scalar is None:
        return None
    return if_true if condition.scalar else if_false


def _divide(dividend: Value, divisor: Value) -> Value | None:
    """The quotient, if a varying value is divided by constants that are not zero."""
    if dividend.is_constant or not divisor.is_constant or not divisor.offset.all():
        return None
    return dividend * (1 / divisor.offset)


def _value_and_bound(values: tuple[Value, ...]) -> tuple[Value, float] | None:
    """The two operands of a Min or Max, if one of them is a single number. That one comes second."""
    if len(values) != 2:
        return None
    left, right = values
    if right.scalar is not None:
        return left, right.scalar
    if left.scalar is not None:
        return right, left.scalar
    return None


def _minimum(*values: Value) -> Value | None:
    operands = _value_and_bound(values)
    if operands is None:
        return None
    value, bound = operands
    return value.clip(-math.inf, bound)


def _maximum(*values: Value) -> Value | None:
    operands = _value_and_bound(values)
    if operands is None:
        return None
    value, bound = operands
    return value.clip(bound, math.inf)


# Each function gives None for operands whose result has no form in the algebra.
_COMBINATIONS: dict[str, Callable[..., Value | None]] = {
    "Add": _sum,
    "Sum": _sum,
    "Sub": operator.sub,
    "Mul": _multiply,
    "And": operator.mul,
    "Or": _either,
    "Div": _divide,
    "Where": _where,
    "Min": _minimum,
    "Max": _maximum,
}
