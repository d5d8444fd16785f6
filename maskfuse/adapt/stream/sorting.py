"""Leaves out the sorting of rows by length, which PyTorch puts around a packed sequence and undoes after it.

Each chunk would sort its rows in another order. Nothing between the two may mix rows, and no output may stay sorted.
"""

from __future__ import annotations

from maskfuse.adapt.stream.tracking import ChunkTracker
from maskfuse.graph.labels import BATCH
from maskfuse.graph.patch import Patch
from maskfuse.graph.sorting import before_casts, is_inverse, sorts_a_vector
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node


def skips_sorting(tracker: ChunkTracker, patch: Patch, node: Node) -> bool:
    """If the node sorts rows or puts them back, its first output becomes a copy of its first input."""
    layout = tracker.labelled(node.input(0)) if node.op in ("TopK", "Gather") else None
    if not layout or layout.axes[node.attributes.get("axis", 0) :][:1] != ((BATCH,),):
        return False
    data = node.input(0)
    result = node.outputs[0]
    order = tracker.sorted_by.get(node.input(0))
    if node.op == "TopK":
        if order or not sorts_a_vector(node):
            return False
        tracker.layouts[node.outputs[1]] = Obstacle("gives the order of the rows, sorted by length, which is used").at(
            node
        )
        tracker.sorted_by[result] = node.outputs[1]
    elif not order and (index := before_casts(node.input(1))) in tracker.sorted_by.values():
        tracker.sorted_by[result] = index
    elif not order or not is_inverse(before_casts(node.input(1)), order):
        return False
    patch.define(result, data)
    tracker.record(result, layout)
    tracker.mark_results([data], [result])
    return True
