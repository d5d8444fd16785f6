"""Leaves out the sorting of rows by length, which PyTorch puts around a packed sequence and undoes after it.

Each chunk would sort its rows in another order. Nothing between the two may mix rows, and no output may stay sorted.
"""

from __future__ import annotations

from maskfuse.adapt.stream.tracking import ChunkTracker
from maskfuse.graph.labels import BATCH
from maskfuse.graph.patch import Patch
from maskfuse.graph.sorting import before_casts, is_inverse, sorts_a_vector
from maskfuse.graph.tracking import AxisLabels, Obstacle
from maskfuse.graph.view import Node


def skips_sorting(tracker: ChunkTracker, patch: Patch, node: Node) -> bool:
    """If the node sorts the rows or puts them back, makes its first output a copy of its first input.

    Returns whether it did. The tracker remembers which tensors the source has in sorted order.
    """
    if node.op != "TopK" and node.op != "Gather":
        return False
    data = node.input(0)
    result = node.outputs[0]
    layout = tracker.labelled(data)
    if not layout or not _works_along_batch(node, layout):
        return False
    is_skipped = _notes_sort(tracker, node) if node.op == "TopK" else _notes_reordering(tracker, node)
    if is_skipped:
        patch.define(result, data)
        tracker.record(result, layout)
        tracker.mark_results([data], [result])
    return is_skipped


def _works_along_batch(node: Node, layout: AxisLabels) -> bool:
    """Whether the node's `axis` is the one that holds the batch in its first input, which has this layout."""
    from_axis_on = layout.axes[node.attributes.get("axis", 0) :]
    return len(from_axis_on) > 0 and from_axis_on[0] == (BATCH,)


def _notes_sort(tracker: ChunkTracker, top_k: Node) -> bool:
    """Whether a TopK sorts a vector that is not sorted yet. If so, notes the order, which nothing else may use."""
    if top_k.input(0) in tracker.sorted_by or not sorts_a_vector(top_k):
        return False
    values, indices = top_k.outputs
    tracker.layouts[indices] = Obstacle("gives the order of the rows, sorted by length, which is used").at(top_k)
    tracker.sorted_by[values] = indices
    return True


def _notes_reordering(tracker: ChunkTracker, gather: Node) -> bool:
    """Whether a Gather puts sorted rows back, or puts rows into a known sorted order, which is then noted."""
    indices = before_casts(gather.input(1))
    current_order = tracker.sorted_by.get(gather.input(0))
    if current_order:
        return is_inverse(indices, current_order)
    if indices not in tracker.sorted_by.values():
        return False
    tracker.sorted_by[gather.outputs[0]] = indices
    return True
