"""Records on a node's outputs what is known of their elements: constants, symbolic integers, fills and aliases."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.aliases import equal_tensors
from maskfuse.graph.dims import Dim, Linear, Symbol, dim_of
from maskfuse.graph.fills import result_fill
from maskfuse.graph.fold import FOLDABLE, axis_among, fold
from maskfuse.graph.guards import shape_of_one
from maskfuse.graph.operators import MOVES
from maskfuse.graph.protos import INDEX_TYPES, Array, numpy_type
from maskfuse.graph.shapes import as_far_as_known, shape_window
from maskfuse.graph.symbolic import symbolic_result
from maskfuse.graph.view import SMALL, Node, Tensor, upstream

# The sign and the slack of each comparison. For whole numbers, `a OP b` is `sign * (a - b) - slack < 0`.
ORDERINGS = {"Less": (1, 0), "LessOrEqual": (1, 1), "Greater": (-1, 0), "GreaterOrEqual": (-1, 1)}
# The attributes in which a Constant node may hold plain numbers, with the type of its result.
_NUMBER_ATTRIBUTES = {"value_int": "int64", "value_ints": "int64", "value_float": "float32", "value_floats": "float32"}


def make_alias(tensor: Tensor, source: Tensor) -> None:
    """Records that `tensor` is `source` under another name."""
    copy_facts(tensor, source)
    tensor.alias = source.origin


def copy_facts(tensor: Tensor, source: Tensor) -> None:
    """Gives `tensor` all that is proved about `source`."""
    tensor.dtype = source.dtype
    tensor.shape = source.shape
    tensor.varies = source.varies
    tensor.symbolic = source.symbolic
    tensor.fill = source.fill
    tensor.negatives = source.negatives
    tensor.parts = source.parts
    origin = source.origin
    tensor.evaluate = (lambda: origin.value) if source.is_constant else None


def set_constant(tensor: Tensor, proto: TensorProto) -> None:
    """Records that the tensor is this stored constant. The data is only read when it is asked for."""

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
    """Records the tensor's elements. If none of them is symbolic, the tensor becomes a constant."""
    tensor.shape = elements.shape
    if any(isinstance(element, Linear) for element in elements.flat):
        tensor.symbolic = tuple(elements.flat)
    else:
        constant = elements.astype(numpy_type(tensor.dtype))
        tensor.evaluate = lambda: constant


def set_integer(tensor: Tensor, value: Dim) -> None:
    """Records that the tensor has one element, of this value."""
    set_elements(tensor, np.full([1] * len(tensor.dims), value, object))


def name_unknown_integer(tensor: Tensor) -> None:
    """Gives a one-element integer of unknown value a symbol, so that it is recognised wherever it is used again."""
    if tensor.dtype in INDEX_TYPES and tensor.size == 1 and tensor.elements is None:
        set_integer(tensor, dim_of(Symbol(tensor.scope, tensor)))


def constant_of(node: Node) -> TensorProto | None:
    """The tensor that a Constant node holds. None for strings and sparse tensors."""
    for name, value in node.attributes.items():
        if name == "value" and isinstance(value, TensorProto):
            return value
        if name in _NUMBER_ATTRIBUTES:
            return numpy_helper.from_array(np.array(value, _NUMBER_ATTRIBUTES[name]))
    return None


def infer_contents(node: Node) -> None:
    """Records what can be proved about the elements of the node's outputs, whose shapes are inferred already."""
    result = node.outputs[0]
    if sources := equal_tensors(node):
        for output, source in zip(node.outputs, sources, strict=False):
            make_alias(output, source)
    elif node.op in _RULES:
        _RULES[node.op](node)
    elif (shape := shape_of_one(node)) is not None:
        # Shape inference may not know a guard operator, which keeps the type of its input.
        result.dtype = result.dtype or node.input(0).dtype
        set_elements(result, np.ones(shape, object))
    elif _is_foldable(node):
        for index, output in enumerate(node.outputs):
            output.evaluate = functools.partial(_fold_constants, node, index)
            _ = output.elements  # small ones are evaluated at once
    else:
        _infer_from_partial_facts(node)


def _infer_from_partial_facts(node: Node) -> None:
    """For a node that is no constant: records its fill, its condition and its symbolic elements, where it has them."""
    result = node.outputs[0]
    fill = result_fill(node)
    for output in node.outputs:
        output.fill = fill
    if result.size == 1:
        result.negatives = _negatives(node)
    if result.size is None or result.size > SMALL:
        return
    values = _all_known([tensor.elements for tensor in node.reads])
    if not values:
        return
    for index, output in enumerate(node.outputs):
        elements = symbolic_result(node, values, index)
        if elements is not None:
            set_elements(output, elements)


def _all_known(values: list[Array | None]) -> list[Array] | None:
    """The list as it is, or None if any value in it is None."""
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else None


# Operators with a rule of their own.


def _shape(node: Node) -> None:
    shape = node.input(0).shape
    if shape is not None:
        set_elements(node.outputs[0], np.array(shape[shape_window(node)], object))


def _size(node: Node) -> None:
    size = node.input(0).size
    if size is not None:
        set_integer(node.outputs[0], size)


def _range(node: Node) -> None:
    """A Range of one element holds its start."""
    start = node.input(0).integer
    if node.outputs[0].size == 1 and start is not None:
        set_integer(node.outputs[0], start)


def _split_to_sequence(node: Node) -> None:
    """Records a list of a tensor's single slices. TorchScript makes such a list to iterate over the tensor."""
    source = node.input(0)
    # PyTorch's unbind passes a length of 1. ONNX Runtime drops the axis all the same, as PyTorch means it to.
    length = node.optional(1)
    has_single_slices = length is None or (length.rank == 0 and length.integer == 1)
    if source.shape and has_single_slices and not node.attributes.get("keepdims", 1):
        axis = axis_among(source.rank, node.attributes.get("axis", 0))
        node.outputs[0].parts = (source.origin, axis)


def _sequence_at(node: Node) -> None:
    """An item of a list of slices has the shape of the whole tensor, without the axis along which that was split."""
    parts = node.input(0).parts
    if parts is None:
        return
    whole, axis = parts
    result = node.outputs[0]
    result.dtype = whole.dtype
    result.shape = whole.dims[:axis] + whole.dims[axis + 1 :]


def _sequence_length(node: Node) -> None:
    """A list of slices is as long as the axis along which the tensor was split."""
    parts = node.input(0).parts
    if parts is None:
        return
    whole, axis = parts
    result = node.outputs[0]
    result.dtype = TensorProto.INT64
    result.shape = ()
    set_integer(result, whole.dim(axis))


_RULES: dict[str, Callable[[Node], None]] = {
    "Shape": _shape,
    "Size": _size,
    "Range": _range,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": _sequence_at,
    "SequenceLength": _sequence_length,
}


# Constants.


def _is_foldable(node: Node) -> bool:
    return node.op in FOLDABLE and all(tensor.is_constant for tensor in node.reads)


def _fold_constants(node: Node, output: int) -> Array | None:
    """The value of one output of a node that reads only constants. None if it cannot be computed safely."""
    _evaluate_operands(node)
    values = _all_known([tensor.value for tensor in node.reads])
    if values is None:
        return None
    with as_far_as_known(node):
        return fold(node, values, output)
    return None


def _evaluate_operands(node: Node) -> None:
    """Folds the constants upstream of a node, the earliest first, so that a long chain of them does not recurse."""

    def is_waiting(producer: Node) -> bool:
        return _is_foldable(producer) and not any(tensor.is_evaluated for tensor in producer.outputs)

    places = {}
    for tensor in upstream(node.reads, is_waiting):
        if tensor.node and not tensor.is_evaluated:
            places[tensor] = (tensor.scope.depth, tensor.node.position)
    for tensor in sorted(places, key=lambda tensor: places[tensor]):
        _ = tensor.value


# Conditions.


def conditions(tensor: Tensor) -> tuple[Dim, ...] | None:
    """Numbers that are all negative exactly when a one-element bool is true. None if there are no such numbers.

    `i < steps` gives `(i - steps,)`. A bool that is always true gives no number, and one that never is gives `(0,)`.
    """
    if tensor.elements is not None and tensor.size == 1:
        return () if tensor.uniform else (0,)
    return tensor.negatives


def _negatives(node: Node) -> tuple[Dim, ...] | None:
    """Works out `conditions` for the one-element result of a node, from those of its inputs."""
    if node.op in MOVES:
        return node.input(0).negatives
    if node.op == "And":
        first = conditions(node.input(0))
        second = conditions(node.input(1))
        return None if first is None or second is None else first + second
    if node.op == "Not":
        inner = conditions(node.input(0))
        if inner is None or len(inner) != 1:
            return None
        return (-inner[0] - 1,)  # for a whole number, `not n < 0` is `-n - 1 < 0`
    if node.op in ORDERINGS:
        sign, slack = ORDERINGS[node.op]
        left = node.input(0).integer
        right = node.input(1).integer
        if left is not None and right is not None:
            return ((left - right) * sign - slack,)
    return None
