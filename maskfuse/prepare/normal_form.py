"""Puts the layers that were not matched into forms that matching knows. Each pass computes what its source did."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, NotKnown
from maskfuse.ir.recurrence import CustomCell, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.options import Options
from maskfuse.prepare import guards, hoist, joined_inputs, joined_states, matrices, products, projection, residuals
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.line_up import line_up
from maskfuse.prepare.loops import origin_of
from maskfuse.targets.base import Target

StepPass = Callable[[Patch], None]
LoopPass = Callable[[Patch, Node, Loop], None]


def _in_body(step_pass: StepPass) -> LoopPass:
    return lambda patch, node, loop: step_pass(patch.inside(loop.body))


STEP_PASSES: tuple[StepPass, ...] = (
    guards.unguard,
    matrices.flatten_chained_steps,
    products.respell_products,
    joined_states.bypass_joins,
    hoist.hoist_from_unrolled_steps,
)
LOOP_PASSES: tuple[LoopPass, ...] = (
    guards.pin_step_slices,
    _in_body(guards.unguard),
    _in_body(matrices.flatten_native_steps),
    _in_body(products.respell_products),
    matrices.flatten_loop,
    joined_states.separate_states,
    _in_body(joined_states.bypass_joins),
    hoist.hoist_from_loop,
    joined_inputs.join_inputs,
    residuals.split_residual_stack,
)
# How well a loop is understood.
_NOT_AT_ALL, _AS_CUSTOM, _AS_PLAIN = range(3)


def normalise_loops(findings: Findings, options: Options) -> Findings:
    """A loop that is understood no better afterwards is left as it was."""
    before = _understanding(findings)
    loops = {origin for origin, level in before.items() if level < _AS_PLAIN}
    result, reasons = findings, dict[str, Refusal]()
    while loops:
        result = findings.of(_with_loop_passes(findings.model, loops, findings.target))
        failed = {
            origin for origin, level in _understanding(result).items() if origin in loops and level <= before[origin]
        }
        if not failed:
            break
        # The changed loop shows what really stands in the way: its activation, say, and not its embedding.
        reasons |= {origin_of(kept.node): kept.refusal for kept in result.kept[::-1] if origin_of(kept.node) in failed}
        loops, result = loops - failed, findings
    return replace(result, kept=[replace(k, refusal=reasons.get(origin_of(k.node), k.refusal)) for k in result.kept])


def _understanding(findings: Findings) -> dict[str, int]:
    """For each loop of the source, by the worst of the layers that come from it."""

    def level(layer: Recurrence | None) -> int:
        return _NOT_AT_ALL if layer is None else _AS_CUSTOM if isinstance(layer.cell, CustomCell) else _AS_PLAIN

    found = [(layer.node, level(layer)) for layer in findings.fused]
    found += [(k.node, _NOT_AT_ALL if k.refusal.code == "inner-value" else level(k.recurrence)) for k in findings.kept]
    return {origin_of(node): own for node, own in sorted(found, key=lambda entry: -entry[1]) if node.loop}


def _with_loop_passes(model: Model, loops: Collection[str], target: Target) -> Model:
    fold: LoopPass = functools.partial(projection.fold_projection, step_overhead=target.step_overhead)
    for loop_pass in (*LOOP_PASSES, fold):
        patch = Patch(model.scope)
        for node in model.scope.all_nodes():
            if node.loop and origin_of(node) in loops and not any(inner.loop for inner in node.loop.body.all_nodes()):
                with contextlib.suppress(Refusal, NotKnown):
                    loop_pass(patch.inside(node.scope), node, node.loop)
        model = patch.applied_to(model)
    return model


def normalise_steps(findings: Findings, options: Options) -> Findings:
    if not findings.loose_steps and not any(kept.form == "unrolled" for kept in findings.kept):
        return findings
    model, refused = (
        findings.model,
        {origin_of(kept.node) for kept in findings.kept if kept.refusal.code != "not-recurrent"},
    )
    for step_pass in STEP_PASSES:
        patch = Patch(model.scope)
        bodies = {node.loop.body for node in model.scope.all_nodes() if node.loop and origin_of(node) in refused}
        for scope in (scope for scope in model.scope.all_scopes() if scope not in bodies):
            with contextlib.suppress(NotKnown):
                step_pass(patch.inside(scope))
        model = patch.applied_to(model)
    return findings.of(model)


def line_up_steps(findings: Findings, options: Options) -> Findings:
    """Each layer that is matched may bring the one above it within reach."""
    while findings.loose_steps:
        patch = Patch(findings.model.scope)
        for steps in findings.loose_steps:
            line_up(patch, steps)
        result = findings.of(patch.applied_to(findings.model))
        if len(_unrolled(result)) <= len(_unrolled(findings)):
            break
        findings = result
    return findings


def _unrolled(findings: Findings) -> list[Recurrence]:
    waiting = [kept.recurrence for kept in findings.kept if kept.recurrence and kept.refusal.code == "opset"]
    return [layer for layer in (*findings.fused, *findings.as_wanted, *waiting) if layer.form == "unrolled"]
