"""Computes with small tensors of integers, some of which are symbols such as `batch` or `steps - 1`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from maskfuse.graph.axes import size_difference
from maskfuse.graph.dims import Dim, Linear, is_size
from maskfuse.graph.fold import REDUCTIONS, fold
from maskfuse.graph.operators import DIRECTED_ROUNDINGS, MOVES_AND_JOINS, STEERED_MOVES
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, Array
from maskfuse.graph.shapes import is_endless
from maskfuse.graph.view import Node, NotKnown

_EXACT_FLOATS = FLOATS - {TensorProto.BFLOAT16}


def symbolic_result(node: Node, values: list[Array], output: int) -> Array | None:
    """The elements of one output of a node, given those of its inputs. None, or NotKnown, if no rule tells them."""
    if node.op in STEERED_MOVES and any(tensor.symbolic for tensor in node.reads[1:]):
        return None  # which elements move is not known
    if node.op in MOVES_AND_JOINS:
        return fold(node, values, output)
    if node.op == "Max" and any(is_endless(tensor.uniform) for tensor in node.reads):
        return _endless_maximum(node, values)
    rule = _RULES.get(node.op)
    return rule(node, values) if rule else None


def _numbers_among(elements: Array) -> list[float]:
    """The elements that are not symbolic."""
    return [element for element in elements.flat if not isinstance(element, Linear)]


def _cast(node: Node, values: list[Array]) -> Array | None:
    """The elements after a Cast, symbols included. None if the new type may not hold them exactly."""
    elements = values[0]
    dtype = node.outputs[0].dtype
    if dtype in _EXACT_FLOATS:
        # Exporters compare counters as floats. That is exact for any length that the float type can count.
        return elements
    if dtype not in INDEX_TYPES:
        return None
    if dtype == TensorProto.INT32 and not all(-(2**31) <= number < 2**31 for number in _numbers_among(elements)):
        return None
    # Up to opset 9, tf2onnx joins sizes as floats and casts them back.
    whole = [element if isinstance(element, Linear) else int(element) for element in elements.flat]
    return np.array(whole, object).reshape(elements.shape)


def _rounded(node: Node, values: list[Array]) -> Array | None:
    """Symbols are whole numbers, which rounding leaves as they are."""
    return values[0] if node.input(0).symbolic else None


def _divided_by_one(node: Node, values: list[Array]) -> Array | None:
    """A quotient by 1 or -1. TorchScript counts the steps of `range(n - 1, -1, -1)` as `ceil(-n / -1)`."""
    divisor = node.input(1).integer
    if not node.input(0).symbolic or divisor not in (1, -1) or node.outputs[0].shape != values[0].shape:
        return None
    return np.asarray(values[0] * divisor, object)


def _endless_maximum(node: Node, values: list[Array]) -> Array | None:
    """tf2onnx spells "to the end" as the larger of an index and a number that no index reaches. That number wins."""
    numbers = [number for value in values for number in _numbers_among(value)]
    if len(set(filter(is_endless, numbers))) != 1:
        return None
    return np.full(node.outputs[0].fixed_shape, max(numbers), object)


def _reduced_single(node: Node, values: list[Array]) -> Array | None:
    """A reduction of one element gives that element."""
    if values[0].size != 1:
        return None
    return values[0].reshape([1] * len(node.outputs[0].dims))


def _element_by_element(node: Node, values: list[Array]) -> Array | None:
    """Applies the operator's function from `_ON_DIMS` to integer operands, with broadcasting."""
    holds_integers = all(value.dtype.kind in "iO" for value in values)
    if not holds_integers or node.input(0).dtype not in INDEX_TYPES:
        return None
    on_arrays = np.frompyfunc(_ON_DIMS[node.op], len(values), 1)
    return np.asarray(on_arrays(*(value.astype(object) for value in values)), object)


def _times(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        return a * b
    if isinstance(a, int):
        return b * a
    raise NotKnown("a product of unknowns is not linear")


def _equal(a: Dim, b: Dim) -> bool:
    """Whether two numbers are equal. Raises NotKnown if that depends on the model's inputs."""
    if isinstance(a - b, int):
        return a == b
    for size, other in ((a, b), (b, a)):
        if is_size(size) and isinstance(other, int) and other < 0:
            return False
    raise NotKnown("not decided")


def _is_greater(a: Dim, b: Dim) -> bool:
    """Whether `a > b`. Raises NotKnown if that depends on the model's inputs."""
    margin = a - b
    if not isinstance(margin, int):
        raise NotKnown("not decided")
    return margin > 0


def _larger(a: Dim, b: Dim) -> Dim:
    return a if _is_greater(a, b) else b


def _smaller(a: Dim, b: Dim) -> Dim:
    return b if _is_greater(a, b) else a


_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "Add": lambda a, b: a + b,
    "Sub": size_difference,
    "Neg": lambda a: -a,
    "Mul": _times,
    "Equal": _equal,
    "Max": lambda *numbers: functools.reduce(_larger, numbers),
    "Min": lambda *numbers: functools.reduce(_smaller, numbers),
}
_RULES: dict[str, Callable[[Node, list[Array]], Array | None]] = {
    **dict.fromkeys(_ON_DIMS, _element_by_element),
    **dict.fromkeys(REDUCTIONS, _reduced_single),
    **dict.fromkeys(DIRECTED_ROUNDINGS, _rounded),
    "Cast": _cast,
    "Div": _divided_by_one,
}
