"""The values of one input at its valid steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from maskfuse.graph.protos import FLOATS, Array, numpy_type, type_name
from maskfuse.parity.inputs.usage import InputUsage

# A cast and Round both take it off again.
_FRACTION = 0.25
_LARGEST_FRACTIONAL_ID = 256


class NoInputs(Exception):
    """Inputs cannot be generated for this model. The message says what to pass."""


@dataclass(frozen=True)
class Style:
    """What sets a case apart, other than its sizes and its padding."""

    # The value of every flag; None draws each by itself.
    flags: bool | None = False
    # One-hot features, ids from the ends of the vocabulary, and float ids with fractions.
    edges: bool = False
    # Whether features lie where the model centres them, and not around 0.
    centred: bool = True


def values_for(usage: InputUsage, shape: list[int], style: Style, rng: np.random.Generator) -> Array:
    if not usage.dtype or numpy_type(usage.dtype).kind not in "biuf":
        kind = f"of type {type_name(usage.dtype)}" if usage.dtype else "not a tensor"
        raise NoInputs(f"input {usage.name!r} is {kind}, which cannot be generated; pass --inputs")
    if usage.is_flag:
        flags = np.asarray(rng.random(shape) < 0.5) if style.flags is None else np.full(shape, style.flags)
        tested = 0 if usage.dtype == TensorProto.BOOL else usage.padding or 0
        return np.where(flags, tested or 1, 0)
    if usage.dtype == TensorProto.BOOL or usage.is_binary:
        return np.full(shape, usage.is_sequence)
    if usage.dtype in FLOATS and usage.vocabulary is None:
        return _features(usage, shape, style, rng)
    ids = _ids(usage, shape, style, rng)
    if usage.dtype in FLOATS and style.edges:
        return _with_fractions(ids, usage.padding or 0, rng)
    return ids


def _features(usage: InputUsage, shape: list[int], style: Style, rng: np.random.Generator) -> Array:
    values = np.asarray(rng.standard_normal(shape, np.float32))
    values = usage.centring.spread_out(values) if style.centred else values
    blank = usage.padding or 0
    if style.edges and len(shape) > 2 and not math.isnan(blank):
        is_hot = np.arange(shape[-1]) == rng.integers(shape[-1], size=(*shape[:-1], 1))
        return np.where(is_hot, values, np.float32(blank))
    return values


def _ids(usage: InputUsage, shape: list[int], style: Style, rng: np.random.Generator) -> Array:
    """They avoid the padding value. An integer that indexes nothing known is 1, which suits a mask as well."""
    count, marker = usage.vocabulary or 2, usage.padding or 0
    ids = np.asarray(rng.integers(0, count, shape))
    if style.edges and usage.vocabulary:
        nearby = {landmark + offset for landmark in (0, 2, count - 1, *usage.landmarks) for offset in (-1, 0, 1)}
        edges = sorted(edge for edge in nearby if 0 <= edge < count)
        ids = np.resize(rng.permutation(edges), shape)
        # Where nothing marks padding, 0 is an id like any other.
        if usage.padding is None:
            return ids
    return np.where(ids == marker, (marker + 1) % count, ids)


def _with_fractions(ids: Array, marker: float, rng: np.random.Generator) -> Array:
    """Some ids get a fraction. Some become the padding value with one, which only a cast takes for padding."""
    draw = rng.random(ids.shape)
    # Larger ids with a fraction would not fit a float16.
    values = np.where((draw < 0.5) & (ids < _LARGEST_FRACTIONAL_ID), ids + _FRACTION, ids)
    if 0 <= marker <= ids.max(initial=0):
        values = np.where(draw < 0.2, marker + _FRACTION, values)
    return values
