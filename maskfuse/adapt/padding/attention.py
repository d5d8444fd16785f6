"""The rule for the Attention operator: the masked keys join its mask, and their keys and values become zeros."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.padding.masking import Masking
from maskfuse.adapt.padding.tracker import Crossing, Outcomes, ReadsPadding
from maskfuse.graph.labels import BATCH
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import Node

_QUERY, _KEY, _VALUE, _MASK = range(4)


def attend(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """The steps of the keys and values are crossed. Those of the queries are kept."""
    masking.require_free_hand()
    if node.attributes.get("is_causal"):
        masking.tracker.require_valid_steps_first()
    label = crossings[0].label
    for crossing in crossings:
        tensor = node.input(crossing.position)
        keys_axis = -1 if crossing.position == _MASK else -2
        axes = masking.tracker.layout(tensor).axes
        if crossing.axis != len(axes) + keys_axis or axes[crossing.axis] != (label,) or axes[0] not in ((), (BATCH,)):
            raise ReadsPadding()
    with_steps = [crossing for crossing in crossings if crossing.position != _MASK]
    if [crossing.position for crossing in with_steps] != [_KEY, _VALUE]:
        raise ReadsPadding()
    for crossing in with_steps:
        masking.neutralise(node, crossing, 0)
    _extend_mask(masking, node, crossings)
    return {}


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
