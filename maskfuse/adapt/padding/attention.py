"""The rule for the Attention operator: the masked keys join its mask, and their keys and values become zeros."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.padding.masking import Masking
from maskfuse.adapt.padding.tracker import Crossing, Outcomes, ReadsPadding
from maskfuse.graph.labels import BATCH
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.tracking import Carried
from maskfuse.graph.view import Node

_QUERY, _KEY, _VALUE, _MASK = range(4)


def attend(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """Masks the padded keys of an Attention node. Returns where the steps of the queries go in its result."""
    masking.require_results_may_change()
    if node.attributes.get("is_causal"):
        masking.tracker.require_valid_steps_first()
    key_crossings = [crossing for crossing in crossings if crossing.link is None]
    if key_crossings:
        _hide_masked_keys(masking, node, key_crossings)
    outcomes = {}
    for crossing in crossings:
        if crossing.link:
            axis_contents = masking.tracker.layout(node.input(crossing.position)).axes[crossing.axis]
            outcomes[crossing] = Carried(crossing.link.axis, axis_contents)
    return outcomes


def _hide_masked_keys(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    """Zeroes the keys and values at masked steps, and extends the node's mask so that no query attends to them.

    Raises unless the keys and the values both have the same steps, on the axis that attention sums over.
    """
    label = crossings[0].label
    for crossing in crossings:
        axes = masking.tracker.layout(node.input(crossing.position)).axes
        keys_axis = len(axes) - 1 if crossing.position == _MASK else len(axes) - 2
        if crossing.axis != keys_axis or axes[keys_axis] != (label,):
            raise ReadsPadding()
        if crossing.position != _MASK and axes[0] not in ((), (BATCH,)):
            raise ReadsPadding()
    data_crossings = [crossing for crossing in crossings if crossing.position != _MASK]
    if [crossing.position for crossing in data_crossings] != [_KEY, _VALUE]:
        raise ReadsPadding()
    for crossing in data_crossings:
        masking.neutralise(node, crossing, 0)
    _extend_mask(masking, node, crossings)


def _extend_mask(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    """Gives an Attention node a mask that leaves out the padded keys, as well as all that its old mask left out."""
    builder = masking.builder
    valid = masking.valid(crossings[0].label)
    # A row without valid steps attends to its zeros, since runtimes disagree on a row that may attend to nothing.
    may_attend = valid.grid_with_empty_rows
    queries = builder.axis_size(node.input(_QUERY), -2)
    mask = builder.op("Expand", builder.unsqueeze(may_attend, 1, 2), builder.concat([[1, 1], queries, [1]], 0))
    if old_mask := node.optional(_MASK):
        if all(crossing.position != _MASK for crossing in crossings):
            masking.tracker.meets_values(old_mask, crossings[0].label)
        if old_mask.dtype == TensorProto.BOOL:
            mask = builder.op("And", mask, old_mask)
        else:
            mask = builder.op("Where", mask, old_mask, np.array(-math.inf, numpy_type(old_mask.dtype)))
    inputs = masking.patch.edit(node).input
    inputs[:] = [*inputs[:_MASK], mask]
