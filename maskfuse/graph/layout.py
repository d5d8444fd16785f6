"""Recognises nodes that only change how data is laid out: cuts, joins, swaps, reversals and axes of size 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from maskfuse.graph.axes import AxisLink, links_of
from maskfuse.graph.dims import Dim, Linear, Shape, is_at_least, terms_of, without_ones
from maskfuse.graph.fold import axis_among, slice_ranges, split_start
from maskfuse.graph.operators import MOVES, REORDERINGS, RESHAPES, SLICES
from maskfuse.graph.shapes import ENDLESS, takes_all
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor, before


class StepSlice(NamedTuple):
    """One position along an axis of a tensor, such as `sequence[:, position]`."""

    sequence: Tensor
    axis: int
    position: Dim


class LayoutChange(NamedTuple):
    """One node that rearranges time and batch, or leaves them alone."""

    source: Tensor
    # Whether the first two axes change places.
    swaps: bool = False
    # The axis that is reversed, if any.
    flips: int | None = None


# By where the first two axes go: whether they swap, and which of them is flipped.
_LAYOUT_CHANGES: dict[tuple[AxisLink | None, AxisLink | None], tuple[bool, int | None]] = {
    (AxisLink(0), AxisLink(1)): (False, None),
    (AxisLink(1), AxisLink(0)): (True, None),
    (AxisLink(0, mirrored=True), AxisLink(1)): (False, 0),
    (AxisLink(0), AxisLink(1, mirrored=True)): (False, 1),
}


def step_slice_of(tensor: Tensor) -> StepSlice | None:
    """Where the tensor is cut from, if it is one position along one of the first two axes of a sequence."""
    try:
        cut = cut_of(tensor)
    except NotKnown:
        return None
    if cut is None or cut.axis > 1:
        return None
    return cut if cut.sequence.rank in (2, 3) or tensor.op == "SequenceAt" else None


def cut_of(tensor: Tensor) -> StepSlice | None:
    """Where the tensor is cut from, if it is one position along any axis of another tensor.

    Raises NotKnown if the bounds of the cut are not known.
    """
    node = tensor.node
    if node is None or node.op not in _CUT_READERS:
        return None
    is_from_list = node.op == "SequenceAt"
    if not is_from_list and (not node.input(0).origin.shape or tensor.shape is None):
        return None
    cut = _CUT_READERS[node.op](node, tensor)
    if cut is None or not _counts_from_end(cut.position):
        return cut
    return cut._replace(position=cut.position + cut.sequence.dim(cut.axis))


def _counts_from_end(position: Dim) -> bool:
    """Whether a position is negative for certain, as -1 and `-1 - i` are."""
    constant = position.constant if isinstance(position, Linear) else position
    return constant < 0 and all(factor < 0 for _, factor in terms_of(position))


def _cut_by_sequence_at(node: Node, result: Tensor) -> StepSlice | None:
    """The cut that an item of a list of slices is."""
    parts = node.input(0).origin.parts
    if parts is None:
        return None
    whole, axis = parts
    position = node.input(1).integer
    return None if position is None else StepSlice(whole, axis, position)


def _cut_by_gather(node: Node, result: Tensor) -> StepSlice | None:
    source = node.input(0).origin
    axis = axis_among(source.rank, node.attributes.get("axis", 0))
    position = node.input(1).integer
    return None if position is None else StepSlice(source, axis, position)


def _cut_by_split(node: Node, result: Tensor) -> StepSlice | None:
    """The source, axis and position of one output of a Split, if it has size 1 along that axis. Otherwise None."""
    source = node.input(0).origin
    axis = axis_among(source.rank, node.attributes.get("axis", 0))
    if result.dim(axis) != 1:
        return None
    _, position = split_start(node, node.outputs.index(result))
    return StepSlice(source, axis, position)


def _cut_by_slice(node: Node, result: Tensor) -> StepSlice | None:
    """The cut of a Slice that takes one position of one axis, and all of every other axis."""
    source = node.input(0).origin
    cuts = []
    for axis, (start, end, step) in slice_ranges(node).items():
        if step != 1 or not takes_all(source.dim(axis), start, end, step):
            cuts.append((axis, start, end, step))
    if len(cuts) != 1:
        return None
    [(axis, start, end, step)] = cuts
    position = _only_position(source.dim(axis), start, end, step)
    return None if position is None else StepSlice(source, axis, position)


def _only_position(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim | None:
    """The position that a slice takes from an axis of this size, if it takes exactly one."""
    if is_at_least(end, ENDLESS) and is_at_least(step, ENDLESS):
        return start  # a stride longer than any axis takes the first position alone
    if step != 1:
        return None
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        taken = range(size)[start:end]
        return taken[0] if len(taken) == 1 else None
    if start == -1:
        goes_to_the_end = end == size or is_at_least(end, ENDLESS)
        return start if goes_to_the_end else None
    return start if end - start == 1 else None


_CUT_READERS: dict[str, Callable[[Node, Tensor], StepSlice | None]] = {
    "SequenceAt": _cut_by_sequence_at,
    "Gather": _cut_by_gather,
    "Split": _cut_by_split,
    "Slice": _cut_by_slice,
}


def layout_change_of(tensor: Tensor) -> LayoutChange | None:
    """How the tensor's node rearranges time and batch, if it does nothing else.

    The tensor and its source must have rank 2 or 3. A trailing axis of size 1 may come or go.
    """
    if tensor.alias:
        return LayoutChange(tensor.alias)
    node = tensor.node
    source = node.optional(0) if node else None
    if node is None or source is None or tensor.rank not in (2, 3) or source.rank not in (2, 3):
        return None
    if node.op in REORDERINGS and tensor.rank == source.rank:
        return _change_by_reordering(node, source)
    if node.op in RESHAPES:
        return _change_by_reshape(source, tensor.dims)
    return None


def _change_by_reordering(node: Node, source: Tensor) -> LayoutChange | None:
    """The change of a node that swaps the first two axes or reverses one of them, and keeps a third as it is."""
    try:
        first, second, *others = links_of(node)[0]
    except NotKnown:
        return None
    keeps_features = others in ([], [AxisLink(2)])
    if not keeps_features or (first, second) not in _LAYOUT_CHANGES:
        return None
    swaps, flips = _LAYOUT_CHANGES[first, second]
    return LayoutChange(source, swaps, flips)


def _change_by_reshape(source: Tensor, new: Shape) -> LayoutChange | None:
    """The change of a reshape that keeps the first two axes, or swaps them where one has size 1."""
    old = source.dims
    if without_ones(new[2:]) != without_ones(old[2:]):
        return None
    if new[:2] == old[:2]:
        return LayoutChange(source)
    if new[:2] == (old[1], old[0]) and 1 in new[:2]:  # optimisers write such a Transpose as a Reshape
        return LayoutChange(source, swaps=True)
    return None


def joined_parts(tensor: Tensor) -> list[Tensor]:
    """The matrices that a Concat lays side by side in this one, as in `[x, h]`. Otherwise the tensor alone."""
    node = tensor.node
    if node and node.op == "Concat" and tensor.rank == 2 and node.attributes.get("axis") in (1, -1):
        return node.reads
    return [tensor]


def innermost_parts(tensor: Tensor) -> list[Tensor]:
    """The matrices that lie side by side in this one, from left to right, through Concats of Concats."""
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
    matrices = []
    for output in scope.outputs:
        for part in innermost_parts(before_reshapes(output)):
            matrices.append(before_reshapes(part))
    return matrices


def column_cut_of(tensor: Tensor) -> tuple[Tensor, int] | None:
    """If the tensor is a run of whole columns that was cut from a matrix: that matrix, and the run's first column."""
    node = tensor.node
    if node is None or node.op not in SLICES or node.input(0).rank != 2:
        return None
    matrix = node.input(0)
    rows, columns = matrix.dims
    if tensor.dims[:1] != (rows,) or not isinstance(columns, int):
        return None
    try:
        start = _first_column(node, tensor, columns)
    except NotKnown:
        return None
    return None if start is None else (matrix.origin, start)


def _first_column(node: Node, result: Tensor, columns: int) -> int | None:
    """The column at which the result of a Split or a Slice of a matrix begins, if it takes adjacent columns."""
    if node.op == "Split":
        axis, start = split_start(node, node.outputs.index(result))
        return start if axis == 1 else None
    ranges = slice_ranges(node)
    if any(step != 1 for _, _, step in ranges.values()):
        return None
    if 1 not in ranges:
        return 0
    start, _, _ = ranges[1]
    if not isinstance(start, int):
        return None
    return range(columns)[start:].start  # the start counted from the front, and clamped


def before_reshapes(tensor: Tensor) -> Tensor:
    """The tensor before axes of size 1 were added or dropped."""
    return before(tensor, lambda node: only_moves_unit_axes(node.outputs[0]))


def matrix_behind(step: Tensor, axis: int) -> Tensor | None:
    """For one step of a sequence, with its time axis of size 1: the [batch, units] tensor that it was made from."""
    if step.rank != 3 or step.dim(axis) != 1:
        return None
    matrix_shape = step.dims[:axis] + step.dims[axis + 1 :]
    tensor = step.origin
    while tensor.shape != matrix_shape:
        if not tensor.node or not only_moves_unit_axes(tensor):
            return None
        tensor = tensor.node.input(0).origin
    return tensor


def is_fed(tensor: Tensor) -> bool:
    """Whether the tensor is a required input of the model, or is only cut or rearranged from one."""
    tensor = before(tensor, lambda node: node.op in MOVES)
    return tensor.node is None and tensor.varies and tensor.scope.parent is None


def takes_only_entry(tensor: Tensor) -> bool:
    """Whether the tensor is `x[0]` along an axis of size 1, as a native op's state is unwrapped."""
    node = tensor.node
    if node is None or node.op != "Gather" or not node.input(0).shape:
        return False
    size = node.input(0).dim(node.attributes.get("axis", 0))
    return size == 1 and node.input(1).integer in (0, -1)


def only_moves_unit_axes(tensor: Tensor) -> bool:
    """Whether the tensor's node only adds, drops or moves axes of size 1, so that the elements keep their order."""
    node = tensor.node
    if node is None or (node.op not in RESHAPES and node.op != "Transpose"):
        return False
    if node.op == "Squeeze":
        return True
    old = node.input(0).shape
    new = tensor.shape
    if old is None or new is None:
        return False
    if node.op == "Transpose":
        order = node.attributes.get("perm", reversed(range(len(old))))
        longer_axes = [axis for axis in order if old[axis] != 1]
        return longer_axes == sorted(longer_axes)
    return without_ones(old) == without_ones(new)
