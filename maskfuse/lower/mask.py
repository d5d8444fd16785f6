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
    """As the [batch, steps] that a block reads."""
    if isinstance(mask, StepMask):
        grid = _marked(builder, mask)
        grid = fit(builder, block, grid, mask.sequence, block.needs_whole_mask)
        return _negated_if(builder, grid, _marks_padding(mask))
    grid = _below_lengths(builder, mask, block.steps)
    if (mask.tensor.shape or ())[0] != block.batch:
        grid = builder.op("Expand", grid, builder.sizes(block.batch, 1))
    return _negated_if(builder, grid, mask.inverted)


def flags_in_order(builder: Builder, mask: Mask, steps: Dim) -> str:
    """As [steps, batch], for that many steps in the order in which they run. The batch is the mask's own."""
    if isinstance(mask, LengthMask):
        return _negated_if(builder, builder.swap(_below_lengths(builder, mask, steps), 2), mask.inverted)
    sequence = mask.sequence
    flags = flags_of(builder, mask)
    if not sequence.is_whole(steps):
        positions = builder.positions(sequence.first, steps, -1 if sequence.reverse else 1)
        grid = builder.op("Gather", flags.name, positions, axis=flags.axis)
    elif sequence.reverse:
        grid = builder.flip(flags.name, flags.axis, steps)
    else:
        grid = flags.name
    return builder.swap(grid, 2) if flags.axis else grid


def flags_of(builder: Builder, mask: StepMask) -> Stepped:
    """For all the steps of the mask's tensor, with the first two axes that it has."""
    grid = _negated_if(builder, _marked(builder, mask), _marks_padding(mask))
    return Stepped(grid, int(mask.sequence.batch_major))


def flags_below(
    builder: Builder, lengths: Tensor | str, x: Stepped, inverted: bool = False, dtype: int = TensorProto.INT64
) -> Stepped:
    """For as many steps as `x` has. `dtype` is the type of lengths that are given by name."""
    if isinstance(lengths, Tensor):
        dtype = lengths.dtype
    positions = builder.unsqueeze(builder.count(builder.axis_size(*x)), 1)
    grid = _is_below(builder, positions, builder.op("Reshape", lengths, [1, -1]), dtype)
    return Stepped(_negated_if(builder, grid, inverted), 0)


def _negated_if(builder: Builder, grid: str, is_negated: bool) -> str:
    return builder.op("Not", grid) if is_negated else grid


def _below_lengths(builder: Builder, mask: LengthMask, steps: Dim) -> str:
    """As [batch, steps]."""
    tensor = mask.tensor
    positions = builder.count(builder.sizes(steps))
    if mask.reverse or mask.first != 0:
        positions = builder.op("Sub" if mask.reverse else "Add", builder.sizes(mask.first), positions)
    lengths = builder.unsqueeze(tensor, 1) if tensor.rank == 1 else tensor
    return _is_below(builder, builder.unsqueeze(positions, 0), lengths, tensor.dtype)


def _is_below(builder: Builder, positions: str, lengths: Operand, dtype: int) -> str:
    """Floats are compared as floats: a length of 2.5 makes three steps valid."""
    if dtype in _COMPARABLE:
        return builder.op("Less", builder.cast(positions, dtype), lengths)
    if dtype in _HALF_FLOATS:
        # The source rounds its positions to that type too.
        rounded = builder.cast(builder.cast(positions, dtype), TensorProto.FLOAT)
        return builder.op("Less", rounded, builder.cast(lengths, TensorProto.FLOAT))
    # Lengths of a type that is not known may have fractions.
    wide = TensorProto.INT64 if dtype else TensorProto.DOUBLE
    return builder.op("Less", builder.cast(positions, wide), builder.cast(lengths, wide))


def _marked(builder: Builder, mask: StepMask) -> str:
    """A boolean mask as it is. Any other becomes true where it has the padding value."""
    tensor = mask.tensor
    # Not Squeeze: in ONNX Runtime 1.18 the mask of an empty batch arrives with its last axis unreduced.
    grid = builder.op("Reshape", tensor, [0, 0]) if tensor.rank == 3 else builder.name(tensor)
    if mask.padding is None:
        return grid
    return _is_equal(builder, grid, tensor.dtype, mask.padding)


def _marks_padding(mask: StepMask) -> bool:
    """Whether `_marked` is true at the masked steps."""
    return mask.inverted != (mask.padding is not None)


def _is_equal(builder: Builder, values: str, dtype: int, padding: float) -> str:
    """Not by a Cast to bool, which MNN ignores. It also tells -0.0 from 0.0."""
    if not padding and dtype not in INDEX_TYPES:
        if dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            values = builder.cast(values, TensorProto.FLOAT)
            dtype = TensorProto.FLOAT
        values = builder.op("Abs", values)
    return builder.op("Equal", values, np.array(padding, numpy_type(dtype)))


def fit(builder: Builder, block: Block, grid: str, sequence: Sequence, must_be_whole: bool = False) -> str:
    """One value for each step of a sequence's tensor, as the [batch, steps] that the block reads."""
    steps = block.steps
    batch = block.batch
    start = sequence.start(block.steps)
    grid = grid if sequence.batch_major else builder.swap(grid, 2)
    if must_be_whole:
        # The Gather gives 0, or raises if there are steps to spare.
        zero = builder.op("Gather", [0], builder.sizes(sequence.length - steps))
        grid = builder.slice(grid, zero, builder.sizes(steps), [1])
    elif not sequence.is_whole(steps):
        grid = builder.slice(grid, builder.sizes(start), builder.sizes(start + steps), [1])
    if sequence.reverse:
        grid = builder.flip(grid, 1, steps)
    if sequence.batch != batch or not (is_at_least(start, 0) and is_at_least(sequence.length, start + steps)):
        grid = builder.op("Expand", grid, builder.sizes(batch, steps))
    return grid
