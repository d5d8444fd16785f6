"""The type and shape of a node's outputs.

onnx's own inference answers for most operators. The rules here cover those whose result depends on symbolic
integers, and broadcasting, where it must be remembered which sizes met.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from maskfuse.graph.dims import Dim, Linear, Shape, broadcast_shapes, is_size, size_symbols, without_ones
from maskfuse.graph.fold import axis_among, python_slice, slice_ranges
from maskfuse.graph.native import Native
from maskfuse.graph.operators import CUDNN_OPS, ELEMENTWISE, NATIVE_OPS, Trait, has_trait
from maskfuse.graph.view import Node, NotKnown, Tensor

# A size of None is not known, and will get a symbol of its own.
Sizes = Sequence[Dim | None] | None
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
        if node.op in ELEMENTWISE:
            return [_elementwise(node)]
        if node.op == "ReverseSequence":
            return [(node.input(0).dtype, node.input(0).shape)]
        if node.proto.op_type in CUDNN_OPS:
            return _cudnn(node)
        if node.op in _RULES:
            return [_RULES[node.op](node)]
        if node.op == "Resize" and (sizes := node.optional(3)) and sizes.size and is_plain_resize(node):
            return [(node.input(0).dtype, _as_sizes(sizes))]
        if node.op == "Squeeze" and _has_no_axes(node):
            return [_squeeze_all(node)]
        key = (
            node.op,
            len(node.outputs),
            tuple(attribute.SerializeToString() for attribute in node.proto.attribute),
            tuple(tensor and (tensor.dtype, tensor.shape, _contents(tensor)) for tensor in node.inputs),
        )
        if key not in self._answers:
            self._answers[key] = ask_onnx(node)
        return _with_rows_of_states(Native(node), self._answers[key]) if node.op in NATIVE_OPS else self._answers[key]


def _with_rows_of_states(native: Native, types: list[Type]) -> list[Type]:
    """One step has as many rows as its input and as its states, which other spellings show by broadcasting."""
    shapes = [tensor.shape for tensor in (native.x, *native.initial) if tensor]
    if native.is_batch_major or any(not shape or len(shape) != 3 or shape[0] != 1 for shape in shapes):
        return types
    (rows,) = broadcast_shapes(shape[1:2] for shape in shapes if shape)
    return [(dtype, sizes and [*sizes[:-2], rows, sizes[-1]]) for dtype, sizes in types]


def _is_argument(tensor: Tensor) -> bool:
    """Whether the contents may decide a shape, as axes or the sizes of a long Split do."""
    return tensor.is_constant and tensor.rank in (0, 1) and (tensor.elements is not None or _is_list(tensor))


def _is_list(tensor: Tensor) -> bool:
    return tensor.dtype == TensorProto.INT64 and tensor.value is not None


def _contents(tensor: Tensor) -> bytes | None:
    return tensor.value.tobytes() if _is_argument(tensor) and tensor.value is not None else None


def ask_onnx(node: Node) -> list[Type]:
    if node.proto.op_type != node.op or not onnx.defs.has(node.op):
        return []
    names: dict[Dim, str] = {}
    # onnx 1.16 looks up a type even for an input that is left out.
    types, contents = {"": onnx.TypeProto()} if "" in node.proto.input else {}, {}
    for index, tensor in enumerate(node.inputs):
        if tensor is None:
            continue
        sizes = [d if isinstance(d, int) else names.setdefault(d, f"d{len(names)}") for d in tensor.shape or ()]
        stand_in = TensorProto.INT64 if index and node.op == "Gather" else TensorProto.FLOAT
        types[tensor.name] = helper.make_tensor_type_proto(
            tensor.dtype or stand_in, None if tensor.shape is None else sizes
        )
        if _is_argument(tensor) and tensor.value is not None:
            contents[tensor.name] = numpy_helper.from_array(tensor.value, tensor.name)
    schema = onnx.defs.get_schema(node.op, node.scope.opset)
    opsets = [helper.make_opsetid("", node.scope.opset)]
    try:
        answers = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, contents, opset_imports=opsets)
    except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InferenceFailed(str(error)) from None
    dims = {name: dim for dim, name in names.items()}
    typed = not node.inputs or node.input(0).dtype
    result: list[Type] = []
    for output in node.outputs:
        answer = answers.get(output.name, onnx.TypeProto()).tensor_type
        found = [d.dim_value if d.HasField("dim_value") else dims.get(d.dim_param) for d in answer.shape.dim]
        result.append((answer.elem_type if typed else 0, found if answer.HasField("shape") else None))
    return result


@contextlib.contextmanager
def as_far_as_known(node: Node) -> Iterator[None]:
    """A rule may trip over an invalid node. Unless onnx rejects that node too, the fault is ours and is raised."""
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
    operands = [node.input(0)] if node.op == "Clip" else [node.input(i) for i in range(len(node.inputs))]
    if has_trait(node.op, Trait.BOOLEAN):
        dtype: int = TensorProto.BOOL
    elif node.op == "Cast":
        dtype = int(node.attributes["to"])
    else:
        dtype = operands[0].dtype if node.op == "Pow" else max(t.dtype for t in operands[node.op == "Where" :])
    shapes = [tensor.shape for tensor in operands if tensor.shape is not None]
    return dtype, broadcast_shapes(shapes) if len(shapes) == len(operands) else None


def _listed(tensor: Tensor) -> list[Any] | None:
    """The elements of a shape argument, with None for each that is not known."""
    if tensor.listed is not None:
        return tensor.listed
    return [None] * tensor.size if tensor.size is not None and tensor.size <= 64 else None


def _as_sizes(tensor: Tensor) -> Sizes:
    listed = _listed(tensor)
    return listed and [dim if dim is not None and is_size(dim) else None for dim in listed]


def shape_window(node: Node) -> slice:
    """The axes that a Shape node reports."""
    return slice(node.attributes.get("start"), node.attributes.get("end"))


def _shape(node: Node) -> Type:
    shape = node.input(0).shape
    return TensorProto.INT64, [None if shape is None else len(shape[shape_window(node)])]


def _constant_of_shape(node: Node) -> Type:
    dtype = node.attributes["value"].data_type if "value" in node.attributes else TensorProto.FLOAT
    return dtype, _as_sizes(node.input(0))


def _expand(node: Node) -> Type:
    data, target = node.input(0), _as_sizes(node.input(1))
    if data.shape is None or target is None:
        return data.dtype, None
    sizes: list[Dim | None] = list(broadcast_shapes([data.shape, tuple(1 if d is None else d for d in target)]))
    for axis in range(-len(target), 0):
        if target[axis] is None and (sizes[axis] == 1 or isinstance(sizes[axis], Linear)):
            sizes[axis] = None
    return data.dtype, sizes


def is_plain_resize(resize: Node) -> bool:
    """Whether it has a scale or a size for every axis, and takes that as it is given."""
    policy = resize.attributes.get("keep_aspect_ratio_policy", b"stretch")
    return policy == b"stretch" and "axes" not in resize.attributes


def _has_no_axes(node: Node) -> bool:
    axes = node.optional(1)
    return axes.size == 0 if axes else not node.attributes.get("axes")


def _squeeze_all(node: Node) -> Type:
    """ONNX Runtime takes an empty list of axes for none. An unknown size may be 1, which leaves the rank unknown."""
    data = node.input(0)
    return data.dtype, None if data.size is None else without_ones(data.shape or ())


def _tile(node: Node) -> Type:
    data, repeats = node.input(0), _as_sizes(node.input(1))
    if data.shape is None or repeats is None:
        return data.dtype, None if data.shape is None else [None] * len(data.shape)
    return data.dtype, [_product(pair) for pair in zip(data.shape, repeats, strict=True)]


def _product(dims: Sequence[Dim | None]) -> Dim | None:
    rest = [dim for dim in dims if dim != 1]
    numbers = [dim for dim in rest if isinstance(dim, int)]
    return math.prod(numbers) if len(numbers) == len(rest) else rest[0] if len(rest) == 1 else None


def _reshape(node: Node) -> Type:
    data, target = node.input(0), _listed(node.input(1))
    if target is None:
        return data.dtype, None
    if not node.attributes.get("allowzero"):
        if data.shape is not None and 0 in target[len(data.shape) :]:
            raise NotKnown("it copies the size of an axis that its input does not have")
        target = [(data.shape[axis] if data.shape else None) if d == 0 else d for axis, d in enumerate(target)]
        if -1 in target:
            # A size that turns out to be 0 copies the input's too, and the -1 makes up for it.
            own = data.shape or (None,) * len(target)
            target = [
                None if isinstance(d, Linear) and own[at:][:1] not in ((), (d,)) else d for at, d in enumerate(target)
            ]
    sizes = [dim if dim is not None and is_size(dim) else None for dim in target]
    if data.shape is not None and sizes.count(None) == 1:
        sizes[sizes.index(None)] = _quotient(data.shape, [dim for dim in sizes if dim is not None])
    return data.dtype, sizes


def _quotient(whole: Shape, parts: list[Dim]) -> Dim | None:
    symbols = [dim for dim in whole if isinstance(dim, Linear)]
    for dim in parts:
        if isinstance(dim, Linear):
            if dim not in symbols:
                return None
            symbols.remove(dim)
    above, below = (math.prod(dim for dim in dims if isinstance(dim, int)) for dims in (whole, parts))
    return _product([above // below, *symbols]) if below and not above % below else None


def is_endless(number: object) -> bool:
    return isinstance(number, (int, float, np.number)) and float(number) >= ENDLESS


def takes_all(size: Dim, start: Dim, end: Dim, step: Dim) -> bool:
    """Whether a slice covers a whole axis, forwards or backwards."""

    def beyond(bound: Dim, sign: int, extra: int) -> bool:
        distance = bound * sign - extra
        limit = min(size, ENDLESS - 1) if isinstance(size, int) else ENDLESS - 2
        return distance == size or (isinstance(distance, int) and distance >= limit)

    if step == 1:
        return start == 0 and beyond(end, 1, 0)
    return step == -1 and (start == -1 or beyond(start, 1, -1)) and beyond(end, -1, 1)


def _slice(node: Node) -> Type:
    data = node.input(0)
    if data.shape is None:
        return data.dtype, None
    try:
        ranges = slice_ranges(node)
    except NotKnown:
        return data.dtype, [None] * len(data.shape)
    sizes: list[Dim | None] = list(data.shape)
    for axis, bounds in ranges.items():
        size = data.shape[axis]
        if isinstance(size, int) and all(isinstance(bound, int) for bound in bounds):
            sizes[axis] = None
            with contextlib.suppress(NotKnown):
                sizes[axis] = len(range(size)[python_slice(size, *bounds)])
        elif not takes_all(size, *bounds):
            sizes[axis] = None
    return data.dtype, sizes


def _concat(node: Node) -> Type:
    """The other axes must agree, and remembering all their symbols lets later comparisons see that."""
    shapes = [tensor.shape for tensor in node.reads if tensor.shape is not None]
    dtype = max(tensor.dtype for tensor in node.reads)
    if not shapes:
        return dtype, None
    axis = axis_among(len(shapes[0]), node.attributes["axis"])
    if len(set(map(len, shapes))) > 1:
        raise NotKnown("the parts differ in rank")
    sizes: list[Dim | None] = list(broadcast_shapes((*shape[:axis], 1, *shape[axis + 1 :]) for shape in shapes))
    total = sum(shape[axis] for shape in shapes)
    sizes[axis] = total if len(shapes) == len(node.reads) and is_size(total) else None
    return dtype, sizes


def _range(node: Node) -> Type:
    start, limit, step = (node.input(index).integer for index in range(3))
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
        return node.input(0).dtype, [len(range(start, limit, step))]
    whole = start == 0 and step == 1 and limit is not None and size_symbols(limit)
    return node.input(0).dtype, [limit if whole else None]


def _cudnn(node: Node) -> list[Type]:
    data, state = node.input(0), node.input(1)
    units = state.shape[2] if state.shape and len(state.shape) == 3 else None
    width = _product([units, 2 if node.attributes.get("direction") == b"bidirectional" else 1])
    sequence = data.shape and [*data.shape[:2], width]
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
}
