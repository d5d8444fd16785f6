"""Whether a tensor holds its values as a step needs them: one row for each sequence, features along the last axis.

Axes of size 1 may come and go, so at a batch of 1 a vector is a row as well.
"""

from __future__ import annotations

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, size_symbols, without_ones
from maskfuse.graph.fold import slice_ranges, split_start
from maskfuse.graph.shapes import takes_all
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.refusal import Refusal, mention


def row_width(tensor: Tensor) -> Dim | None:
    """The last axis' size, unless more than one other axis is longer than 1."""
    if tensor.shape is None:
        return None
    *rows, width = [1 if _is_one_step(size) else size for size in tensor.shape] or [1]
    return width if len(without_ones(rows)) <= 1 else None


def _is_one_step(size: Dim) -> bool:
    """The axis that `x[:, t:t + 1]` leaves has no proved size, since it would be empty past the end."""
    symbols = size_symbols(size)
    cuts = [layout.step_slice_of(s.tensor) if s.tensor and s.tensor.op == "Slice" else None for s in symbols]
    return bool(symbols) and all(cut and cut.axis == s.axis for cut, s in zip(cuts, symbols, strict=True))


def not_rows(tensor: Tensor) -> Refusal:
    if tensor.is_constant:
        return Refusal("weights", f"{mention(tensor)} differs from one row of the batch to the next")
    return Refusal("shape", f"{mention(tensor)} is not laid out as one row of features per sequence")


def chosen_columns(node: Node, tensor: Tensor) -> slice:
    """What an output of a Split or Slice takes of each row."""
    shape = node.input(0).shape or ()
    last = len(shape) - 1
    if shape and node.op == "Split" and tensor.shape:
        axis, start = split_start(node, node.outputs.index(tensor))
        if axis == last and isinstance(width := tensor.shape[last], int):
            return slice(start, start + width)
    elif shape:
        ranges = slice_ranges(node)
        columns = ranges.pop(last, (None, None, 1))
        all_rows = all(bounds[2] == 1 and takes_all(shape[axis], *bounds) for axis, bounds in ranges.items())
        if all_rows and columns[2] == 1 and all(bound is None or isinstance(bound, int) for bound in columns):
            return slice(*columns)
    raise not_rows(tensor)
