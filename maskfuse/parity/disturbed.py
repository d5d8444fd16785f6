"""Inputs on which a quantised model goes wrong, though it is right on ordinary ones.

    an outlier      A few steps get a large value, an infinity or a NaN. The results that this does not move in the
                    reference are those of other rows, or had those steps as padding. They must stay within the limit.
    raw features    Features that barely move the reference are made as large as their weights are small.

Only the reference says which results belong to which row, so no axis of an output has to be known.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskfuse.graph.protos import FLOATS, Array
from maskfuse.parity.deviation import as_array, conformed
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.inputs.usage import InputUsage
from maskfuse.parity.runners import Run, Runner
from maskfuse.parity.tolerance import COARSE_SHARE, Spread
from maskfuse.report import QuantisedOutput
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected

# Outliers, as multiples of the input's largest value. Small ones may stay on a fast path that large ones leave.
_FINITE_OUTLIERS = (2.0, -5.0, 1000.0, -1000.0)
_NON_FINITE_OUTLIERS = (math.inf, math.nan)
# A result counts as unmoved within this share of its size.
_ROUNDING = 1e-5
# So many labels may tip by chance, however few there are.
_CHANCE_LABELS = 2
# A feature is raw if it moves the outputs this many times less than the strongest does.
_RAW_RATIO = 16
_MAX_RAW_FACTOR = 1e6
# Each feature takes a run of the reference.
_MAX_PROBED_FEATURES = 256
_PREFERRED_STEPS_IN_ALL = 64

# Gives the reference's outputs, or none at all if it does not take the case.
_Expect = Callable[[Case], list[Array]]


@dataclass(frozen=True)
class _Disturbance:
    # Words that follow "with".
    description: str
    case: Case
    want: list[Array]
    # For each output, the elements that are compared.
    compared: list[Array]


def fault_when_disturbed(
    runners: tuple[Runner, Runner],
    cases: Sequence[Case],
    usages: Sequence[InputUsage],
    outputs: Sequence[QuantisedOutput],
    are_generated: bool,
) -> str | None:
    """How the candidate first goes beyond the limit, if it does. `outputs` has the spreads on the ordinary cases."""
    reference, candidate = runners
    features = [usage for usage in usages if _holds_features(usage)]
    if not features:
        return None
    # An output that comes of random numbers was not compared, and is not among these.
    names = [output.output for output in outputs]
    if names != reference.model.outputs:
        reference = reference.showing(names)
        candidate = candidate.showing(names)
    # Other runtimes have their own ways with infinities and NaN.
    outliers: tuple[float, ...] = _FINITE_OUTLIERS
    if reference.runtime is candidate.runtime:
        outliers += _NON_FINITE_OUTLIERS
    with reference.started(is_reference=True) as run_reference, candidate.started() as run:
        expect = functools.partial(_results, reference, run_reference)
        even = sorted((case for case in cases if not case.uneven), key=_unsuitability)
        case = next(filter(expect, even), None)
        if case is None:
            return None
        for usage in features:
            for disturbance in _disturbances(expect, case, usage, outliers, are_generated):
                if fault := _fault(run, disturbance, outputs):
                    return f"with {disturbance.description}, {fault}"
    return None


def _holds_features(usage: InputUsage) -> bool:
    is_special = usage.is_mask or usage.is_flag or usage.is_lengths or usage.is_binary
    return usage.dtype in FLOATS and usage.vocabulary is None and not is_special


def _unsuitability(case: Case) -> tuple[bool, bool, bool, int]:
    """The best case has several rows, a hole in the first of them, and is small."""
    size = (case.batch or 1) * (case.steps or 1)
    return case.has_nan, case.batch == 1, case.pattern != "holes", abs(size - _PREFERRED_STEPS_IN_ALL)


def _results(reference: Runner, run: Run, case: Case) -> list[Array]:
    try:
        return [as_array(output) for output in run(case, ())]
    except Rejected:
        return []
    except Crashed:
        reference.runtime.restart()
        return []


def _disturbances(
    expect: _Expect, case: Case, usage: InputUsage, outliers: Sequence[float], are_generated: bool
) -> Iterator[_Disturbance]:
    values = case.feeds[usage.name]
    if values.ndim < 2 or not values.size:
        return
    ordinary = expect(case)
    for where, place in _places(usage, values.shape).items():
        cases = {factor: _fed(case, usage, _with_outlier(values, place, factor)) for factor in outliers}
        yield from _outliers(expect, cases, ordinary, f"{where} of input {usage.name!r}")
    # The user's own inputs have their features at the sizes that they really have.
    if are_generated:
        yield from _raw_features(expect, case, usage, ordinary)


def _places(usage: InputUsage, shape: tuple[int, ...]) -> dict[str, tuple[int | slice, ...]]:
    """Where outliers go, by words for a message. The second step and the last are often padding."""
    if not usage.is_sequence:
        return {"the first row": (0,) * (len(shape) - 1)}
    steps_axis = usage.steps_axis
    batch_axis = 1 if steps_axis == 0 else 0

    def place(row: int | slice, step: int) -> tuple[int | slice, ...]:
        chosen = {batch_axis: row, steps_axis: min(step, shape[steps_axis] - 1)}
        return tuple(chosen.get(axis, slice(None)) for axis in range(len(shape)))

    return {
        "the first step of the first row": place(0, 0),
        "the second step of the first row": place(0, 1),
        "the last step": place(slice(None), -1),
    }


def _with_outlier(values: Array, place: tuple[int | slice, ...], factor: float) -> Array:
    largest = float(np.abs(values).max(where=np.isfinite(values), initial=0)) or 1.0
    changed = values.copy()
    signs = np.resize([1.0, -1.0], np.shape(changed[place]))
    with np.errstate(over="ignore"):
        changed[place] = factor * largest * signs
    return changed


def _fed(case: Case, usage: InputUsage, values: Array) -> Case:
    return replace(case, feeds={**case.feeds, usage.name: values})


def _outliers(
    expect: _Expect, cases: Mapping[float, Case], ordinary: list[Array], where: str
) -> Iterator[_Disturbance]:
    """One outlier may leave its own row's result as it was by chance, so all finite ones must leave it so."""
    unmoved: dict[float, list[Array]] = {}
    for factor, case in cases.items():
        if results := expect(case):
            unmoved[factor] = [_unmoved(*pair) for pair in zip(results, ordinary, strict=True)]
    by_finite = [masks for factor, masks in unmoved.items() if math.isfinite(factor)]
    for factor, masks in unmoved.items():
        compared = [np.all(of_output, axis=0) for of_output in zip(masks, *by_finite, strict=True)]
        if any(mask.any() for mask in compared):
            what = f"{abs(factor):g} times the largest value" if math.isfinite(factor) else str(factor)
            yield _Disturbance(f"{what} in {where}", cases[factor], ordinary, compared)


def _unmoved(result: Array, ordinary: Array) -> Array:
    if result.shape != ordinary.shape:
        return np.zeros(ordinary.shape, bool)
    if ordinary.dtype.kind != "f":
        return np.asarray(result == ordinary)
    same = np.isclose(result, ordinary, rtol=_ROUNDING, atol=0) & np.isfinite(ordinary)
    if ordinary.ndim < 2:
        return np.asarray(same)
    # A vector belongs to one row, so it has moved if any of its elements has.
    return np.broadcast_to(same.all(axis=-1, keepdims=True), same.shape)


def _raw_features(expect: _Expect, case: Case, usage: InputUsage, ordinary: list[Array]) -> Iterator[_Disturbance]:
    values = case.feeds[usage.name]
    width = values.shape[-1]
    has_features_last = not usage.is_sequence or usage.steps_axis != values.ndim - 1
    if not has_features_last or not 1 < width <= _MAX_PROBED_FEATURES:
        return
    effects = np.zeros(width)
    for feature in range(width):
        factors = np.ones(width)
        factors[feature] = -1
        effects[feature] = _distance(expect(_fed(case, usage, _stretched(values, factors))), ordinary)
    is_raw = (effects > 0) & (_RAW_RATIO * effects < effects.max())
    if not is_raw.any():
        return
    # Many raw features together must not drive the model harder than the others do.
    wanted_effect = effects.max() / math.sqrt(np.count_nonzero(is_raw))
    factors = np.clip(wanted_effect / np.where(is_raw, effects, np.inf), 1, _MAX_RAW_FACTOR)
    stretched = _fed(case, usage, _stretched(values, factors))
    if want := expect(stretched):
        compared = [np.isfinite(each) if each.dtype.kind == "f" else np.ones(each.shape, bool) for each in want]
        description = f"the features of input {usage.name!r} as large as their weights are small"
        yield _Disturbance(description, stretched, want, compared)


def _stretched(values: Array, factors: Array) -> Array:
    """Each feature, moved from its mean by a factor. Steps whose features are all alike are padding, and stay."""
    is_padding = (values == values[..., :1]).all(axis=-1) | np.isnan(values).any(axis=-1)
    if is_padding.all():
        return values
    means = values[~is_padding].mean(axis=0, dtype=float)
    limit = float(np.finfo(values.dtype).max)
    moved = np.clip(means + (values - means) * factors, -limit, limit)
    return np.where(is_padding[..., None] | (factors == 1), values, moved).astype(values.dtype)


def _distance(results: list[Array], ordinary: list[Array]) -> float:
    """The largest difference in any float output."""
    largest = 0.0
    for result, usual in zip(results, ordinary, strict=False):
        if usual.dtype.kind == "f" and result.shape == usual.shape:
            with np.errstate(invalid="ignore"):
                differences = np.abs(result.astype(float) - usual)
            largest = max(largest, float(differences.max(where=np.isfinite(differences), initial=0)))
    return largest


def _fault(run: Run, disturbance: _Disturbance, outputs: Sequence[QuantisedOutput]) -> str | None:
    try:
        results = run(disturbance.case, disturbance.want)
    except (Rejected, Crashed) as error:
        return f"the int8 model fails: {error}"
    for output, result, want, compared in zip(outputs, results, disturbance.want, disturbance.compared, strict=False):
        if not compared.any():
            continue
        got = conformed(result, want)
        if got.shape != want.shape:
            return f"output {output.output!r} has the shape {list(got.shape)}, not {list(want.shape)}"
        if fault := _beyond_limit(output, got, want, compared):
            return fault
    return None


def _beyond_limit(output: QuantisedOutput, got: Array, want: Array, compared: Array) -> str | None:
    if output.spread is None:
        labels = np.count_nonzero(compared)
        wrong = np.count_nonzero(got[compared] != want[compared])
        if wrong > max(_CHANCE_LABELS, COARSE_SHARE * labels):
            return f"only {labels - wrong} of {labels} labels of output {output.output!r} agree"
        return None
    error = np.nan_to_num(np.abs(got[compared].astype(float) - want[compared]), nan=np.inf, posinf=np.inf).max()
    spread = max(output.spread, Spread(want).scale)
    if error > COARSE_SHARE * spread:
        return f"output {output.output!r} is off by {error:.2g}, over a tenth of its spread of {spread:.2g}"
    return None
