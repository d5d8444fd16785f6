"""Refuses a cut, a window, padding or a table whose constants may have been computed from a fixed number of steps.

With 12 steps, an exporter writes `y[:, 4:]` for `y[:, steps - 8:]` and for `y[:, steps // 3:]` as well.
"""

from __future__ import annotations

import math

import numpy as np

from maskfuse.adapt.padding.tracker import MayBeTheSteps, PaddingTracker, follows_from_data, steps_in
from maskfuse.graph.axes import window_pads
from maskfuse.graph.dims import Dim
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import Label
from maskfuse.graph.operators import EXTENDERS, INDEXED_PICKS, POOLINGS, POSITION_CARRIERS, SHAPE_READERS, operator_of
from maskfuse.graph.protos import Array
from maskfuse.graph.shapes import is_endless
from maskfuse.graph.tracking import is_even
from maskfuse.graph.view import Node, Tensor, before
from maskfuse.graph.walk import walk

# A cut or padding of up to so many steps is usual in a shift or a difference.
LARGEST_USUAL_SHIFT = 2
# A pooling window up to this size is as likely to be meant as it is, as to be one over all the steps.
LARGEST_USUAL_WINDOW = 4
# An adaptive pooling is taken to make at most so many parts.
_MOST_PARTS = 8


def require_plain_places(tracker: PaddingTracker, node: Node) -> None:
    """Raises if a node may take other places of a longer or a shorter sequence than its constants say."""
    has_places = node.op in INDEXED_PICKS or node.op in POOLINGS or node.op == "Pad"
    if not has_places or not tracker.labelled(node.input(0)):
        return
    for axis, label in tracker.steps_axes(node.input(0)).items():
        steps = node.input(0).dim(axis)
        if not isinstance(steps, int) or steps != tracker.fixed(label):
            continue
        if node.op == "Slice":
            _require_plain_cut(tracker, node, axis, label, steps)
        elif node.op == "Gather":
            _require_plain_list(node, axis, steps)
        elif node.op == "Pad":
            _require_no_rounding_up(node, axis, steps)
        elif axis >= 2:
            _require_plain_pooling(node, axis, steps)


def doubtful_cut(start: int, end: int, steps: int) -> MayBeTheSteps:
    shown_end = "" if is_endless(end) else end
    return MayBeTheSteps(f"takes the steps [{start}:{shown_end}] of {steps}")


def _require_plain_cut(tracker: PaddingTracker, node: Node, axis: int, label: Label, steps: int) -> None:
    """Raises if a Slice drops a doubtful number of steps, and the graph shows no reason for that number."""
    start, end, stride = slice_ranges(node).get(axis, (None, None, None))
    left = node.outputs[0].dim(axis)
    if not all(isinstance(number, int) for number in (start, end, stride)) or not isinstance(left, int) or stride < 1:
        return
    if (start, end, stride) == (0, 2, 1) and steps == 2:
        raise doubtful_cut(start, end, steps)
    takes_off_padding = steps - left <= label.lead + label.trail
    is_last_step = left == 1 and start == steps - 1
    if takes_off_padding or is_last_step:
        return
    # A start within the first stride only chooses among the steps of each group, as in `y[:, 3::4]`.
    dropped = [count for count in (start, -end) if count >= max(stride, 2)]
    kept = [-start] if start < -1 else []
    shares = _shares_of(steps) | _shares_of(steps - label.lead - label.trail)
    is_share = not shares.isdisjoint(dropped + kept) or steps - 1 in kept
    is_long = max(dropped, default=0) > LARGEST_USUAL_SHIFT and not _is_a_shift(node)
    if (is_share or is_long) and left not in _lengths_to_match(tracker, node):
        raise doubtful_cut(start, end, steps)


def _shares_of(steps: int) -> set[int]:
    """A half and a third of the steps, rounded either way."""
    return {rounded(steps / parts) for parts in (2, 3) for rounded in (math.floor, math.ceil)}


def _is_a_shift(cut: Node) -> bool:
    """Whether what a Slice drops is padded again, or another takes as much from another place, as a lag does."""
    source = cut.input(0)
    result = cut.outputs[0]
    if any(user.op in EXTENDERS and user.outputs[0].dims == source.dims for user in result.users):
        return True
    twins = [user for user in source.users if user.op == "Slice" and user.outputs[0].dims == result.dims]
    return any(slice_ranges(twin) != slice_ranges(cut) for twin in twins)


def _lengths_to_match(tracker: PaddingTracker, cut: Node) -> set[Dim]:
    """The lengths that a sequence may be cut to, to go with any window of the graph that does not follow the cut.

    A skip connection is cut to what a window leaves, and a transposed convolution to a multiple of its input.
    """
    later = set(walk([cut], lambda node: [user for tensor in node.outputs for user in tensor.users]))
    lengths: set[Dim] = set()
    for node in cut.scope.live_nodes():
        if node in later or operator_of(node.op).rule != "window":
            continue
        data = node.input(0)
        # A window that comes later in the graph has no labels yet, so any of its axes may be the steps.
        axes = tracker.steps_axes(data) if tracker.labelled(data) else range(len(data.dims))
        strides = node.attributes.get("strides")
        for axis in set(axes) - {0, 1}:
            old = data.dim(axis)
            new = node.outputs[0].dim(axis)
            stride = strides[axis - 2] if strides else 1
            if node.op == "ConvTranspose":
                lengths |= {new, old * stride}
            elif stride == 1 and new != old:
                lengths.add(new)
    return lengths


def _require_plain_list(node: Node, axis: int, steps: int) -> None:
    """Raises for a Gather of both of two steps, which may mean all the steps, the first two, or the first and last."""
    is_along_steps = node.attributes.get("axis", 0) % len(node.input(0).dims) == axis
    if is_along_steps and steps == 2 and node.input(1).is_constant and node.input(1).size == 2:
        raise MayBeTheSteps("takes a list of 2 steps")


def _require_plain_pooling(node: Node, axis: int, steps: int) -> None:
    """Raises for what an adaptive pooling is exported as: a few long parts, or a pooling that changes nothing."""
    windows = node.attributes["kernel_shape"]
    window = windows[axis - 2]
    parts = node.outputs[0].dim(axis)
    if not isinstance(parts, int) or parts == 1 or parts * window != steps:
        return
    makes_few_parts = window > max(parts, LARGEST_USUAL_WINDOW) and parts <= _MOST_PARTS
    changes_nothing = max(windows) == 1 and node.outputs[0].dims == node.input(0).dims
    if makes_few_parts or changes_nothing:
        raise MayBeTheSteps(f"has a window of {window}")


def _require_no_rounding_up(pad: Node, axis: int, steps: int) -> None:
    """Raises if a Pad adds just what makes the steps a multiple of the next window's stride, as `-steps % 4` does."""
    padded = pad.outputs[0].dim(axis)
    if not isinstance(padded, int):
        return

    def passed_to(node: Node) -> list[Node]:
        return node.outputs[0].users if node is pad or node.op in POSITION_CARRIERS else []

    for node in walk([pad], passed_to):
        stride = max(node.attributes.get("strides", [1]))
        if 0 < padded - steps < stride and padded % stride == 0:
            raise MayBeTheSteps(f"fills the steps up to a multiple of {stride}")


def require_no_filling(tracker: PaddingTracker, node: Node, label: Label, added: int) -> None:
    """Raises if a Pad or a Concat may fill the steps up to a fixed length, or add as many as there are."""
    steps = tracker.fixed(label)
    if steps is None or _is_usual_padding(node, label, steps, added):
        return
    is_filling = node.op != "Concat" or any(_is_filler(tensor) for tensor in node.reads)
    if (is_filling or added == steps) and not _is_taken_off_again(node.outputs[0], added):
        raise MayBeTheSteps(f"changes the length of the steps by {added}")


def _is_usual_padding(node: Node, label: Label, steps: int, added: int) -> bool:
    """Whether the node puts back what a shift has cut off, or adds one step that does not make the steps even."""
    makes_up_for_a_loss = label.lead + label.trail + added == 0
    if abs(added) == 1:
        return makes_up_for_a_loss or steps % 2 == 0
    return makes_up_for_a_loss and any(tensor.op == "Slice" and tensor.varies for tensor in node.reads)


def _is_filler(tensor: Tensor) -> bool:
    return tensor.uniform is not None and not follows_from_data(tensor)


def _is_taken_off_again(padded: Tensor, added: int) -> bool:
    """Whether only windows that use up the added steps read the tensor, or Slices, as in a shift."""
    users = [user for user in padded.users if user.op not in SHAPE_READERS]
    return bool(users) and all(_takes_off(user, added) for user in users)


def _takes_off(node: Node, added: int) -> bool:
    """Whether the node takes the added steps off, alone or together with the windows after it."""
    result = node.outputs[0]
    rule = operator_of(node.op).rule
    if rule == "window":
        reaches, _ = window_pads(node)
        if 0 < added <= max(reaches):
            return True
        losses = [old - new for old, new in zip(node.input(0).dims[2:], result.dims[2:], strict=False)]
        # A window that pads its own input would use up nothing, and one with a stride would lose more.
        return losses == reaches and _is_taken_off_again(result, added - max(reaches))
    keeps_the_sizes = node.op != "Slice" and result.dims == node.input(0).dims
    if node.op in POSITION_CARRIERS or keeps_the_sizes:
        return _is_taken_off_again(result, added)
    return node.op == "Slice"


def require_tables_of_positions(tracker: PaddingTracker, node: Node) -> None:
    """Raises if a node reads a constant with a value for each step, which fewer steps may not read the beginning of."""
    layout = tracker.labelled(node.outputs[0])
    if layout is None or operator_of(node.op).rule not in ("elementwise", "concat"):
        return
    for position, operand in enumerate(node.reads):
        table = before(operand, lambda maker: maker.op == "Expand")
        if not table.is_constant or table.size == 1:
            continue
        meetings = tracker.without_labels(node, tracker.links(node), layout.axes)
        axes = [index for at, index, axis in meetings if at == position and steps_in(axis)]
        long_axes = [index - len(operand.dims) for index in axes if not is_even(operand, index)]
        # A table with two such axes is for pairs of steps, as a causal mask is.
        if len(long_axes) == 1 and table.value is not None and _may_span_the_steps(table.value, long_axes[0]):
            raise MayBeTheSteps(f"reads {operand.name!r}, a ramp or a window of {operand.dim(long_axes[0])} weights")


def _may_span_the_steps(table: Array, axis: int) -> bool:
    """Whether a table looks made for its length, as `linspace(0, 1, steps)` and a Hann window are.

    Learned positions and sinusoids go up and down, and are not symmetric.
    """
    columns = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1).astype(np.float64)
    with np.errstate(all="ignore"):
        if len(columns) <= 2 or _are_step_numbers(columns) or _are_step_numbers(1 / columns):
            return False
        never_falls = (columns[1:] >= columns[:-1]).all(axis=0)
        never_rises = (columns[1:] <= columns[:-1]).all(axis=0)
        # A periodic window is symmetric without its first value.
        is_window = any(np.allclose(part, part[::-1], rtol=1e-3, atol=1e-6) for part in (columns, columns[1:]))
        adds_up_to_one = np.allclose(columns.sum(axis=0), 1, rtol=1e-3)
    return bool((never_falls | never_rises).all() or is_window or adds_up_to_one)


def _are_step_numbers(columns: Array) -> bool:
    """Whether each column counts up in ones from 0, 1 or 2."""
    first = np.round(columns[0])
    counts = first + np.arange(len(columns))[:, None]
    return bool(np.isin(first, (0, 1, 2)).all() and np.allclose(columns, counts, rtol=1e-3))
