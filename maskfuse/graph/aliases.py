"""Finds the nodes whose results are tensors that the graph already has, under another name."""

from __future__ import annotations

from maskfuse.graph.fills import known_fill
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.layout import column_cut_of, joined_parts
from maskfuse.graph.operators import CASTS, IDENTITIES_IF_SAME_SHAPE, IDENTITIES_OF_ONE_INPUT, SLICES
from maskfuse.graph.shapes import takes_all
from maskfuse.graph.view import Node, Tensor


def equal_tensors(node: Node) -> list[Tensor]:
    """The earlier tensors that the node's outputs are equal to, from the first output on. Empty if there are none."""
    if _changes_nothing(node):
        return [node.input(0)]
    if node.op == "Mul":
        factor = _factor_beside_ones(node)
        return [factor] if factor else []
    if node.op in SLICES:
        return _parts_cut_out(node)
    return []


def _changes_nothing(node: Node) -> bool:
    """Whether the node's first output is the same as its first input."""
    source = node.optional(0)
    if source is None:
        return False
    if node.op == "Dropout":
        training_mode = node.optional(2)
        return training_mode is None
    if len(node.outputs) != 1:
        return False
    result = node.outputs[0]
    if node.op == "Identity":
        return True
    if node.op in IDENTITIES_OF_ONE_INPUT:
        return len(node.inputs) == 1
    if node.op in CASTS:
        return source.dtype != 0 and source.dtype == result.dtype
    return source.shape is not None and source.shape == result.shape and _keeps_order(node)


def _keeps_order(node: Node) -> bool:
    """For a node whose result has the shape of its first input: whether every element stays in its place."""
    shape = node.input(0).dims
    if node.op == "Transpose":
        return node.attributes.get("perm") == list(range(len(shape)))
    if node.op == "Slice":
        ranges = slice_ranges(node).items()
        return all(step == 1 and takes_all(shape[axis], start, end, step) for axis, (start, end, step) in ranges)
    return node.op in IDENTITIES_IF_SAME_SHAPE


def _factor_beside_ones(mul: Node) -> Tensor | None:
    """The tensor x, if the node computes `x * ones` in the shape of x. Keras 2 does so for dropout at inference."""
    shape = mul.outputs[0].shape
    if shape is None:
        return None
    for ones, factor in (mul.reads, mul.reads[::-1]):
        # A dropout mask is a matrix, so a constant matrix is worth reading whatever its size.
        is_stored_matrix = ones.rank == 2 and ones.is_constant
        fill = ones.uniform if is_stored_matrix else known_fill(ones)
        if fill == 1 and factor.shape == shape:
            return factor
    return None


def _parts_cut_out(node: Node) -> list[Tensor]:
    """For a node that takes apart what a Concat has joined: the joined tensor that each output is. Otherwise empty.

    TensorFlow 1 joins a cell's states side by side, and the next step takes them apart again.
    """
    parts = []
    for output in node.outputs:
        whole, start = _before_column_cuts(output)
        if whole.op != "Concat" or whole.rank != 2 or whole.is_constant:
            return []
        part = _part_at(whole, start, output)
        if part is None:
            return []
        parts.append(part)
    return parts


def _before_column_cuts(tensor: Tensor) -> tuple[Tensor, int]:
    """The matrix that the tensor was cut from, by any number of cuts, and the column at which the tensor begins."""
    start = 0
    while cut := column_cut_of(tensor):
        tensor, offset = cut
        start += offset
    return tensor, start


def _part_at(whole: Tensor, start: int, like: Tensor) -> Tensor | None:
    """The part of nested Concats that begins at the column `start`, and is as wide as `like`."""
    while True:
        is_as_wide = whole.dims and like.dims and whole.dims[1:] == like.dims[1:]
        if start == 0 and is_as_wide:
            return whole
        found = _part_with_column(whole, start)
        if found is None:
            return None
        whole, start = found


def _part_with_column(whole: Tensor, column: int) -> tuple[Tensor, int] | None:
    """The part of a Concat that holds a column, and which of the part's own columns that is."""
    for part in joined_parts(whole):
        width = part.shape[-1] if part.shape else None
        if part is whole or not isinstance(width, int):
            return None
        if column < width:
            return part.origin, column
        column -= width
    return None
