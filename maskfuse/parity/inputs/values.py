"""The values of one input at its valid steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from maskfuse.graph.protos import FLOATS, Array, numpy_type, type_name
from maskfuse.parity.inputs.usage import InputUsage

# What is added to some float ids. A cast and Round both take it off again.
_FRACTION = 0.25
# Larger ids with a fraction would not fit a float16.
_LARGEST_FRACTIONAL_ID = 256


class NoInputs(Exception):
    """Inputs cannot be generated for this model. The message says what to pass."""


@dataclass(frozen=True)
class Style:
    """What sets a case apart, other than its sizes and its padding."""

    # The value of every flag; None draws each by itself.
    flags: bool | None = False
    # Whether to use edge values: one-hot features, ids from the ends of the vocabulary, and float ids with fractions.
    edges: bool = False
    # Whether features lie where the model centres them, and not around 0.
    centred: bool = True


def values_for(usage: InputUsage, shape: list[int], style: Style, rng: np.random.Generator) -> Array:
    """Draws values that suit what an input is for, as if every step were valid."""
    if usage.words:
        return usage.words.drawn(shape, rng, with_unknown=style.edges)
    if not usage.dtype or numpy_type(usage.dtype).kind not in "biuf":
        kind = f"of type {type_name(usage.dtype)}" if usage.dtype else "not a tensor"
        raise NoInputs(f"input {usage.name!r} is {kind}, which cannot be generated; pass --inputs")
    if usage.is_flag:
        return _flags(usage, shape, style, rng)
    if usage.dtype == TensorProto.BOOL or usage.is_binary:
        # A mask is true at valid steps. Anything else, such as a switch for dropout, stays off.
        return np.full(shape, usage.is_sequence)
    if usage.dtype in FLOATS and usage.vocabulary is None:
        return _features(usage, shape, style, rng)
    ids = _ids(usage, shape, style, rng)
    if usage.dtype in FLOATS and style.edges:
        return _with_fractions(ids, usage.padding or 0, rng)
    return ids


def padding_value(usage: InputUsage) -> str | float:
    """What an input holds at its padded steps."""
    if usage.words:
        return usage.words.blank
    return usage.padding or 0


def _flags(usage: InputUsage, shape: list[int], style: Style, rng: np.random.Generator) -> Array:
    """Values for a switch. Off is 0. On is the number that the model compares the switch with, or else 1."""
    on_value = usage.padding if usage.padding and usage.dtype != TensorProto.BOOL else 1
    if style.flags is None:
        return np.where(rng.random(shape) < 0.5, on_value, 0)
    return np.where(np.full(shape, style.flags), on_value, 0)


def _features(usage: InputUsage, shape: list[int], style: Style, rng: np.random.Generator) -> Array:
    """Normally distributed floats. With `style.edges`, all but one feature of each step have the padding value."""
    values = np.asarray(rng.standard_normal(shape, np.float32))
    if style.centred:
        values = usage.centring.spread_out(values)
    padding = usage.padding or 0
    if style.edges and len(shape) > 2 and not math.isnan(padding):
        width = shape[-1]
        kept_feature = rng.integers(width, size=(*shape[:-1], 1))
        return np.where(np.arange(width) == kept_feature, values, np.float32(padding))
    return values


def _ids(usage: InputUsage, shape: list[int], style: Style, rng: np.random.Generator) -> Array:
    """Ids within the vocabulary, other than the padding id.

    An integer input that indexes no known table gets 1 throughout, which suits a mask as well.
    """
    count = usage.vocabulary or 2
    padding_id = usage.padding or 0
    ids = np.asarray(rng.integers(0, count, shape))
    if style.edges and usage.vocabulary:
        ids = np.resize(rng.permutation(_edge_ids(count, usage.landmarks)), shape)
        # Where nothing marks padding, 0 is an id like any other.
        if usage.padding is None:
            return ids
    return np.where(ids == padding_id, (padding_id + 1) % count, ids)


def _edge_ids(count: int, landmarks: set[int]) -> list[int]:
    """The ids at both ends of a vocabulary of `count` ids, and those at and beside each landmark."""
    nearby: set[int] = set()
    for landmark in (0, 2, count - 1, *landmarks):
        nearby.update((landmark - 1, landmark, landmark + 1))
    return sorted(edge for edge in nearby if 0 <= edge < count)


def _with_fractions(ids: Array, padding_id: float, rng: np.random.Generator) -> Array:
    """Adds a fraction to some ids, and turns some into the padding id plus a fraction.

    A model takes the latter for padding only if it casts the ids before it compares them.
    """
    draw = rng.random(ids.shape)
    gets_fraction = (draw < 0.5) & (ids < _LARGEST_FRACTIONAL_ID)
    values = np.where(gets_fraction, ids + _FRACTION, ids)
    if 0 <= padding_id <= ids.max(initial=0):
        values = np.where(draw < 0.2, padding_id + _FRACTION, values)
    return values
