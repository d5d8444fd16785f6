"""Respells the two forms of `unfold` that PyTorch's older exporter writes, as nodes that a stream can follow.

stack(x[0:4], x[2:6], x[4:8])          becomes        Gather(x, [[0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6, 7]])
Gather(x, Range(0, n - 2) + [[0], [1], [2]])          stack(x[0:-2], x[1:-1], x[2:])
"""

from __future__ import annotations

import contextlib

import numpy as np

from maskfuse.graph.axes import links_of
from maskfuse.graph.builder import END
from maskfuse.graph.dims import Dim
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.match.sequences import Place

# Each position of a window becomes a Slice, and along time a state.
_MOST_SLICES = 32


def with_plain_unfolds(model: Model) -> Model:
    """The model with each `unfold` of the two forms above respelled. All other nodes stay as they are."""
    patch = Patch(model.scope)
    for node in model.scope.live_nodes():
        with contextlib.suppress(NotKnown):
            if node.op == "Concat":
                _gather_windows(patch, node)
            elif node.op == "Gather":
                _slice_positions(patch, node)
    return patch.applied_to(model)


def _gather_windows(patch: Patch, stack: Node) -> None:
    """Replaces a stack of evenly spaced windows of one tensor by a Gather. Fewer than three prove no spacing."""
    result = stack.outputs[0]
    if len(stack.reads) < 3 or not result.rank:
        return
    stacked_axis = stack.attributes["axis"] % result.rank
    windows = [_window_in(part, stacked_axis) for part in stack.reads]
    kinds = {(place, order) for place, order, _ in windows}
    starts = np.array([start for _, _, start in windows])
    spacings = np.unique(np.diff(starts))
    if len(kinds) != 1 or len(spacings) != 1 or spacings[0] < 1:
        return
    [((data, axis), order)] = kinds
    # Where each axis of the result is among those that the Gather gives.
    after_gather = [old if old < axis else old + 1 for old in order]
    after_gather.insert(stacked_axis, axis)
    width = result.dim(after_gather.index(axis + 1))
    # A few long windows are shifted copies of a sequence, which a stream follows as they are.
    if not isinstance(width, int) or width < 2 or (spacings[0] == 1 and width > len(starts)):
        return
    gathered = patch.builder.op("Gather", data, starts[:, None] + np.arange(width), axis=axis)
    patch.define(result, patch.builder.op("Transpose", gathered, perm=after_gather))


def _window_in(part: Tensor, stacked_axis: int) -> tuple[Place, tuple[int, ...], int]:
    """For `Unsqueeze(Transpose(Slice(x)))`: the axis of x that is cut, the order of the axes, and the start."""
    node = part.origin.node
    added = node.integers("axes", 1) if node and node.op == "Unsqueeze" else None
    if not node or not added or [axis % len(part.dims) for axis in added] != [stacked_axis]:
        raise NotKnown("it is not stacked")
    window = node.input(0).origin
    order = tuple(range(len(window.dims)))
    if window.node and window.op == "Transpose":
        order = tuple(window.node.attributes.get("perm", reversed(order)))
        window = window.node.input(0).origin
    if not window.node or window.op != "Slice":
        raise NotKnown("it is no window")
    data = window.node.input(0).origin
    cuts = [link for link in links_of(window.node)[0] if link is None or not link.is_kept]
    if len(cuts) != 1 or cuts[0] is None or cuts[0].mirrored or not isinstance(data.dim(cuts[0].axis), int):
        raise NotKnown("it is not cut along one fixed axis")
    return Place(data, cuts[0].axis), order, -cuts[0].front


def _slice_positions(patch: Patch, gather: Node) -> None:
    """Replaces a Gather of all the windows that fit, by indices that a Range computes, by a stack of Slices."""
    data = gather.input(0)
    indices = gather.input(1).origin
    if indices.is_constant or not indices.node or indices.op != "Add" or indices.rank != 2:
        return
    row, column = (tensor.origin for tensor in indices.node.reads)
    offsets = column.value
    if offsets is None or offsets.shape != (offsets.size, 1) or not 0 < offsets.size <= _MOST_SLICES:
        return
    first, limit, stride = (tensor.integer for tensor in _range_in(row).reads)
    axis = gather.attributes.get("axis", 0) % len(data.dims)
    reach = int(offsets.max())
    if first != 0 or not isinstance(stride, int) or stride < 1 or offsets.min() < 0:
        return
    if limit != _size_before_padding(data, axis) - reach:
        return
    builder = patch.builder
    positions = [int(offset) for offset in offsets.flat]
    cuts = [builder.slice(data, [start], [start - reach or END], [axis], [stride]) for start in positions]
    patch.define(gather.outputs[0], builder.concat([builder.unsqueeze(cut, axis) for cut in cuts], axis))


def _range_in(row: Tensor) -> Node:
    """The Range whose result was made a matrix of one row. Raises NotKnown for any other tensor."""
    if not row.node or row.op != "Unsqueeze" or row.node.integers("axes", 1) != [0]:
        raise NotKnown("it is no row")
    numbers = row.node.input(0).origin
    if not numbers.node or numbers.op != "Range":
        raise NotKnown("it is no Range")
    return numbers.node


def _size_before_padding(tensor: Tensor, axis: int) -> Dim:
    """The size of an axis, in terms of the tensor that was padded to make this one."""
    node = tensor.node
    link = links_of(node)[0][axis] if node and node.op == "Pad" else None
    if node is None or link is None:
        return tensor.dim(axis)
    return node.input(0).dim(axis) + link.front + link.end
