"""The type and shape of a node's outputs.

onnx's own inference answers for most operators. The rules here cover those whose result depends on symbolic
integers, and broadcasting, where it must be remembered which sizes met.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from maskfuse.graph.counting import is_range_from_zero
from maskfuse.graph.dims import Dim, Linear, Shape, broadcast, broadcast_shapes, is_size, size_symbols, without_ones
from maskfuse.graph.disputed_sizes import without_disputed
from maskfuse.graph.fold import axis_among, python_slice, slice_ranges
from maskfuse.graph.native import Native
from maskfuse.graph.operators import CUDNN_OPS, ELEMENTWISE, NATIVE_OPS, RESIZES, Trait, has_trait, operator_of
from maskfuse.graph.protos import Array
from maskfuse.graph.view import SMALL, Node, NotKnown, Tensor

# A size of None is not known, and will get a symbol of its own.
Sizes = Sequence[Dim | None] | None
# An ONNX data type, or 0 if that is not known, and the sizes of the axes.
Type = tuple[int, Sizes]

# Exporters write "to the end" as the largest int32 or int64, and tf2onnx at times as this. No axis is as long.
ENDLESS = 10**9


class InferenceFailed(NotKnown):
    """onnx's own inference does not accept the node, as far as its inputs are known."""


class ShapeInference:
    """Infers one node at a time, and remembers onnx's answers: an unrolled layer asks the same ones at every step."""

    def __init__(self) -> None:
        self._answers: dict[object, list[Type]] = {}

    def infer(self, node: Node) -> list[Type]:
        """The type of each output of the node. The list is empty for an operator that nothing is known of."""
        if node.proto.op_type in CUDNN_OPS:
            return _cudnn(node)
        own_answer = _by_own_rule(node)
        if own_answer:
            return [own_answer]
        question = _question(node)
        if question not in self._answers:
            self._answers[question] = _undisputed_types(node)
        types = self._answers[question]
        return _with_rows_of_states(Native(node), types) if node.op in NATIVE_OPS else types


def _by_own_rule(node: Node) -> Type | None:
    """The type of the node's only output, if a rule in this file covers the node."""
    if node.op in ELEMENTWISE:
        return _elementwise(node)
    if node.op in _RULES:
        return _RULES[node.op](node)
    if node.op == "Squeeze" and _has_no_axes(node):
        return _squeeze_all(node)
    if node.op == "Resize" and is_plain_resize(node):
        sizes = node.optional(3)
        if sizes and sizes.size:
            return node.input(0).dtype, _as_sizes(sizes)
    return None


def _undisputed_types(node: Node) -> list[Type]:
    """onnx's answer for the node, without the sizes that a runtime may not compute."""
    return [(dtype, sizes and without_disputed(node, sizes)) for dtype, sizes in ask_onnx(node)]


def has_disputed_size(node: Node) -> bool:
    """Whether onnx infers a size for the node's result that a runtime may not compute."""
    may_be = node.op in RESIZES or operator_of(node.op).rule == "window"
    return may_be and any(sizes and without_disputed(node, sizes) != list(sizes) for _, sizes in ask_onnx(node))


def _question(node: Node) -> object:
    """All that onnx's answer for a node depends on, as a key for remembering that answer."""
    attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
    inputs = tuple(_input_facts(tensor) if tensor else None for tensor in node.inputs)
    return node.op, len(node.outputs), attributes, inputs


def _input_facts(tensor: Tensor) -> object:
    value = _argument_value(tensor)
    return tensor.dtype, tensor.shape, None if value is None else value.tobytes()


def _with_rows_of_states(native: Native, types: list[Type]) -> list[Type]:
    """The types of a native op's outputs. If it takes one step, their rows are those of its input and states together.

    Other spellings of a step show by broadcasting that these sizes agree, and this shows the same.
    """
    given = [tensor for tensor in (native.x, *native.initial) if tensor]
    is_one_step = all(tensor.rank == 3 and tensor.dim(0) == 1 for tensor in given)
    if native.is_batch_major or not is_one_step:
        return types
    rows = functools.reduce(broadcast, [tensor.dim(1) for tensor in given])
    result: list[Type] = []
    for dtype, sizes in types:
        result.append((dtype, [*sizes[:-2], rows, sizes[-1]] if sizes else sizes))
    return result


def _argument_value(tensor: Tensor) -> Array | None:
    """The value of a constant that may decide a shape, as axes or the sizes of a long Split do. Otherwise None."""
    if not tensor.is_constant or tensor.rank not in (0, 1):
        return None
    if tensor.elements is None and tensor.dtype != TensorProto.INT64:
        return None
    return tensor.value


def ask_onnx(node: Node) -> list[Type]:
    """The types of the node's outputs by onnx's own inference. Raises InferenceFailed if onnx rejects the node."""
    is_standard = node.proto.op_type == node.op and onnx.defs.has(node.op)
    if not is_standard:
        return []
    names = _names_for_symbols(node)
    types = _input_types(node, names)
    values = _input_values(node)
    schema = onnx.defs.get_schema(node.op, node.scope.opset)
    opsets = [helper.make_opsetid("", node.scope.opset)]
    try:
        answers = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, values, opset_imports=opsets)
    except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InferenceFailed(str(error)) from None
    dims = {name: dim for dim, name in names.items()}
    # If the type of the first input was made up for onnx, the types in its answer mean nothing.
    has_true_types = not node.inputs or node.input(0).dtype != 0
    result: list[Type] = []
    for output in node.outputs:
        answer = answers.get(output.name, onnx.TypeProto()).tensor_type
        dtype = answer.elem_type if has_true_types else 0
        result.append((dtype, _answered_sizes(answer, dims)))
    return result


def _names_for_symbols(node: Node) -> dict[Dim, str]:
    """A name for each symbolic size of the node's inputs. onnx carries such names through to its answer."""
    names: dict[Dim, str] = {}
    for tensor in filter(None, node.inputs):
        for dim in tensor.dims:
            if not isinstance(dim, int):
                names.setdefault(dim, f"d{len(names)}")
    return names


def _input_types(node: Node, names: dict[Dim, str]) -> dict[str, onnx.TypeProto]:
    """The types of the node's inputs as onnx wants them, by name. An unknown data type gets a likely one."""
    types = {}
    for index, tensor in enumerate(node.inputs):
        if tensor is None:
            types[""] = onnx.TypeProto()  # onnx 1.16 looks up a type even for an input that is left out
            continue
        likely_type = TensorProto.INT64 if node.op == "Gather" and index > 0 else TensorProto.FLOAT
        sizes = None
        if tensor.shape is not None:
            sizes = [dim if isinstance(dim, int) else names[dim] for dim in tensor.shape]
        types[tensor.name] = helper.make_tensor_type_proto(tensor.dtype or likely_type, sizes)
    return types


def _input_values(node: Node) -> dict[str, TensorProto]:
    """The values of those inputs of the node that may decide a shape, by name."""
    values = {}
    for tensor in filter(None, node.inputs):
        value = _argument_value(tensor)
        if value is not None:
            values[tensor.name] = numpy_helper.from_array(value, tensor.name)
    return values


def _answered_sizes(answer: onnx.TypeProto.Tensor, dims: dict[str, Dim]) -> Sizes:
    """The sizes in one of onnx's answers, with each name turned back into its symbolic size."""
    if not answer.HasField("shape"):
        return None
    return [dim.dim_value if dim.HasField("dim_value") else dims.get(dim.dim_param) for dim in answer.shape.dim]


@contextlib.contextmanager
def as_far_as_known(node: Node) -> Iterator[None]:
    """Ends the `with` block quietly if a fact about the node is not known, or if the node is invalid.

    A rule may trip over an invalid node with any error. Unless onnx rejects that node too, the fault is ours, and the
    error is raised.
    """
    try:
        yield
    except NotKnown:
        pass
    except (ValueError, IndexError, ArithmeticError):
        try:
            ask_onnx(node)
        except InferenceFailed:
            return
        raise


def _elementwise(node: Node) -> Type:
    """The operands broadcast against one another. The bounds of a Clip are scalars, and may be left out."""
    count = 1 if node.op == "Clip" else len(node.inputs)
    operands = [node.input(index) for index in range(count)]
    dtype = _elementwise_dtype(node, operands)
    if any(tensor.shape is None for tensor in operands):
        return dtype, None
    return dtype, broadcast_shapes(tensor.dims for tensor in operands)


def _elementwise_dtype(node: Node, operands: list[Tensor]) -> int:
    """The element type of an element-wise node's result, or 0 if it is not known."""
    if has_trait(node.op, Trait.BOOLEAN):
        return TensorProto.BOOL
    if node.op == "Cast":
        return int(node.attributes["to"])
    if node.op == "Pow":
        return operands[0].dtype
    data = operands[1:] if node.op == "Where" else operands
    # The operands have one type, but that of some may be 0, for unknown.
    return max(tensor.dtype for tensor in data)


def _listed(tensor: Tensor) -> list[Any] | None:
    """The elements of a tensor that holds a shape, each None if unknown. None if even their number is unknown."""
    if tensor.listed is not None:
        return tensor.listed
    if tensor.size is not None and tensor.size <= SMALL:
        return [None] * tensor.size
    return None


def _as_sizes(tensor: Tensor) -> Sizes:
    """The shape that a tensor holds, with None for each element that is not proved to be a size."""
    listed = _listed(tensor)
    return None if listed is None else _only_sizes(listed)


def _only_sizes(numbers: Sequence[Dim | None]) -> list[Dim | None]:
    """The numbers, with None in place of each that might be negative."""
    return [dim if dim is not None and is_size(dim) else None for dim in numbers]


def shape_window(node: Node) -> slice:
    """The axes that a Shape node reports."""
    return slice(node.attributes.get("start"), node.attributes.get("end"))


def _shape(node: Node) -> Type:
    shape = node.input(0).shape
    length = None if shape is None else len(shape[shape_window(node)])
    return TensorProto.INT64, [length]


def _constant_of_shape(node: Node) -> Type:
    dtype = node.attributes["value"].data_type if "value" in node.attributes else TensorProto.FLOAT
    return dtype, _as_sizes(node.input(0))


def _expand(node: Node) -> Type:
    """The data broadcast against the target shape."""
    data = node.input(0)
    target = _as_sizes(node.input(1))
    if data.shape is None or target is None:
        return data.dtype, None
    known_target = tuple(1 if size is None else size for size in target)
    sizes: list[Dim | None] = list(broadcast_shapes([data.shape, known_target]))
    for axis in range(-len(target), 0):
        # An unknown target size may widen an axis, unless that has a fixed size other than 1.
        may_be_one = sizes[axis] == 1 or isinstance(sizes[axis], Linear)
        if target[axis] is None and may_be_one:
            sizes[axis] = None
    return data.dtype, sizes


def is_plain_resize(resize: Node) -> bool:
    """Whether a Resize node has a scale or a size for every axis, and takes each as it is given."""
    policy = resize.attributes.get("keep_aspect_ratio_policy", b"stretch")
    return policy == b"stretch" and "axes" not in resize.attributes


def _has_no_axes(node: Node) -> bool:
    """Whether a Squeeze node names no axes. ONNX Runtime reads an empty list as none."""
    axes = node.optional(1)
    return axes.size == 0 if axes else not node.attributes.get("axes")


def _squeeze_all(node: Node) -> Type:
    """A Squeeze that drops every axis of size 1. An unknown size may be 1, which leaves the rank unknown."""
    data = node.input(0)
    return data.dtype, None if data.size is None else without_ones(data.dims)


def _tile(node: Node) -> Type:
    """The type and shape of a Tile's result. All sizes are unknown if the repeats are."""
    data = node.input(0)
    repeats = _as_sizes(node.input(1))
    if data.shape is None:
        return data.dtype, None
    if repeats is None:
        return data.dtype, [None] * len(data.shape)
    return data.dtype, [_product(pair) for pair in zip(data.shape, repeats, strict=True)]


def _product(dims: Sequence[Dim | None]) -> Dim | None:
    """The product of sizes, if all are numbers or all but one are 1. Otherwise None."""
    factors = [dim for dim in dims if dim != 1]
    numbers = [dim for dim in factors if isinstance(dim, int)]
    if len(numbers) == len(factors):
        return math.prod(numbers)
    return factors[0] if len(factors) == 1 else None


def _reshape(node: Node) -> Type:
    """The target shape. If one of its sizes is -1 or unknown, that follows from the number of elements."""
    data = node.input(0)
    target = _listed(node.input(1))
    if target is None:
        return data.dtype, None
    if not node.attributes.get("allowzero"):
        target = _with_zeros_copied(target, data.shape)
        if -1 in target:
            target = _without_possible_zeros(target, data.shape)
    sizes = _only_sizes(target)
    if data.shape is not None and sizes.count(None) == 1:
        known = [dim for dim in sizes if dim is not None]
        sizes[sizes.index(None)] = _quotient(data.shape, known)
    return data.dtype, sizes


def _with_zeros_copied(target: list[Dim | None], old: Shape | None) -> list[Dim | None]:
    """A Reshape's target with each 0 replaced by what it means: the size of the same axis of the input."""
    if old is None:
        return [None if size == 0 else size for size in target]
    if 0 in target[len(old) :]:
        raise NotKnown("it copies the size of an axis that its input does not have")
    return [old[axis] if size == 0 else size for axis, size in enumerate(target)]


def _without_possible_zeros(target: list[Dim | None], old: Shape | None) -> list[Dim | None]:
    """A Reshape's target that holds a -1, with None for each symbolic size that the result might not get.

    A size that turns out to be 0 at run time copies that of the input's axis, and the -1 makes up for it.
    """
    sizes = list(target)
    for axis, size in enumerate(target):
        might_copy_another = not old or (axis < len(old) and old[axis] != size)
        if isinstance(size, Linear) and might_copy_another:
            sizes[axis] = None
    return sizes


def _quotient(whole: Shape, parts: list[Dim]) -> Dim | None:
    """The product of `whole` divided by the product of `parts`, if that is a number or one symbolic size."""
    symbols = [dim for dim in whole if isinstance(dim, Linear)]
    for dim in parts:
        if isinstance(dim, Linear):
            if dim not in symbols:
                return None
            symbols.remove(dim)
    dividend = math.prod(dim for dim in whole if isinstance(dim, int))
    divisor = math.prod(dim for dim in parts if isinstance(dim, int))
    if divisor == 0 or dividend % divisor != 0:
        return None
    return _product([dividend // divisor, *symbols])


def is_endless(number: object) -> bool:
    """Whether the value is a number so large that, as the end of a slice, it means "to the end"."""
    return isinstance(number, (int, float, np.number)) and float(number) >= ENDLESS


def takes_all(size: Dim, start: Dim, end: Dim, step: Dim) -> bool:
    """Whether a slice covers the whole of an axis of this size, forwards or backwards."""
    if step == 1:
        return start == 0 and _reaches(end, size)
    if step == -1:
        starts_at_last = start == -1 or _reaches(start + 1, size)
        return starts_at_last and _reaches(-end - 1, size)
    return False


def _reaches(count: Dim, size: Dim) -> bool:
    """Whether `count` positions are certain to cover an axis of this size."""
    # An endless bound may be off by one or two, from how it was spelled.
    enough = min(size, ENDLESS - 1) if isinstance(size, int) else ENDLESS - 2
    return count == size or (isinstance(count, int) and count >= enough)


def _slice(node: Node) -> Type:
    """The type and shape of a Slice's result. All sizes are unknown if the bounds cannot be read."""
    data = node.input(0)
    if data.shape is None:
        return data.dtype, None
    try:
        ranges = slice_ranges(node)
    except NotKnown:
        return data.dtype, [None] * len(data.shape)
    sizes: list[Dim | None] = list(data.shape)
    for axis, (start, end, step) in ranges.items():
        sizes[axis] = _sliced_size(data.shape[axis], start, end, step)
    return data.dtype, sizes


def _sliced_size(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim | None:
    """How many positions a slice takes from an axis of this size, if that is known."""
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        try:
            return len(range(size)[python_slice(size, start, end, step)])
        except NotKnown:
            return None
    return size if takes_all(size, start, end, step) else None


def _concat(node: Node) -> Type:
    """The sizes add up along the joined axis. The others are broadcast, which records that their symbols agree."""
    shapes = [tensor.shape for tensor in node.reads if tensor.shape is not None]
    dtype = max(tensor.dtype for tensor in node.reads)
    if not shapes:
        return dtype, None
    rank = len(shapes[0])
    axis = axis_among(rank, node.attributes["axis"])
    if any(len(shape) != rank for shape in shapes):
        raise NotKnown("the parts differ in rank")
    without_joined_axis = [(*shape[:axis], 1, *shape[axis + 1 :]) for shape in shapes]
    sizes: list[Dim | None] = list(broadcast_shapes(without_joined_axis))
    total = sum(shape[axis] for shape in shapes)
    knows_every_part = len(shapes) == len(node.reads)
    sizes[axis] = total if knows_every_part and is_size(total) else None
    return dtype, sizes


def _range(node: Node) -> Type:
    """The length is known if all three inputs are numbers, or if the Range counts from 0 to the size of an axis."""
    dtype = node.input(0).dtype
    start = node.input(0).integer
    limit = node.input(1).integer
    step = node.input(2).integer
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
        return dtype, [len(range(start, limit, step))]
    if is_range_from_zero(node) and limit is not None and size_symbols(limit):
        return dtype, [limit]
    return dtype, [None]


def _spectra(node: Node) -> Type:
    """For STFT. PyTorch's older exporter gives it a signal of two axes, which ONNX Runtime takes and onnx does not."""
    signal = node.input(0)
    step = node.input(1).integer
    window = node.optional(2)
    length = window.dim(0) if window else node.input(3).integer
    if signal.rank not in (2, 3) or not isinstance(length, int):
        return signal.dtype, [None, None, None, 2]
    samples = signal.dim(1)
    frames = None
    if isinstance(samples, int) and isinstance(step, int) and step > 0 and samples >= length:
        frames = (samples - length) // step + 1
    bins = length // 2 + 1 if node.attributes.get("onesided", 1) else length
    return signal.dtype, [signal.dim(0), frames, bins, 2]


def _cudnn(node: Node) -> list[Type]:
    """The types of the output sequence and the two final states of TensorFlow's cuDNN layer."""
    data = node.input(0)
    state = node.input(1)
    units = state.dim(2) if state.rank == 3 else None
    directions = 2 if node.attributes.get("direction") == b"bidirectional" else 1
    sequence: Sizes = data.shape
    if data.shape:
        sequence = [*data.shape[:2], _product([units, directions])]
    return [(data.dtype, sequence), (data.dtype, state.shape), (data.dtype, state.shape)]


_RULES: dict[str, Callable[[Node], Type]] = {
    "Shape": _shape,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Tile": _tile,
    "Reshape": _reshape,
    "Slice": _slice,
    "Concat": _concat,
    "Range": _range,
    "STFT": _spectra,
    "ReverseSequence": lambda node: (node.input(0).dtype, node.input(0).shape),
}
