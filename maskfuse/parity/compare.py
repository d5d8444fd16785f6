"""The one loop over cases: runs a reference and a candidate on each, and compares them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from maskfuse.errors import MaskfuseError
from maskfuse.parity.deviation import conformed
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.parity.longer_masks import refuses_longer_mask
from maskfuse.parity.quirks import without_empty_reversals
from maskfuse.parity.rounding import follows_a_tie, noise_of
from maskfuse.parity.runners import Run, Runner, counterparts
from maskfuse.parity.sampled import sampling_in
from maskfuse.parity.tails import values_before
from maskfuse.parity.tally import Tally
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison, Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected

Announce = Callable[[str], None]


def not_run(provider: str, reason: str) -> Comparison:
    return Comparison(provider, Parity("not_run", detail=reason))


def failed(provider: str, reason: str) -> Comparison:
    return Comparison(provider, Parity("failed", detail=reason))


def worst(checks: Sequence[Parity]) -> Parity:
    order = ("passed", "not_run", "failed")
    return max(checks, key=lambda check: (order.index(check.status), check.max_difference or 0))


def on_generated(generator: Generator, attempt: Callable[[list[Case]], Comparison]) -> Comparison:
    """Where the usual sizes get nowhere, others are tried."""
    try:
        result = attempt(generator.cases())
        if result.parity.status != "not_run" or not (spare := generator.cases_of_other_sizes()):
            return result
        again = attempt(spare)
    except NoInputs as error:
        return not_run(generator.provider, str(error))
    return result if again.parity.status == "not_run" else again


def compare(
    reference: Runner,
    candidate: Runner,
    cases: Sequence[Case],
    tolerance: Tolerance,
    announce: Announce = lambda _: None,
    looks_inside: bool = True,
) -> Comparison:
    """Cases that the reference rejects are skipped, and a case that the candidate alone rejects is a failure.

    If the reference crashes or hangs on a usual case, nothing can be said, and that raises.

    With `looks_inside`, where an output shows too little, the values before it are compared.
    """
    is_elsewhere = candidate.runtime is not reference.runtime or not reference.is_onnx
    tolerance = dataclasses.replace(tolerance, elsewhere=is_elsewhere)
    # Other runtimes, and int8, have their own ways with NaN.
    if is_elsewhere or tolerance.is_coarse:
        cases = [case for case in cases if not case.has_nan]
    if not reference.is_onnx:
        # All inputs of a Keras model have one batch.
        cases = [case for case in cases if not case.has_uneven_rows]
    tally = _judge(reference, candidate, cases, tolerance, announce)
    if isinstance(tally, Comparison):
        return tally
    if not looks_inside or tally.failure or tolerance.is_coarse:
        return tally.result()
    return _after_looking_inside(tally, reference, candidate, cases, announce)


def _after_looking_inside(
    tally: Tally, reference: Runner, candidate: Runner, cases: Sequence[Case], announce: Announce
) -> Comparison:
    """Compares the values before each output that shows too little, and warns of those for which that did not help."""
    weak = tally.weak_outputs()
    doubtful = list(dict.fromkeys([*weak, *tally.coarse_outputs()]))
    before: dict[str, tuple[str, str]] = {}
    # The user's tolerance is for the outputs alone.
    if doubtful and reference.is_onnx and not tally.tolerance.exact:
        before = values_before(reference.model, candidate.model, doubtful)
    pairs = dict(before.values())
    if pairs and len(set(pairs.values())) == len(pairs):
        showing = reference.showing(pairs), candidate.showing(pairs.values())
        inner = _judge(*showing, cases, tally.tolerance, announce, by_position=True)
        if isinstance(inner, Tally) and inner.failure and inner.failure.index is not None:
            return _with_hidden_failure(tally.result(), inner.result(), before)
        if isinstance(inner, Tally) and inner.result().passed:
            telling = set(pairs) - set(inner.weak_outputs())
            weak = [name for name in weak if name not in before or before[name][0] not in telling]
    tally.warn_of_weakness(weak)
    return tally.result()


def _with_hidden_failure(outer: Comparison, inner: Comparison, before: dict[str, tuple[str, str]]) -> Comparison:
    """The grid stays that of the outputs, with each failed where the values before it did."""
    assert inner.failure
    sources = {output: pair[0] for output, pair in before.items()}
    output = next(name for name, source in sources.items() if source == inner.failure.output)
    wrong = {(entry.pattern, entry.output) for entry in inner.grid if not entry.passed}
    grid = tuple(
        dataclasses.replace(entry, passed=(entry.pattern, sources.get(entry.output)) not in wrong)
        for entry in outer.grid
    )
    detail = inner.failure.message.partition("; --atol")[0].replace(", output ", ", tensor ", 1)
    message = f"output {output!r} hides a difference in the values before it: {detail}"
    failure = dataclasses.replace(inner.failure, output=output, message=message, index=None, passing_atol=None)
    return Comparison(outer.provider, Parity("failed", inner.parity.max_difference, message), grid, failure)


def _judge(
    reference: Runner,
    candidate: Runner,
    cases: Sequence[Case],
    tolerance: Tolerance,
    announce: Announce,
    by_position: bool = False,
) -> Tally | Comparison:
    """Returns the tally of the cases, or the verdict itself if one of the two cannot be loaded."""
    provider, names = reference.runtime.provider, reference.model.outputs
    sampling = sampling_in(reference.model)
    if sampling.hides_too_much:
        reason = f"{reference.label} draws random numbers ({sampling.op})"
        return not_run(provider, f"{reason}; export it with training=False, or give the values before them as outputs")
    tally = Tally(names, tolerance, provider, reference.label, candidate.label, sampling.outputs)
    theirs = candidate.model.outputs[: len(names)] if by_position else counterparts(names, candidate.model.outputs)
    if theirs != candidate.model.outputs[: len(names)]:
        candidate = candidate.with_model(candidate.model.with_outputs_first(theirs))
    source = reference.model
    if not tolerance.elsewhere:
        candidate = dataclasses.replace(candidate, model=without_empty_reversals(candidate.model, source))
    reference = dataclasses.replace(reference, model=without_empty_reversals(source, source))
    with contextlib.ExitStack() as sessions:
        try:
            expect = sessions.enter_context(reference.started(is_reference=True))
        except Rejected as error:
            return not_run(provider, f"{reference.runtime.title} cannot load {reference.label}: {error}")
        except Crashed as error:
            raise _unchecked(reference, error) from error
        try:
            run = sessions.enter_context(candidate.started())
        except (Rejected, Crashed) as error:
            return failed(provider, f"cannot load {candidate.label}: {error}")
        for number, case in enumerate(cases, 1):
            announce(f"case {number} of {len(cases)}")
            if not _try(tally, (reference, candidate), (expect, run), case, is_first_size=case.steps == cases[0].steps):
                break
    tally.warnings += candidate.warnings
    return tally


def _try(tally: Tally, runners: tuple[Runner, Runner], runs: tuple[Run, Run], case: Case, is_first_size: bool) -> bool:
    """Returns whether both can go on."""
    (reference, candidate), tolerance = runners, tally.tolerance
    try:
        want = runs[0](case, ())
    except Rejected as error:
        tally.skip(case, str(error))
        return True
    except Crashed as error:
        # A native node may abort on axes that do not fit together, or where pooling leaves no steps of a single one.
        may_be_unfit = case.uneven or (case.steps == 1 and not is_first_size)
        if not may_be_unfit:
            raise _unchecked(reference, error) from error
        tally.skip(case, str(error))
        reference.runtime.restart()
        return True
    if case.uneven and refuses_longer_mask(candidate.model, candidate.fed(case.feeds)):
        tally.skip_longer_mask()
        return True
    try:
        got = runs[1](case, want)[: len(want)]
    except (Rejected, Crashed) as error:
        tally.refuse(case, str(error))
        return not isinstance(error, Crashed)
    got = [conformed(*pair) for pair in zip(got, want, strict=True)] if tolerance.elsewhere else got
    # A reference that masks some of its values says nothing of them.
    known = [np.where(w.mask, g, w.data) if np.ma.isMaskedArray(w) else w for g, w in zip(got, want, strict=True)]
    noises = functools.partial(
        noise_of, reference if reference.is_onnx else candidate, case, want if reference.is_onnx else got
    )
    tally.add(case, got, known, noises, functools.partial(follows_a_tie, runners, case, tolerance))
    return True


def _unchecked(runner: Runner, error: Crashed) -> MaskfuseError:
    return MaskfuseError(f"{error} on {runner.label}, so it cannot be checked")
