"""Tries each preparation in turn on what the ones before it have left, and keeps a result if more layers match."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from maskfuse.errors import MaskfuseError, in_pass
from maskfuse.graph.builder import MissingOperator
from maskfuse.graph.model import Model
from maskfuse.graph.view import Node
from maskfuse.ir.recurrence import CustomCell
from maskfuse.ir.refusal import internal_fault
from maskfuse.options import Options
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.prepare import binary, listed_weights, normal_form, slicing_loops, whole_model
from maskfuse.prepare.findings import Findings
from maskfuse.targets.base import MASKED_OPSET, Target

# Each gives the findings for the model that it makes, or its argument if it has nothing to do.
Preparation = Callable[[Findings, Options], Findings]
PREPARATIONS: dict[str, Preparation] = {
    "inline functions": whole_model.inline_functions,
    "make time-major": whole_model.make_time_major,
    "remove slicing loops": slicing_loops.remove_slicing_loops,
    "read masks as booleans": binary.read_as_bool,
    "normalise loops": normal_form.normalise_loops,
    "normalise steps": normal_form.normalise_steps,
    "line up steps": normal_form.line_up_steps,
    "raise the opset": whole_model.raise_opset,
}


def prepare(model: Model, options: Options, target: Target | None = None) -> Findings:
    """Finds the model's layers, after the preparations that let the most of them be fused."""
    binary.require_inputs(model, options.assume_binary)
    found = Findings.unprepared(model, target or options.made_target(), options.traced_on)
    if not _has_defects(model):
        found = run_pass("inline native ops", found, partial(whole_model.with_native_ops_in_sight, found, options))
    run_preparations = partial(_best_preparation, options=options)
    build_in_weights = partial(listed_weights.with_constant_weights, found, run_preparations, _score)
    found = run_pass("build in listed weights", found, build_in_weights)
    return _with_advice_on_binary_inputs(found, run_preparations(found), options)


def _best_preparation(unprepared: Findings, options: Options) -> Findings:
    """Runs all preparations, and returns the earliest result with the highest score.

    Each preparation starts from the latest result, even if that has gained nothing: it may open the way for the next.
    """
    if _has_defects(unprepared.model):
        return unprepared
    best = unprepared
    latest = unprepared
    for name, preparation in PREPARATIONS.items():
        previous = latest
        try:
            latest = run_pass(name, previous, partial(_run_at_sufficient_opset, preparation, previous, options))
        except MaskfuseError:
            raise
        except Exception as error:
            return replace(best, kept=[replace(kept, refusal=internal_fault(error)) for kept in best.kept])
        if latest is not previous:
            objection = None if _score(latest) > _score(best) else "no more layers match (the next pass builds on it)"
            best = keep_or_drop(name, best, latest, objection)
    # The latest model has the same layers with more out of their way, so its refusals show what really stops them.
    kept_layers = latest.kept if len(latest.kept) >= len(best.kept) else best.kept
    return replace(best, kept=kept_layers, setbacks=latest.setbacks)


def _run_at_sufficient_opset(preparation: Preparation, findings: Findings, options: Options) -> Findings:
    """Runs a preparation. If it needs an operator that an old opset lacks, it is run again at a higher opset."""
    try:
        return preparation(findings, options)
    except MissingOperator as error:
        if findings.model.opset >= MASKED_OPSET:
            raise
        if not options.may_raise_opset:
            return findings.despite(f"{error}, so export at opset {MASKED_OPSET} or later")
    try:
        raised = at_masked_opset(findings)
    except MaskfuseError as error:
        return findings.despite(str(error))
    return preparation(raised, options)


def at_masked_opset(findings: Findings) -> Findings:
    """The findings for the model at the first opset in which a layer with a mask can be written."""

    def raise_opset() -> Findings:
        model, note = whole_model.with_opset(findings.model, MASKED_OPSET)
        return findings.of(model, note)

    return run_pass("raise the opset", findings, raise_opset)


def _with_advice_on_binary_inputs(unprepared: Findings, best: Findings, options: Options) -> Findings:
    """Where `--assume-binary` would let a kept layer be fused, that advice becomes the layer's reason."""
    possible_masks = binary.possible_masks(unprepared.model.scope)
    suspects = [name for name in possible_masks if name not in options.assume_binary]
    if not suspects or not best.kept:
        return best
    with in_pass("try --assume-binary"):
        trial = _best_preparation(unprepared, replace(options, assume_binary=[*options.assume_binary, *suspects]))
    best = keep_or_drop("try --assume-binary", best, trial, "it only shows whether the option would help")
    if _score(trial) <= _score(best):
        return best
    kept_in_trial = {_key(kept.node) for kept in trial.kept}
    advised = []
    for kept in best.kept:
        if _key(kept.node) in kept_in_trial:
            advised.append(kept)
        else:
            advised.append(replace(kept, refusal=binary.unproved(suspects)))
    return replace(best, kept=advised)


def _has_defects(model: Model) -> bool:
    return any(node.defect for node in model.scope.all_nodes())


def _score(findings: Findings) -> tuple[int, ...]:
    """Higher is better. Fused standard cells count first, then all fused layers, then the other replaced nodes."""
    fused = findings.fused
    standard_cells = [layer for layer in fused if not isinstance(layer.cell, CustomCell)]
    return len(standard_cells), len(fused), len(findings.replaced)


def _key(node: Node) -> tuple[str, ...]:
    """A node is known by the names of its outputs, which stay the same from one view of a model to the next."""
    return tuple(node.proto.output)
