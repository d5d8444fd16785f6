"""Turns pairs of outputs into a verdict, wherever they were computed: passed, failed, or could not tell."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from maskfuse.graph.protos import Array
from maskfuse.parity.deviation import Deviation, as_array, comparable, lost_nan, measure
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.tolerance import COARSE_SHARE, Spread, Tolerance
from maskfuse.report import Comparison, Difference, Failure, Parity, QuantisedOutput


class Tally:
    """Call `add`, `skip` or `refuse` for each case, and then `result`. The labels name the two sides in messages.

    The outputs that are `sampled` come of random numbers, and are not compared.
    """

    def __init__(
        self,
        outputs: Sequence[str],
        tolerance: Tolerance,
        provider: str,
        reference: str,
        candidate: str,
        sampled: Collection[str] = (),
    ) -> None:
        self._every_output = list(outputs)
        self.outputs = [name for name in outputs if name not in sampled]
        self.tolerance, self.provider = tolerance, provider
        self.reference, self.candidate = reference, candidate
        self.failure: Failure | None = None
        self.warnings = [
            f"output {name!r} comes of random numbers, and was not compared" for name in outputs if name in sampled
        ]
        self._spreads = {name: Spread() for name in outputs}
        self._deviations: dict[tuple[str, str], list[Deviation]] = {}
        self._rejections: list[str] = []
        # For each output: its values, those that were not compared, and those of them that the candidate has.
        self._counts = {name: np.zeros(3, int) for name in outputs}
        # For each output: its top labels, and those that agree.
        self._labels = {name: np.zeros(2, int) for name in outputs}

    def add(
        self,
        case: Case,
        got: Sequence[Any],
        want: Sequence[Any],
        noises: Callable[[], Sequence[float]],
        is_tie: Callable[[str, float], bool],
    ) -> None:
        """The last two are asked only after a difference. See `noise_of` and `follows_a_tie`."""
        allowances: Sequence[float] | None = None
        may_allow = not self.tolerance.exact and not self.tolerance.is_coarse and not self.failure
        for position, (name, *pair) in enumerate(zip(self._every_output, got, want, strict=True)):
            if name not in self.outputs:
                continue
            ours, theirs = map(as_array, pair)
            self._spreads[name].add(theirs)
            if not case.has_nan:
                self._count(name, ours, theirs)
            limit = self.tolerance.limit(name, self._spreads[name])
            deviation = measure(ours, theirs, limit)
            if not deviation.passed and may_allow:
                allowances = allowances or noises()
                deviation = measure(ours, theirs, limit, allowances[position])
                if deviation.passed:
                    self.warnings.append(f"output {name!r} magnifies rounding, and was allowed its own sensitivity")
            has_labels = theirs.dtype.kind != "f" and ours.shape == theirs.shape and theirs.size
            if not deviation.passed and may_allow and is_tie(name, float(np.mean(ours != theirs)) if has_labels else 1):
                self.warnings.append(f"output {name!r} differed after a near tie between values that agree")
                deviation = Deviation(True, 0.0)
            needs_nans = case.has_nan and not self.tolerance.may_lose_nans
            self._record(case, name, (needs_nans and lost_nan(ours, theirs)) or deviation, theirs.shape)

    def skip(self, case: Case, reason: str) -> None:
        """The reference does not take the case."""
        if not case.uneven:
            self._rejections.append(reason)

    def skip_longer_mask(self) -> None:
        """The candidate refuses the case on purpose. See `refuses_longer_mask`."""
        self.warnings.append(
            f"{self.candidate} takes fewer shapes than {self.reference}: "
            "the mask of a bidirectional layer must be as long as its data"
        )

    def refuse(self, case: Case, reason: str) -> None:
        """The reference takes the case, and the candidate does not."""
        if case.uneven:
            shapes = ", ".join(f"{name!r} is {list(array.shape)}" for name, array in case.feeds.items())
            reason = f"it takes fewer shapes than {self.reference}, and refuses inputs where {shapes}: {reason}"
        for name in self.outputs:
            self._record(case, name, Deviation(False, problem=f"was not computed by {self.candidate}: {reason}"), ())

    def weak_outputs(self) -> list[str]:
        """Those that the inputs barely moved, so that their agreement proves little."""
        return [name for name, spread in self._spreads.items() if spread.is_weak(self.tolerance.limit(name, spread))]

    def coarse_outputs(self) -> list[str]:
        """Labels and other decisions, which hide any difference that does not tip them."""
        return [name for name, spread in self._spreads.items() if spread.rows and not spread.is_float]

    def warn_of_weakness(self, outputs: Sequence[str]) -> None:
        self.warnings += [f"the check of output {name!r} was weak: the inputs barely change it" for name in outputs]

    def _count(self, name: str, got: Array, want: Array) -> None:
        has_classes = want.dtype.kind == "f" and want.ndim > 1 and want.shape[-1] > 1
        if self.tolerance.is_coarse and got.shape == want.shape and (has_classes or want.dtype.kind != "f"):
            agree = got.argmax(-1) == want.argmax(-1) if has_classes else np.asarray(got == want)
            self._labels[name] += agree.size, np.count_nonzero(agree)
        if want.dtype.kind == got.dtype.kind == "f" and got.shape == want.shape:
            unknown = ~comparable(want)
            self._counts[name] += want.size, np.count_nonzero(unknown), np.count_nonzero(np.isfinite(got[unknown]))

    def _record(self, case: Case, output: str, deviation: Deviation, shape: tuple[int, ...]) -> None:
        self._deviations.setdefault((case.pattern, output), []).append(deviation)
        if not deviation.passed and not self.failure:
            self.failure = _failure_of(case, output, deviation, shape)

    def result(self) -> Comparison:
        grid = tuple(
            Difference(pattern, output, _largest(deviations), all(deviation.passed for deviation in deviations))
            for (pattern, output), deviations in self._deviations.items()
        )
        every = [deviation for deviations in self._deviations.values() for deviation in deviations]
        failure = self.failure
        largest = _largest(every)
        label = self.reference
        outputs = tuple(map(self._coarse_result, self.outputs)) if self.tolerance.is_coarse else ()
        if failure:
            failure = _with_passing_atol(failure, every)
            parity = Parity("failed", largest, failure.message)
        elif not every and self._rejections:
            parity = Parity(
                "not_run", detail=f"{label} rejected the inputs ({self._rejections[0]}); pass --inputs or --shape"
            )
        elif largest is None:
            parity = Parity("not_run", detail=f"{label} gave no finite, stable output to compare; pass --inputs")
        elif too_far := next(filter(None, map(_too_far, outputs)), None):
            parity = Parity("failed", largest, too_far)
        else:
            skipped = f"{len(self._rejections)} cases were skipped, since {label} rejects their sizes"
            parity = Parity("passed", largest, skipped if self._rejections else None)
        uncompared = [
            f"{unknown} of {total} values of output {name!r} were not compared: {label} gives NaN or overflows there"
            + (f", and {self.candidate} gives numbers for {numbers} of them" if numbers else "")
            for name, (total, unknown, numbers) in self._counts.items()
            if unknown
        ]
        warnings = tuple(dict.fromkeys([*self.warnings, *uncompared]))
        return Comparison(self.provider, parity, grid, failure, warnings, quantised=outputs)

    def _coarse_result(self, name: str) -> QuantisedOutput:
        spread = self._spreads[name]
        errors = [each for (_, output), own in self._deviations.items() if output == name for each in own]
        measured = (_largest(errors), float(spread.scale)) if spread.is_float else (None, None)
        return QuantisedOutput(name, *measured, *self._labels[name].tolist())


def _too_far(output: QuantisedOutput) -> str | None:
    """A coarse comparison is judged at its end, when the whole spread is known."""
    if output.error is not None and output.spread is not None:
        is_far = output.error > COARSE_SHARE * output.spread
        return (
            f"output {output.output!r} is off by {output.error:.2g}, over a tenth of its spread of {output.spread:.2g}"
            if is_far
            else None
        )
    is_far = output.labels_agreeing < (1 - COARSE_SHARE) * output.labels
    return (
        f"only {output.labels_agreeing} of {output.labels} labels of output {output.output!r} agree" if is_far else None
    )


def _largest(deviations: list[Deviation]) -> float | None:
    return max((deviation.largest for deviation in deviations if deviation.largest is not None), default=None)


def _with_passing_atol(failure: Failure, every: list[Deviation]) -> Failure:
    """The tolerance to report is the one that every case would have passed."""
    needed = [deviation.passing_atol for deviation in every if not deviation.passed]
    if None in needed:
        return dataclasses.replace(failure, passing_atol=None)
    atol = max(filter(None, [*needed, *(deviation.largest for deviation in every if deviation.passed)]))
    return dataclasses.replace(
        failure, passing_atol=atol, message=f"{failure.message}; --atol {atol:g} would have passed"
    )


def _failure_of(case: Case, output: str, deviation: Deviation, shape: tuple[int, ...]) -> Failure:
    row = step = None
    if index := deviation.index:
        if shape[:2] == (case.steps, case.batch) != (case.batch, case.steps):
            step, row = index[:2]
        elif shape[0] == case.batch:
            row = index[0]
            step = index[1] if shape[1:2] == (case.steps,) else None
    place = "".join(f", {what} {number}" for what, number in (("row", row), ("step", step)) if number is not None)
    where = f" at {list(deviation.index)}" if deviation.index else ""
    message = f"pattern {case.pattern!r}, output {output!r}{place}: the value{where} {deviation.problem}"
    return Failure(case.pattern, output, message, deviation.index, row, step, deviation.passing_atol, case.feeds)
