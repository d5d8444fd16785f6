"""The one place where a mask, whatever its source, is written as a grid of booleans that is true at the valid steps.

tokens != 0, a boolean tensor, or step < length  -->  valid
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.dims import Dim, is_at_least
from maskfuse.graph.protos import INDEX_TYPES, numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import LengthMask, Mask, Sequence, StepMask

# The types of lengths that runtimes compare as they are. They have no Less for most of the others.
_COMPARABLE = (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE)
_HALF_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Stepped(NamedTuple):
    """A tensor's name, and its axis of time."""

    name: str
    axis: int


def valid_steps(builder: Builder, block: Block, mask: Mask) -> str:
    """Booleans of [batch, steps] that say which of the steps that a block reads are valid."""
    if isinstance(mask, StepMask):
        marks = _raw_marks(builder, mask)
        marks = as_block_grid(builder, block, marks, mask.sequence, block.needs_whole_mask)
        return _negated_if(builder, marks, _marks_padding(mask))
    grid = _below_lengths(builder, mask, block.steps)
    if mask.tensor.dim(0) != block.batch:
        grid = builder.op("Expand", grid, builder.sizes(block.batch, 1))
    return _negated_if(builder, grid, mask.inverted)


def valid_steps_by_cast(builder: Builder, block: Block, mask: Mask) -> str:
    """As `valid_steps`, with one node for `ids != 0`. That Cast is not for MNN, which ignores it."""
    is_for_ids = mask.tensor.rank == 2 and mask.tensor.dtype in INDEX_TYPES
    if is_for_ids and isinstance(mask, StepMask) and mask.padding == 0 and not mask.inverted:
        flags = builder.cast(mask.tensor, TensorProto.BOOL)
        return as_block_grid(builder, block, flags, mask.sequence, block.needs_whole_mask)
    return valid_steps(builder, block, mask)


def flags_in_order(builder: Builder, mask: Mask, steps: Dim) -> str:
    """Booleans of [steps, batch] that are true at the valid steps, in the order in which a layer runs them.

    The batch is the mask's own, so a mask of one row is not repeated.
    """
    if isinstance(mask, LengthMask):
        time_major = builder.swap(_below_lengths(builder, mask, steps), 2)
        return _negated_if(builder, time_major, mask.inverted)
    sequence = mask.sequence
    flags = flags_of(builder, mask)
    if not sequence.is_whole(steps):
        stride = -1 if sequence.reverse else 1
        positions = builder.positions(sequence.first, steps, stride)
        grid = builder.op("Gather", flags.name, positions, axis=flags.axis)
    elif sequence.reverse:
        grid = builder.flip(flags.name, flags.axis, steps)
    else:
        grid = flags.name
    return builder.swap(grid, 2) if sequence.batch_major else grid


def flags_of(builder: Builder, mask: StepMask) -> Stepped:
    """Booleans that are true at the valid steps, for all steps of the mask's tensor and in that tensor's layout."""
    grid = _negated_if(builder, _raw_marks(builder, mask), _marks_padding(mask))
    return Stepped(grid, mask.sequence.steps_axis)


def flags_below(
    builder: Builder, lengths: Tensor | str, x: Stepped, inverted: bool = False, dtype: int = TensorProto.INT64
) -> Stepped:
    """Booleans of [steps, batch] that say `step < length`, for as many steps as `x` has. `inverted` negates them.

    `dtype` is the type of lengths that are given by name.
    """
    if isinstance(lengths, Tensor):
        dtype = lengths.dtype
    steps = builder.axis_size(x.name, x.axis)
    positions = builder.unsqueeze(builder.count(steps), 1)
    grid = _is_below(builder, positions, builder.op("Reshape", lengths, [1, -1]), dtype)
    return Stepped(_negated_if(builder, grid, inverted), 0)


def if_valid(builder: Builder, is_valid: str, when_valid: str, when_masked: str) -> str:
    """Chooses between two values for each row. Without a mask, `is_valid` is the empty name and no node is written."""
    if not is_valid:
        return when_valid
    return builder.op("Where", is_valid, when_valid, when_masked)


def _negated_if(builder: Builder, grid: str, is_negated: bool) -> str:
    return builder.negate(grid) if is_negated else grid


def _below_lengths(builder: Builder, mask: LengthMask, steps: Dim) -> str:
    """Booleans of [batch, steps] that say whether the position which a step reads is below its row's length."""
    tensor = mask.tensor
    positions = builder.count(builder.sizes(steps))
    if mask.reverse:
        positions = builder.op("Sub", builder.sizes(mask.first), positions)
    elif mask.first != 0:
        positions = builder.op("Add", builder.sizes(mask.first), positions)
    lengths = builder.unsqueeze(tensor, 1) if tensor.rank == 1 else tensor
    return _is_below(builder, builder.unsqueeze(positions, 0), lengths, tensor.dtype)


def _is_below(builder: Builder, positions: str, lengths: Operand, dtype: int) -> str:
    """Writes `positions < lengths` for lengths of any type. A float length of 2.5 makes three steps valid."""
    if dtype in _COMPARABLE:
        return builder.op("Less", builder.cast(positions, dtype), lengths)
    if dtype in _HALF_FLOATS:
        # The source rounds its positions to that type too.
        rounded = builder.cast(builder.cast(positions, dtype), TensorProto.FLOAT)
        return builder.op("Less", rounded, builder.cast(lengths, TensorProto.FLOAT))
    # Lengths of a type that is not known may have fractions.
    wide = TensorProto.INT64 if dtype else TensorProto.DOUBLE
    return builder.op("Less", builder.cast(positions, wide), builder.cast(lengths, wide))


def _raw_marks(builder: Builder, mask: StepMask) -> str:
    """The mask's tensor as a matrix of booleans, which may mark the valid steps or the masked ones.

    A boolean mask stays as it is. Any other becomes true where it has the padding value.
    """
    tensor = mask.tensor
    # Not Squeeze: in ONNX Runtime 1.18 the mask of an empty batch arrives with its last axis unreduced.
    grid = builder.op("Reshape", tensor, [0, 0]) if tensor.rank == 3 else builder.name(tensor)
    if mask.padding is None:
        return grid
    return _is_padding(builder, grid, tensor.dtype, mask.padding)


def _marks_padding(mask: StepMask) -> bool:
    """Whether `_raw_marks` is true at the masked steps, and so has to be negated."""
    compares_with_padding = mask.padding is not None
    return compares_with_padding != mask.inverted


def _is_padding(builder: Builder, values: str, dtype: int, padding: float) -> str:
    """Writes `values == padding`. A Cast to bool would not do for a padding of 0, since MNN ignores that Cast."""
    if padding == 0 and dtype not in INDEX_TYPES:
        if dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            values = builder.cast(values, TensorProto.FLOAT)
            dtype = TensorProto.FLOAT
        # MNN tells -0.0 from 0.0.
        values = builder.op("Abs", values)
    return builder.op("Equal", values, np.array(padding, numpy_type(dtype)))


def as_block_grid(builder: Builder, block: Block, grid: str, sequence: Sequence, must_be_whole: bool = False) -> str:
    """Transposes, cuts and flips a grid that is laid out like a sequence into the [batch, steps] that a block reads.

    With `must_be_whole`, the model raises if the grid has more steps than the block reads.
    """
    steps = block.steps
    start = sequence.start(steps)
    if not sequence.batch_major:
        grid = builder.swap(grid, 2)
    if must_be_whole:
        # The Gather gives 0, or raises if there are steps to spare.
        zero = builder.op("Gather", [0], builder.sizes(sequence.length - steps))
        grid = builder.slice(grid, zero, builder.sizes(steps), [1])
    elif not sequence.is_whole(steps):
        grid = builder.slice(grid, builder.sizes(start), builder.sizes(start + steps), [1])
    if sequence.reverse:
        grid = builder.flip(grid, 1, steps)
    has_all_steps = is_at_least(start, 0) and is_at_least(sequence.length, start + steps)
    if sequence.batch != block.batch or not has_all_steps:
        grid = builder.op("Expand", grid, builder.sizes(block.batch, steps))
    return grid
