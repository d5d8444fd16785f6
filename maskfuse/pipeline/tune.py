"""Times the ways that a target has to write a model, and the source, on this machine."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from maskfuse.errors import MaskfuseError, UncheckedError, UsageError
from maskfuse.graph.model import Model
from maskfuse.ir.recurrence import Kept
from maskfuse.ir.refusal import Refusal
from maskfuse.options import Options
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.pipeline.lower import Rewrite
from maskfuse.pipeline.rewrite import rewrite
from maskfuse.pipeline.timing import Entrant, Pace, race, timing_cases
from maskfuse.prepare.driver import prepare
from maskfuse.report import Trial
from maskfuse.targets.base import Target

SOURCE = "the source"
# The batch and the padding are Keras' own defaults.
_BATCH = 32
_PADDING = "front"
_STEPS = 64
_SECONDS_EACH = 0.4
_SOURCE_IS_FASTEST = Refusal(
    "slower", "the source was the fastest when tuning; convert without --tune to fuse it all the same"
)


def tuned(source: Model, usual: Rewrite, options: Options) -> tuple[Rewrite, tuple[Trial, ...]]:
    """The fastest rewrite, and the time of each that was tried. `usual` is the target's own choice."""
    candidates = _candidates(source, usual, options)
    if len(candidates) == 1:
        return _with_note(usual, "nothing was tuned, since there is only one way to write it"), ()
    case = _case(source, options)
    paces = _paces(candidates, case, options)
    fastest = min(paces, key=lambda name: paces[name])
    trials = tuple(Trial(name, pace.ms, chosen=name == fastest) for name, pace in paces.items())

    winner = candidates[fastest]
    for name, candidate in candidates.items():
        if name != fastest:
            objection = f"{fastest} is faster" if name in paces else "it does not run"
            winner = keep_or_drop(f"tune {name}", winner, candidate, objection)
    winner = run_pass("take the fastest", usual, lambda: winner)
    if options.inputs is None:
        winner = _with_note(winner, _note_on_generated_inputs(case))
    return winner, trials


def _paces(candidates: dict[str, Rewrite], case: Case, options: Options) -> dict[str, Pace]:
    """The time of each candidate that the runtime can run."""
    entrants = {name: Entrant(candidate.model, [case.feeds]) for name, candidate in candidates.items()}
    threads = options.threads or 0  # 0 is the runtime's own default
    try:
        races = race(entrants, options, threads, _SECONDS_EACH * len(entrants), baselines=[SOURCE])
    except MaskfuseError as error:
        raise type(error)(f"cannot tune: {error}") from error
    return races[0]


def _note_on_generated_inputs(case: Case) -> str:
    inputs = f"a batch of {case.batch} with {case.steps} steps" if case.batch and case.steps else "generated inputs"
    return f"tuned on {inputs}, of random lengths; --inputs tunes on your own data"


def _with_note(result: Rewrite, note: str) -> Rewrite:
    findings = replace(result.findings, notes=(*result.findings.notes, note))
    return replace(result, findings=findings)


def _candidates(source: Model, usual: Rewrite, options: Options) -> dict[str, Rewrite]:
    """The rewrites to time, by name, with each distinct model once. One that keeps more layers is no candidate."""
    target = usual.findings.target
    rewrites: dict[str, Rewrite] = {}
    for name, variant in target.variants().items():
        options.announce(f"writing it as {name}")
        rewrites[name] = run_pass(f"tune {name}", source, partial(_rewrite_for, variant, source, options))
    # The usual choice goes last: where it equals a variant, the variant's name says more.
    rewrites[f"{options.target_name}, untuned"] = usual

    candidates = {}
    if target.allows_source:
        candidates[SOURCE] = _source_as_rewrite(source, usual)
    for name, result in rewrites.items():
        is_new = all(result.model.skeleton != other.model.skeleton for other in candidates.values())
        if is_new and len(result.findings.kept) <= len(usual.findings.kept):
            candidates[name] = result
    return candidates


def _rewrite_for(variant: Target, source: Model, options: Options) -> Rewrite:
    return rewrite(prepare(source, options, variant), options)


def _source_as_rewrite(source: Model, usual: Rewrite) -> Rewrite:
    """The unchanged source, with findings that report each layer of the usual rewrite as left alone."""
    found = usual.findings
    natives = [layer for block in found.blocks if block.is_native for layer in block.recurrences]
    slower = [Kept.despite(layer, _SOURCE_IS_FASTEST) for layer in found.fused if layer not in natives]
    untouched = replace(
        found,
        plans={scope: replace(plan, blocks=[]) for scope, plan in found.plans.items()},
        kept=[*found.kept, *slower],
        as_wanted=[*found.as_wanted, *natives],
        replaced=(),
        notes=(),
        frozen=(),
    )
    return Rewrite(untouched, source)


def _case(source: Model, options: Options) -> Case:
    """The inputs to time on: the user's, or generated ones of the batch size that was asked for."""
    try:
        (case,) = timing_cases(Generator(source, options), [options.batch or _BATCH], _STEPS, _PADDING)
    except NoInputs as error:
        raise UncheckedError(f"cannot tune: {error}") from error
    if options.batch and case.batch not in (None, options.batch):
        where = "the inputs have" if options.inputs is not None else "the model takes"
        raise UsageError(f"cannot tune for a batch of {options.batch}: {where} a batch of {case.batch}")
    return case
