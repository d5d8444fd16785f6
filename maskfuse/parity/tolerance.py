"""How far one output is from another, and whether rounding can account for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from maskfuse.graph.protos import Array, all_graphs
from maskfuse.options import Options

# atol and rtol, by the coarsest float type that a model computes in.
_FLOAT32, _FLOAT16 = (1e-5, 1e-4), (1e-2, 1e-2)
# An allowance of this share of an output's size would let a wrong model through.
_SWAMPED = 0.1


@dataclass(frozen=True)
class Tolerance:
    """`|got - want| <= atol + rtol * |want|`. Unless the user set either, there are allowances for rounding."""

    atol: float
    rtol: float
    exact: bool = False

    @staticmethod
    def choose(options: Options, *models: ModelProto) -> Tolerance:
        atol, rtol = _FLOAT16 if any(map(_uses_float16, models)) else _FLOAT32
        return Tolerance(
            atol if options.atol is None else options.atol,
            rtol if options.rtol is None else options.rtol,
            exact=options.atol is not None or options.rtol is not None,
        )


def _uses_float16(model: ModelProto) -> bool:
    for graph in all_graphs(model.graph):
        casts = (a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute if a.name == "to")
        values = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
        if TensorProto.FLOAT16 in (*casts, *values):
            return True
    return False


@dataclass(frozen=True)
class Deviation:
    """`largest` is None where nothing could be measured. The other fields describe a failure."""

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


def measure(got: Any, want: Any, tolerance: Tolerance, noise: float = 0.0) -> Deviation:
    """`noise` is a further allowance for float outputs. Where it swamps the output, passing measures nothing."""
    got, want = as_array(got), as_array(want)
    if got.size == want.size == 0:  # a Loop that never runs leaves the other axes unspecified
        return Deviation(True)
    if got.shape != want.shape or got.dtype != want.dtype:
        return Deviation(False, None, f"is {got.dtype.name}{list(got.shape)}, not {want.dtype.name}{list(want.shape)}")
    if want.dtype.kind not in "biuf":
        got, want = (got != want).astype(int), np.zeros(want.shape, int)
    is_float, known = want.dtype.kind == "f", _comparable(want)
    if not known.any():
        return Deviation(True)
    with np.errstate(all="ignore"):
        size = np.where(np.isfinite(want), np.abs(want.astype(np.float64)), 0)
        deviations = np.where(known & (got != want), np.abs(got.astype(np.float64) - want), 0)
        deviations = np.where(np.isnan(deviations), np.inf, deviations)
        relative = tolerance.rtol * size * is_float
        excess = deviations - relative - (tolerance.atol + noise) * (is_float or tolerance.exact)
    if excess.max() <= 0:
        return Deviation(True, None if noise > _SWAMPED * size.max() else float(deviations.max()))
    index = tuple(int(i) for i in np.unravel_index(excess.argmax(), excess.shape))
    problem = f"is {got[index]!s}, not {want[index]!s}"
    return Deviation(False, float(deviations.max()), problem, index, _rounded_up(float((deviations - relative).max())))


def _comparable(want: Array) -> Array:
    """A Loop spreads a NaN where the native operators do not. An infinity counts, unless it comes of an overflow."""
    finite: Array = np.isfinite(want)
    if finite.all() or np.isnan(want).any() or np.abs(want[finite]).max(initial=0) > np.sqrt(np.finfo(want.dtype).max):
        return finite
    return np.ones_like(finite)


def _rounded_up(value: float) -> float | None:
    """To two digits, so that it still passes when it is typed back in."""
    if not np.isfinite(value) or value <= 0:
        return None
    unit = 10.0 ** (np.floor(np.log10(value)) - 1)
    return float(f"{(np.floor(value / unit) + 1) * unit:.2g}")
