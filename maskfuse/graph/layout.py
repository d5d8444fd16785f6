"""Nodes that only cut, swap or reverse the first two axes of a tensor, or add and drop axes of size 1."""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.dims import Dim, Linear, terms_of, without_ones
from maskfuse.graph.fold import MOVES, RESHAPES, slice_ranges, split_start
from maskfuse.graph.shapes import ENDLESS, takes_all
from maskfuse.graph.view import Scope, Tensor


class StepSlice(NamedTuple):
    sequence: Tensor
    axis: int
    position: Dim


class LayoutChange(NamedTuple):
    """One node that rearranges time and batch, or leaves them alone."""

    source: Tensor
    swaps: bool = False
    flips: int | None = None


def step_slice_of(tensor: Tensor) -> StepSlice | None:
    """The position along one of the first two axes that the tensor is cut from."""
    node = tensor.node
    if node is None or node.op not in ("Gather", "Slice", "Split", "SequenceAt"):
        return None
    source = node.input(0).origin
    if node.op == "SequenceAt" and source.parts and (position := node.input(1).integer) is not None:
        source, axis = source.parts
    elif source.shape is None or source.rank not in (2, 3) or tensor.shape is None:
        return None
    elif node.op == "Gather":
        axis, position = range(len(source.shape))[node.attributes.get("axis", 0)], node.input(1).integer
    elif node.op == "Split":
        axis = range(len(source.shape))[node.attributes.get("axis", 0)]
        position = split_start(node, node.outputs.index(tensor))[1] if tensor.shape[axis] == 1 else None
    else:
        axis, position = _sliced_position(tensor, source.shape)
    if position is None or axis > 1 or source.shape is None:
        return None
    # A negative position counts from the end, and so does -1 - i.
    factors = [factor for _, factor in terms_of(position)]
    from_end = (position.constant if isinstance(position, Linear) else position) < 0 and max(factors, default=-1) < 0
    return StepSlice(source, axis, position + source.shape[axis] if from_end else position)


def _sliced_position(tensor: Tensor, shape: tuple[Dim, ...]) -> tuple[int, Dim | None]:
    try:
        ranges = slice_ranges(tensor.node) if tensor.node else {}
    except ValueError:
        return 0, None
    cuts = [(axis, *r) for axis, r in ranges.items() if r[2] != 1 or not takes_all(shape[axis], *r)]
    if len(cuts) != 1 or cuts[0][3] != 1:
        return 0, None
    axis, start, end, _ = cuts[0]
    if isinstance(size := shape[axis], int) and isinstance(start, int) and isinstance(end, int):
        taken = range(size)[start:end]
        return axis, taken[0] if len(taken) == 1 else None
    last = start == -1 and (end == size or (isinstance(end, int) and end >= ENDLESS))
    return axis, start if last or (end - start == 1 and end != 0) else None


def layout_change_of(tensor: Tensor) -> LayoutChange | None:
    """For tensors of rank 2 or 3. A trailing axis of size 1 may come or go."""
    node, shape = tensor.node, tensor.shape
    if tensor.alias:
        return LayoutChange(tensor.alias)
    source = node and node.optional(0)
    if not node or not source or not shape or not source.shape or not {len(shape), len(source.shape)} <= {2, 3}:
        return None
    if node.op == "Transpose" and node.attributes.get("perm", [*range(len(shape))][::-1]) == [1, 0, 2][: len(shape)]:
        return LayoutChange(source, swaps=True)
    if node.op == "ReverseSequence":
        axis = node.attributes.get("time_axis", 0)
        return LayoutChange(source, flips=axis) if node.input(1).uniform == shape[axis] else None
    if node.op == "Slice" and shape == source.shape:
        try:
            flipped = [axis for axis, bounds in slice_ranges(node).items() if bounds[2] != 1]
        except ValueError:
            return None
        return LayoutChange(source, flips=flipped[0]) if flipped in ([0], [1]) else None
    if node.op in RESHAPES and without_ones(shape[2:]) == without_ones(source.shape[2:]):
        if shape[:2] == source.shape[:2]:
            return LayoutChange(source)
        if shape[:2] == source.shape[1::-1] and 1 in shape[:2]:  # optimisers write such a Transpose as a Reshape
            return LayoutChange(source, swaps=True)
    return None


def joined_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that lie side by side in this one, as `[x, h]` does before a single product."""
    node = tensor.node
    if node and node.op == "Concat" and tensor.rank == 2 and node.attributes.get("axis") in (1, -1):
        return node.reads
    return [tensor]


def innermost_parts(tensor: Tensor) -> list[Tensor]:
    """As `joined_parts`, through Concats of Concats."""
    parts = joined_parts(tensor.origin)
    return parts if parts == [tensor.origin] else [inner for part in parts for inner in innermost_parts(part)]


def returned_matrices(scope: Scope) -> list[Tensor]:
    """A graph's outputs before they were reshaped or laid side by side, as streamed states are."""
    return [before_reshapes(part) for output in scope.outputs for part in innermost_parts(before_reshapes(output))]


def column_cut_of(tensor: Tensor) -> tuple[Tensor, int] | None:
    """For adjacent columns of a matrix, with all their rows: the matrix, and the first of them."""
    node = tensor.node
    if not node or node.op not in ("Split", "Slice") or not (shape := node.input(0).shape) or len(shape) != 2:
        return None
    if not tensor.shape or tensor.shape[0] != shape[0] or not isinstance(shape[1], int):
        return None
    try:
        if node.op == "Split":
            axis, start = split_start(node, node.outputs.index(tensor))
            return (node.input(0).origin, start) if axis == 1 else None
        ranges = slice_ranges(node)
    except ValueError:
        return None
    start = ranges.get(1, (0,))[0]
    if not isinstance(start, int) or any(step != 1 for *_, step in ranges.values()):
        return None
    return node.input(0).origin, range(shape[1])[start:].start


def before_reshapes(tensor: Tensor) -> Tensor:
    """The tensor before axes of size 1 were added or dropped."""
    tensor = tensor.origin
    while tensor.node and only_moves_unit_axes(tensor):
        tensor = tensor.node.input(0).origin
    return tensor


def matrix_behind(step: Tensor, axis: int) -> Tensor | None:
    """For one step of a sequence, with its time axis of size 1: the [batch, units] tensor that it was made from."""
    shape, tensor = step.shape or (), step.origin
    if len(shape) != 3 or shape[axis] != 1:
        return None
    while tensor.shape != shape[:axis] + shape[axis + 1 :]:
        if not tensor.node or not only_moves_unit_axes(tensor):
            return None
        tensor = tensor.node.input(0).origin
    return tensor


def is_fed(tensor: Tensor) -> bool:
    """Whether it is an input of the model, or a part of one."""
    tensor = tensor.origin
    while tensor.node and tensor.op in MOVES:
        tensor = tensor.node.input(0).origin
    return tensor.node is None and tensor.varies and tensor.scope.parent is None


def takes_only_entry(tensor: Tensor) -> bool:
    """Whether it is `x[0]` along an axis of size 1, as a native op's state is unwrapped."""
    node = tensor.node
    if not node or node.op != "Gather" or not (shape := node.input(0).shape):
        return False
    return shape[node.attributes.get("axis", 0)] == 1 and node.input(1).integer in (0, -1)


def only_moves_unit_axes(tensor: Tensor) -> bool:
    if tensor.node is None or (tensor.op not in RESHAPES and tensor.op != "Transpose"):
        return False
    before, after = tensor.node.input(0).shape, tensor.shape
    if tensor.op == "Transpose":
        order = tensor.node.attributes.get("perm", range(len(before or ()))[::-1])
        moved = [axis for axis in order if before and before[axis] != 1]
        return before is not None and after is not None and moved == sorted(moved)
    same = before is not None and after is not None and without_ones(before) == without_ones(after)
    return same or tensor.op == "Squeeze"
