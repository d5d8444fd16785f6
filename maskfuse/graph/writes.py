"""Recognises `buffer[:, t] = item` and `buffer[t] = item`, by which hand-written loops collect their outputs."""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph import layout
from maskfuse.graph.counting import count_of, is_count
from maskfuse.graph.dims import Dim, Linear, without_ones
from maskfuse.graph.operators import RESHAPES
from maskfuse.graph.view import Node, Tensor


class StepWrite(NamedTuple):
    """The matrix `item` replaces the step of `buffer` at `position` along `axis`."""

    buffer: Tensor
    axis: int
    position: Dim
    item: Tensor


def step_write_of(tensor: Tensor) -> StepWrite | None:
    """The write that makes `tensor`, if `tensor` is another tensor of rank 3 with one whole step replaced."""
    node = tensor.node
    if node is None or node.op not in _STEP_FINDERS:
        return None
    buffer = node.input(0).origin
    if node.attributes.get("reduction", b"none") != b"none" or buffer.rank != 3:
        return None
    axis, position = _STEP_FINDERS[node.op](node, buffer)
    if axis > 1 or not isinstance(position, (int, Linear)):
        return None
    item = _matrix_written(node.input(2).origin, buffer)
    return StepWrite(buffer, axis, position, item) if item else None


def _matrix_written(updates: Tensor, buffer: Tensor) -> Tensor | None:
    """The matrix, as wide as the buffer, that was reshaped into a scatter node's updates."""
    # The updates have as many elements as the step, so a matrix of the right width has the right rows as well.
    item = updates
    while item.dims[1:] != buffer.dims[2:]:
        if item.node is None:
            return None
        if item.op not in RESHAPES and not layout.only_moves_unit_axes(item):
            return None
        item = item.node.input(0).origin
    return item


def _step_of_scatter_elements(node: Node, buffer: Tensor) -> tuple[int, Dim | float | None]:
    """The axis and the position of the step that the node replaces. The position is None if it is no whole step."""
    indices = node.input(1).origin
    updates = node.input(2).origin
    axis = node.attributes.get("axis", 0) % 3
    one_step = (*buffer.dims[:axis], 1, *buffer.dims[axis + 1 :])
    is_one_step = indices.shape == one_step and updates.shape == one_step
    return axis, indices.uniform if is_one_step else None


def _step_of_scatter_nd(node: Node, buffer: Tensor) -> tuple[int, Dim | float | None]:
    """The axis and the position of the step that the node replaces. The position is None if it is no whole step.

    The indices are `[[t]]` for the first axis, and `[[0, t], [1, t], ...]` for the second.
    """
    indices = node.input(1).origin
    if indices.size == 1:
        return 0, indices.integer
    rows = buffer.dim(0)
    has_pair_for_each_row = indices.dims[-1:] == (2,) and without_ones(indices.dims[:-1]) == without_ones([rows])
    return 1, _position_in_pairs(indices, rows) if has_pair_for_each_row else None


def _position_in_pairs(pairs: Tensor, rows: Dim) -> Dim | float | None:
    """The number t, if the tensor holds the pairs `[0, t], [1, t], ..., [rows - 1, t]`."""
    if pairs.contents is not None:
        row_numbers, positions = pairs.contents.reshape(-1, 2).T
        distinct = set(positions.tolist())
        return distinct.pop() if is_count(row_numbers) and len(distinct) == 1 else None
    concat = pairs.node
    if concat is None or concat.op != "Concat" or len(concat.reads) != 2:
        return None
    if concat.attributes["axis"] not in (-1, len(pairs.dims) - 1):
        return None
    if count_of(layout.before_reshapes(concat.input(0))) != rows:
        return None
    return concat.input(1).uniform


_STEP_FINDERS = {"ScatterElements": _step_of_scatter_elements, "ScatterND": _step_of_scatter_nd}
