"""Traces "one step of a sequence" back through transposes and reversals to the tensor that holds the data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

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
from maskfuse.graph.operators import MOVES
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, Array
from maskfuse.graph.view import Node, Tensor, before


@dataclass(frozen=True)
class Read:
    """Step `index` of an input sequence or of a mask, or the test `index < tensor` on lengths."""

    kind: Literal["input", "mask", "length"]
    tensor: Tensor
    index: Dim
    batch_major: bool = False
    # For a mask that is not boolean: the value that marks padding.
    padding: float | None = None


def _mask_layout_change(tensor: Tensor) -> LayoutChange | None:
    """A mask also keeps its meaning through casts, and when it is repeated across the units."""
    if (change := layout_change_of(tensor)) or not tensor.node or tensor.op not in ("Cast", "Tile", "Expand"):
        return change
    source = tensor.node.input(0)
    repeated = source.shape and tensor.shape and source.shape == (*tensor.shape[:2], 1) and tensor.rank == 3
    return LayoutChange(source) if tensor.op == "Cast" or repeated else None


def _upstream(step_slice: StepSlice, as_mask: bool) -> Iterator[StepSlice]:
    while True:
        yield step_slice
        sequence, axis, position = step_slice
        change = (_mask_layout_change if as_mask else layout_change_of)(sequence)
        if change is None or change.flips not in (None, axis) or sequence.shape is None:
            return
        if change.flips is not None:
            position = sequence.shape[axis] - 1 - position
        step_slice = StepSlice(change.source, 1 - axis if change.swaps else axis, position)


def _is_one_wide(tensor: Tensor) -> bool:
    return tensor.shape is not None and tensor.shape[2:] in ((), (1,))


def read_of(step_slice: StepSlice) -> Read | None:
    """A step of a mask if the data is boolean at heart, and otherwise of an input if it has features."""
    masks = [
        p for p in _upstream(step_slice, True) if p.sequence.dtype == TensorProto.BOOL and _is_one_wide(p.sequence)
    ]
    if masks:
        return Read("mask", masks[-1].sequence, masks[-1].position, masks[-1].axis == 1)
    if step_slice.sequence.rank != 3 or step_slice.sequence.dtype not in FLOATS | {0}:
        return None
    furthest = [p for p in _upstream(step_slice, False) if p.sequence.rank == 3][-1]
    return Read("input", furthest.sequence, furthest.position, furthest.axis == 1)


def complement_of(step_slice: StepSlice) -> Read | None:
    """The step of a mask, if the sequence is `1 - mask`."""
    *_, (sequence, axis, position) = _upstream(step_slice, True)
    node = sequence.node
    if not node or node.op != "Sub" or node.input(0).size != 1 or node.input(0).uniform != 1:
        return None
    is_same_shape = _is_one_wide(step_slice.sequence) and node.input(1).shape == sequence.shape
    read = read_of(StepSlice(node.input(1), axis, position)) if is_same_shape else None
    return read if read and read.kind == "mask" else None


def padding_test(tensor: Tensor) -> tuple[StepSlice, float, bool] | None:
    """For `step != padding` or a cast to bool: the step, the padding value, and whether the test is the opposite."""
    node = tensor.node
    if node and node.op == "Cast" and tensor.dtype == TensorProto.BOOL:
        data, padding = node.input(0), 0
    elif node and node.op == "Equal":
        data, other = sorted((node.input(0), node.input(1)), key=lambda operand: operand.is_constant)
        if other.size != 1 or other.value is None or other.value.dtype.kind not in "iuf":
            return None
        padding = other.value.item()
    else:
        return None
    step_slice = step_slice_of(before_reshapes(data))
    return (step_slice, padding, node.op == "Equal") if step_slice and _is_one_wide(step_slice.sequence) else None


def padded_read(step_slice: StepSlice, padding: float) -> Read:
    furthest = list(_upstream(step_slice, False))[-1]
    return Read("mask", furthest.sequence, furthest.position, furthest.axis == 1, padding)


def length_tests(tensor: Tensor) -> Iterator[tuple[Read, bool]]:
    """The ways to read a comparison as `counter < lengths`, each with whether the test is the opposite."""
    node = tensor.node
    if node is None or node.op not in ORDERINGS:
        return
    for side in (0, 1):
        counter, lengths = node.input(side).integer, _lengths(node.input(1 - side))
        sign, slack = ORDERINGS[node.op]
        below = (sign == 1) == (side == 0)
        shift = -slack if below else slack - 1
        if counter is not None and lengths and (not shift or lengths.dtype in INDEX_TYPES):
            yield Read("length", lengths, counter + shift), not below


def _lengths(tensor: Tensor) -> Tensor | None:
    def is_column(candidate: Tensor) -> bool:
        return candidate.shape is not None and len(candidate.shape) >= 1 and candidate.shape[1:] in ((), (1,))

    tensor = tensor.origin
    while tensor.node and is_column(tensor):
        source = tensor.node.optional(0)
        widens = tensor.op == "Cast" and source and source.dtype in INDEX_TYPES and tensor.dtype in INDEX_TYPES | FLOATS
        if not source or not is_column(source) or not (widens or only_moves_unit_axes(tensor)):
            break
        tensor = source.origin
    return tensor if is_column(tensor) and not _holds_booleans(tensor) else None


def _holds_booleans(tensor: Tensor) -> bool:
    def passes(node: Node) -> bool:
        return node.outputs[0].dtype != TensorProto.BOOL and (node.op in MOVES or node.op == "Cast")

    return before(tensor, passes).dtype == TensorProto.BOOL


def hoisted_projection(read: Read) -> tuple[Read, Array, Array | None] | None:
    """If the sequence is `inputs @ kernel + bias`, computed for all steps at once: the read of those inputs."""
    tensor, bias = before_flattening(read.tensor), None
    if tensor.node and tensor.op == "Add":
        data, offset = sorted((tensor.node.input(0), tensor.node.input(1)), key=lambda t: t.is_constant)
        if offset.value is None or offset.value.shape[:-1] not in ((), (1,), (1, 1)):
            return None
        tensor, bias = before_flattening(data), offset.value.reshape(-1)
    if not tensor.node or tensor.op != "MatMul" or (kernel := tensor.node.input(1).value) is None or kernel.ndim != 2:
        return None
    source = before_flattening(tensor.node.input(0))
    if not source.shape or not read.tensor.shape or source.shape != (*read.tensor.shape[:2], kernel.shape[0]):
        return None
    inputs = read_of(StepSlice(source, int(read.batch_major), read.index))
    fits = read.tensor.shape[2] == kernel.shape[1] and (bias is None or bias.size in (1, kernel.shape[1]))
    return (inputs, kernel, bias) if inputs and inputs.kind == "input" and fits else None


def before_flattening(tensor: Tensor) -> Tensor:
    """TensorFlow multiplies a sequence by a matrix as rows, between two Reshapes that keep the last axis."""
    tensor = tensor.origin
    if tensor.node and tensor.op == "Reshape" and tensor.shape:
        source = tensor.node.input(0).origin
        if source.shape and source.shape[-1] == tensor.shape[-1] and {source.rank, tensor.rank} == {2, 3}:
            return source
    return tensor
