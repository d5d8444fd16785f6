"""Runs two models on the same cases and compares them. "Passed", "failed" and "could not tell" are kept apart."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from maskfuse.errors import MaskfuseError
from maskfuse.graph.protos import NATIVE_OPS, Array, all_nodes, numpy_type, required_inputs
from maskfuse.parity.elsewhere import conformed
from maskfuse.parity.inputs import Case
from maskfuse.parity.rounding import Subject, follows_a_tie, noise_of
from maskfuse.parity.tolerance import Deviation, Tolerance, as_array, measure
from maskfuse.report import Comparison, Difference, Failure, Parity
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime, Session

_RANDOM_OPS = {"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Multinomial", "Bernoulli"}


def not_run(provider: str, reason: str) -> Comparison:
    return Comparison(provider, Parity("not_run", detail=reason))


def compare(
    runtime: Runtime,
    reference: Subject,
    candidate: Subject,
    cases: Sequence[Case],
    tolerance: Tolerance,
    announce: Callable[[str], None] = lambda _: None,
    away: Runtime | None = None,
) -> Comparison:
    """Cases that the reference rejects are skipped. If it crashes or hangs, nothing can be said, and that raises.

    The candidate runs in `away`, if that is given.
    """
    if random := _RANDOM_OPS.intersection(node.op_type for node in all_nodes(reference.model.graph)):
        return not_run(
            runtime.provider, f"{reference.label} draws random numbers ({min(random)}); export it with training=False"
        )
    tally = _Tally(runtime, reference, candidate, tolerance)
    with contextlib.ExitStack() as sessions:
        try:
            with _blaming(reference):
                first = sessions.enter_context(runtime.load(reference.model, reference.large_weights, reference=True))
        except Rejected as error:
            return not_run(runtime.provider, f"{runtime.title} cannot load {reference.label}: {error}")
        try:
            second = sessions.enter_context(
                (away or runtime).load(candidate.model, candidate.large_weights, runtime.provider == "cuda")
            )
        except (Rejected, Crashed) as error:
            return Comparison(runtime.provider, Parity("failed", detail=f"cannot load {candidate.label}: {error}"))
        for number, case in enumerate(cases, 1):
            announce(f"case {number} of {len(cases)}")
            if not tally.add(case, first, second):
                return tally.result()
        if runtime.provider == "cuda":
            tally.warnings += fallback_warnings(second)
    return tally.result()


@contextlib.contextmanager
def _blaming(subject: Subject) -> Iterator[None]:
    try:
        yield
    except Crashed as error:
        raise MaskfuseError(f"{error} on {subject.label}, so it cannot be checked") from error


def fallback_warnings(session: Session) -> list[str]:
    """Shape arithmetic belongs on the CPU, so other nodes are counted by operator and recurrent ones named."""
    on_cpu = session.ran_on_cpu()
    warnings = [f"the {op} node {name!r} fell back to the CPU" for op, name in on_cpu if op in NATIVE_OPS]
    if others := collections.Counter(op for op, _ in on_cpu if op not in NATIVE_OPS):
        warnings.append("also run on the CPU: " + ", ".join(f"{count} {op}" for op, count in sorted(others.items())))
    return warnings


def feeds_for(subject: Subject, reference: Subject, feeds: dict[str, Array]) -> dict[str, Array]:
    """Another converter may name or type its inputs differently. They are then matched by position."""
    own, theirs = required_inputs(subject.model.graph), [value.name for value in required_inputs(reference.model.graph)]
    names = [value.name for value in own]
    sources = names if set(names) == set(theirs) else theirs
    optional = {value.name: feeds[value.name] for value in subject.model.graph.input if value.name in feeds}
    return optional | {
        value.name: feeds[source].astype(numpy_type(value.type.tensor_type.elem_type), copy=False)
        for value, source in zip(own, sources, strict=True)
    }


class _Tally:
    def __init__(self, runtime: Runtime, reference: Subject, candidate: Subject, tolerance: Tolerance) -> None:
        self.runtime, self.reference, self.candidate, self.tolerance = runtime, reference, candidate, tolerance
        self.deviations: dict[tuple[str, str], list[Deviation]] = {}
        self.failure: Failure | None = None
        self.rejections: list[str] = []
        self.warnings: list[str] = []

    def add(self, case: Case, first: Session, second: Session) -> bool:
        """False if the runtime is gone."""
        try:
            with _blaming(self.reference):
                want = first.run(case.feeds)
        except Rejected as error:
            self.rejections.append(str(error))
            return True
        names = self.reference.outputs
        try:
            got = second.run(feeds_for(self.candidate, self.reference, case.feeds))
        except (Rejected, Crashed) as error:
            for name in names:
                self._record(
                    case, name, Deviation(False, problem=f"was not computed by {self.candidate.label}: {error}"), ()
                )
            return isinstance(error, Rejected)
        if set(names) == set(self.candidate.outputs):
            got = [got[self.candidate.outputs.index(name)] for name in names]
        if second.runtime is not first.runtime:
            got = [conformed(*pair) for pair in zip(got, want, strict=True)]
        deviations = [measure(*pair, self.tolerance) for pair in zip(got, want, strict=True)]
        if not self.tolerance.exact and not self.failure and not all(deviation.passed for deviation in deviations):
            deviations = self._allow_for_rounding(case, got, want)
        for name, deviation, output in zip(names, deviations, want, strict=True):
            self._record(case, name, deviation, as_array(output).shape)
        return True

    def _allow_for_rounding(self, case: Case, got: list[Any], want: list[Any]) -> list[Deviation]:
        noises, deviations = noise_of(self.runtime, self.reference, case.feeds, want), []
        for name, *pair, noise in zip(self.reference.outputs, got, want, noises, strict=True):
            deviation = measure(pair[0], pair[1], self.tolerance, noise)
            if deviation.passed and not measure(pair[0], pair[1], self.tolerance).passed:
                self.warnings.append(f"output {name!r} magnifies rounding, and was allowed its own sensitivity")
            elif not deviation.passed and follows_a_tie(
                self.runtime, (self.reference, self.candidate), case.feeds, name, self.tolerance
            ):
                self.warnings.append(f"output {name!r} differed after a near tie between values that agree")
                deviation = Deviation(True, 0.0)
            deviations.append(deviation)
        return deviations

    def _record(self, case: Case, output: str, deviation: Deviation, shape: tuple[int, ...]) -> None:
        self.deviations.setdefault((case.pattern, output), []).append(deviation)
        if not deviation.passed and not self.failure:
            self.failure = failure_of(case, output, deviation, shape)

    def result(self) -> Comparison:
        grid = tuple(
            Difference(pattern, output, _largest(deviations), all(deviation.passed for deviation in deviations))
            for (pattern, output), deviations in self.deviations.items()
        )
        every = [deviation for deviations in self.deviations.values() for deviation in deviations]
        failure, largest, label = self.failure, _largest(every), self.reference.label
        if failure:
            # The tolerance to report is the one that every case would have passed.
            needed = [deviation.passing_atol for deviation in every if not deviation.passed]
            atol = None if None in needed else max(atol for atol in needed if atol)
            if atol is not None:
                atol = max(atol, *(deviation.largest or 0 for deviation in every if deviation.passed), 0)
            advice = f"; --atol {atol:g} would have passed" if atol else ""
            failure = dataclasses.replace(failure, passing_atol=atol, message=failure.message + advice)
            parity = Parity("failed", largest, failure.message)
        elif not every and self.rejections:
            parity = Parity(
                "not_run", detail=f"{label} rejected the inputs ({self.rejections[0]}); pass --inputs or --shape"
            )
        elif largest is None:
            parity = Parity("not_run", detail=f"{label} gave no finite, stable output to compare; pass --inputs")
        else:
            skipped = f"{len(self.rejections)} cases were skipped, since {label} rejects their sizes"
            parity = Parity("passed", largest, skipped if self.rejections else None)
        return Comparison(self.runtime.provider, parity, grid, failure, tuple(dict.fromkeys(self.warnings)))


def _largest(deviations: list[Deviation]) -> float | None:
    return max((deviation.largest for deviation in deviations if deviation.largest is not None), default=None)


def failure_of(case: Case, output: str, deviation: Deviation, shape: tuple[int, ...]) -> Failure:
    row = step = None
    if index := deviation.index:
        if shape[:2] == (case.steps, case.batch) != (case.batch, case.steps):
            step, row = index[:2]
        elif shape[0] == case.batch:
            row, step = index[0], index[1] if shape[1:2] == (case.steps,) else None
    place = "".join(f", {what} {number}" for what, number in (("row", row), ("step", step)) if number is not None)
    where = f" at {list(deviation.index)}" if deviation.index else ""
    message = f"pattern {case.pattern!r}, output {output!r}{place}: the value{where} {deviation.problem}"
    return Failure(case.pattern, output, message, deviation.index, row, step, deviation.passing_atol, case.feeds)
