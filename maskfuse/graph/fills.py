"""Proves that all the elements of a result have one value, even where its shape is not known."""

from __future__ import annotations

import math

from maskfuse.graph.dims import Dim
from maskfuse.graph.fold import fill_of
from maskfuse.graph.operators import MOVES, MULTIPLICATIONS, ZERO_IF_ALL_ZERO
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.view import Node, Tensor


def known_fill(tensor: Tensor) -> Dim | float | None:
    """The one value of all the tensor's elements, like `Tensor.uniform`, but without reading a large constant."""
    return tensor.uniform if tensor.elements is not None else tensor.fill


def result_fill(node: Node) -> Dim | float | None:
    """The one value of all elements of the node's results, if the fills of its inputs prove it."""
    if node.op == "ConstantOfShape":
        value: float = fill_of(node)
        return value if math.isfinite(value) else None
    if node.op in MOVES or node.op == "ReverseSequence":
        return known_fill(node.input(0))
    if node.op == "Cast":
        return _fill_after_cast(node.input(0), node.outputs[0].dtype)
    return 0 if _gives_zeros(node) else None


def _fill_after_cast(source: Tensor, dtype: int) -> Dim | float | None:
    """The source's fill, if the new type is certain to hold it exactly."""
    fill = known_fill(source)
    if fill in (0, 1):
        return fill
    if isinstance(fill, int) and abs(fill) >= 2**31:
        return None
    return fill if dtype in INDEX_TYPES and source.dtype in INDEX_TYPES else None


def _gives_zeros(node: Node) -> bool:
    """Whether the node's result is all zeros because operands are."""
    if node.op in MULTIPLICATIONS:
        # Old exporters spell zeros_like as `x * 0`. That differs from zero only for a NaN, which Keras never has there.
        return any(known_fill(tensor) == 0 for tensor in node.reads)
    if node.op in ZERO_IF_ALL_ZERO:
        return all(known_fill(tensor) == 0 for tensor in node.reads)
    return node.op == "ReduceSum" and known_fill(node.input(0)) == 0
