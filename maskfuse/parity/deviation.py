"""How far one output is from another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from maskfuse.graph.protos import Array
from maskfuse.parity.tolerance import Limit

# An allowance of this share of an output's size would let a wrong model through.
_SWAMPED = 0.1
# The arithmetic takes a dozen float64 arrays, so it goes in pieces.
_PIECE_ELEMENTS = 2**18


@dataclass(frozen=True)
class Deviation:
    """`largest` is None where nothing could be measured. The next three fields describe a failure."""

    passed: bool
    largest: float | None = None
    problem: str = ""
    index: tuple[int, ...] | None = None
    passing_atol: float | None = None


def as_array(output: Any) -> Array:
    """Sequences and maps are compared as the numbers in them."""
    if isinstance(output, dict):
        return np.array(list(output.values()))
    if isinstance(output, list):
        return np.concatenate([as_array(item).reshape(-1) for item in output]) if output else np.zeros(0)
    return np.asarray(output)


def conformed(got: Any, want: Any) -> Array:
    """An output without a runtime's habits: axes of size 1 added or dropped, and its own types. No value changes."""
    got, want = as_array(got), as_array(want)
    if got.squeeze().shape == want.squeeze().shape:
        got = got.reshape(want.shape)
    if got.dtype.kind not in "biuf" or want.dtype.kind not in "biuf":
        return np.asarray(got)
    with np.errstate(all="ignore"):
        cast: Array = got.astype(want.dtype)
    return cast if want.dtype.kind == "f" or np.array_equal(cast, got) else got


def lost_nan(got: Array, want: Array) -> Deviation | None:
    """For a case with a NaN in a valid step, which must come out wherever it does from the reference."""
    if got.shape != want.shape or not got.dtype.kind == want.dtype.kind == "f":
        return None
    places = np.argwhere(np.isnan(want) & ~np.isnan(got))
    index = tuple(places[0].tolist()) if len(places) else None
    return None if index is None else Deviation(False, None, f"is {got[index]!s}, not nan", index)


def measure(got: Any, want: Any, limit: Limit, noise: float = 0.0) -> Deviation:
    """`noise` is a further allowance for float outputs. Where it swamps the output, passing measures nothing."""
    got, want = as_array(got), as_array(want)
    if got.size == want.size == 0:  # a Loop that never runs leaves the other axes unspecified
        return Deviation(True)
    if got.shape != want.shape or got.dtype != want.dtype:
        return Deviation(False, None, f"is {got.dtype.name}{list(got.shape)}, not {want.dtype.name}{list(want.shape)}")
    if want.dtype.kind not in "biuf":
        got, want = (got != want).astype(int), np.zeros(want.shape, int)
    known = comparable(want)
    if not known.any():
        return Deviation(True)
    flat, is_float = [array.reshape(-1) for array in (got, want, known)], want.dtype.kind == "f"
    worst, worst_at, largest, needed, magnitude = 0.0, 0, 0.0, 0.0, 0.0
    for start in range(0, want.size, _PIECE_ELEMENTS):
        ours, theirs, counts = (array[start : start + _PIECE_ELEMENTS] for array in flat)
        with np.errstate(all="ignore"):
            size = np.where(np.isfinite(theirs), np.abs(theirs.astype(np.float64)), 0)
            deviations = np.where(counts & (ours != theirs), np.abs(ours.astype(np.float64) - theirs), 0)
            deviations[np.isnan(deviations)] = np.inf
            excess = deviations - (limit.at(size) + noise if is_float else limit.atol if limit.exact else 0)
            excess[np.isnan(excess)] = np.inf
        if excess.max() > worst:
            worst, worst_at = excess.max(), start + int(excess.argmax())
        largest, magnitude = max(largest, float(deviations.max())), max(magnitude, size.max())
        needed = max(needed, float((deviations - limit.rtol * size * is_float).max()))
    if not worst:
        return Deviation(True, None if noise > _SWAMPED * magnitude else largest)
    index = tuple(int(i) for i in np.unravel_index(worst_at, want.shape))
    return Deviation(False, largest, f"is {got[index]!s}, not {want[index]!s}", index, _rounded_up(needed))


def comparable(want: Array) -> Array:
    """A Loop spreads a NaN from a masked step, or from an overflow. An infinity counts, unless it comes of one."""
    finite: Array = np.isfinite(want)
    if finite.all() or np.isnan(want).any():
        return finite
    largest = max(want.max(where=finite, initial=0), -want.min(where=finite, initial=0))
    return finite if largest > np.sqrt(np.finfo(want.dtype).max) else np.ones_like(finite)


def _rounded_up(value: float) -> float | None:
    """To two digits, so that it still passes when it is typed back in."""
    if not np.isfinite(value) or value <= 0:
        return None
    unit = 10.0 ** (np.floor(np.log10(value)) - 1)
    return float(f"{(np.floor(value / unit) + 1) * unit:.2g}")
