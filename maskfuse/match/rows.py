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
    """The size of the last axis. None if the shape is not known, or if more than one other axis is longer than 1."""
    if tensor.shape is None:
        return None
    if tensor.rank == 0:
        return 1
    *rows, width = [1 if _is_one_step(size) else size for size in tensor.shape]
    return width if len(without_ones(rows)) <= 1 else None


def _is_one_step(size: Dim) -> bool:
    """Whether a size is that of the axis which `x[:, t:t + 1]` leaves. It is not proved to be 1, as t may be large."""
    symbols = size_symbols(size)
    for symbol in symbols:
        if symbol.tensor is None or symbol.tensor.op != "Slice":
            return False
        cut = layout.step_slice_of(symbol.tensor)
        if cut is None or cut.axis != symbol.axis:
            return False
    return bool(symbols)


def not_rows(tensor: Tensor) -> Refusal:
    """The refusal for a tensor of a step that is not one row of features for each sequence."""
    if tensor.is_constant:
        return Refusal("weights", f"{mention(tensor)} differs from one row of the batch to the next")
    return Refusal("shape", f"{mention(tensor)} is not laid out as one row of features per sequence")


def chosen_columns(node: Node, tensor: Tensor) -> slice:
    """The columns that an output of a Split or Slice takes. Raises unless it takes adjacent ones, of every row."""
    columns = None
    if node.input(0).shape:
        columns = _split_columns(node, tensor) if node.op == "Split" else _sliced_columns(node)
    if columns is None:
        raise not_rows(tensor)
    return columns


def _split_columns(node: Node, part: Tensor) -> slice | None:
    """The columns of one part of a Split, if that splits the last axis into fixed widths."""
    if not part.shape:
        return None
    last_axis = len(node.input(0).dims) - 1
    axis, start = split_start(node, node.outputs.index(part))
    width = part.dim(last_axis)
    if axis != last_axis or not isinstance(width, int):
        return None
    return slice(start, start + width)


def _sliced_columns(node: Node) -> slice | None:
    """The columns that a Slice takes, if they are a fixed run of the last axis, and every other axis stays whole."""
    shape = node.input(0).dims
    ranges = slice_ranges(node)
    start, end, stride = ranges.pop(len(shape) - 1, (None, None, 1))
    for axis, (row_start, row_end, row_stride) in ranges.items():
        if row_stride != 1 or not takes_all(shape[axis], row_start, row_end, row_stride):
            return None
    if stride != 1 or not all(bound is None or isinstance(bound, int) for bound in (start, end)):
        return None
    return slice(start, end, stride)
