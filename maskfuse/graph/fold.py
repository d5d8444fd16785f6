"""The one place that evaluates operators on constants: for the view of a graph, and for the builder of new nodes.

The operators that only move elements also work on arrays of symbolic integers. onnx's reference evaluator would cover
more operators, but it takes longer to import than a conversion takes to run, and it cannot hold symbols.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.operators import CASTS, INDEX_ARITHMETIC, RESHAPES
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Node, NotKnown, Tensor

# The types that numpy rounds and wraps as ONNX does.
_NUMPY_TYPES = {TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
_NUMPY_TYPES |= {TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64}
_NUMPY_TYPES |= {TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64}


def fold(node: Node, values: list[Array], output: int) -> Array:
    """The value of one output of a node, given the values of its inputs. Its shape and type must be inferred already.

    Raises NotKnown where runtimes might compute something else.
    """
    result = node.outputs[output]
    if node.op in _MOVERS:
        return np.asarray(_MOVERS[node.op](node, values, result))
    types = {result.dtype}
    if node.op != "DequantizeLinear":  # its input may be of a narrow type, which is checked later
        types.update(tensor.dtype for tensor in node.reads)
    if not types <= _NUMPY_TYPES:
        raise NotKnown("numpy does not round or saturate this type as ONNX does")
    with np.errstate(all="ignore"):
        computed = np.asarray(_ARITHMETIC[node.op](node, values))
        return computed.astype(numpy_type(result.dtype)).reshape(result.fixed_shape)


def on_integers(op: str, values: Sequence[Array], settings: Mapping[str, Any]) -> Array | None:
    """The result of a node that is not written yet, for integer operands. None unless it is index arithmetic."""
    if op not in INDEX_ARITHMETIC:
        return None
    return np.asarray(_ON_ARRAYS[op](*values, **settings))


def on_numbers(op: str, numbers: list[float]) -> float | None:
    """The result of an elementwise operator for single numbers. None if the operator is not folded here."""
    if op not in _ELEMENTWISE:
        return None
    with np.errstate(all="ignore"):
        return float(_ELEMENTWISE[op](*map(np.asarray, numbers)))


# Operators on plain arrays. Each function takes the operator's inputs, and its settings by their ONNX names.


def _of_any_number(combine: Callable[[Array, Array], Any]) -> Callable[..., Any]:
    """Extends a function of two arrays to any number of arrays."""
    return lambda *operands: functools.reduce(combine, operands)


def _reshaped(data: Array, shape: Array) -> Array:
    """In ONNX, a size of 0 means that of the same axis of the data."""
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(shape.tolist())])


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Not": np.logical_not,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Sum": _of_any_number(np.add),
    "Min": _of_any_number(np.minimum),
    "Max": _of_any_number(np.maximum),
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **_ELEMENTWISE,
    "MatMul": np.matmul,
    "Where": np.where,
    "Range": lambda start, limit, delta: np.arange(start, limit, delta).astype(start.dtype),
    "ReduceProd": lambda data, keepdims: data.prod(keepdims=bool(keepdims)),
    "Reshape": _reshaped,
    "Clip": lambda data, min: np.maximum(data, min),
    "Cast": lambda data, to: data.astype(numpy_type(to)),
    "Gather": lambda data, index, axis=0: np.asarray(data.take(index, axis), data.dtype),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Transpose": lambda data, perm=None: data.transpose(perm),
    "Squeeze": lambda data, axes: data.squeeze(tuple(axes)),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(axes)),
}
REDUCTIONS: dict[str, Any] = {"ReduceProd": np.prod, "ReduceSum": np.sum, "ReduceMax": np.max, "ReduceMin": np.min}


# Nodes that only move elements, whatever their type.


def _in_new_shape(node: Node, values: list[Array], result: Tensor) -> Array:
    """For any kind of reshape: the data in the shape that was inferred for the result."""
    if values[0].size != result.size:
        raise NotKnown("the new shape does not fit")
    return values[0].reshape(result.fixed_shape)


def _slice(node: Node, values: list[Array], result: Tensor) -> Array:
    data = values[0]
    cuts = [slice(None)] * data.ndim
    for axis, bounds in slice_ranges(node).items():
        cuts[axis] = python_slice(data.shape[axis], *bounds)
    return data[tuple(cuts)]


def _split(node: Node, values: list[Array], result: Tensor) -> Array:
    data = values[0]
    axis, start = split_start(node, node.outputs.index(result))
    cuts = [slice(None)] * data.ndim
    cuts[axis] = slice(start, start + result.fixed_shape[axis])
    return data[tuple(cuts)]


def _gather(node: Node, values: list[Array], result: Tensor) -> Any:
    """Evaluates a Gather. Raises NotKnown if an index is out of range."""
    data, index = values
    axis = axis_among(data.ndim, node.attributes.get("axis", 0))
    size = data.shape[axis]
    if (index < -size).any() or (index >= size).any():
        raise NotKnown("an index is out of range")
    return _ON_ARRAYS["Gather"](data, index, axis)


_MOVERS: dict[str, Callable[[Node, list[Array], Tensor], Any]] = {
    **dict.fromkeys(RESHAPES, _in_new_shape),
    "Identity": _in_new_shape,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Expand": lambda _, values, result: np.broadcast_to(values[0], result.fixed_shape),
    "Tile": lambda _, values, __: np.tile(values[0], values[1].tolist()),
    "Transpose": lambda node, values, _: _ON_ARRAYS["Transpose"](*values, perm=node.attributes.get("perm")),
    "Concat": lambda node, values, _: _ON_ARRAYS["Concat"](*values, axis=node.attributes["axis"]),
    "Where": lambda _, values, __: _ON_ARRAYS["Where"](*values),
}


# Nodes that compute. `fold` gives each result its type and its shape afterwards.


def _without_settings(node: Node, values: list[Array]) -> Any:
    """For an operator that is a plain function of its inputs."""
    return _ON_ARRAYS[node.op](*values)


def _reduce(node: Node, values: list[Array]) -> Any:
    axes = node.integers("axes", 1)
    if not axes and node.attributes.get("noop_with_empty_axes"):
        return values[0]
    return REDUCTIONS[node.op](values[0], axis=tuple(axes) if axes else None)


def _divide(node: Node, values: list[Array]) -> Any:
    dividend, divisor = values
    if dividend.dtype.kind not in "iu":
        return dividend / divisor
    # ONNX rounds a quotient of integers towards zero, where numpy would round down.
    return np.sign(dividend) * np.sign(divisor) * (abs(dividend) // abs(divisor))


def _remainder(node: Node, values: list[Array]) -> Any:
    return np.fmod(*values) if node.attributes.get("fmod") else np.mod(*values)


def _clip(node: Node, values: list[Array]) -> Any:
    """The bounds are attributes up to opset 10, and then optional inputs. A missing one is the type's own limit."""
    data = values[0]
    limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    bounds = {"min": limits.min, "max": limits.max} | node.attributes
    given = iter(values[1:])
    for name, tensor in zip(("min", "max"), node.inputs[1:], strict=False):
        if tensor:
            bounds[name] = next(given)
    return np.minimum(np.maximum(data, bounds["min"]), bounds["max"])


def _gemm(node: Node, values: list[Array]) -> Any:
    """`alpha * left @ right + beta * offset`. From opset 29 on, the first input may have any rank."""
    left, right, *offset = values
    if node.attributes.get("transA") and left.ndim > 1:
        left = left.swapaxes(-1, -2)
    if node.attributes.get("transB"):
        right = right.T
    product = node.attributes.get("alpha", 1.0) * left @ right
    beta = node.attributes.get("beta", 1.0)
    # With a beta of 0 the offset is not read, even if it holds a NaN.
    if not offset or not beta:
        return product
    return product + beta * offset[0]


def _checked_for_cast(node: Node, values: list[Array]) -> Array:
    """The data as it is, which `fold` then casts. Raises if a float does not fit the integer type that it is to get."""
    data = values[0]
    target = numpy_type(node.outputs[0].dtype)
    if data.dtype.kind == "f" and target.kind in "iu":
        limits = np.iinfo(target)
        fits = (data > limits.min - 1.0) & (data < limits.max + 1.0)
        if not fits.all():
            raise NotKnown("a float beyond an integer type saturates on some machines and wraps on others")
    return data


def _dequantize(node: Node, values: list[Array]) -> Any:
    data = values[0]
    scale, zero_point = _scale_and_zero_point(node, values, data.dtype, node.outputs[0])
    return (data.astype(np.int64) - zero_point).astype(scale.dtype) * scale


def _quantize(node: Node, values: list[Array]) -> Any:
    integer_type = numpy_type(node.outputs[0].dtype)
    scale, zero_point = _scale_and_zero_point(node, values, integer_type, node.input(0))
    limits = np.iinfo(integer_type)
    return np.clip(np.rint(values[0] / scale) + zero_point, limits.min, limits.max)


def _scale_and_zero_point(
    node: Node, values: list[Array], integer_type: np.dtype[Any], floats: Tensor
) -> tuple[Array, Array | int]:
    """The settings of a node that converts between integers and `floats`, shaped to broadcast against its data."""
    if integer_type.kind not in "iu" or integer_type.fields or node.attributes.get("block_size"):
        raise NotKnown("only per-tensor and per-axis integer quantisation is folded")
    # From opset 23 on, the floats may have another type than the scale, and so may the division.
    precision = node.attributes.get("precision") or floats.dtype
    if not floats.dtype == precision == node.input(1).dtype:
        raise NotKnown("it rounds in another type than that of its scale")
    data, scale = values[:2]
    shape = [1] * data.ndim
    if scale.size > 1:
        shape[node.attributes.get("axis", 1)] = -1
    zero_point = values[2].reshape(shape).astype(np.int64) if len(values) > 2 else 0
    return scale.reshape(shape), zero_point


_ARITHMETIC: dict[str, Callable[[Node, list[Array]], Any]] = {
    **dict.fromkeys(_ELEMENTWISE, _without_settings),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(CASTS, _checked_for_cast),
    "MatMul": _without_settings,
    "Div": _divide,
    "Mod": _remainder,
    "Gemm": _gemm,
    "Clip": _clip,
    "ConstantOfShape": lambda node, _: np.full(node.outputs[0].fixed_shape, fill_of(node)),
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
}
# The operators that `fold` takes.
FOLDABLE = frozenset({*_MOVERS, *_ARITHMETIC})


# The settings of nodes.


def axis_among(rank: int | None, axis: object) -> int:
    """The axis counted from the front, where a negative one counts from the end. Raises NotKnown if there is none."""
    if rank is None or not isinstance(axis, int) or not -rank <= axis < rank:
        raise NotKnown("an axis is not known, or is out of range")
    return axis % rank


def fill_of(node: Node) -> Any:
    """The number that a ConstantOfShape node fills its result with."""
    if "value" not in node.attributes:
        return 0.0
    return numpy_helper.to_array(node.attributes["value"]).item()


def python_slice(size: int, start: int, end: int, step: int) -> slice:
    """The Python slice that takes the same positions from an axis of this size as an ONNX Slice with these bounds."""
    if step >= 0:
        return slice(start, end, step)
    if end in (2**31 - 1, 2**63 - 1):
        raise NotKnown("ONNX Runtime reads this end as the axis' start, and the standard as its end")
    # Going backwards from before the axis' start, ONNX still takes the first element, and Python takes none.
    return slice(max(start, -size), end, step)


def slice_ranges(node: Node) -> dict[int, tuple[Any, Any, Any]]:
    """`axis: (start, end, step)` for each axis that a Slice node names. The bounds may be symbolic."""
    starts = node.integers("starts", 1)
    ends = node.integers("ends", 2)
    rank = node.input(0).rank
    if starts is None or ends is None or not rank:
        raise NotKnown("the Slice has no bounds, or its input no known rank")
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise NotKnown("the bounds of the Slice do not fit one another")
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        ranges[axis_among(rank, axis)] = (start, end, step)
    return ranges


def split_start(node: Node, output: int) -> tuple[int, int]:
    """The axis of a Split node, and the position along it at which one of the outputs begins."""
    axis = axis_among(node.input(0).rank, node.attributes.get("axis", 0))
    sizes = node.integers("split", 1)
    # Without a list of sizes, all outputs but the last are as long as the first.
    start = sum(sizes[:output]) if sizes else node.outputs[0].dim(axis) * output
    if not isinstance(start, int):
        raise NotKnown("the sizes of the Split are not known")
    return axis, start
