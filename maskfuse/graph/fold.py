"""Evaluates operators on constants, and on small arrays of symbolic integers.

onnx's reference evaluator would cover more operators, but it takes longer to import than a conversion takes to run,
and it cannot hold symbols.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.operators import MOVES, RESHAPES
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Node, NotKnown

REDUCTIONS: dict[str, Any] = {"ReduceProd": np.prod, "ReduceSum": np.sum, "ReduceMax": np.max, "ReduceMin": np.min}

_UNARY: dict[str, Callable[[Array], Any]] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Not": np.logical_not,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}
_FOLDED: dict[str, Callable[[Array, Array], Any]] = {
    "Add": np.add,
    "Sum": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "MatMul": np.matmul,
}
_OTHERS = {
    "Gemm",
    "Concat",
    "Cast",
    "CastLike",
    "Div",
    "Mod",
    "Where",
    "ConstantOfShape",
    "DequantizeLinear",
    "QuantizeLinear",
}
_NUMPY_TYPES = {TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
_NUMPY_TYPES |= {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)}
FOLDABLE = MOVES | {*REDUCTIONS, *_UNARY, *_FOLDED, *_OTHERS}


def fold(node: Node, values: list[Array], output: int) -> Array:
    """One output of a node whose shape and type are inferred already. `values` are those of the inputs given."""
    op, first, result = node.op, values[0], node.outputs[output]
    shape = [dim for dim in result.shape or () if isinstance(dim, int)]
    if op in RESHAPES or op == "Identity":
        if first.size != result.size:
            raise NotKnown("the new shape does not fit")
        return first.reshape(shape)
    if op == "Transpose":
        return first.transpose(node.attributes.get("perm"))
    if op == "Slice":
        ranges = slice_ranges(node)
        cuts = {axis: python_slice(first.shape[axis], *bounds) for axis, bounds in ranges.items()}
        return first[tuple(cuts.get(axis, slice(None)) for axis in range(first.ndim))]
    if op == "Split":
        axis, start = split_start(node, output)
        return first[(slice(None),) * axis + (slice(start, start + shape[axis]),)]
    if op == "Gather":
        axis = axis_among(first.ndim, node.attributes.get("axis", 0))
        if ((values[1] < -first.shape[axis]) | (values[1] >= first.shape[axis])).any():
            raise NotKnown("an index is out of range")
        return np.asarray(np.take(first, values[1], axis), first.dtype)
    if op == "Expand":
        return np.broadcast_to(first, shape)
    if op == "Tile":
        return np.tile(first, values[1].tolist())
    if op == "Concat":
        return np.concatenate(values, axis=node.attributes["axis"])
    if op == "Where":
        return np.where(*values)
    is_stored_narrow = op == "DequantizeLinear"
    if not {result.dtype, *(tensor.dtype for tensor in node.reads if not is_stored_narrow)} <= _NUMPY_TYPES:
        raise NotKnown("numpy does not round or saturate this type as ONNX does")
    with np.errstate(all="ignore"):
        return np.asarray(_arithmetic(node, values, shape)).astype(numpy_type(result.dtype)).reshape(shape)


def _arithmetic(node: Node, values: list[Array], shape: list[int]) -> Any:
    op, first = node.op, values[0]
    if op in _UNARY:
        return _UNARY[op](first)
    if op in _FOLDED:
        return functools.reduce(_FOLDED[op], values)
    if op in REDUCTIONS:
        axes = node.integers("axes", 1)
        if not axes and node.attributes.get("noop_with_empty_axes"):
            return first
        return REDUCTIONS[op](first, axis=tuple(axes) if axes else None)
    if op == "Div":
        whole = first.dtype.kind in "iu"  # ONNX truncates where numpy would floor
        return np.sign(first) * np.sign(values[1]) * (abs(first) // abs(values[1])) if whole else first / values[1]
    if op == "Mod":
        return (np.fmod if node.attributes.get("fmod") else np.mod)(*values)
    if op == "Gemm":
        return _gemm(node, values)
    if op == "ConstantOfShape":
        return np.full(shape, fill_of(node))
    if op in ("DequantizeLinear", "QuantizeLinear"):
        return _requantize(node, values)
    return _castable(first, numpy_type(node.outputs[0].dtype))


def _gemm(node: Node, values: list[Array]) -> Any:
    """From opset 29 on, the first input may have any rank."""
    left, right, *offset = values
    if node.attributes.get("transA") and left.ndim > 1:
        left = left.swapaxes(-1, -2)
    if node.attributes.get("transB"):
        right = right.T
    product = node.attributes.get("alpha", 1.0) * left @ right
    beta = node.attributes.get("beta", 1.0)
    # With a beta of 0 the offset is not read, even if it holds a NaN.
    return product + beta * offset[0] if offset and beta else product


def on_numbers(op: str, numbers: list[float]) -> float | None:
    """An element-wise operator's result for operands that each hold one number throughout, if it is folded here."""
    values = [np.asarray(number) for number in numbers]
    if op in _UNARY or (op in _FOLDED and op != "MatMul"):
        with np.errstate(all="ignore"):
            return float(_UNARY[op](values[0]) if op in _UNARY else functools.reduce(_FOLDED[op], values))
    return None


def _castable(values: Array, target: np.dtype[Any]) -> Array:
    if values.dtype.kind == "f" and target.kind in "iu":
        limits = np.iinfo(target)
        if not ((values > limits.min - 1.0) & (values < limits.max + 1.0)).all():
            raise NotKnown("a float beyond an integer type saturates on some machines and wraps on others")
    return values


def _requantize(node: Node, values: list[Array]) -> Array:
    data, scale = values[:2]
    stored = data.dtype if node.op == "DequantizeLinear" else numpy_type(node.outputs[0].dtype)
    if stored.kind not in "iu" or stored.fields or node.attributes.get("block_size"):
        raise NotKnown("only per-tensor and per-axis integer quantisation is folded")
    if not _computes_in_type_of_scale(node):
        raise NotKnown("it rounds in another type than that of its scale")
    along = [1] * data.ndim
    if scale.size > 1:
        along[node.attributes.get("axis", 1)] = -1
    zero = values[2].reshape(along).astype(np.int64) if len(values) > 2 else 0
    if node.op == "DequantizeLinear":
        return np.asarray((data.astype(np.int64) - zero).astype(scale.dtype) * scale.reshape(along))
    return np.asarray(np.clip(np.rint(data / scale.reshape(along)) + zero, np.iinfo(stored).min, np.iinfo(stored).max))


def _computes_in_type_of_scale(node: Node) -> bool:
    """From opset 23 on, the floats that are quantised or dequantised may have another type, and so may the division."""
    floats = node.outputs[0] if node.op == "DequantizeLinear" else node.input(0)
    precision = node.attributes.get("precision") or floats.dtype
    return bool(floats.dtype == precision == node.input(1).dtype)


def axis_among(rank: int | None, axis: object) -> int:
    """An axis that may count from the end, counted from the front."""
    if rank is None or not isinstance(axis, int) or not -rank <= axis < rank:
        raise NotKnown("an axis is not known, or is out of range")
    return axis % rank


def fill_of(node: Node) -> Any:
    """What a ConstantOfShape fills with."""
    return numpy_helper.to_array(node.attributes["value"]).item() if "value" in node.attributes else 0.0


def python_slice(size: int, start: int, end: int, step: int) -> slice:
    """ONNX's bounds as Python's. Going backwards from before the start, ONNX still takes the first element."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        raise NotKnown("ONNX Runtime reads this end as the axis' start, and the standard as its end")
    return slice(max(start, -size) if step < 0 else start, end, step)


def slice_ranges(node: Node) -> dict[int, tuple[Any, Any, Any]]:
    """`axis: (start, end, step)` of a Slice. The bounds may be symbolic."""
    starts = node.integers("starts", 1)
    ends = node.integers("ends", 2)
    rank = node.input(0).rank
    if starts is None or ends is None or not rank:
        raise NotKnown("the Slice has no bounds, or its input no known rank")
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise NotKnown("the bounds of the Slice do not fit one another")
    bounds = zip(starts, ends, steps, strict=True)
    return dict(zip((axis_among(rank, axis) for axis in axes), bounds, strict=True))


def split_start(node: Node, output: int) -> tuple[int, int]:
    """The axis of a Split, and where along it one of the outputs begins."""
    axis = axis_among(node.input(0).rank, node.attributes.get("axis", 0))
    sizes = node.integers("split", 1)
    shape = node.outputs[0].shape
    start = sum(sizes[:output]) if sizes else shape and shape[axis] * output
    if not isinstance(start, int):
        raise NotKnown("the sizes of the Split are not known")
    return axis, start
