"""What is known about the elements of a node's outputs: constants, symbolic integers, uniform fills and aliases."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.axes import size_difference
from maskfuse.graph.dims import Dim, Linear, Symbol, dim_of, is_size
from maskfuse.graph.fold import FOLDABLE, REDUCTIONS, axis_among, fill_of, fold, slice_ranges
from maskfuse.graph.guards import shape_of_one
from maskfuse.graph.layout import column_cut_of, joined_parts
from maskfuse.graph.operators import MOVES
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, Array, numpy_type
from maskfuse.graph.shapes import as_far_as_known, is_endless, shape_window, takes_all
from maskfuse.graph.view import SMALL, Node, NotKnown, Tensor, upstream


def make_alias(tensor: Tensor, source: Tensor) -> None:
    copy_facts(tensor, source)
    tensor.alias = source.origin


def copy_facts(tensor: Tensor, source: Tensor) -> None:
    tensor.dtype, tensor.shape, tensor.varies = source.dtype, source.shape, source.varies
    tensor.symbolic, tensor.fill, tensor.negatives = source.symbolic, source.fill, source.negatives
    origin, tensor.parts = source.origin, source.parts
    tensor.evaluate = (lambda: origin.value) if source.is_constant else None


def set_constant(tensor: Tensor, proto: TensorProto) -> None:
    def read() -> Array | None:
        try:
            return numpy_helper.to_array(proto)
        except ValueError:  # the data does not fit the shape
            return None

    tensor.dtype = proto.data_type
    tensor.shape = tuple(proto.dims)
    tensor.varies = False
    tensor.evaluate = read if proto.data_location != TensorProto.EXTERNAL else None


def set_elements(tensor: Tensor, elements: Array) -> None:
    """Symbolic elements that all turn out to be numbers make a constant."""
    tensor.shape = elements.shape
    if any(isinstance(element, Linear) for element in elements.flat):
        tensor.symbolic = tuple(elements.flat)
    else:
        constant = elements.astype(numpy_type(tensor.dtype))
        tensor.evaluate = lambda: constant


def set_integer(tensor: Tensor, value: Dim) -> None:
    set_elements(tensor, np.full([1] * (tensor.rank or 0), value, object))


def name_unknown_integer(tensor: Tensor) -> None:
    """A lone integer that nothing explains can still be recognised where it is used again."""
    if tensor.dtype in INDEX_TYPES and tensor.size == 1 and tensor.elements is None:
        set_integer(tensor, dim_of(Symbol(tensor.scope, tensor)))


def constant_of(node: Node) -> TensorProto | None:
    """The tensor that a Constant node holds, in any of its spellings."""
    for name, value in node.attributes.items():
        if name == "value" and isinstance(value, TensorProto):
            return value
        if name in ("value_int", "value_ints", "value_float", "value_floats"):
            return numpy_helper.from_array(np.array(value, np.int64 if "int" in name else np.float32))
    return None


def infer_contents(node: Node) -> None:
    result = node.outputs[0]
    if _changes_nothing(node):
        make_alias(result, node.input(0))
    elif node.op == "Mul" and (factor := _other_factor_of_one(node)):
        make_alias(result, factor)
    elif node.op in ("Shape", "Size"):
        _measure(node)
    elif node.op == "Range" and result.size == 1 and (start := node.input(0).integer) is not None:
        set_integer(result, start)
    elif node.op in ("SplitToSequence", "SequenceAt", "SequenceLength"):
        _split_into_steps(node)
    elif node.op in ("Split", "Slice") and (parts := _parts_cut_out(node)):
        for output, part in zip(node.outputs, parts, strict=True):
            make_alias(output, part)
    elif (shape := shape_of_one(node)) is not None:
        # Shape inference may not know a guard operator, which keeps the type of its input.
        result.dtype = result.dtype or node.input(0).dtype
        set_elements(result, np.ones(shape, object))
    elif node.op in FOLDABLE and all(tensor.is_constant for tensor in node.reads):
        for index, output in enumerate(node.outputs):
            output.evaluate = functools.partial(_fold_constants, node, index)
            _ = output.elements  # small ones are evaluated at once
    else:
        fill = _fill(node)
        for output in node.outputs:
            output.fill = fill
        if result.size == 1:
            result.negatives = _negatives(node)
        if node.reads and all(tensor.elements is not None for tensor in node.reads):
            _fold_symbols(node)


def _changes_nothing(node: Node) -> bool:
    op = node.op
    source = node.optional(0)
    result = node.outputs[0]
    if source is None or (len(node.outputs) != 1 and op != "Dropout"):
        return False
    if (
        op == "Identity"
        or (op == "Dropout" and not node.optional(2))
        or (op in ("Concat", "Sum") and len(node.inputs) == 1)
    ):
        return True
    if op in ("Cast", "CastLike"):
        return source.dtype == result.dtype != 0
    if source.shape is None or source.shape != result.shape:
        return False
    if op == "Transpose":
        return node.attributes.get("perm") == list(range(len(source.shape)))
    if op == "Slice":
        shape = source.shape
        return all(r[2] == 1 and takes_all(shape[axis], *r) for axis, r in slice_ranges(node).items())
    return op in ("Reshape", "Expand", "Tile", "Flatten")


def _other_factor_of_one(node: Node) -> Tensor | None:
    """At inference, Keras 2 multiplies by a dropout mask of ones."""
    result = node.outputs[0]
    for ones, factor in (node.reads, node.reads[::-1]):
        is_ones = ones.uniform == 1 if ones.rank == 2 and ones.is_constant else _cheap_uniform(ones) == 1
        if is_ones and result.shape is not None and factor.shape == result.shape:
            return factor
    return None


def _parts_cut_out(node: Node) -> list[Tensor] | None:
    """TensorFlow 1 joins a cell's states side by side, and the next step takes them apart again."""
    parts = []
    for output in node.outputs:
        whole, start = output, 0
        while cut := column_cut_of(whole):
            whole = cut[0]
            start = start + cut[1]
        part = (
            _part_at(whole, start, output)
            if whole.op == "Concat" and whole.rank == 2 and not whole.is_constant
            else None
        )
        if part is None:
            return None
        parts.append(part)
    return parts


def _part_at(whole: Tensor, start: int, like: Tensor) -> Tensor | None:
    """The part of nested Concats that begins at a column, and is as wide as another tensor."""
    while not (start == 0 and whole.shape and like.shape and whole.shape[1:] == like.shape[1:]):
        found = _part_with_column(whole, start)
        if found is None:
            return None
        whole, start = found
    return whole


def _part_with_column(whole: Tensor, column: int) -> tuple[Tensor, int] | None:
    """The part of a Concat that holds a column, and which of its own columns that is."""
    for part in joined_parts(whole):
        width = (part.shape or (None,))[-1]
        if part is whole or not isinstance(width, int):
            break
        if column < width:
            return part.origin, column
        column -= width
    return None


def _measure(node: Node) -> None:
    source = node.input(0)
    result = node.outputs[0]
    if node.op == "Shape" and source.shape is not None:
        set_elements(result, np.array(source.shape[shape_window(node)], object))
    elif node.op == "Size" and source.size is not None:
        set_integer(result, source.size)


def _split_into_steps(node: Node) -> None:
    """TorchScript iterates over a tensor by making a list of its slices."""
    source = node.input(0)
    result = node.outputs[0]
    if node.op == "SplitToSequence":
        # PyTorch's unbind passes a length of 1. ONNX Runtime drops the axis all the same, as PyTorch means it to.
        is_single = (length := node.optional(1)) is None or (length.rank == 0 and length.integer == 1)
        if source.shape and is_single and not node.attributes.get("keepdims", 1):
            result.parts = source.origin, axis_among(source.rank, node.attributes.get("axis", 0))
    elif source.parts and (shape := source.parts[0].shape):
        whole, axis = source.parts
        if node.op == "SequenceAt":
            result.dtype = whole.dtype
            result.shape = shape[:axis] + shape[axis + 1 :]
        else:
            result.dtype, result.shape = TensorProto.INT64, ()
            set_integer(result, shape[axis])


def _fold_constants(node: Node, output: int) -> Array | None:
    _evaluate_operands(node)
    values = [tensor.value for tensor in node.reads]
    known = [value for value in values if value is not None]
    with as_far_as_known(node):
        return fold(node, known, output) if len(known) == len(values) else None
    return None


def _evaluate_operands(node: Node) -> None:
    """Folds the constants upstream of a node, the earliest first, so that a long chain of them does not recurse."""

    def is_waiting(maker: Node) -> bool:
        is_folded = maker.op in FOLDABLE and all(tensor.is_constant for tensor in maker.reads)
        return is_folded and not any(tensor.is_evaluated for tensor in maker.outputs)

    places = {}
    for tensor in upstream(node.reads, is_waiting):
        if tensor.node and not tensor.is_evaluated:
            places[tensor] = tensor.scope.depth, tensor.node.position
    for tensor in sorted(places, key=places.__getitem__):
        _ = tensor.value


def _fold_symbols(node: Node) -> None:
    op, result = node.op, node.outputs[0]
    values = [tensor.elements for tensor in node.reads if tensor.elements is not None]
    if result.size is None or result.size > SMALL:
        return
    if op in ("Gather", "Tile", "Slice") and any(tensor.symbolic for tensor in node.reads[1:]):
        return  # which elements move is not known
    if op in MOVES or op in ("Concat", "Where"):
        for index, output in enumerate(node.outputs):
            set_elements(output, fold(node, values, index))
    elif op == "Cast" and result.dtype in INDEX_TYPES | FLOATS - {TensorProto.BFLOAT16}:
        # Exporters compare counters as floats. That is exact for any length that the float type can count.
        numbers = [number for number in values[0].flat if not isinstance(number, Linear)]
        if result.dtype != TensorProto.INT32 or all(-(2**31) <= number < 2**31 for number in numbers):
            set_elements(result, _truncated(values[0]) if result.dtype in INDEX_TYPES else values[0])
    elif op in ("Ceil", "Floor") and node.input(0).symbolic:
        set_elements(result, values[0])
    elif (
        op == "Div" and node.input(0).symbolic and node.input(1).integer in (1, -1) and result.shape == values[0].shape
    ):
        # TorchScript counts the steps of `range(n - 1, -1, -1)` as `ceil(-n / -1)`.
        set_elements(result, np.asarray(values[0] * node.input(1).integer, object))
    elif op == "Max" and any(is_endless(tensor.uniform) for tensor in node.reads):
        # tf2onnx spells "to the end" as the larger of an index and a number that no index reaches.
        numbers = [number for value in values for number in value.flat if not isinstance(number, Linear)]
        if len({number for number in numbers if is_endless(number)}) == 1:
            set_elements(result, np.full(result.fixed_shape, max(numbers), object))
    elif op in REDUCTIONS and values[0].size == 1:
        set_elements(result, values[0].reshape([1] * (result.rank or 0)))
    elif op in _SYMBOLIC and all(value.dtype.kind in "iO" for value in values) and node.input(0).dtype in INDEX_TYPES:
        combined = np.frompyfunc(_SYMBOLIC[op], len(values), 1)(*(value.astype(object) for value in values))
        set_elements(result, np.asarray(combined, object))


def _truncated(elements: Array) -> Array:
    """Up to opset 9, tf2onnx joins sizes as floats and casts them back."""
    whole = [element if isinstance(element, Linear) else int(element) for element in elements.flat]
    return np.array(whole, object).reshape(elements.shape)


def _times(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        return a * b
    if isinstance(a, int):
        return b * a
    raise NotKnown("a product of unknowns is not linear")


def _equal(a: Dim, b: Dim) -> bool:
    if isinstance(a - b, int):
        return a == b
    if any(is_size(size) and isinstance(other, int) and other < 0 for size, other in ((a, b), (b, a))):
        return False
    raise NotKnown("not decided")


def _larger(a: Dim, b: Dim, sign: int) -> Dim:
    margin = a - b
    if not isinstance(margin, int):
        raise NotKnown("not decided")
    return a if margin * sign > 0 else b


_SYMBOLIC: dict[str, Callable[..., Dim]] = {
    "Add": lambda a, b: a + b,
    "Sub": size_difference,
    "Neg": lambda a: -a,
    "Mul": _times,
    "Equal": _equal,
    "Max": functools.partial(_larger, sign=1),
    "Min": functools.partial(_larger, sign=-1),
}


def _cheap_uniform(tensor: Tensor) -> Dim | float | None:
    """As `Tensor.uniform`, without reading a large constant."""
    return tensor.uniform if tensor.elements is not None else tensor.fill


def _fill(node: Node) -> Dim | float | None:
    if node.op == "ConstantOfShape":
        value: float = fill_of(node)
        return value if math.isfinite(value) else None
    if node.op in MOVES or node.op == "ReverseSequence":
        return _cheap_uniform(node.input(0))
    if node.op not in ("Cast", "Mul", "MatMul", "Concat", "Add", "ReduceSum"):
        return None
    fills = [_cheap_uniform(tensor) for tensor in node.reads]
    if node.op == "Cast":
        fits = not isinstance(fills[0], int) or abs(fills[0]) < 2**31
        keeps_integers = fits and node.outputs[0].dtype in INDEX_TYPES and node.input(0).dtype in INDEX_TYPES
        return fills[0] if keeps_integers or fills[0] in (0, 1) else None
    # `x * 0` is how old exporters spell zeros_like. It differs from zero only for a NaN, which Keras never sees there.
    if node.op in ("Mul", "MatMul"):
        return 0 if 0 in fills else None
    return 0 if all(fill == 0 for fill in (fills[:1] if node.op == "ReduceSum" else fills)) else None


def conditions(tensor: Tensor) -> tuple[Dim, ...] | None:
    """Numbers that are all negative exactly when a one-element bool is true."""
    if tensor.elements is not None and tensor.size == 1:
        return () if tensor.uniform else (0,)
    return tensor.negatives


def _negatives(node: Node) -> tuple[Dim, ...] | None:
    if node.op in MOVES:
        return node.input(0).negatives
    if node.op == "And":
        a = conditions(node.input(0))
        b = conditions(node.input(1))
        return None if a is None or b is None else a + b
    if node.op == "Not":
        inner = conditions(node.input(0))
        return (-inner[0] - 1,) if inner and len(inner) == 1 else None
    if node.op in ORDERINGS:
        sign, slack = ORDERINGS[node.op]
        left = node.input(0).integer
        right = node.input(1).integer
        return None if left is None or right is None else ((left - right) * sign - slack,)
    return None


# For whole numbers, `a OP b` is `sign * (a - b) - slack < 0`.
ORDERINGS = {"Less": (1, 0), "LessOrEqual": (1, 1), "Greater": (-1, 0), "GreaterOrEqual": (-1, 1)}
