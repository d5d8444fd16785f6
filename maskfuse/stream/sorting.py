"""Leaves out the sorting of rows by length, which PyTorch puts around a packed sequence and undoes after it.

Each chunk would sort its rows in another order. Nothing between the two may mix rows, and no output may stay sorted.
"""

from __future__ import annotations

import numpy as np

from maskfuse.graph.labels import BATCH
from maskfuse.graph.patch import Patch
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, Tensor, before
from maskfuse.stream.tracking import ChunkTracker


def skips_sorting(tracker: ChunkTracker, patch: Patch, node: Node) -> bool:
    """If the node sorts rows or puts them back, its first output becomes a copy of its first input."""
    layout = tracker.labelled(node.input(0)) if node.op in ("TopK", "Gather") else None
    if not layout or layout.axes[node.attributes.get("axis", 0) :][:1] != ((BATCH,),):
        return False
    data, result, order = node.input(0), node.outputs[0], tracker.sorted_by.get(node.input(0))
    if node.op == "TopK":
        if order or not _sorts_a_vector(node):
            return False
        tracker.layouts[node.outputs[1]] = Obstacle("gives the order of the rows, sorted by length, which is used").at(
            node
        )
        tracker.sorted_by[result] = node.outputs[1]
    elif not order and (index := _uncast(node.input(1))) in tracker.sorted_by.values():
        tracker.sorted_by[result] = index
    elif not order or not _is_inverse(_uncast(node.input(1)), order):
        return False
    patch.define(result, data)
    tracker.record(result, layout)
    tracker.mark_results([data], [result])
    return True


def _sorts_a_vector(node: Node) -> bool:
    count = node.optional(1)
    return count is not None and node.input(0).shape == (count.integer,)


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
    return before(index, lambda node: node.op == "Cast")
