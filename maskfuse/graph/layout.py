"""Nodes that only cut, swap or reverse the first two axes of a tensor, or add and drop axes of size 1."""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.axes import AxisLink, links_of
from maskfuse.graph.dims import Dim, Linear, is_at_least, terms_of, without_ones
from maskfuse.graph.fold import axis_among, slice_ranges, split_start
from maskfuse.graph.operators import MOVES, RESHAPES
from maskfuse.graph.shapes import ENDLESS, takes_all
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor, before


class StepSlice(NamedTuple):
    sequence: Tensor
    axis: int
    position: Dim


class LayoutChange(NamedTuple):
    """One node that rearranges time and batch, or leaves them alone."""

    source: Tensor
    swaps: bool = False
    flips: int | None = None


# By where the first two axes go: whether they swap, and which of them is flipped.
_LAYOUT_CHANGES: dict[tuple[AxisLink | None, AxisLink | None], tuple[bool, int | None]] = {
    (AxisLink(0), AxisLink(1)): (False, None),
    (AxisLink(1), AxisLink(0)): (True, None),
    (AxisLink(0, mirrored=True), AxisLink(1)): (False, 0),
    (AxisLink(0), AxisLink(1, mirrored=True)): (False, 1),
}


def step_slice_of(tensor: Tensor) -> StepSlice | None:
    """The position along one of the first two axes that the tensor is cut from."""
    try:
        cut = cut_of(tensor)
    except NotKnown:
        return None
    return cut if cut and cut.axis < 2 and (cut.sequence.rank in (2, 3) or tensor.op == "SequenceAt") else None


def cut_of(tensor: Tensor) -> StepSlice | None:
    """The same along any axis of any tensor. It raises if the node's bounds are not known."""
    node = tensor.node
    if node is None or node.op not in ("Gather", "Slice", "Split", "SequenceAt"):
        return None
    source = node.input(0).origin
    if node.op == "SequenceAt" and source.parts and (position := node.input(1).integer) is not None:
        source, axis = source.parts
    elif not source.shape or tensor.shape is None:
        return None
    elif node.op == "Gather":
        axis = axis_among(source.rank, node.attributes.get("axis", 0))
        position = node.input(1).integer
    elif node.op == "Split":
        axis = axis_among(source.rank, node.attributes.get("axis", 0))
        position = split_start(node, node.outputs.index(tensor))[1] if tensor.shape[axis] == 1 else None
    else:
        axis, position = _sliced_position(node, source.shape)
    if position is None or source.shape is None:
        return None
    # A negative position counts from the end, and so does -1 - i.
    factors = [factor for _, factor in terms_of(position)]
    from_end = (position.constant if isinstance(position, Linear) else position) < 0 and max(factors, default=-1) < 0
    return StepSlice(source, axis, position + source.shape[axis] if from_end else position)


def _sliced_position(node: Node, shape: tuple[Dim, ...]) -> tuple[int, Dim | None]:
    cuts = [(axis, *r) for axis, r in slice_ranges(node).items() if r[2] != 1 or not takes_all(shape[axis], *r)]
    if len(cuts) == 1 and is_at_least(cuts[0][2], ENDLESS) and is_at_least(cuts[0][3], ENDLESS):
        return cuts[0][:2]  # a stride longer than any axis takes the first position alone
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
    if node.op in ("Transpose", "ReverseSequence", "Slice", "Gather") and len(shape) == len(source.shape):
        try:
            first, second, *others = links_of(node)[0]
        except NotKnown:
            return None
        change = _LAYOUT_CHANGES.get((first, second))
        return LayoutChange(source, *change) if change and others in ([], [AxisLink(2)]) else None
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
    found = []
    pending = [tensor]
    while pending:
        whole = pending.pop().origin
        parts = joined_parts(whole)
        if parts == [whole]:
            found.append(whole)
        else:
            pending += reversed(parts)
    return found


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
    except NotKnown:
        return None
    start = ranges.get(1, (0,))[0]
    if not isinstance(start, int) or any(step != 1 for *_, step in ranges.values()):
        return None
    return node.input(0).origin, range(shape[1])[start:].start


def before_reshapes(tensor: Tensor) -> Tensor:
    """The tensor before axes of size 1 were added or dropped."""
    return before(tensor, lambda node: only_moves_unit_axes(node.outputs[0]))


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
    tensor = before(tensor, lambda node: node.op in MOVES)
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
    old = tensor.node.input(0).shape
    new = tensor.shape
    if tensor.op == "Transpose":
        order = tensor.node.attributes.get("perm", range(len(old or ()))[::-1])
        moved = [axis for axis in order if old and old[axis] != 1]
        return old is not None and new is not None and moved == sorted(moved)
    same = old is not None and new is not None and without_ones(old) == without_ones(new)
    return same or tensor.op == "Squeeze"
