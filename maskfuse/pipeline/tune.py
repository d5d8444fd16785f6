"""Times the ways that a target has to write a model, and the source, on this machine."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

from onnx import ModelProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.ir.refusal import Kept, Refusal
from maskfuse.options import Options
from maskfuse.parity.inputs import Case, Generator, NoInputs
from maskfuse.pipeline.bench import can_capture, race, timing_cases
from maskfuse.pipeline.prepare import best_rewrite
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.report import Trial
from maskfuse.runtime import RUNTIMES
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime, Session

SOURCE = "the source"
# Keras' own default batch, and its default padding.
_BATCH, _STEPS, _PADDING = 32, 64, "front"
_SECONDS_EACH = 0.4


class Tuned(NamedTuple):
    rewrite: Rewrite
    warnings: list[str]
    trials: tuple[Trial, ...] = ()


def tuned_rewrite(skeleton: ModelProto, large_weights: LargeWeights, options: Options) -> Tuned:
    """The fastest rewrite if `options.tune`, and otherwise the target's own choice."""
    usual = Tuned(*best_rewrite(skeleton, large_weights, options))
    if not options.tune:
        return usual
    candidates = _candidates(skeleton, large_weights, usual, options)
    if len(candidates) == 1:
        return usual._replace(warnings=[*usual.warnings, "nothing was tuned, since there is only one way to write it"])
    case = _case(skeleton, large_weights, options)
    times = _times({name: each.rewrite.model for name, each in candidates.items()}, large_weights, case, options)
    fastest = min(times, key=times.__getitem__)
    warnings = list(candidates[fastest].warnings)
    if options.inputs is None:
        sizes = f"a batch of {case.batch} with {case.steps} steps" if case.batch and case.steps else "generated inputs"
        warnings.append(f"tuned on {sizes}, of random lengths; --inputs tunes on your own data")
    return Tuned(candidates[fastest].rewrite, warnings, tuple(Trial(n, ms, n == fastest) for n, ms in times.items()))


def _candidates(skeleton: ModelProto, large_weights: LargeWeights, usual: Tuned, options: Options) -> dict[str, Tuned]:
    """Each distinct model once. A variant that leaves more layers unfused is no candidate."""
    target, candidates = usual.rewrite.target, dict[str, Tuned]()
    for name, variant in target.variants().items():
        options.announce(f"writing it as {name}")
        candidates[name] = Tuned(*best_rewrite(skeleton, large_weights, options, variant))
    # Where the usual choice is one of the variants, that name says more.
    candidates[f"{options.target_name}, untuned"] = usual
    distinct: dict[str, Tuned] = {}
    if target.allows_source:
        distinct[SOURCE] = Tuned(_undone(usual.rewrite, skeleton), [])
    for name, candidate in candidates.items():
        is_new = all(candidate.rewrite.model != other.rewrite.model for other in distinct.values())
        if is_new and len(candidate.rewrite.kept) <= len(usual.rewrite.kept):
            distinct[name] = candidate
    return distinct


def _undone(rewrite: Rewrite, skeleton: ModelProto) -> Rewrite:
    slower = Refusal("slower", "the source was the fastest when tuning; convert without --tune to fuse it all the same")
    left = [member for block in rewrite.blocks if block.is_native for member in block.recurrences]
    kept = [Kept.despite(m, slower) for block in rewrite.blocks if not block.is_native for m in block.recurrences]
    return replace(rewrite, model=skeleton, blocks=[], kept=[*rewrite.kept, *kept], left=[*rewrite.left, *left])


def _case(skeleton: ModelProto, large_weights: LargeWeights, options: Options) -> Case:
    generator = Generator(analyse(skeleton, large_weights), options)
    try:
        (case,) = timing_cases(generator, [options.batch or _BATCH], _STEPS, _PADDING)
    except NoInputs as error:
        raise MaskfuseError(f"cannot tune: {error}") from error
    if options.batch and case.batch not in (None, options.batch):
        where = "the inputs have" if options.inputs is not None else "the model takes"
        raise MaskfuseError(f"cannot tune for a batch of {options.batch}: {where} a batch of {case.batch}")
    return case


def _times(
    models: dict[str, ModelProto], large_weights: LargeWeights, case: Case, options: Options
) -> dict[str, float]:
    """In milliseconds. A model that the runtime refuses, as it does a source with cuDNN nodes, is left out."""
    sessions: dict[str, Session] = {}
    title, refusal = RUNTIMES[options.runtime].title, None
    try:
        with contextlib.ExitStack() as stack:
            runtime = stack.enter_context(Runtime(options.provider, options.threads or 1, False, options.runtime))
            for name, model in models.items():
                try:
                    session = stack.enter_context(runtime.load(model, large_weights, capture=can_capture(model)))
                    session.run(case.feeds)
                    sessions[name] = session
                except Rejected as error:
                    refusal = error
            if not sessions.keys() - {SOURCE}:
                raise MaskfuseError(f"cannot tune: {title} does not run the model on these inputs: {refusal}")
            options.announce(f"timing {len(sessions)} candidates")
            paces = race(list(sessions.values()), _SECONDS_EACH * len(sessions))
    except Crashed as error:
        raise MaskfuseError(f"cannot tune: {error}") from error
    return {name: pace.ms for name, pace in zip(sessions, paces, strict=True)}
