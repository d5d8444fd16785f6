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
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.prepare import guards, hoist, joined_inputs, joined_states, matrices, products, projection, residuals
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.line_up import line_up
from maskfuse.prepare.loops import origin_of
from maskfuse.targets.base import Target

StepPass = Callable[[Patch], None]
LoopPass = Callable[[Patch, Node, Loop], None]


def _in_body(step_pass: StepPass) -> LoopPass:
    return lambda patch, node, loop: step_pass(patch.inside(loop.body))


STEP_PASSES: dict[str, StepPass] = {
    "remove guards": guards.unguard,
    "flatten chained steps": matrices.flatten_chained_steps,
    "respell products": products.respell_products,
    "bypass joins": joined_states.bypass_joins,
    "hoist from unrolled steps": hoist.hoist_from_unrolled_steps,
}
LOOP_PASSES: dict[str, LoopPass] = {
    "pin step slices": guards.pin_step_slices,
    "remove guards": _in_body(guards.unguard),
    "flatten native steps": _in_body(matrices.flatten_native_steps),
    "respell products": _in_body(products.respell_products),
    "flatten the loop": matrices.flatten_loop,
    "separate states": joined_states.separate_states,
    "bypass joins": _in_body(joined_states.bypass_joins),
    "hoist from the loop": hoist.hoist_from_loop,
    "join inputs": joined_inputs.join_inputs,
    "split a residual stack": residuals.split_residual_stack,
}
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
        objection = f"{len(failed)} of {len(loops)} loops are understood no better"
        result = keep_or_drop("loop passes", findings, result, objection)
        loops -= failed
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
    for name, loop_pass in (LOOP_PASSES | {"fold a projection": fold}).items():
        model = run_pass(name, model, functools.partial(_with_loop_pass, model, loop_pass, loops))
    return model


def _with_loop_pass(model: Model, loop_pass: LoopPass, loops: Collection[str]) -> Model:
    patch = Patch(model.scope)
    for node in model.scope.all_nodes():
        if node.loop and origin_of(node) in loops and not any(inner.loop for inner in node.loop.body.all_nodes()):
            with contextlib.suppress(Refusal, NotKnown):
                loop_pass(patch.inside(node.scope), node, node.loop)
    return patch.applied_to(model)


def normalise_steps(findings: Findings, options: Options) -> Findings:
    if not findings.loose_steps and not any(kept.form == "unrolled" for kept in findings.kept):
        return findings
    model, refused = (
        findings.model,
        {origin_of(kept.node) for kept in findings.kept if kept.refusal.code != "not-recurrent"},
    )
    for name, step_pass in STEP_PASSES.items():
        model = run_pass(name, model, functools.partial(_with_step_pass, model, step_pass, refused))
    return findings.of(model)


def _with_step_pass(model: Model, step_pass: StepPass, refused: Collection[str]) -> Model:
    patch = Patch(model.scope)
    bodies = {node.loop.body for node in model.scope.all_nodes() if node.loop and origin_of(node) in refused}
    for scope in (scope for scope in model.scope.all_scopes() if scope not in bodies):
        with contextlib.suppress(NotKnown):
            step_pass(patch.inside(scope))
    return patch.applied_to(model)


def line_up_steps(findings: Findings, options: Options) -> Findings:
    """Each layer that is matched may bring the one above it within reach."""
    while findings.loose_steps:
        result = run_pass("line up", findings, functools.partial(_lined_up, findings))
        has_gained = len(_unrolled(result)) > len(_unrolled(findings))
        findings = keep_or_drop("line up", findings, result, None if has_gained else "no more unrolled layers match")
        if not has_gained:
            break
    return findings


def _lined_up(findings: Findings) -> Findings:
    patch = Patch(findings.model.scope)
    for steps in findings.loose_steps:
        line_up(patch, steps)
    return findings.of(patch.applied_to(findings.model))


def _unrolled(findings: Findings) -> list[Recurrence]:
    waiting = [kept.recurrence for kept in findings.kept if kept.recurrence and kept.refusal.code == "opset"]
    return [layer for layer in (*findings.fused, *findings.as_wanted, *waiting) if layer.form == "unrolled"]
