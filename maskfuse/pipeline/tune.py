"""Times the ways that a target has to write a model, and the source, on this machine."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.errors import MaskfuseError
from maskfuse.graph.model import Model
from maskfuse.ir.recurrence import Kept
from maskfuse.ir.refusal import Refusal
from maskfuse.options import Options
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.inputs.values import NoInputs
from maskfuse.pipeline.lower import Rewrite
from maskfuse.pipeline.rewrite import rewrite
from maskfuse.pipeline.timing import Entrant, race, timing_cases
from maskfuse.prepare.driver import prepare
from maskfuse.report import Trial

SOURCE = "the source"
# Keras' own default batch, and its default padding.
_BATCH, _STEPS, _PADDING = 32, 64, "front"
_SECONDS_EACH = 0.4


def tuned(source: Model, usual: Rewrite, options: Options) -> tuple[Rewrite, tuple[Trial, ...]]:
    """The fastest rewrite. `usual` is the target's own choice."""
    candidates = _candidates(source, usual, options)
    if len(candidates) == 1:
        return _noting(usual, "nothing was tuned, since there is only one way to write it"), ()
    case = _case(source, options)
    entrants = {name: Entrant(each.model, [case.feeds]) for name, each in candidates.items()}
    try:
        (paces,) = race(entrants, options, options.threads or 0, _SECONDS_EACH * len(entrants), [SOURCE])
    except MaskfuseError as error:
        raise MaskfuseError(f"cannot tune: {error}") from error
    fastest = min(paces, key=paces.__getitem__)
    sizes = f"a batch of {case.batch} with {case.steps} steps" if case.batch and case.steps else "generated inputs"
    notes = [f"tuned on {sizes}, of random lengths; --inputs tunes on your own data"] * (options.inputs is None)
    trials = tuple(Trial(name, pace.ms, name == fastest) for name, pace in paces.items())
    return _noting(candidates[fastest], *notes), trials


def _noting(result: Rewrite, *notes: str) -> Rewrite:
    return replace(result, findings=replace(result.findings, notes=(*result.findings.notes, *notes)))


def _candidates(source: Model, usual: Rewrite, options: Options) -> dict[str, Rewrite]:
    """Each distinct model once. A variant that leaves more layers unfused is no candidate."""
    target, candidates = usual.findings.target, dict[str, Rewrite]()
    for name, variant in target.variants().items():
        options.announce(f"writing it as {name}")
        candidates[name] = rewrite(prepare(source, options, variant), options)
    # Where the usual choice is one of the variants, that name says more.
    candidates[f"{options.target_name}, untuned"] = usual
    distinct = {SOURCE: _undone(usual, source)} if target.allows_source else {}
    for name, candidate in candidates.items():
        is_new = all(candidate.model.skeleton != other.model.skeleton for other in distinct.values())
        if is_new and len(candidate.findings.kept) <= len(usual.findings.kept):
            distinct[name] = candidate
    return distinct


def _undone(result: Rewrite, source: Model) -> Rewrite:
    found = result.findings
    slower = Refusal("slower", "the source was the fastest when tuning; convert without --tune to fuse it all the same")
    natives = [layer for block in found.blocks if block.is_native for layer in block.recurrences]
    kept = [*found.kept, *(Kept.despite(layer, slower) for layer in found.fused if layer not in natives)]
    plans = {scope: replace(plan, blocks=[]) for scope, plan in found.plans.items()}
    found = replace(found, plans=plans, kept=kept, as_wanted=[*found.as_wanted, *natives])
    return Rewrite(replace(found, replaced=(), notes=(), frozen=()), source)


def _case(source: Model, options: Options) -> Case:
    try:
        (case,) = timing_cases(Generator(source, options), [options.batch or _BATCH], _STEPS, _PADDING)
    except NoInputs as error:
        raise MaskfuseError(f"cannot tune: {error}") from error
    if options.batch and case.batch not in (None, options.batch):
        where = "the inputs have" if options.inputs is not None else "the model takes"
        raise MaskfuseError(f"cannot tune for a batch of {options.batch}: {where} a batch of {case.batch}")
    return case
