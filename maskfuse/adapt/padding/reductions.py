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
    """The rule for a sum, a mean or an extreme over the steps, whether as a reduction or as global pooling."""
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
    """The rule for a Softmax or a running sum along the steps, whose result still has a value for each step."""
    _neutralise(masking, node, crossings)
    if node.op == "Softmax":
        for crossing in crossings:
            masking.held.record(node.outputs[0], crossing.axis, Held(0, is_certain=False))
    axes = masking.tracker.layout(node.input(0)).axes
    return {crossing: Carried(crossing.axis, axes[crossing.axis]) for crossing in crossings}


def sum_products(masking: Masking, node: Node, crossings: list[Crossing]) -> Outcomes:
    """The rule for a matrix product that sums over the steps, as when attention weighs them.

    Every factor gets zeros at the masked steps, since a zero in just one would let a NaN in the other through.
    """
    _require_steps_in_each_factor(masking, node, crossings)
    has_zeros = any(masking.holds(node, crossing, 0) for crossing in crossings)
    if not has_zeros or masking.aim is Aim.REPAIR_LAYERS:
        masking.require_results_may_change()
    for crossing in crossings:
        if masking.holds(node, crossing, 0) != Held(0):
            masking.fill(node, crossing, np.zeros((), numpy_type(node.input(crossing.position).dtype)))
    return {}


def keep_finite(masking: Masking, node: Node) -> None:
    """Zeroes the masked steps before a Resize that interpolates along other axes.

    Such a Resize still multiplies the next step by zero, which would spread a NaN from the padding.
    """
    if node.attributes.get("mode", b"nearest") == b"nearest":
        return
    data = node.input(0)
    for axis, label in masking.tracker.steps_axes(data).items():
        if masking.aim is Aim.ADD_MASK:
            masking.neutralise(node, Crossing(0, axis, label, None), 0)


def _neutralise(masking: Masking, node: Node, crossings: list[Crossing]) -> float:
    """Fills the masked steps of a node's data with its operator's neutral value, such as 0, and returns the value."""
    neutral = operator_of(node.op).neutral
    if neutral is None or any(crossing.position != 0 for crossing in crossings):
        raise ReadsPadding()
    for crossing in crossings:
        masking.neutralise(node, crossing, neutral)
    return neutral


def _result_of(masking: Masking, node: Node) -> Placed:
    """A reduction's uncorrected result, under a new name, with what its axes hold."""
    result = node.outputs[0]
    axes: list[Axis] = [()] * (result.rank or 0)
    input_axes = masking.tracker.layout(node.input(0)).axes
    for axis, link in zip(input_axes, masking.tracker.links(node)[0], strict=True):
        if link and link.is_kept:
            axes[link.axis] = axis
    return masking.placed(masking.patch.former(result), axes)


def _divide_by_lengths(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    """Corrects a mean over all steps to one over each row's valid steps, by multiplying it by steps / length."""
    masking.require_results_may_change(", since it divides by the number of all steps")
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
    """Makes a maximum or minimum 0 for a row without valid steps, where the type's limit would overflow later."""
    builder = masking.builder
    dtype = node.outputs[0].dtype
    extreme = _result_of(masking, node)
    value = extreme.name
    for crossing in crossings:
        has_steps = builder.op("Greater", masking.valid(crossing.label).lengths, 0)
        value = masking.select(aligned(builder, has_steps, extreme), value, np.zeros((), numpy_type(dtype)), dtype)
    masking.patch.define(node.outputs[0], value)


def _require_steps_in_each_factor(masking: Masking, node: Node, crossings: list[Crossing]) -> None:
    """Raises unless each factor of a product has the same steps along the axis that is summed over."""
    # Both are keyed by the Einsum letter of a summed axis. A plain product has one such axis, under "".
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
    for letter, summed_crossings in summed.items():
        axes = {
            masking.tracker.layout(node.input(crossing.position)).axes[crossing.axis] for crossing in summed_crossings
        }
        positions = {crossing.position for crossing in summed_crossings}
        if len(summed_crossings) != len(positions) or len(axes) > 1:
            raise ReadsPadding()
        if len(summed_crossings) != factors[letter]:
            raise Obstacle("has a weight for each step, so it takes only rows of one length")
