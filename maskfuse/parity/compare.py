"""The one loop over cases: runs a reference and a candidate on each, and compares them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from maskfuse.errors import MaskfuseError, UncheckedError
from maskfuse.parity.deviation import conformed
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.parity.longer_masks import refuses_longer_mask
from maskfuse.parity.quirks import without_empty_reversals
from maskfuse.parity.rounding import follows_a_tie, rounding_allowances
from maskfuse.parity.runners import Run, Runner, counterparts
from maskfuse.parity.sampled import sampling_in
from maskfuse.parity.tails import TensorPair, values_before
from maskfuse.parity.tally import Tally
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison, Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected

# Shows a line of progress to the user.
Announce = Callable[[str], None]
_BEST_TO_WORST = ("passed", "not_run", "failed")


def not_run(provider: str, reason: str) -> Comparison:
    return Comparison(provider, Parity("not_run", detail=reason))


def failed(provider: str, reason: str) -> Comparison:
    return Comparison(provider, Parity("failed", detail=reason))


def worst(checks: Sequence[Parity]) -> Parity:
    """The check with the worst status. Among several of that status, the one with the largest difference."""
    return max(checks, key=lambda check: (_BEST_TO_WORST.index(check.status), check.max_difference or 0))


def on_generated(generator: Generator, attempt: Callable[[list[Case]], Comparison]) -> Comparison:
    """Makes a comparison on the generator's usual cases. If that cannot be run, tries cases of other sizes."""
    try:
        first_result = attempt(generator.cases())
        if first_result.parity.status != "not_run":
            return first_result
        other_cases = generator.cases_of_other_sizes()
        if not other_cases:
            return first_result
        second_result = attempt(other_cases)
    except NoInputs as error:
        return not_run(generator.provider, str(error))
    return first_result if second_result.parity.status == "not_run" else second_result


def compare(
    reference: Runner,
    candidate: Runner,
    cases: Sequence[Case],
    tolerance: Tolerance,
    announce: Announce = lambda _: None,
    looks_inside: bool = True,
) -> Comparison:
    """Runs both sides on each case, and gives the verdict.

    Cases that the reference rejects are skipped, and a case that the candidate alone rejects is a failure.
    If the reference crashes or hangs on a usual case, nothing can be said, and MaskfuseError is raised.

    With `looks_inside`, where an output could hide a fault, the tensor that it is computed from is compared too.
    """
    is_elsewhere = candidate.runtime is not reference.runtime or not reference.is_onnx
    tolerance = replace(tolerance, elsewhere=is_elsewhere)
    # Other runtimes, and int8, treat NaN differently.
    if is_elsewhere or tolerance.is_coarse:
        cases = [case for case in cases if not case.has_nan]
    if not reference.is_onnx:
        # All inputs of a Keras model have one batch.
        cases = [case for case in cases if not case.has_uneven_rows]
    tally = _run_cases(reference, candidate, cases, tolerance, announce)
    if isinstance(tally, Comparison):
        return tally
    if not looks_inside or tally.mismatch or tolerance.is_coarse:
        return tally.result()
    return _after_looking_inside(tally, reference, candidate, cases, announce)


def _after_looking_inside(
    tally: Tally, reference: Runner, candidate: Runner, cases: Sequence[Case], announce: Announce
) -> Comparison:
    """The verdict, once the inner tensors before each doubtful output have been compared as well.

    An output is doubtful if it holds labels, or if it is weak: the inputs barely change it. A weak output gets a
    warning, unless the inputs do change the tensor before it.
    """
    weak_outputs = tally.weak_outputs()
    before = _tensors_before_doubtful_outputs(tally, reference, candidate)
    # From each inner tensor's name in the reference to its name in the candidate.
    inner_names = {pair.in_reference: pair.in_candidate for pair in before.values()}
    is_one_to_one = len(set(inner_names.values())) == len(inner_names)
    if inner_names and is_one_to_one:
        inner_reference = reference.showing(inner_names.keys())
        inner_candidate = candidate.showing(inner_names.values())
        inner = _run_cases(inner_reference, inner_candidate, cases, tally.tolerance, announce, by_position=True)
        if isinstance(inner, Tally):
            if inner.mismatch and inner.mismatch.deviation.index is not None:
                return _with_hidden_failure(tally.result(), inner, before)
            confirmed = _outputs_confirmed_by(inner, before)
            weak_outputs = [name for name in weak_outputs if name not in confirmed]
    tally.warn_of_weakness(weak_outputs)
    return tally.result()


def _tensors_before_doubtful_outputs(tally: Tally, reference: Runner, candidate: Runner) -> dict[str, TensorPair]:
    """For each output that is weak or holds labels: the inner tensor to compare, if there is one."""
    doubtful = list(dict.fromkeys([*tally.weak_outputs(), *tally.label_outputs()]))
    # A tolerance that the user has set is for the outputs alone.
    if not doubtful or not reference.is_onnx or tally.tolerance.exact:
        return {}
    return values_before(reference.model, candidate.model, doubtful)


def _outputs_confirmed_by(inner: Tally, before: Mapping[str, TensorPair]) -> set[str]:
    """The outputs whose inner tensors agreed, and changed enough with the inputs to have shown a fault."""
    if not inner.result().passed:
        return set()
    weak_tensors = inner.weak_outputs()
    return {output for output, pair in before.items() if pair.in_reference not in weak_tensors}


def _with_hidden_failure(outer: Comparison, inner: Tally, before: Mapping[str, TensorPair]) -> Comparison:
    """The verdict where the outputs agree (`outer`), but the tensors before them (`inner`) do not.

    The grid still lists the outputs. An entry is marked as failed if the tensor before its output failed.
    """
    mismatch = inner.mismatch
    assert mismatch
    inner_result = inner.result()
    tensor_before = {output: pair.in_reference for output, pair in before.items()}
    failed_tensors = {(entry.pattern, entry.output) for entry in inner_result.grid if not entry.passed}
    grid = []
    for entry in outer.grid:
        has_failed = (entry.pattern, tensor_before.get(entry.output)) in failed_tensors
        grid.append(replace(entry, passed=not has_failed))
    output = next(name for name, tensor in tensor_before.items() if tensor == mismatch.output)
    message = f"output {output!r} hides a difference in the values before it: {mismatch.describe(noun='tensor')}"
    failure = replace(mismatch.as_failure(), output=output, message=message, index=None, passing_atol=None)
    parity = Parity("failed", inner_result.parity.max_difference, message)
    return Comparison(outer.provider, parity, tuple(grid), failure)


def _run_cases(
    reference: Runner,
    candidate: Runner,
    cases: Sequence[Case],
    tolerance: Tolerance,
    announce: Announce,
    by_position: bool = False,
) -> Tally | Comparison:
    """Runs both sides on each case, and returns the tally. If the cases cannot be run at all, returns a verdict.

    With `by_position`, outputs are paired by their order, whatever their names.
    """
    provider = reference.runtime.provider
    sampling = sampling_in(reference.model)
    if sampling.hides_too_much:
        reason = f"{reference.label} draws random numbers ({sampling.op})"
        return not_run(provider, f"{reason}; export it with training=False, or give the values before them as outputs")
    tally = Tally(reference.model.outputs, tolerance, provider, reference.label, candidate.label, sampling.outputs)
    if not by_position:
        candidate = _with_outputs_in_order(candidate, reference.model.outputs)
    source = reference.model
    if not tolerance.elsewhere:
        candidate = replace(candidate, model=without_empty_reversals(candidate.model, source))
    reference = replace(reference, model=without_empty_reversals(source, source))
    with contextlib.ExitStack() as sessions:
        try:
            run_reference = sessions.enter_context(reference.started(is_reference=True))
        except Rejected as error:
            return not_run(provider, f"{reference.runtime.title} cannot load {reference.label}: {error}")
        except Crashed as error:
            raise _cannot_be_checked(reference, error) from error
        try:
            run_candidate = sessions.enter_context(candidate.started())
        except (Rejected, Crashed) as error:
            return failed(provider, f"cannot load {candidate.label}: {error}")
        loaded = _LoadedPair(reference, candidate, run_reference, run_candidate, tally)
        for number, case in enumerate(cases, 1):
            announce(f"case {number} of {len(cases)}")
            can_go_on = loaded.try_case(case, usual_steps=cases[0].steps)
            if not can_go_on:
                break
    tally.warnings += candidate.warnings
    return tally


def _with_outputs_in_order(candidate: Runner, reference_outputs: Sequence[str]) -> Runner:
    """The candidate, with its counterparts of the reference's outputs first and in the same order."""
    wanted = counterparts(reference_outputs, candidate.model.outputs)
    if wanted == candidate.model.outputs[: len(reference_outputs)]:
        return candidate
    return candidate.with_model(candidate.model.with_outputs_first(wanted))


@dataclass(frozen=True)
class _LoadedPair:
    """The two sides of a comparison while their models are loaded, and the tally of their results."""

    reference: Runner
    candidate: Runner
    run_reference: Run
    run_candidate: Run
    tally: Tally

    def try_case(self, case: Case, usual_steps: int | None) -> bool:
        """Runs both sides on one case, and tallies the outcome. Returns False if the candidate has crashed."""
        want = self._expected_outputs(case, usual_steps)
        if want is None:
            return True
        if case.uneven and refuses_longer_mask(self.candidate.model, self.candidate.fed(case.feeds)):
            self.tally.skip_longer_mask()
            return True
        try:
            got = self.run_candidate(case, want)[: len(want)]
        except (Rejected, Crashed) as error:
            self.tally.refuse(case, str(error))
            return not isinstance(error, Crashed)
        self._add_to_tally(case, got, want)
        return True

    def _expected_outputs(self, case: Case, usual_steps: int | None) -> list[Any] | None:
        """The reference's outputs. If the reference does not take the case, tallies it as skipped and gives None."""
        try:
            return self.run_reference(case, ())
        except Rejected as error:
            self.tally.skip(case, str(error))
        except Crashed as error:
            # A native node may abort on axes that do not fit together, or when pooling a single step leaves none.
            may_not_fit = case.uneven or (case.steps == 1 and usual_steps != 1)
            if not may_not_fit:
                raise _cannot_be_checked(self.reference, error) from error
            self.tally.skip(case, str(error))
            self.reference.runtime.restart()
        return None

    def _add_to_tally(self, case: Case, got: list[Any], want: list[Any]) -> None:
        """Hands the candidate's outputs `got` and the reference's `want` to the tally.

        The tally also gets two ways to excuse a difference: sensitivity to rounding, and a tie between scores.
        """
        tolerance = self.tally.tolerance
        if tolerance.elsewhere:
            got = [conformed(actual, expected) for actual, expected in zip(got, want, strict=True)]
        filled_want = [_with_gaps_filled(expected, actual) for actual, expected in zip(got, want, strict=True)]
        # Sensitivity to rounding is measured by changing weights, which only an ONNX model allows.
        if self.reference.is_onnx:
            find_allowances = functools.partial(rounding_allowances, self.reference, case, want)
        else:
            find_allowances = functools.partial(rounding_allowances, self.candidate, case, got)
        is_tie = functools.partial(follows_a_tie, self.reference, self.candidate, case, tolerance)
        self.tally.add(case, got, filled_want, find_allowances, is_tie)


def _with_gaps_filled(expected: Any, actual: Any) -> Any:
    """A reference may give a masked array, to leave some values open. Those are taken from the candidate."""
    if np.ma.isMaskedArray(expected):
        return np.where(expected.mask, actual, expected.data)
    return expected


def _cannot_be_checked(runner: Runner, error: Crashed) -> MaskfuseError:
    return UncheckedError(f"{error} on {runner.label}, so it cannot be checked")
