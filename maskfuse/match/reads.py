"""Traces "one step of a sequence" back through transposes and reversals to the tensor that holds the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnx import TensorProto

from maskfuse.graph.contents import ORDERINGS
from maskfuse.graph.dims import Dim
from maskfuse.graph.layout import (
    LayoutChange,
    StepSlice,
    before_reshapes,
    layout_change_of,
    only_moves_unit_axes,
    step_slice_of,
)
from maskfuse.graph.operators import MOVES, REPEATS
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, Array
from maskfuse.graph.view import Node, Tensor, before

ReadKind = Literal["input", "mask", "length"]


@dataclass(frozen=True)
class Read:
    """Step `index` of an input sequence or of a mask, or the test `index < tensor` on lengths."""

    kind: ReadKind
    tensor: Tensor
    index: Dim
    batch_major: bool = False
    # For a mask that is not boolean: the value that marks padding.
    padding: float | None = None

    @property
    def steps_axis(self) -> int:
        return 1 if self.batch_major else 0


class PaddingTest(NamedTuple):
    """A comparison of one step of a sequence with the value that marks padding."""

    step_slice: StepSlice
    padding: float
    is_true_at_padding: bool


class Projection(NamedTuple):
    """A sequence that is `inputs @ kernel + bias`, computed for all steps at once."""

    inputs: Read
    kernel: Array
    bias: Array | None


def _read(kind: ReadKind, step_slice: StepSlice, padding: float | None = None) -> Read:
    return Read(kind, step_slice.sequence, step_slice.position, batch_major=step_slice.axis == 1, padding=padding)


def _mask_layout_change(tensor: Tensor) -> LayoutChange | None:
    """As `layout_change_of`, for a mask. That also keeps its meaning through a cast, or repeated across the units."""
    change = layout_change_of(tensor)
    if change or not tensor.node:
        return change
    if tensor.op == "Cast":
        return LayoutChange(tensor.node.input(0))
    if tensor.op in REPEATS and tensor.rank == 3:
        source = tensor.node.input(0)
        if source.shape == (*tensor.dims[:2], 1):
            return LayoutChange(source)
    return None


def _traced_back(step_slice: StepSlice, change_of: Callable[[Tensor], LayoutChange | None]) -> list[StepSlice]:
    """A step, and then the same step in each tensor further upstream that `change_of` says has the same data."""
    traced = []
    while True:
        traced.append(step_slice)
        sequence, axis, position = step_slice
        change = change_of(sequence)
        if change is None or change.flips not in (None, axis) or sequence.shape is None:
            return traced
        if change.flips is not None:
            position = sequence.shape[axis] - 1 - position
        if change.swaps:
            axis = 1 - axis
        step_slice = StepSlice(change.source, axis, position)


def _is_one_wide(sequence: Tensor) -> bool:
    """Whether a sequence has one number for each step and row, as a mask has."""
    return sequence.shape is not None and sequence.shape[2:] in ((), (1,))


def read_of(step_slice: StepSlice) -> Read | None:
    """A step as the read of the tensor furthest upstream that has its data.

    It is the read of a mask if the data comes from booleans, and else of an input if it has floating-point features.
    """
    for traced in reversed(_traced_back(step_slice, _mask_layout_change)):
        if traced.sequence.dtype == TensorProto.BOOL and _is_one_wide(traced.sequence):
            return _read("mask", traced)
    sequence = step_slice.sequence
    may_be_floats = sequence.dtype in FLOATS or sequence.dtype == TensorProto.UNDEFINED
    if sequence.rank != 3 or not may_be_floats:
        return None
    with_features = [traced for traced in _traced_back(step_slice, layout_change_of) if traced.sequence.rank == 3]
    return _read("input", with_features[-1])


def complement_of(step_slice: StepSlice) -> Read | None:
    """The read of a mask, if the sequence that the step is taken from is `1 - mask`."""
    sequence, axis, position = _traced_back(step_slice, _mask_layout_change)[-1]
    node = sequence.node
    if not node or node.op != "Sub" or node.input(0).size != 1 or node.input(0).uniform != 1:
        return None
    mask = node.input(1)
    if not _is_one_wide(step_slice.sequence) or mask.shape != sequence.shape:
        return None
    read = read_of(StepSlice(mask, axis, position))
    return read if read and read.kind == "mask" else None


def _data_and_constant(node: Node) -> tuple[Tensor, Tensor]:
    """The two operands of a node. If only one is a constant, that one comes second."""
    left = node.input(0)
    right = node.input(1)
    if left.is_constant and not right.is_constant:
        return right, left
    return left, right


def padding_test(tensor: Tensor) -> PaddingTest | None:
    """The test that a tensor is, if it is `step == padding`, or a cast of a step to bool, which is `step != 0`."""
    node = tensor.node
    if node and node.op == "Cast" and tensor.dtype == TensorProto.BOOL:
        data = node.input(0)
        padding = 0
    elif node and node.op == "Equal":
        data, constant = _data_and_constant(node)
        if constant.size != 1 or constant.value is None or constant.value.dtype.kind not in "iuf":
            return None
        padding = constant.value.item()
    else:
        return None
    step_slice = step_slice_of(before_reshapes(data))
    if step_slice is None or not _is_one_wide(step_slice.sequence):
        return None
    return PaddingTest(step_slice, padding, is_true_at_padding=node.op == "Equal")


def padded_read(step_slice: StepSlice, padding: float) -> Read:
    """The read of a sequence as a mask that is false where the sequence holds `padding`."""
    furthest = _traced_back(step_slice, layout_change_of)[-1]
    return _read("mask", furthest, padding)


def length_tests(tensor: Tensor) -> Iterator[tuple[Read, bool]]:
    """The ways to read a comparison as `counter < lengths`, each with whether the tensor is the opposite of that."""
    node = tensor.node
    if node is None or node.op not in ORDERINGS:
        return
    # The sign is 1 for < and <=, and the slack is 1 for <= and >=.
    sign, slack = ORDERINGS[node.op]
    for counter_side in (0, 1):
        counter = node.input(counter_side).integer
        lengths = _lengths(node.input(1 - counter_side))
        if counter is None or lengths is None:
            continue
        is_true_below = sign == 1 if counter_side == 0 else sign != 1
        # `i <= n` is `i - 1 < n`, and `i > n` is the opposite of that. Both hold for whole numbers only.
        shift = -slack if is_true_below else slack - 1
        if shift == 0 or lengths.dtype in INDEX_TYPES:
            yield Read("length", lengths, counter + shift), not is_true_below


def _lengths(tensor: Tensor) -> Tensor | None:
    """The lengths that a tensor holds, before reshapes and casts from integers. None unless it is a number a row."""
    tensor = tensor.origin
    if not _is_column(tensor):
        return None
    while tensor.node and _is_column(tensor):
        source = tensor.node.optional(0)
        if not source or not _is_column(source):
            break
        casts_integers = tensor.op == "Cast" and source.dtype in INDEX_TYPES and tensor.dtype in INDEX_TYPES | FLOATS
        if not casts_integers and not only_moves_unit_axes(tensor):
            break
        tensor = source.origin
    return tensor if _is_column(tensor) and not _holds_booleans(tensor) else None


def _is_column(tensor: Tensor) -> bool:
    """Whether a tensor has the shape [rows] or [rows, 1]."""
    return bool(tensor.shape) and tensor.dims[1:] in ((), (1,))


def _holds_booleans(tensor: Tensor) -> bool:
    """Whether a tensor is boolean, or is made from a boolean one by casts and by moving elements."""

    def passes(node: Node) -> bool:
        return node.outputs[0].dtype != TensorProto.BOOL and (node.op in MOVES or node.op == "Cast")

    return before(tensor, passes).dtype == TensorProto.BOOL


def hoisted_projection(read: Read) -> Projection | None:
    """If the sequence that is read is `inputs @ kernel + bias`: the read of those inputs, and the two constants."""
    product = before_flattening(read.tensor)
    bias = None
    if product.node and product.op == "Add":
        data, constant = _data_and_constant(product.node)
        if constant.value is None or constant.value.shape[:-1] not in ((), (1,), (1, 1)):
            return None
        product = before_flattening(data)
        bias = constant.value.reshape(-1)
    if not product.node or product.op != "MatMul":
        return None
    kernel = product.node.input(1).value
    source = before_flattening(product.node.input(0))
    if kernel is None or not _is_projection(source, kernel, bias, read.tensor):
        return None
    inputs = read_of(StepSlice(source, read.steps_axis, read.index))
    if inputs is None or inputs.kind != "input":
        return None
    return Projection(inputs, kernel, bias)


def _is_projection(source: Tensor, kernel: Array, bias: Array | None, result: Tensor) -> bool:
    """Whether the shapes fit `result = source @ kernel + bias`, for sequences with the same steps and rows."""
    if kernel.ndim != 2 or result.rank != 3:
        return False
    features, columns = kernel.shape
    if source.shape != (*result.dims[:2], features) or result.dim(2) != columns:
        return False
    return bias is None or bias.size in (1, columns)


def before_flattening(tensor: Tensor) -> Tensor:
    """The tensor before a Reshape between [steps, batch, width] and [rows, width], or else the tensor itself.

    TensorFlow multiplies a sequence by a matrix as rows, between two such Reshapes.
    """
    tensor = tensor.origin
    if tensor.node and tensor.op == "Reshape" and tensor.shape:
        source = tensor.node.input(0).origin
        if source.shape and source.shape[-1] == tensor.shape[-1] and {source.rank, tensor.rank} == {2, 3}:
            return source
    return tensor
