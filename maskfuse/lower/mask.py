"""Reads a block's mask, whatever its source, as one grid of booleans.

tokens != 0, a boolean tensor, or step < length  -->  valid [batch, steps]
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import is_at_least
from maskfuse.graph.protos import INDEX_TYPES, numpy_type
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import LengthMask, Mask, Sequence, StepMask


def valid_steps(builder: Builder, block: Block, mask: Mask) -> str:
    if isinstance(mask, LengthMask):
        valid, inverted = _below_length(builder, block, mask), mask.inverted
    else:
        valid, inverted = _marked(builder, block, mask), mask.inverted != (mask.padding is not None)
    return builder.op("Not", valid) if inverted else valid


def _below_length(builder: Builder, block: Block, mask: LengthMask) -> str:
    tensor, places = mask.tensor, builder.count(builder.sizes(block.steps))
    if mask.reverse or mask.first != 0:
        places = builder.op("Sub" if mask.reverse else "Add", builder.sizes(mask.first), places)
    lengths = builder.unsqueeze(tensor.name, 1) if tensor.rank == 1 else tensor.name
    dtype = tensor.dtype or TensorProto.INT64
    places = builder.cast(builder.unsqueeze(places, 0), dtype)
    valid = builder.op("Less", places, lengths if tensor.dtype else builder.cast(lengths, dtype))
    if (tensor.shape or ())[0] != block.batch:
        return builder.op("Expand", valid, builder.sizes(block.batch, 1))
    return valid


def _marked(builder: Builder, block: Block, mask: StepMask) -> str:
    """A boolean mask as it is. Any other becomes true where it has the padding value."""
    tensor = mask.tensor
    # Not Squeeze: in ONNX Runtime 1.18 the mask of an empty batch arrives with its last axis unreduced.
    grid = builder.op("Reshape", tensor.name, [0, 0]) if tensor.rank == 3 else tensor.name
    if mask.padding is not None:
        grid = _is_equal(builder, grid, tensor.dtype, mask.padding)
    return fit(builder, block, grid, mask.sequence, block.needs_whole_mask)


def _is_equal(builder: Builder, values: str, dtype: int, padding: float) -> str:
    """Not by a Cast to bool, which MNN ignores. It also tells -0.0 from 0.0."""
    if not padding and dtype not in INDEX_TYPES:
        if dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            values, dtype = builder.cast(values, TensorProto.FLOAT), TensorProto.FLOAT
        values = builder.op("Abs", values)
    return builder.op("Equal", values, np.array(padding, numpy_type(dtype)))


def fit(builder: Builder, block: Block, grid: str, sequence: Sequence, must_be_whole: bool = False) -> str:
    """One value for each step of a sequence's tensor, as the [batch, steps] that the block reads."""
    steps, batch, start = block.steps, block.batch, sequence.start(block.steps)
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
