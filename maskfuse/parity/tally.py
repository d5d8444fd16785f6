"""Turns pairs of outputs into a verdict, wherever they were computed: passed, failed, or could not tell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from maskfuse import advice
from maskfuse.graph.protos import Array
from maskfuse.parity.deviation import Deviation, as_array, comparable, lost_nan, measure
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.mismatch import Mismatch
from maskfuse.parity.tolerance import COARSE_SHARE, Spread, Tolerance
from maskfuse.report import Comparison, Difference, Failure, Parity, QuantisedOutput

# How far from 1 the sum of a vector of probabilities may be, in float16.
_SUM_SLACK = 0.01


@dataclass
class _Statistics:
    """What all cases so far have shown of one output."""

    spread: Spread = field(default_factory=Spread)
    float_values: int = 0
    # The values that were not compared, since the reference gave NaN or overflowed.
    uncompared: int = 0
    # The uncompared values for which the candidate gave a finite number.
    finite_in_candidate: int = 0
    labels: int = 0
    labels_agreeing: int = 0
    # False once a case has shown that the output's floats are no scores of classes.
    may_be_scores: bool = True

    def count_values(self, got: Array, want: Array) -> None:
        """Counts the values of a float output, and those of them that cannot be compared."""
        if want.dtype.kind != "f" or got.dtype.kind != "f" or got.shape != want.shape:
            return
        left_out = ~comparable(want)
        self.float_values += want.size
        self.uncompared += int(np.count_nonzero(left_out))
        self.finite_in_candidate += int(np.count_nonzero(np.isfinite(got[left_out])))

    def count_labels(self, got: Array, want: Array) -> None:
        """Counts the labels that agree. For scores of classes, the label is the position of the largest."""
        if got.shape != want.shape:
            return
        if want.dtype.kind != "f":
            agrees = np.asarray(got == want)
        elif self.may_be_scores and _are_scores(want):
            filled = _is_filled(want)
            agrees = got[filled].argmax(-1) == want[filled].argmax(-1)
        else:
            self.may_be_scores = False
            self.labels = 0
            self.labels_agreeing = 0
            return
        self.labels += agrees.size
        self.labels_agreeing += int(np.count_nonzero(agrees))


def _is_filled(output: Array) -> Array:
    """Flags the vectors along the last axis that hold a result: not the zeros of a masked step, and no NaN."""
    return np.asarray(output.any(axis=-1) & ~np.isnan(output).any(axis=-1))


def _are_scores(output: Array) -> bool:
    """Whether each vector along the last axis holds the probabilities of several classes, or their logarithms."""
    if output.ndim == 0 or output.shape[-1] < 2:
        return False
    filled = _is_filled(output)
    vectors = output[filled].astype(float)
    if (vectors <= 0).all():
        vectors = np.exp(vectors)
    return bool((vectors >= 0).all() and np.allclose(vectors.sum(axis=-1), 1, atol=_SUM_SLACK))


class Tally:
    """Collects the outcomes of a comparison. Call `add`, `skip` or `refuse` for each case, and then `result`.

    The labels name the two sides in messages. The `sampled` outputs come of random numbers, and are not compared.
    """

    def __init__(
        self,
        outputs: Sequence[str],
        tolerance: Tolerance,
        provider: str,
        reference_label: str,
        candidate_label: str,
        sampled: Collection[str] = (),
    ) -> None:
        self.tolerance = tolerance
        # The first disagreement that was found.
        self.mismatch: Mismatch | None = None
        self.warnings = [
            f"output {name!r} comes of random numbers, and was not compared" for name in outputs if name in sampled
        ]
        self._provider = provider
        self._reference_label = reference_label
        self._candidate_label = candidate_label
        self._all_outputs = list(outputs)
        self._compared_outputs = [name for name in outputs if name not in sampled]
        self._statistics = {name: _Statistics() for name in outputs}
        # By padding pattern and output.
        self._deviations: dict[tuple[str, str], list[Deviation]] = {}
        # The reference's reason for each case that it did not take.
        self._rejections: list[str] = []

    def add(
        self,
        case: Case,
        got: Sequence[Any],
        want: Sequence[Any],
        find_allowances: Callable[[], Sequence[float]],
        is_tie: Callable[[str, float], bool],
    ) -> None:
        """Compares the candidate's outputs (`got`) with the reference's (`want`) for one case.

        The two functions tell whether rounding explains a difference: see `rounding_allowances` and `follows_a_tie`.
        They run the models again, so they are called only when an output is beyond its limit.
        """
        allowances = functools.cache(find_allowances)
        may_excuse = not self.tolerance.exact and not self.tolerance.is_coarse and not self.mismatch
        for position, name in enumerate(self._all_outputs):
            if name not in self._compared_outputs:
                continue
            actual = as_array(got[position])
            expected = as_array(want[position])
            self._update_statistics(case, name, actual, expected)
            limit = self.tolerance.limit(name, self._statistics[name].spread)
            deviation = measure(actual, expected, limit)
            if may_excuse and not deviation.passed:
                deviation = measure(actual, expected, limit, allowances()[position])
                if deviation.passed:
                    self.warnings.append(f"output {name!r} magnifies rounding, and was allowed its own sensitivity")
                elif is_tie(name, _share_of_wrong_labels(actual, expected)):
                    self.warnings.append(f"output {name!r} differed after a near tie between values that agree")
                    deviation = Deviation(passed=True, largest=0.0)
            if case.has_nan and not self.tolerance.may_lose_nans:
                deviation = lost_nan(actual, expected) or deviation
            self._record(case, name, deviation, expected.shape)

    def skip(self, case: Case, reason: str) -> None:
        """Notes that the reference does not take the case. For uneven sizes that is expected, and not counted."""
        if not case.uneven:
            self._rejections.append(reason)

    def skip_longer_mask(self) -> None:
        """Notes that the candidate refuses a case on purpose. See `refuses_longer_mask`."""
        self.warnings.append(
            f"{self._candidate_label} takes fewer shapes than {self._reference_label}: "
            "the mask of a bidirectional layer must be as long as its data"
        )

    def refuse(self, case: Case, reason: str) -> None:
        """Fails every output, since the candidate does not take a case that the reference takes."""
        if case.uneven:
            shapes = ", ".join(f"{name!r} is {list(array.shape)}" for name, array in case.feeds.items())
            reason = f"it takes fewer shapes than {self._reference_label}, and refuses inputs where {shapes}: {reason}"
        deviation = Deviation(passed=False, problem=f"was not computed by {self._candidate_label}: {reason}")
        for name in self._compared_outputs:
            self._record(case, name, deviation, shape=())

    def weak_outputs(self) -> list[str]:
        """The outputs that the inputs barely changed, so that their agreement proves little."""
        weak = []
        for name, statistics in self._statistics.items():
            limit = self.tolerance.limit(name, statistics.spread)
            if statistics.spread.is_weak(limit):
                weak.append(name)
        return weak

    def label_outputs(self) -> list[str]:
        """The outputs that hold labels or other decisions, which hide any difference too small to change them."""
        return [name for name, seen in self._statistics.items() if seen.spread.rows and not seen.spread.is_float]

    def warn_of_weakness(self, outputs: Sequence[str]) -> None:
        self.warnings += [f"the check of output {name!r} was weak: the inputs barely change it" for name in outputs]

    def result(self) -> Comparison:
        """The verdict on all cases so far."""
        grid = []
        all_deviations = []
        for (pattern, output), deviations in self._deviations.items():
            passed = all(deviation.passed for deviation in deviations)
            grid.append(Difference(pattern, output, _largest(deviations), passed))
            all_deviations += deviations
        quantised: tuple[QuantisedOutput, ...] = ()
        if self.tolerance.is_coarse:
            quantised = tuple(self._coarse_result(name) for name in self._compared_outputs)
        failure = None
        if self.mismatch:
            failure = _with_passing_atol(self.mismatch.as_failure(), all_deviations)
        parity = self._verdict(failure, _largest(all_deviations), quantised)
        warnings = tuple(dict.fromkeys([*self.warnings, *self._warnings_of_uncompared_values()]))
        return Comparison(self._provider, parity, tuple(grid), failure, warnings, quantised=quantised)

    def _update_statistics(self, case: Case, name: str, got: Array, want: Array) -> None:
        """Adds one output of one case to that output's statistics. A case with NaN inputs adds only to the spread."""
        statistics = self._statistics[name]
        statistics.spread.add(want)
        if case.has_nan:
            return
        statistics.count_values(got, want)
        if self.tolerance.is_coarse:
            statistics.count_labels(got, want)

    def _record(self, case: Case, output: str, deviation: Deviation, shape: tuple[int, ...]) -> None:
        """Stores one outcome, and keeps it as the mismatch to report if it is the first to fail."""
        self._deviations.setdefault((case.pattern, output), []).append(deviation)
        if not deviation.passed and not self.mismatch:
            self.mismatch = Mismatch(case, output, shape, deviation)

    def _verdict(self, failure: Failure | None, largest: float | None, quantised: Sequence[QuantisedOutput]) -> Parity:
        """Decides between failed, not run and passed. `largest` is the largest difference that was measured."""
        reference = self._reference_label
        if failure:
            return Parity("failed", largest, failure.message)
        if self._rejections and not self._deviations:
            detail = f"{reference} rejected the inputs ({self._rejections[0]}); {advice.other_inputs()}"
            return Parity("not_run", detail=detail)
        if largest is None:
            remedy = advice.unless_given("inputs", "pass --inputs", instead="pass other inputs")
            return Parity("not_run", detail=f"{reference} gave no finite, stable output to compare; {remedy}")
        # A coarse comparison is judged at its end, when the whole spread is known.
        for output in quantised:
            problem = _coarse_problem(output)
            if problem and output.output not in self.tolerance.fed_back:
                return Parity("failed", largest, problem)
        if self._rejections:
            detail = f"{len(self._rejections)} cases were skipped, since {reference} rejects their sizes"
            return Parity("passed", largest, detail)
        return Parity("passed", largest)

    def _warnings_of_uncompared_values(self) -> list[str]:
        """One warning for each output with values that were not compared, since the reference's were not finite."""
        warnings = []
        for name, statistics in self._statistics.items():
            if not statistics.uncompared:
                continue
            warning = (
                f"{statistics.uncompared} of {statistics.float_values} values of output {name!r} were not compared: "
                f"{self._reference_label} gives NaN or overflows there"
            )
            if statistics.finite_in_candidate:
                warning += f", and {self._candidate_label} gives numbers for {statistics.finite_in_candidate} of them"
            warnings.append(warning)
        return warnings

    def _coarse_result(self, name: str) -> QuantisedOutput:
        """Sums up one output over all cases: its agreeing labels, and for floats its largest error and spread."""
        seen = self._statistics[name]
        if not seen.spread.is_float:
            return QuantisedOutput(name, None, None, seen.labels, seen.labels_agreeing)
        deviations = []
        for (_, output), of_pattern in self._deviations.items():
            if output == name:
                deviations += of_pattern
        return QuantisedOutput(name, _largest(deviations), float(seen.spread.scale), seen.labels, seen.labels_agreeing)


def _share_of_wrong_labels(got: Array, want: Array) -> float:
    """The share of an output's labels that differ. It is 1 for an output that holds no labels."""
    if want.dtype.kind == "f" or got.shape != want.shape or not want.size:
        return 1.0
    return float(np.mean(got != want))


def _coarse_problem(output: QuantisedOutput) -> str | None:
    """Says how an output is too far off even for a coarse comparison. None if it is close enough."""
    name = output.output
    if output.error is not None and output.spread is not None:
        if output.error > COARSE_SHARE * output.spread:
            return f"output {name!r} is off by {output.error:.2g}, over a tenth of its spread of {output.spread:.2g}"
    elif output.labels_agreeing < (1 - COARSE_SHARE) * output.labels:
        return f"only {output.labels_agreeing} of {output.labels} labels of output {name!r} agree"
    return None


def _largest(deviations: list[Deviation]) -> float | None:
    """The largest difference that was measured, if any was."""
    return max((deviation.largest for deviation in deviations if deviation.largest is not None), default=None)


def _with_passing_atol(failure: Failure, all_deviations: list[Deviation]) -> Failure:
    """Adds to a failure the `--atol` under which every case would have passed, if there is such a tolerance."""
    needed = []
    for deviation in all_deviations:
        if deviation.passed:
            needed.append(deviation.largest or 0.0)
        elif deviation.passing_atol is None:
            return replace(failure, passing_atol=None)
        else:
            needed.append(deviation.passing_atol)
    atol = max(needed)
    return replace(failure, passing_atol=atol, message=f"{failure.message}; --atol {atol:g} would have passed")
