"""Recognises `buffer[:, t] = item` and `buffer[t] = item`, by which hand-written loops collect their outputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, Linear, without_ones
from maskfuse.graph.operators import RESHAPES
from maskfuse.graph.view import Tensor


class StepWrite(NamedTuple):
    buffer: Tensor
    axis: int
    position: Dim
    item: Tensor


def step_write_of(tensor: Tensor) -> StepWrite | None:
    """For a rank-3 tensor that is another one with all of one step replaced."""
    node = tensor.node
    if node is None or node.op not in ("ScatterND", "ScatterElements"):
        return None
    buffer, indices, updates = (node.input(index).origin for index in range(3))
    if node.attributes.get("reduction", b"none") != b"none" or not buffer.shape or buffer.rank != 3:
        return None
    if node.op == "ScatterElements":
        axis, position = node.attributes.get("axis", 0) % 3, indices.uniform
        is_one_step = indices.shape == updates.shape == (*buffer.shape[:axis], 1, *buffer.shape[axis + 1 :])
    else:
        axis, position = _addressed_step(indices, buffer.shape[0])
        is_one_step = True
    if not is_one_step or axis > 1 or not isinstance(position, (int, Linear)):
        return None
    # The updates have as many elements as the step, so a matrix of the right width has the right rows as well.
    item = updates
    while (item.shape or ())[1:] != buffer.shape[2:]:
        if not item.node or not (item.op in RESHAPES or layout.only_moves_unit_axes(item)):
            return None
        item = item.node.input(0).origin
    return StepWrite(buffer, axis, position, item)


def _addressed_step(indices: Tensor, rows: Dim) -> tuple[int, Dim | float | None]:
    """ScatterND's indices are `[[t]]` for the first axis, and `[[0, t], [1, t], ...]` for the second."""
    if indices.size == 1:
        return 0, indices.integer
    if not indices.shape or indices.shape[-1] != 2 or without_ones(indices.shape[:-1]) != without_ones([rows]):
        return 0, None
    pairs = indices.contents
    if pairs is not None:
        numbers, positions = pairs.reshape(-1, 2).T.tolist()
        return 1, positions[0] if numbers == [*range(len(numbers))] and len(set(positions)) == 1 else None
    node = indices.node
    if node is None or node.op != "Concat" or node.attributes["axis"] not in (-1, len(indices.shape) - 1):
        return 0, None
    return 1, node.input(1).uniform if len(node.reads) == 2 and _counts_to(node.input(0), rows) else None


def _counts_to(tensor: Tensor, count: Dim) -> bool:
    numbers = layout.before_reshapes(tensor)
    if numbers.value is not None:
        return numbers.size == count and np.array_equal(numbers.value.reshape(-1), np.arange(numbers.value.size))
    node = numbers.node
    return node is not None and node.op == "Range" and [read.integer for read in node.reads] == [0, count, 1]
