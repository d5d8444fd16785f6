"""Operators that only move elements, written anew where the exporter baked the steps or the batch into them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from maskfuse.adapt.axes import BATCH, STEPS, Factor, Free, Obstacle, regrouped, require_fixed
from maskfuse.adapt.tracker import Axes, Rule, Tracker, broadcast
from maskfuse.graph.builder import END, Operand
from maskfuse.graph.dims import Dim
from maskfuse.graph.fold import python_slice, slice_ranges
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.protos import copy_without
from maskfuse.graph.shapes import ENDLESS, takes_all
from maskfuse.graph.view import Node

REPEATS = ("Expand", "Tile", "ConstantOfShape")


def _pad(tracker: Tracker, node: Node) -> Axes:
    pads = node.integers("pads", 1) or []
    padded = node.integers("axes", 3) or range(len(pads) // 2)
    return tracker.keep_along(node, [axis for i, axis in enumerate(padded) if pads[i] or pads[len(padded) + i]])


def _transpose(tracker: Tracker, node: Node) -> Axes:
    axes = tracker.keep_along(node, [])
    return [axes[position] for position in node.attributes.get("perm", range(len(axes))[::-1])]


def _concat(tracker: Tracker, node: Node) -> Axes:
    axes = broadcast([tracker.axes(tensor) for tensor in node.reads])
    require_fixed([axes[node.attributes["axis"]]])
    tracker.keep(node, [tracker.fitted(tensor, axes, expand=True) for tensor in node.reads])
    return axes


def _is_last_step(tracker: Tracker, position: Dim | None) -> bool:
    return position is not None and (position == -1 or _is_all_steps(tracker, position + 1))


def _is_all_steps(tracker: Tracker, count: Dim) -> bool:
    return count == tracker.sizes[STEPS] or tracker.axis_of(count) == (STEPS,)


def _gather(tracker: Tracker, node: Node) -> Axes:
    data, index = node.reads
    axes = tracker.axes(data)
    position = node.attributes.get("axis", 0) % len(axes)
    if axes[position] == (STEPS,) and _is_last_step(tracker, index.integer):
        last = np.full((1,) * (index.rank or 0), -1, np.int64)
        tracker.draft.define(node.outputs[0], tracker.draft.builder.op("Gather", data.name, last, axis=position))
        return [*axes[:position], *[()] * last.ndim, *axes[position + 1 :]]
    require_fixed([axes[position]])
    tracker.keep(node)
    return [*axes[:position], *tracker.axes(index), *axes[position + 1 :]]


def _slice(tracker: Tracker, node: Node) -> Axes:
    data, ranges = node.input(0), slice_ranges(node)
    axes, result, builder = tracker.axes(data), data.name, tracker.draft.builder
    if not any(axes[position] for position in ranges):
        return tracker.keep_along(node, [])
    for position, (start, end, step) in ranges.items():
        size = (data.shape or ())[position]
        to_end = end == size or (isinstance(end, int) and end >= (size if isinstance(size, int) else ENDLESS))
        if step == 1 and takes_all(size, start, end, step):
            continue
        if axes[position] == (STEPS,) and step == 1 and _is_last_step(tracker, start) and to_end:
            result, axes[position] = builder.slice(result, [-1], [END], [position]), ()
            continue
        require_fixed([axes[position]])
        if not (isinstance(size, int) and all(isinstance(bound, int) for bound in (start, end, step))):
            raise Obstacle("has sizes that cannot be followed")
        result = builder.op("Gather", result, np.arange(size)[python_slice(size, start, end, step)], axis=position)
    tracker.draft.define(node.outputs[0], result)
    return axes


def _unsqueeze(tracker: Tracker, node: Node) -> Axes:
    axes, added = tracker.keep_along(node, []), node.integers("axes", 1) or []
    for position in sorted(position % (len(axes) + len(added)) for position in added):
        axes.insert(position, ())
    return axes


def _squeeze(tracker: Tracker, node: Node) -> Axes:
    axes = tracker.axes(node.input(0))
    dropped = [position % len(axes) for position in node.integers("axes", 1) or []]
    if [axes[position] for position in dropped] == [(STEPS,)]:  # the only step of a window is its last
        last = tracker.draft.builder.op("Gather", node.input(0).name, -1, axis=dropped[0])
        tracker.draft.define(node.outputs[0], last)
    elif not dropped or any(axes[position] for position in dropped):
        return _reshape(tracker, node)
    else:
        tracker.keep(node)
    return [axis for position, axis in enumerate(axes) if position not in dropped]


def _reshape(tracker: Tracker, node: Node) -> Axes:
    """The new shape is written from what each axis holds, so sizes that the exporter baked in are gone."""
    data, result, builder = node.input(0), node.outputs[0], tracker.draft.builder
    before = tracker.axes(data)
    if data.shape is None or result.shape is None:
        raise Obstacle("has sizes that cannot be followed")
    if (change := layout_change_of(result)) and change.swaps and data.rank == result.rank and all(before[:2]):
        tracker.draft.define(result, builder.swap(data.name, len(before)))
        return [before[1], before[0], *before[2:]]
    factors = [factor for axis, size in zip(before, data.shape, strict=True) for factor in axis or (size,)]
    target = [size if isinstance(size, int) else tracker.axis_of(size) or None for size in result.shape]
    # Beside a -1 the view trusts no size that may be 0. Chunks have steps and rows.
    asked = node.input(1).dims if node.op == "Reshape" else None
    for position, size in enumerate(asked or ()):
        target[position] = target[position] or tracker.axis_of(size) or None
    groups = regrouped(factors, target, tracker.sizes)
    if len(groups) > 1 and STEPS in groups[-1] and {*groups[-1]} - {STEPS, BATCH} and factors[-1] is not STEPS:
        raise Obstacle("flattens the steps into features")
    products = [position for position, group in enumerate(groups) if len(group) > 1 and not _is_number(group)]
    sizes = [
        [-1] if products == [position] else [_number(group)] if _is_number(group) else tracker.size(group)
        for position, group in enumerate(groups)
    ]
    tracker.draft.define(result, builder.op("Reshape", data.name, builder.concat(sizes, 0) if sizes else []))
    return [group if any(isinstance(factor, Free) for factor in group) else () for group in groups]


def _is_number(group: Sequence[Factor]) -> bool:
    return all(isinstance(factor, int) for factor in group)


def _number(group: Sequence[Factor]) -> int:
    return math.prod(factor for factor in group if isinstance(factor, int))


def _repeat(tracker: Tracker, node: Node) -> Axes:
    """Expand, Tile and ConstantOfShape, which may repeat something for every step or row."""
    result, builder = node.outputs[0], tracker.draft.builder
    data = None if node.op == "ConstantOfShape" else node.input(0)
    if result.shape is None or (data and data.shape is None):
        raise Obstacle("has sizes that cannot be followed")
    added = len(result.shape) - ((data.rank or 0) if data else 0)
    axes = [*[()] * added, *(tracker.axes(data) if data else [])]
    before = (1,) * added + ((data.shape or ()) if data else ())
    counts: list[Operand] = []
    for position, (old, new) in enumerate(zip(before, result.shape, strict=True)):
        if old == new or (node.op == "Expand" and old != 1):
            counts.append([1])
        elif axes[position]:
            require_fixed([axes[position]])
        elif isinstance(old, int) and isinstance(new, int):
            counts.append([new // old])
        elif old == 1 and tracker.axis_of(new):
            axes[position] = tracker.axis_of(new)
            counts.append(tracker.size(axes[position]))
        else:
            raise Obstacle("has sizes that cannot be followed")
    proto = copy_without(node.proto)
    proto.input[-1] = builder.concat(counts, 0) if counts else builder.name([])
    tracker.draft.keep(proto)
    return axes


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    **dict.fromkeys(REPEATS, _repeat),
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
