"""How far an output may be from its reference. That follows its own precision, and how much the inputs move it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskfuse.graph.model import Model
from maskfuse.graph.protos import Array
from maskfuse.options import Options
from maskfuse.parity.precision import float16_tensors, squashed_tensors
from maskfuse.parity.runners import counterparts


class _Precision(NamedTuple):
    """The default tolerances for one kind of arithmetic."""

    atol: float
    rtol: float
    # The finer bound is this share of the output's spread, plus `last_digits` times the value.
    share: float
    last_digits: float


_FLOAT32 = _Precision(atol=1e-5, rtol=1e-4, share=2e-4, last_digits=2e-6)
_FLOAT16 = _Precision(atol=1e-2, rtol=1e-2, share=3e-2, last_digits=2e-3)
# Another runtime, or Keras, approximates exp and tanh in its own way.
_FLOAT32_ELSEWHERE = _Precision(atol=1e-5, rtol=1e-4, share=1e-2, last_digits=2e-5)
# How close runtimes get in operators that squash their input, such as Sigmoid.
_SQUASHING_ERROR = 5e-7
# The share of its spread by which an output may be off in int8, or in a runtime's own default precision.
COARSE_SHARE = 0.1
# Fewer rows than this may lie close together by chance.
_MIN_ROWS = 4
# An output shows a fault only if the inputs move it by this many times its limit.
_MIN_MOVEMENT_IN_LIMITS = 10
# NumPy's codes for booleans, signed and unsigned integers, and floats.
NUMERIC_KINDS = "biuf"


@dataclass(frozen=True)
class Limit:
    """`|got - want|` must be within `atol + rtol * |want|`, and within the finer bound of the same form."""

    atol: float
    rtol: float
    # Whether the user set the limit. It then holds for integers too, and nothing more is allowed for rounding.
    exact: bool = False
    fine_atol: float = math.inf
    fine_rtol: float = 0.0

    def at(self, magnitudes: Array) -> Array:
        """The difference that is allowed for expected values of these magnitudes."""
        allowed: Array = np.minimum(self.atol + self.rtol * magnitudes, self.fine_atol + self.fine_rtol * magnitudes)
        return allowed


class Spread:
    """How far the inputs seen so far have moved an output.

    Each column (position on the last axis) has a range of its own, since a bias that sets columns apart is no movement.
    """

    def __init__(self, *outputs: Array) -> None:
        # The number of rows seen that had a finite value.
        self.rows = 0
        self.is_float = False
        # The lowest and the highest finite value of each column.
        self._low = np.zeros(0)
        self._high = np.zeros(0)
        self._widest_range = 0.0
        self._largest_magnitude = 0.0
        for output in outputs:
            self.add(output)

    def add(self, output: Array) -> None:
        """Widens the ranges of the columns to take in the output of one more case."""
        if not output.size or output.dtype.kind not in NUMERIC_KINDS:
            return
        self.is_float = output.dtype.kind == "f"
        table = _as_rows_and_columns(output)
        finite = np.isfinite(table)
        low = table.min(axis=0, where=finite, initial=np.inf).astype(float)
        high = table.max(axis=0, where=finite, initial=-np.inf).astype(float)
        if low.shape == self._low.shape:
            low = np.minimum(low, self._low)
            high = np.maximum(high, self._high)
        self._low = low
        self._high = high
        self.rows += int(finite.any(axis=1).sum())
        self._widest_range = max(self._widest_range, (high - low).max())
        self._largest_magnitude = max(self._largest_magnitude, high.max(), -low.min())

    @property
    def scale(self) -> float:
        """The widest range of any column. Failing that the largest value, and infinity while nothing is known."""
        if self.rows >= _MIN_ROWS and self._widest_range:
            return self._widest_range
        return self._largest_magnitude or math.inf

    def is_weak(self, limit: Limit) -> bool:
        """Whether a wrong model could stay within the limit, since the inputs barely move the output."""
        filled_columns = self._high >= self._low
        if self.rows < _MIN_ROWS or not filled_columns.any():
            return False
        low = self._low[filled_columns]
        high = self._high[filled_columns]
        if not self.is_float:
            return not np.any(high > low)
        needed_range = _MIN_MOVEMENT_IN_LIMITS * limit.at(np.maximum(high, -low))
        return not np.any(high - low > needed_range)


def _as_rows_and_columns(output: Array) -> Array:
    """An output as a matrix of floats. Labels make one column, since the last axis of a matrix of labels is time."""
    if output.dtype.kind != "f":
        return output.reshape(-1, 1).astype(float)
    columns = output.shape[-1] if output.ndim > 1 else 1
    return output.reshape(-1, columns)


@dataclass(frozen=True)
class Tolerance:
    """Gives each output its `Limit`. `atol` and `rtol` are the user's, and outputs go by the reference's names."""

    atol: float | None = None
    rtol: float | None = None
    # The tensors that were rounded to float16 on the way.
    in_float16: frozenset[str] = frozenset()
    # The tensors that come straight from an operator such as Sigmoid.
    squashed: frozenset[str] = frozenset()
    # Whether the two sides are computed by different libraries.
    elsewhere: bool = False
    # Whether the candidate computes with few digits. The tally then judges it as a whole, by `COARSE_SHARE`.
    is_coarse: bool = False
    # The outputs that a coarse comparison measures but does not judge, since they are states that are only fed back.
    fed_back: frozenset[str] = frozenset()
    # Whether the candidate may give a number where the reference gives NaN. A custom cell can forget a NaN, as it does
    # in Keras, while the source keeps the NaN by blending old and new states.
    may_lose_nans: bool = False

    @staticmethod
    def choose(options: Options, reference: Model, *others: Model) -> Tolerance:
        """The tolerance for comparing these models. An output counts as float16 if it is so in any of them."""
        in_float16 = float16_tensors(reference)
        for other in others:
            in_float16_in_other = float16_tensors(other)
            other_names = counterparts(reference.outputs, other.outputs)
            for name, other_name in zip(reference.outputs, other_names, strict=True):
                if other_name in in_float16_in_other:
                    in_float16.add(name)
        return Tolerance(options.atol, options.rtol, frozenset(in_float16), squashed_tensors(reference))

    @property
    def exact(self) -> bool:
        """Whether the user has set a tolerance."""
        return self.atol is not None or self.rtol is not None

    def limit(self, name: str, spread: Spread) -> Limit:
        """The limit for the output of this name, given how far the inputs have moved it."""
        if self.is_coarse:
            return Limit(math.inf, 0, exact=True)
        default = self._precision_of(name)
        if self.exact:
            atol = default.atol if self.atol is None else self.atol
            rtol = default.rtol if self.rtol is None else self.rtol
            return Limit(atol, rtol, exact=True)
        fine_atol = default.share * spread.scale
        if name in self.squashed:
            fine_atol += _SQUASHING_ERROR
        return Limit(default.atol, default.rtol, fine_atol=fine_atol, fine_rtol=default.last_digits)

    def _precision_of(self, name: str) -> _Precision:
        if name in self.in_float16:
            return _FLOAT16
        return _FLOAT32_ELSEWHERE if self.elsewhere else _FLOAT32
