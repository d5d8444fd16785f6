"""Recognises the numbers 0, 1, 2 and so on, whether a constant holds them or a Range makes them."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.dims import Dim
from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Tensor


def counts_from_zero(numbers: Tensor) -> bool:
    """Whether the tensor's elements, read in order, are 0, 1, 2 and so on. The tensor may have any shape."""
    if numbers.value is not None:
        return is_count(numbers.value)
    return numbers.node is not None and is_range_from_zero(numbers.node)


def count_of(numbers: Tensor) -> Dim | None:
    """The number n, if the tensor's elements are 0, 1, ..., n - 1. None if they are not, or if n is not known."""
    if numbers.value is not None:
        return numbers.value.size if is_count(numbers.value) else None
    if numbers.node and is_range_from_zero(numbers.node):
        return numbers.node.input(1).integer
    return None


def is_count(values: Array) -> bool:
    """Whether the array's elements, read in order, are 0, 1, 2 and so on."""
    return np.array_equal(values.reshape(-1), np.arange(values.size))


def is_range_from_zero(node: Node) -> bool:
    """Whether the node is a Range that starts at 0 and goes up in steps of 1."""
    return node.op == "Range" and node.input(0).integer == 0 and node.input(2).integer == 1
