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
    """The steps of the keys and values are summed over. Those of the queries stay in their places."""
    masking.require_free_hand()
    if node.attributes.get("is_causal"):
        masking.tracker.require_valid_steps_first()
    of_keys = [crossing for crossing in crossings if crossing.link is None]
    if of_keys:
        _hide_masked_keys(masking, node, of_keys)
    outcomes = {}
    for crossing in crossings:
        if crossing.link:
            held = masking.tracker.layout(node.input(crossing.position)).axes[crossing.axis]
            outcomes[crossing] = Carried(crossing.link.axis, held)
    return outcomes


def _hide_masked_keys(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    label = crossings[0].label
    for crossing in crossings:
        axes = masking.tracker.layout(node.input(crossing.position)).axes
        keys_axis = len(axes) - 1 if crossing.position == _MASK else len(axes) - 2
        if crossing.axis != keys_axis or axes[keys_axis] != (label,):
            raise ReadsPadding()
        if crossing.position != _MASK and axes[0] not in ((), (BATCH,)):
            raise ReadsPadding()
    of_data = [crossing for crossing in crossings if crossing.position != _MASK]
    if [crossing.position for crossing in of_data] != [_KEY, _VALUE]:
        raise ReadsPadding()
    for crossing in of_data:
        masking.neutralise(node, crossing, 0)
    _extend_mask(masking, node, crossings)


def _extend_mask(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    builder = masking.builder
    valid = masking.valid(crossings[0].label)
    # A row without valid steps attends to its zeros, since runtimes disagree on a row that may attend to nothing.
    may_attend = builder.op("Or", valid.grid, builder.op("Equal", valid.lengths, 0))
    queries = builder.axis_size(node.input(_QUERY), -2)
    mask = builder.op("Expand", builder.unsqueeze(may_attend, 1, 2), builder.concat([[1, 1], queries, [1]], 0))
    if own := node.optional(_MASK):
        if all(crossing.position != _MASK for crossing in crossings):
            masking.tracker.meets_values(own, crossings[0].label)
        if own.dtype == TensorProto.BOOL:
            mask = builder.op("And", mask, own)
        else:
            mask = builder.op("Where", mask, own, np.array(-math.inf, numpy_type(own.dtype)))
    inputs = masking.patch.edit(node).input
    inputs[:] = [*inputs[:_MASK], mask]
