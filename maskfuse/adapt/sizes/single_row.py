"""Puts back the Transpose that an optimiser has left out of a Reshape, because the batch was 1.

    Reshape([steps, 2, 1, 5] to [1, steps, 10])    becomes    Reshape(Transpose(batch first) to [batch, steps, 10])

An axis of size 1 can stand anywhere without changing the order of the elements, so this is the same for one row.
"""

from __future__ import annotations

from maskfuse.adapt.sizes.tracker import SizeTracker
from maskfuse.graph.dims import Linear
from maskfuse.graph.labels import BATCH, Axis, Factor, holds
from maskfuse.graph.tracking import AxisLabels
from maskfuse.graph.view import Node


def moves_the_row(tracker: SizeTracker, node: Node) -> bool:
    """For a reshape that has been followed: writes it again if it leaves a batch of 1 among other factors."""
    result = node.outputs[0]
    axes = tracker.layout(result).axes
    if not holds(axes, BATCH) or tracker.fixed(BATCH) != 1 or (BATCH,) in axes or len(axes) < 2:
        return False
    if any(isinstance(factor, Linear) for axis in tracker.speller.axes(result) for factor in axis):
        return False
    unit_axes = [index for index, axis in enumerate(axes) if not axis and result.dim(index) == 1]
    # A last axis of size 1 is a width. Without an axis for it, only a batch among the features is out of place.
    own_axis = next((index for index in unit_axes if index < len(axes) - 1), None)
    if own_axis is None and not holds(axes[-1:], BATCH):
        return False
    others = [_without_batch(axis) for axis in tracker.speller.axes(result)]
    data = _with_batch_first(tracker, node)
    if own_axis is None:
        others[0] = (BATCH, *others[0])
        value = _reshaped(tracker, data, others)
    else:
        del others[own_axis]
        value = _reshaped(tracker, data, [(BATCH,), *others])
        order = list(range(1, len(axes)))
        order.insert(own_axis, 0)
        others.insert(own_axis, (BATCH,))
        if own_axis != 0:
            value = tracker.patch.builder.op("Transpose", value, perm=order)
    tracker.patch.define(result, value)
    tracker.record(result, AxisLabels(tuple(others)))
    return True


def _without_batch(axis: Axis) -> Axis:
    return tuple(factor for factor in axis if factor != BATCH)


def _reshaped(tracker: SizeTracker, data: str, axes: list[Axis]) -> str:
    builder = tracker.patch.builder
    return builder.op("Reshape", data, builder.concat([tracker.speller.size(axis) for axis in axes], 0))


def _with_batch_first(tracker: SizeTracker, node: Node) -> str:
    """The node's data with an axis for each of its factors, and the batch moved to the front."""
    data = node.input(0)
    axes = tracker.speller.axes(data)
    factors: list[Factor] = [factor for axis in axes for factor in axis]
    value = data.name
    if len(factors) != len(axes):
        value = _reshaped(tracker, value, [(factor,) for factor in factors])
    batch_axis = factors.index(BATCH)
    if batch_axis == 0:
        return value
    order = [batch_axis, *(index for index in range(len(factors)) if index != batch_axis)]
    return tracker.patch.builder.op("Transpose", value, perm=order)
