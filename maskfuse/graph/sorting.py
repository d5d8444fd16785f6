"""Recognises the sorting of rows by length, which PyTorch puts around a packed sequence, and its undoing."""

from __future__ import annotations

from maskfuse.graph.counting import counts_from_zero
from maskfuse.graph.operators import ELEMENT_SCATTERS
from maskfuse.graph.view import Node, Tensor, before


def sorts_a_vector(top_k: Node) -> bool:
    """Whether a TopK node takes all the elements of a vector, and so only changes their order."""
    count = top_k.optional(1)
    return count is not None and top_k.input(0).shape == (count.integer,)


def is_inverse(index: Tensor, order: Tensor) -> bool:
    """Whether a Gather by `index` puts back the rows that a Gather by `order` has moved."""
    node = index.node
    if node is None:
        return False
    if node.op == "TopK":
        return index is node.outputs[1] and _sorts_upwards(node, order)
    return node.op in ELEMENT_SCATTERS and _scatters_positions(node, order)


def _sorts_upwards(top_k: Node, order: Tensor) -> bool:
    """Whether a TopK node sorts the whole of `order`, smallest first. Its indices are then `argsort(order)`."""
    if top_k.attributes.get("largest", 1) or not top_k.attributes.get("sorted", 1):
        return False
    return before_casts(top_k.input(0)) is order and sorts_a_vector(top_k)


def _scatters_positions(scatter: Node, order: Tensor) -> bool:
    """Whether a scatter node computes `result[order[i]] = i` for every element of its result."""
    if scatter.attributes.get("reduction", b"none") != b"none":
        return False
    blank, places, numbers = scatter.reads
    if before_casts(places) is not order or blank.shape != places.shape:
        return False
    return numbers.rank == 1 and counts_from_zero(numbers.origin)


def before_casts(index: Tensor) -> Tensor:
    """The tensor that `index` was cast from, through any number of Cast nodes."""
    return before(index, lambda node: node.op == "Cast")
