"""How far one output is from another. `got` is always the candidate's output, and `want` the reference's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from maskfuse.graph.protos import Array
from maskfuse.parity.tolerance import NUMERIC_KINDS, Limit

# An allowance above this share of an output's largest value would let a wrong model through.
_MAX_ALLOWANCE_SHARE = 0.1
# The arithmetic takes a dozen float64 arrays, so it goes in pieces.
_PIECE_ELEMENTS = 2**18


@dataclass(frozen=True)
class Deviation:
    """The outcome of comparing one output in one case."""

    passed: bool
    # The largest absolute difference. None where nothing could be measured.
    largest: float | None = None
    # For a failure: words that follow "the value", such as "is 2.0, not 1.0".
    problem: str = ""
    # For a failure: the position of the worst element.
    index: tuple[int, ...] | None = None
    # For a failure: the `atol` under which the output would have passed.
    passing_atol: float | None = None


def as_array(output: Any) -> Array:
    """A model's output as an array. A sequence or a map becomes a vector of the numbers in it."""
    if isinstance(output, dict):
        return np.array(list(output.values()))
    if not isinstance(output, list):
        return np.asarray(output)
    if not output:
        return np.zeros(0)
    return np.concatenate([as_array(item).reshape(-1) for item in output])


def conformed(got: Any, want: Any) -> Array:
    """Gives `got` the shape and type of `want`, where the difference is only a habit of another runtime.

    Runtimes add or drop axes of size 1, and use their own types. A cast that would change an integer is not made.
    """
    got = as_array(got)
    want = as_array(want)
    if got.squeeze().shape == want.squeeze().shape:
        got = got.reshape(want.shape)
    if got.dtype.kind not in NUMERIC_KINDS or want.dtype.kind not in NUMERIC_KINDS:
        return np.asarray(got)
    with np.errstate(all="ignore"):
        cast: Array = got.astype(want.dtype)
    if want.dtype.kind == "f" or np.array_equal(cast, got):
        return cast
    return np.asarray(got)


def lost_nan(got: Array, want: Array) -> Deviation | None:
    """A failure for the first element that is NaN in the reference and a number in the candidate, if there is one."""
    if got.shape != want.shape or got.dtype.kind != "f" or want.dtype.kind != "f":
        return None
    positions = np.argwhere(np.isnan(want) & ~np.isnan(got))
    if len(positions) == 0:
        return None
    index = tuple(positions[0].tolist())
    return Deviation(passed=False, problem=f"is {got[index]!s}, not nan", index=index)


def measure(got: Any, want: Any, limit: Limit, allowance: float = 0.0) -> Deviation:
    """Compares two outputs element by element. Floats may be off by the limit plus `allowance`.

    If the allowance is large beside the output itself, a pass proves nothing, and has no `largest` difference.
    """
    got = as_array(got)
    want = as_array(want)
    # A Loop that never runs leaves the other axes of its empty output unspecified.
    if got.size == want.size == 0:
        return Deviation(passed=True)
    if got.shape != want.shape or got.dtype != want.dtype:
        problem = f"is {got.dtype.name}{list(got.shape)}, not {want.dtype.name}{list(want.shape)}"
        return Deviation(passed=False, problem=problem)
    if want.dtype.kind not in NUMERIC_KINDS:
        # Strings are compared as numbers: 1 where they differ, against 0.
        got = (got != want).astype(int)
        want = np.zeros(want.shape, int)
    is_compared = comparable(want)
    if not is_compared.any():
        return Deviation(passed=True)
    extremes = _extremes(got.reshape(-1), want.reshape(-1), is_compared.reshape(-1), limit, allowance)
    if extremes.excess > 0:
        index = tuple(int(position) for position in np.unravel_index(extremes.excess_at, want.shape))
        problem = f"is {got[index]!s}, not {want[index]!s}"
        return Deviation(False, extremes.difference, problem, index, _rounded_up(extremes.needed_atol))
    if allowance > _MAX_ALLOWANCE_SHARE * extremes.magnitude:
        return Deviation(passed=True)
    return Deviation(passed=True, largest=extremes.difference)


@dataclass
class _Extremes:
    """The largest of several quantities, over all elements of an output."""

    # By how much a difference exceeds what is allowed, and the flat position of that element.
    excess: float = 0.0
    excess_at: int = 0
    difference: float = 0.0
    # What is left of a difference after the relative tolerance.
    needed_atol: float = 0.0
    # The absolute value of a finite element of the reference.
    magnitude: float = 0.0


def _extremes(got: Array, want: Array, is_compared: Array, limit: Limit, allowance: float) -> _Extremes:
    """Goes through two flat outputs piece by piece, and keeps the largest difference and related maxima."""
    is_float = want.dtype.kind == "f"
    rtol = limit.rtol if is_float else 0.0
    # Integers must be equal, unless the user has set a tolerance.
    allowed_for_integers = limit.atol if limit.exact else 0
    extremes = _Extremes()
    for start in range(0, want.size, _PIECE_ELEMENTS):
        piece = slice(start, start + _PIECE_ELEMENTS)
        with np.errstate(all="ignore"):
            magnitudes = np.where(np.isfinite(want[piece]), np.abs(want[piece].astype(np.float64)), 0)
            differences = _differences(got[piece], want[piece], is_compared[piece])
            allowed = limit.at(magnitudes) + allowance if is_float else allowed_for_integers
            excess = differences - allowed
            excess[np.isnan(excess)] = np.inf
        if excess.max() > extremes.excess:
            extremes.excess = excess.max()
            extremes.excess_at = start + int(excess.argmax())
        extremes.difference = max(extremes.difference, float(differences.max()))
        extremes.needed_atol = max(extremes.needed_atol, float((differences - rtol * magnitudes).max()))
        extremes.magnitude = max(extremes.magnitude, magnitudes.max())
    return extremes


def _differences(got: Array, want: Array, is_compared: Array) -> Array:
    """The absolute difference of each element: 0 where it is not compared, and infinite where `got` is NaN."""
    differs = is_compared & (got != want)
    differences: Array = np.where(differs, np.abs(got.astype(np.float64) - want), 0)
    differences[np.isnan(differences)] = np.inf
    return differences


def comparable(want: Array) -> Array:
    """Flags the elements of a reference's output that the candidate must match.

    A NaN is left out, since a Loop spreads NaN from masked steps and from overflows. An infinity is left out only if
    it seems to come of an overflow: the output also holds a NaN, or a huge finite value.
    """
    finite: Array = np.isfinite(want)
    if finite.all() or np.isnan(want).any():
        return finite
    largest = max(want.max(where=finite, initial=0), -want.min(where=finite, initial=0))
    is_near_overflow = largest > np.sqrt(np.finfo(want.dtype).max)
    return finite if is_near_overflow else np.ones_like(finite)


def _rounded_up(tolerance: float) -> float | None:
    """Rounds a tolerance up to two digits, so that it still passes when typed back in. None if it is of no use."""
    if not np.isfinite(tolerance) or tolerance <= 0:
        return None
    second_digit = 10.0 ** (np.floor(np.log10(tolerance)) - 1)
    rounded = (np.floor(tolerance / second_digit) + 1) * second_digit
    return float(f"{rounded:.2g}")
