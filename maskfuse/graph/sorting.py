"""Recognises the sorting of rows by length, which PyTorch puts around a packed sequence, and its undoing."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.view import Node, Tensor, before


def sorts_a_vector(top_k: Node) -> bool:
    count = top_k.optional(1)
    return count is not None and top_k.input(0).shape == (count.integer,)


def is_inverse(index: Tensor, order: Tensor) -> bool:
    """Whether a Gather by the index puts back what a Gather by the order has moved."""
    node = index.node
    if node is None:
        return False
    if node.op == "TopK":
        is_rising = not node.attributes.get("largest", 1) and node.attributes.get("sorted", 1)
        return is_rising and index is node.outputs[1] and before_casts(node.input(0)) is order and sorts_a_vector(node)
    if node.op not in ("Scatter", "ScatterElements") or node.attributes.get("reduction", b"none") != b"none":
        return False
    blank, places, numbers = node.reads
    return before_casts(places) is order and blank.shape == places.shape and counts_from_zero(numbers.origin)


def counts_from_zero(numbers: Tensor) -> bool:
    """Whether a vector is 0, 1, 2 and so on."""
    if numbers.node and numbers.op == "Range":
        return (numbers.node.input(0).integer, numbers.node.input(2).integer) == (0, 1)
    return numbers.value is not None and np.array_equal(numbers.value, np.arange(numbers.value.size))


def before_casts(index: Tensor) -> Tensor:
    return before(index, lambda node: node.op == "Cast")
