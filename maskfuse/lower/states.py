"""Reads a layer's initial states from the source graph."""

from __future__ import annotations

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import InitialState

# A name for each of a cell's states, its output first. The empty name is a zero state, or one that is not wanted.
States = tuple[str, ...]


def matrix_of(builder: Builder, state: InitialState, name: str = "") -> str:
    """An initial state as a matrix, which may be one slice of its tensor. `name` is read in that tensor's place."""
    name = name or builder.name(state.tensor)
    if not state.slice_at:
        return name
    axis, index = state.slice_at
    return builder.op("Gather", name, index, axis=axis)


def state_rows(builder: Builder, block: Block, state: InitialState) -> str:
    """An initial state with a row for each sequence of the batch. One row that stands for all is repeated."""
    value = matrix_of(builder, state)
    shape = state.tensor.dims
    if state.slice_at:
        axis, _ = state.slice_at
        shape = shape[:axis] + shape[axis + 1 :]
    if shape[:1] == (block.batch,) or block.was_native:
        return value
    other_axes = len(shape) - 1 if shape else 1
    return builder.op("Expand", value, builder.sizes(block.batch, *[1] * other_axes))
