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
from maskfuse.parity.inputs.usage import InputUsage, batch_axis_beside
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
# So many labels may change by chance, however few there are.
_CHANCE_LABELS = 2
# A feature is raw if it moves the outputs this many times less than the strongest does.
_RAW_RATIO = 16
_MAX_RAW_FACTOR = 1e6
# Each feature takes a run of the reference.
_MAX_PROBED_FEATURES = 256
_PREFERRED_STEPS_IN_ALL = 64

# Gives the reference's outputs for a case, or an empty list if the reference does not take the case.
_Expect = Callable[[Case], list[Array]]
# Selects some elements of an array.
_Index = tuple[int | slice, ...]


@dataclass(frozen=True)
class _Disturbance:
    """A case with unusual values, and what the candidate should give for it."""

    # Words that follow "with" in a message.
    description: str
    case: Case
    want: list[Array]
    # For each output, flags for the elements that are compared.
    compared: list[Array]


def fault_when_disturbed(
    runners: tuple[Runner, Runner],
    cases: Sequence[Case],
    usages: Sequence[InputUsage],
    outputs: Sequence[QuantisedOutput],
    are_generated: bool,
) -> str | None:
    """Disturbs each input of features in one of the cases, and says how the candidate first goes beyond the limit.

    Returns None if it never does. `runners` are the reference and the candidate. `outputs` has each output's spread
    on the ordinary cases. `are_generated` is false if the cases are the user's own.
    """
    reference, candidate = runners
    feature_inputs = [usage for usage in usages if _holds_features(usage)]
    if not feature_inputs:
        return None
    # An output that comes of random numbers was not compared, and is not among these.
    names = [output.output for output in outputs]
    if names != reference.model.outputs:
        reference = reference.showing(names)
        candidate = candidate.showing(names)
    # Other runtimes treat infinities and NaN differently.
    outliers: tuple[float, ...] = _FINITE_OUTLIERS
    if reference.runtime is candidate.runtime:
        outliers += _NON_FINITE_OUTLIERS
    with reference.started(is_reference=True) as run_reference, candidate.started() as run_candidate:
        expect = functools.partial(_outputs_if_taken, reference, run_reference)
        case = _best_case_to_disturb(cases, expect)
        if case is None:
            return None
        for usage in feature_inputs:
            for disturbance in _disturbances(expect, case, usage, outliers, are_generated):
                fault = _fault_under(disturbance, run_candidate, outputs)
                if fault:
                    return f"with {disturbance.description}, {fault}"
    return None


def _holds_features(usage: InputUsage) -> bool:
    """Whether an input holds measured floats, as opposed to ids, a mask, a flag or lengths."""
    is_special = usage.is_mask or usage.is_flag or usage.is_lengths or usage.is_binary
    return usage.dtype in FLOATS and usage.vocabulary is None and not is_special


def _best_case_to_disturb(cases: Sequence[Case], expect: _Expect) -> Case | None:
    """The most suitable of the cases that the reference takes, if it takes any."""
    even_cases = [case for case in cases if not case.uneven]
    for case in sorted(even_cases, key=_unsuitability):
        if expect(case):
            return case
    return None


def _unsuitability(case: Case) -> tuple[bool, bool, bool, int]:
    """A sort key that puts the best case first: one with no NaN, several rows, holes in its mask, and a small size."""
    size = (case.batch or 1) * (case.steps or 1)
    return case.has_nan, case.batch == 1, case.pattern != "holes", abs(size - _PREFERRED_STEPS_IN_ALL)


def _outputs_if_taken(reference: Runner, run: Run, case: Case) -> list[Array]:
    """The reference's outputs for a case, or an empty list if it rejects the case or crashes on it."""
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
    """All disturbances of one input: each outlier at each of a few places, and then raw features."""
    values = case.feeds[usage.name]
    if values.ndim < 2 or not values.size:
        return
    ordinary = expect(case)
    for where, index in _outlier_places(usage, values.shape).items():
        cases = {factor: _with_input(case, usage, _with_outlier(values, index, factor)) for factor in outliers}
        yield from _outlier_disturbances(expect, cases, ordinary, f"{where} of input {usage.name!r}")
    # The user's own inputs have their features at the sizes that they really have.
    if are_generated:
        disturbance = _raw_feature_disturbance(expect, case, usage, ordinary)
        if disturbance:
            yield disturbance


def _outlier_places(usage: InputUsage, shape: tuple[int, ...]) -> dict[str, _Index]:
    """Where outliers go in an input, by words for a message. The second step and the last are often padding."""
    if not usage.is_sequence:
        return {"the first row": (0,) * (len(shape) - 1)}
    steps_axis = usage.steps_axis

    def index_of(row: int | slice, step: int) -> _Index:
        index: list[int | slice] = [slice(None)] * len(shape)
        index[batch_axis_beside(steps_axis)] = row
        index[steps_axis] = min(step, shape[steps_axis] - 1)
        return tuple(index)

    return {
        "the first step of the first row": index_of(row=0, step=0),
        "the second step of the first row": index_of(row=0, step=1),
        "the last step": index_of(row=slice(None), step=-1),
    }


def _with_outlier(values: Array, index: _Index, factor: float) -> Array:
    """A copy in which the indexed elements are `factor` times the largest value, with alternating signs."""
    largest = float(np.abs(values).max(where=np.isfinite(values), initial=0)) or 1.0
    changed = values.copy()
    signs = np.resize([1.0, -1.0], np.shape(changed[index]))
    with np.errstate(over="ignore"):
        changed[index] = factor * largest * signs
    return changed


def _with_input(case: Case, usage: InputUsage, values: Array) -> Case:
    """The case with other values for one input."""
    return replace(case, feeds={**case.feeds, usage.name: values})


def _outlier_disturbances(
    expect: _Expect, cases: Mapping[float, Case], ordinary: list[Array], where: str
) -> Iterator[_Disturbance]:
    """A disturbance for each outlier, which compares only the results that the outlier leaves as they were.

    `cases` holds a case for each size of outlier. One outlier may leave its own row's result unmoved by chance, so a
    result is compared only if all the finite outliers leave it unmoved as well.
    """
    # By the outlier's size: for each output, flags for the unmoved elements.
    unmoved: dict[float, list[Array]] = {}
    for factor, case in cases.items():
        results = expect(case)
        if results:
            unmoved[factor] = [_unmoved(result, usual) for result, usual in zip(results, ordinary, strict=True)]
    unmoved_by_finite = [flags for factor, flags in unmoved.items() if math.isfinite(factor)]
    for factor, unmoved_by_this in unmoved.items():
        by_output = zip(unmoved_by_this, *unmoved_by_finite, strict=True)
        compared = [np.all(flags, axis=0) for flags in by_output]
        if any(flags.any() for flags in compared):
            outlier = f"{abs(factor):g} times the largest value" if math.isfinite(factor) else str(factor)
            yield _Disturbance(f"{outlier} in {where}", cases[factor], ordinary, compared)


def _unmoved(result: Array, ordinary: Array) -> Array:
    """Flags the elements of an output that are the same as in the ordinary case, up to rounding."""
    if result.shape != ordinary.shape:
        return np.zeros(ordinary.shape, bool)
    if ordinary.dtype.kind != "f":
        return np.asarray(result == ordinary)
    same = np.isclose(result, ordinary, rtol=_ROUNDING, atol=0) & np.isfinite(ordinary)
    if ordinary.ndim < 2:
        return np.asarray(same)
    # A vector belongs to one row, so it has moved if any of its elements has.
    return np.broadcast_to(same.all(axis=-1, keepdims=True), same.shape)


def _raw_feature_disturbance(
    expect: _Expect, case: Case, usage: InputUsage, ordinary: list[Array]
) -> _Disturbance | None:
    """Enlarges the features that barely move the reference, until they move it as the strongest feature does.

    Returns None if the input has no such features, or if the reference does not take the enlarged ones.
    """
    values = case.feeds[usage.name]
    has_features_last = not usage.is_sequence or usage.steps_axis != values.ndim - 1
    if not has_features_last or not 1 < values.shape[-1] <= _MAX_PROBED_FEATURES:
        return None
    effects = _feature_effects(expect, case, usage, ordinary)
    is_raw = (effects > 0) & (_RAW_RATIO * effects < effects.max())
    if not is_raw.any():
        return None
    # Many raw features together must not drive the model harder than the others do.
    wanted_effect = effects.max() / math.sqrt(np.count_nonzero(is_raw))
    factors = np.clip(wanted_effect / np.where(is_raw, effects, np.inf), 1, _MAX_RAW_FACTOR)
    stretched_case = _with_input(case, usage, _stretched(values, factors))
    want = expect(stretched_case)
    if not want:
        return None
    compared = [np.isfinite(output) if output.dtype.kind == "f" else np.ones(output.shape, bool) for output in want]
    description = f"the features of input {usage.name!r} as large as their weights are small"
    return _Disturbance(description, stretched_case, want, compared)


def _feature_effects(expect: _Expect, case: Case, usage: InputUsage, ordinary: list[Array]) -> Array:
    """For each feature of an input: how far the reference's outputs move when it is mirrored around its mean."""
    values = case.feeds[usage.name]
    width = values.shape[-1]
    effects = np.zeros(width)
    for feature in range(width):
        factors = np.ones(width)
        factors[feature] = -1
        mirrored_case = _with_input(case, usage, _stretched(values, factors))
        effects[feature] = _largest_difference(expect(mirrored_case), ordinary)
    return effects


def _stretched(values: Array, factors: Array) -> Array:
    """Multiplies each feature's distance from its mean by that feature's factor.

    A step whose features are all alike, or which holds a NaN, is padding and stays as it is.
    """
    is_padding = (values == values[..., :1]).all(axis=-1) | np.isnan(values).any(axis=-1)
    if is_padding.all():
        return values
    means = values[~is_padding].mean(axis=0, dtype=float)
    limit = float(np.finfo(values.dtype).max)
    moved = np.clip(means + (values - means) * factors, -limit, limit)
    stays = is_padding[..., None] | (factors == 1)
    return np.where(stays, values, moved).astype(values.dtype)


def _largest_difference(results: list[Array], ordinary: list[Array]) -> float:
    """The largest finite difference between two runs, in any float output."""
    largest = 0.0
    for result, usual in zip(results, ordinary, strict=False):
        if usual.dtype.kind == "f" and result.shape == usual.shape:
            with np.errstate(invalid="ignore"):
                differences = np.abs(result.astype(float) - usual)
            largest = max(largest, float(differences.max(where=np.isfinite(differences), initial=0)))
    return largest


def _fault_under(disturbance: _Disturbance, run_candidate: Run, outputs: Sequence[QuantisedOutput]) -> str | None:
    """Runs the candidate on a disturbed case, and says what is wrong with its first wrong output, if any is."""
    try:
        results = run_candidate(disturbance.case, disturbance.want)
    except (Rejected, Crashed) as error:
        return f"the int8 model fails: {error}"
    for output, result, want, compared in zip(outputs, results, disturbance.want, disturbance.compared, strict=False):
        if not compared.any():
            continue
        got = conformed(result, want)
        if got.shape != want.shape:
            return f"output {output.output!r} has the shape {list(got.shape)}, not {list(want.shape)}"
        fault = _beyond_limit(output, got, want, compared)
        if fault:
            return fault
    return None


def _beyond_limit(output: QuantisedOutput, got: Array, want: Array, compared: Array) -> str | None:
    """Says how the compared elements are too far off: too many wrong labels, or too large an error. Else None."""
    # An output of labels has no spread.
    if output.spread is None:
        labels = np.count_nonzero(compared)
        wrong = np.count_nonzero(got[compared] != want[compared])
        if wrong > max(_CHANCE_LABELS, COARSE_SHARE * labels):
            return f"only {labels - wrong} of {labels} labels of output {output.output!r} agree"
        return None
    errors = np.abs(got[compared].astype(float) - want[compared])
    error = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()
    spread = max(output.spread, Spread(want).scale)
    if error > COARSE_SHARE * spread:
        return f"output {output.output!r} is off by {error:.2g}, over a tenth of its spread of {spread:.2g}"
    return None
