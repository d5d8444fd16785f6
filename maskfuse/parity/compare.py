"""Runs two models on the same cases and compares them."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from maskfuse.errors import MaskfuseError
from maskfuse.graph.protos import NATIVE_OPS, all_nodes
from maskfuse.parity.elsewhere import conformed
from maskfuse.parity.inputs import Case
from maskfuse.parity.quirks import steadied
from maskfuse.parity.rounding import follows_a_tie, noise_of
from maskfuse.parity.subject import Subject, counterparts, feeds_for
from maskfuse.parity.tails import values_before
from maskfuse.parity.tally import Tally
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison, Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime, Session

_RANDOM_OPS = {"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Multinomial", "Bernoulli"}

Announce = Callable[[str], None]


def not_run(provider: str, reason: str) -> Comparison:
    return Comparison(provider, Parity("not_run", detail=reason))


def failed(provider: str, reason: str) -> Comparison:
    return Comparison(provider, Parity("failed", detail=reason))


def compare(
    runtime: Runtime,
    reference: Subject,
    candidate: Subject,
    cases: Sequence[Case],
    tolerance: Tolerance,
    announce: Announce = lambda _: None,
    away: Runtime | None = None,
) -> Comparison:
    """Cases that the reference rejects are skipped. If it crashes or hangs, nothing can be said, and that raises.

    The candidate runs in `away`, if that is given. Where an output shows too little, the values before it are compared.
    """
    away = away or runtime
    tolerance = dataclasses.replace(tolerance, elsewhere=away is not runtime)
    tally = _run_pair(runtime, away, reference, candidate, cases, tolerance, announce)
    if isinstance(tally, Comparison):
        return tally
    weak = tally.weak_outputs()
    doubtful = list(dict.fromkeys([*weak, *tally.coarse_outputs()]))
    # The user's tolerance is for the outputs alone.
    if doubtful and not tally.failure and not tolerance.exact and runtime.is_running and away.is_running:
        before = values_before(reference, candidate, doubtful)
        pairs = dict(before.values())
        if pairs and len(set(pairs.values())) == len(pairs):
            shown = reference.showing(pairs), candidate.showing(pairs.values())
            inner = _run_pair(runtime, away, *shown, cases, tolerance, announce)
            if isinstance(inner, Tally) and inner.failure and inner.failure.index is not None:
                return _with_hidden_failure(tally.result(), inner.result(), before)
            if isinstance(inner, Tally) and inner.result().passed:
                telling = set(pairs) - set(inner.weak_outputs())
                weak = [name for name in weak if name not in before or before[name][0] not in telling]
    tally.warn_of_weakness([] if tally.failure else weak)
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


def _run_pair(
    home: Runtime,
    away: Runtime,
    reference: Subject,
    candidate: Subject,
    cases: Sequence[Case],
    tolerance: Tolerance,
    announce: Announce,
) -> Tally | Comparison:
    """A Comparison if no case could be tried."""
    with contextlib.ExitStack() as sessions:
        referee = Referee.seat(sessions, home, reference, tolerance)
        if isinstance(referee, Comparison):
            return referee
        candidate = steadied(candidate, reference) if away is home else candidate
        try:
            session = sessions.enter_context(
                away.load(candidate.model, candidate.large_weights, home.provider == "cuda")
            )
        except (Rejected, Crashed) as error:
            return failed(home.provider, f"cannot load {candidate.label}: {error}")
        tally = referee.judge(candidate, session, cases, announce)
        if home.provider == "cuda" and home.is_running:
            tally.warnings += fallback_warnings(session)
        return tally


def fallback_warnings(session: Session) -> list[str]:
    """Shape arithmetic belongs on the CPU, so other nodes are counted by operator and recurrent ones named."""
    on_cpu = session.ran_on_cpu()
    warnings = [f"the {op} node {name!r} fell back to the CPU" for op, name in on_cpu if op in NATIVE_OPS]
    if others := collections.Counter(op for op, _ in on_cpu if op not in NATIVE_OPS):
        warnings.append("also run on the CPU: " + ", ".join(f"{count} {op}" for op, count in sorted(others.items())))
    return warnings


class Referee:
    """A loaded reference, which judges any number of candidates."""

    def __init__(self, reference: Subject, session: Session, tolerance: Tolerance) -> None:
        self.reference, self.session, self.tolerance = reference, session, tolerance
        self.runtime = session.runtime
        # What it gave for each case, if it is to be asked again.
        self.answers: dict[Case, list[Any]] | None = None

    @staticmethod
    def seat(
        sessions: contextlib.ExitStack, runtime: Runtime, reference: Subject, tolerance: Tolerance
    ) -> Referee | Comparison:
        """Loads the reference for as long as `sessions` lasts, or says why nothing can be compared with it."""
        if random := _RANDOM_OPS.intersection(node.op_type for node in all_nodes(reference.model.graph)):
            reason = f"{reference.label} draws random numbers ({min(random)}); export it with training=False"
            return not_run(runtime.provider, reason)
        reference = steadied(reference, reference)
        try:
            session = sessions.enter_context(runtime.load(reference.model, reference.large_weights, reference=True))
        except Rejected as error:
            return not_run(runtime.provider, f"{runtime.title} cannot load {reference.label}: {error}")
        except Crashed as error:
            raise _unchecked(reference, error) from error
        return Referee(reference, session, tolerance)

    def judge(
        self, candidate: Subject, session: Session, cases: Sequence[Case], announce: Announce = lambda _: None
    ) -> Tally:
        reference = self.reference
        tally = Tally(reference.outputs, self.tolerance, self.runtime.provider, reference.label, candidate.label)
        order = [candidate.outputs.index(name) for name in counterparts(reference.outputs, candidate.outputs)]
        for number, case in enumerate(cases, 1):
            announce(f"case {number} of {len(cases)}")
            try:
                want = self._answer(case)
            except Rejected as error:
                tally.skip(case, str(error))
                continue
            except Crashed as error:
                # Pooling leaves no steps of a single one, and a native node may abort on that. Such cases come last.
                if case.steps != 1 or cases[0].steps == 1:
                    raise _unchecked(reference, error) from error
                tally.skip(case, str(error))
                break
            try:
                outputs = session.run(feeds_for(candidate, reference, case.feeds))
            except Rejected as error:
                tally.refuse(case, str(error))
                continue
            except Crashed as error:
                tally.refuse(dataclasses.replace(case, uneven=False), str(error))
                break
            got = [outputs[position] for position in order]
            if session.runtime is not self.runtime:
                got = [conformed(*pair) for pair in zip(got, want, strict=True)]
            noises = functools.partial(noise_of, self.runtime, reference, case.feeds, want)
            tally.add(case, got, want, noises, functools.partial(self._is_tie, candidate, session.runtime, case))
        return tally

    def _answer(self, case: Case) -> list[Any]:
        if self.answers is None:
            return self.session.run(case.feeds)
        if case not in self.answers:
            self.answers[case] = self.session.run(case.feeds)
        return self.answers[case]

    def _is_tie(self, candidate: Subject, away: Runtime, case: Case, position: int) -> bool:
        output = self.reference.outputs[position]
        return follows_a_tie((self.runtime, away), (self.reference, candidate), case.feeds, output, self.tolerance)


def _unchecked(subject: Subject, error: Crashed) -> MaskfuseError:
    return MaskfuseError(f"{error} on {subject.label}, so it cannot be checked")
