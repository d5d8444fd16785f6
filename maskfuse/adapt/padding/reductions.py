"""The rules for nodes that take in all the steps at once: they see a value in the padding that changes nothing."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.padding.held import Held
from maskfuse.adapt.padding.masking import Aim, Masking
from maskfuse.adapt.padding.tracker import Crossing, Outcomes, ReadsPadding
from maskfuse.adapt.padding.valid import Placed, aligned
from maskfuse.graph.axes import einsum_terms
from maskfuse.graph.labels import Axis
from maskfuse.graph.operators import PLAIN_PRODUCTS, Trait, has_trait, operator_of
from maskfuse.graph.protos import FLOATS, numpy_type
from maskfuse.graph.tracking import Carried, Obstacle
from maskfuse.graph.view import Node


def reduce(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """A sum, a mean or an extreme, as a reduction or as global pooling."""
    neutral = _neutralise(masking, node, crossings)
    if has_trait(node.op, Trait.DECIDES):  # ArgMax gives a position
        masking.tracker.require_valid_steps_first()
        if len(masking.tracker.layout(node.input(0)).axes[crossings[0].axis]) > 1:
            raise ReadsPadding(", since it counts the positions of an axis that has more than steps in it")
        if node.attributes.get("select_last_index"):
            raise ReadsPadding(", since it takes the last of equal values")
        return {}
    if has_trait(node.op, Trait.AVERAGES):
        _divide_by_lengths(masking, node, crossings)
    elif math.isinf(neutral) and masking.aim is Aim.ADD_MASK:
        _zero_empty_rows(masking, node, crossings)
    return {}


def mix_in_place(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """A Softmax or a running sum, which gives a result for each step."""
    _neutralise(masking, node, crossings)
    if node.op == "Softmax":
        for crossing in crossings:
            masking.held.record(node.outputs[0], crossing.axis, Held(0, is_certain=False))
    axes = masking.tracker.layout(node.input(0)).axes
    return {crossing: Carried(crossing.axis, axes[crossing.axis]) for crossing in crossings}


def sum_products(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """A matrix product over the steps, as when attention weighs them. Zeros in one factor would let a NaN through."""
    _require_steps_in_each_factor(masking, node, crossings)
    has_zeros = any(masking.holds(node, crossing, 0) for crossing in crossings)
    if not has_zeros or masking.aim is Aim.REPAIR_LAYERS:
        masking.require_free_hand()
    for crossing in crossings:
        if masking.holds(node, crossing, 0) != Held(0):
            masking.fill(node, crossing, np.zeros((), numpy_type(node.input(crossing.position).dtype)))
    return {}


def keep_finite(masking: Masking, node: Node) -> None:
    """A Resize along other axes still multiplies the next step by zero, which would spread a NaN from the padding."""
    if node.attributes.get("mode", b"nearest") == b"nearest":
        return
    data = node.input(0)
    for axis, label in masking.tracker.steps_axes(data).items():
        if masking.aim is Aim.ADD_MASK:
            masking.neutralise(node, Crossing(0, axis, label, None), 0)


def _neutralise(masking: Masking, node: Node, crossings: list[Crossing]) -> float:
    neutral = operator_of(node.op).neutral
    if neutral is None or any(crossing.position != 0 for crossing in crossings):
        raise ReadsPadding()
    for crossing in crossings:
        masking.neutralise(node, crossing, neutral)
    return neutral


def _result_of(masking: Masking, node: Node) -> Placed:
    """The result of a reduction as the node itself gives it."""
    result = node.outputs[0]
    axes: list[Axis] = [()] * (result.rank or 0)
    before = masking.tracker.layout(node.input(0)).axes
    for axis, link in zip(before, masking.tracker.links(node)[0], strict=True):
        if link and link.is_kept:
            axes[link.axis] = axis
    return masking.placed(masking.patch.former(result), axes)


def _divide_by_lengths(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    """The node has divided by the number of all steps."""
    masking.require_free_hand(", since it divides by the number of all steps")
    builder = masking.builder
    dtype = node.outputs[0].dtype
    if dtype not in FLOATS:
        raise ReadsPadding(", and a mean of integers cannot be corrected afterwards")
    mean = _result_of(masking, node)
    value = mean.name
    for crossing in crossings:
        valid = masking.valid(crossing.label)
        size = builder.cast(valid.size, TensorProto.FLOAT)
        ratio = builder.op("Div", size, builder.cast(valid.lengths_from_one, TensorProto.FLOAT))
        value = builder.op("Mul", value, aligned(builder, builder.cast(ratio, dtype), mean))
    masking.patch.define(node.outputs[0], value)


def _zero_empty_rows(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    """A row without valid steps would otherwise give the limit of its type, and overflow further on."""
    builder = masking.builder
    dtype = node.outputs[0].dtype
    extreme = _result_of(masking, node)
    value = extreme.name
    for crossing in crossings:
        has_steps = builder.op("Greater", masking.valid(crossing.label).lengths, 0)
        value = masking.select(aligned(builder, has_steps, extreme), value, np.zeros((), numpy_type(dtype)), dtype)
    masking.patch.define(node.outputs[0], value)


def _require_steps_in_each_factor(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    """Each factor must have the same steps along the axis that is summed over."""
    summed: dict[str, list[Crossing]] = {}
    factors: dict[str, int] = {"": 2}
    if node.op == "Einsum":
        terms, _ = einsum_terms(node)
        for crossing in crossings:
            summed.setdefault(terms[crossing.position][crossing.axis], []).append(crossing)
        factors = {letter: sum(letter in term for term in terms) for letter in summed}
    elif node.op in PLAIN_PRODUCTS:
        summed[""] = crossings
    else:
        raise ReadsPadding()
    for letter, own in summed.items():
        axes = {masking.tracker.layout(node.input(crossing.position)).axes[crossing.axis] for crossing in own}
        positions = {crossing.position for crossing in own}
        if len(own) != len(positions) or len(axes) > 1:
            raise ReadsPadding()
        if len(own) != factors[letter]:
            raise Obstacle("has a weight for each step, so it takes only rows of one length")
