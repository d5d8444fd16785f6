"""Tries each preparation in turn on what the ones before it have left, and keeps a result if more layers match."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from maskfuse.errors import MaskfuseError
from maskfuse.graph.builder import MissingOperator
from maskfuse.graph.model import Model
from maskfuse.graph.view import Node
from maskfuse.ir.recurrence import CustomCell
from maskfuse.ir.refusal import internal_fault
from maskfuse.options import Options
from maskfuse.prepare import binary, listed_weights, normal_form, slicing_loops, whole_model
from maskfuse.prepare.findings import Findings, find
from maskfuse.targets.base import MASKED_OPSET, Target

# Each gives the findings for the model that it makes, or its argument if it has nothing to do.
Preparation = Callable[[Findings, Options], Findings]
PREPARATIONS: tuple[Preparation, ...] = (
    whole_model.inline_functions,
    whole_model.make_time_major,
    slicing_loops.remove_slicing_loops,
    binary.read_as_bool,
    normal_form.normalise_loops,
    normal_form.normalise_steps,
    normal_form.line_up_steps,
    whole_model.raise_opset,
)


def prepare(model: Model, options: Options, target: Target | None = None) -> Findings:
    binary.require_inputs(model, options.assume_binary)
    plain = find(model, target or options.made_target(), options.traced_on)
    if not _has_defects(model):
        plain = whole_model.with_native_ops_in_sight(plain, options)
    plain = listed_weights.with_constant_weights(plain, functools.partial(_best, options=options), _score)
    best = _best(plain, options)
    suspects = [name for name in binary.possible_masks(model.scope) if name not in options.assume_binary]
    if suspects and best.kept:
        trusting = _best(plain, replace(options, assume_binary=[*options.assume_binary, *suspects]))
        if _score(trusting) > _score(best):
            stay = {_key(kept.node) for kept in trusting.kept}
            best.kept = [
                k if _key(k.node) in stay else replace(k, refusal=binary.unproved(suspects)) for k in best.kept
            ]
    return best


def _best(plain: Findings, options: Options) -> Findings:
    best = latest = plain
    if _has_defects(plain.model):
        return plain
    for preparation in PREPARATIONS:
        try:
            latest = _prepared(preparation, latest, options)
        except MaskfuseError:
            raise
        except Exception as error:
            return replace(best, kept=[replace(kept, refusal=internal_fault(error)) for kept in best.kept])
        if _score(latest) > _score(best):
            best = latest
    # The latest model has the same layers with more out of their way, so it shows what really stops them.
    better = latest.kept if len(latest.kept) >= len(best.kept) else best.kept
    return replace(best, kept=better, setbacks=latest.setbacks)


def _prepared(preparation: Preparation, findings: Findings, options: Options) -> Findings:
    """A preparation that needs an operator which an old opset lacks is tried again at a higher one."""
    try:
        return preparation(findings, options)
    except MissingOperator as error:
        if findings.model.opset >= MASKED_OPSET:
            raise
        if not options.may_raise_opset:
            return findings.despite(f"{error}, so export at opset {MASKED_OPSET} or later")
    try:
        raised = findings.of(*whole_model.with_opset(findings.model, MASKED_OPSET))
    except MaskfuseError as error:
        return findings.despite(str(error))
    return preparation(raised, options)


def _has_defects(model: Model) -> bool:
    return any(node.defect for node in model.scope.all_nodes())


def _score(findings: Findings) -> tuple[int, ...]:
    fused = findings.fused
    return sum(not isinstance(layer.cell, CustomCell) for layer in fused), len(fused), len(findings.replaced)


def _key(node: Node) -> tuple[str, ...]:
    """A node is known by the names of its outputs, which stay the same from one view of a model to the next."""
    return tuple(node.proto.output)
