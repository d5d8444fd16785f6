"""Leaves out the sorting of rows by length, which PyTorch puts around a packed sequence and undoes after it.

Each chunk would sort its rows in another order. Nothing between the two may mix rows, and no output may stay sorted.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from maskfuse.adapt.axes import BATCH, Flow
from maskfuse.adapt.tracker import Tracker
from maskfuse.graph.view import Node, Tensor


def skip_sorting(tracker: Tracker, node: Node) -> Flow | None:
    """If the node sorts rows or puts them back, writes its first output as a copy of its first input."""
    if node.op not in ("TopK", "Gather") or not isinstance(flow := tracker.known.get(node.input(0)), Flow):
        return None
    if flow.axes[node.attributes.get("axis", 0) :][:1] != ((BATCH,),):
        return None
    if node.op == "TopK":
        if flow.sorted_by or not _sorts_a_vector(node):
            return None
        order: Tensor | None = node.outputs[1]
    elif flow.sorted_by and _is_inverse(_uncast(node.input(1)), flow.sorted_by):
        order = None
    elif not flow.sorted_by and _is_skipped_order(tracker, _uncast(node.input(1))):
        order = _uncast(node.input(1))
    else:
        return None
    tracker.draft.define(node.outputs[0], node.input(0).name)
    return replace(flow, sorted_by=order)


def _sorts_a_vector(node: Node) -> bool:
    count = node.optional(1)
    return count is not None and node.input(0).shape == (count.integer,)


def _is_skipped_order(tracker: Tracker, index: Tensor) -> bool:
    values = tracker.known.get(index.node.outputs[0]) if index.node else None
    return isinstance(values, Flow) and values.sorted_by is index


def _is_inverse(index: Tensor, order: Tensor) -> bool:
    if (node := index.node) is None:
        return False
    if node.op == "TopK":
        is_rising = not node.attributes.get("largest", 1) and node.attributes.get("sorted", 1)
        return is_rising and index is node.outputs[1] and _uncast(node.input(0)) is order and _sorts_a_vector(node)
    if node.op not in ("Scatter", "ScatterElements") or node.attributes.get("reduction", b"none") != b"none":
        return False
    room, places, numbers = node.reads
    return _uncast(places) is order and room.shape == places.shape and _counts_from_zero(numbers.origin)


def _counts_from_zero(numbers: Tensor) -> bool:
    if numbers.node and numbers.op == "Range":
        return (numbers.node.input(0).integer, numbers.node.input(2).integer) == (0, 1)
    return numbers.value is not None and np.array_equal(numbers.value, np.arange(numbers.value.size))


def _uncast(index: Tensor) -> Tensor:
    while (node := index.origin.node) and node.op == "Cast":
        index = node.input(0)
    return index.origin
