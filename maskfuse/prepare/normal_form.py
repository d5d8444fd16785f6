"""Puts the layers that were not matched into forms that matching knows. Each pass computes what its source did."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, NotKnown
from maskfuse.ir.recurrence import CustomCell, Kept, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.options import Options
from maskfuse.passes import keep_or_drop, run_pass
from maskfuse.prepare import (
    hoist,
    joined_inputs,
    joined_states,
    known_branches,
    matrices,
    native_steps,
    products,
    projection,
    residuals,
)
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.line_up import line_up
from maskfuse.prepare.loops import origin_of
from maskfuse.targets.base import Target

# A pass over one graph that holds steps: a graph with unrolled steps, or the body of a loop.
StepPass = Callable[[Patch], None]
# A pass over one loop. The patch is that of the graph around the loop.
LoopPass = Callable[[Patch, Node, Loop], None]


def _in_body(step_pass: StepPass) -> LoopPass:
    """Makes a loop pass that runs a step pass on the loop's body."""
    return lambda patch, node, loop: step_pass(patch.inside(loop.body))


STEP_PASSES: dict[str, StepPass] = {
    "inline known branches": known_branches.inline_known_branches,
    "flatten chained steps": native_steps.flatten_chained_steps,
    "respell products": products.respell_products,
    "bypass joins": joined_states.bypass_joins,
    "hoist from unrolled steps": hoist.hoist_from_unrolled_steps,
}
LOOP_PASSES: dict[str, LoopPass] = {
    "pin step slices": known_branches.pin_step_slices,
    "inline known branches": _in_body(known_branches.inline_known_branches),
    "flatten native steps": _in_body(native_steps.flatten_native_steps),
    "respell products": _in_body(products.respell_products),
    "flatten the loop": matrices.flatten_loop,
    "separate states": joined_states.separate_states,
    "bypass joins": _in_body(joined_states.bypass_joins),
    "hoist from the loop": hoist.hoist_from_loop,
    "join inputs": joined_inputs.join_inputs,
    "split a residual stack": residuals.split_residual_stack,
}


class _Understood(enum.IntEnum):
    """How well the matcher understands a loop. More is better."""

    NOT_AT_ALL = 0
    AS_CUSTOM_CELL = 1
    AS_KNOWN_CELL = 2


def normalise_loops(findings: Findings, options: Options) -> Findings:
    """Runs the loop passes on each loop that is not yet matched as an LSTM, a GRU or a simple RNN.

    A loop that is understood no better afterwards is left as it was: the passes are run again without that loop.
    """
    before = _understanding(findings)
    loops = {origin for origin, level in before.items() if level < _Understood.AS_KNOWN_CELL}
    result = findings
    better_reasons: dict[str, Refusal] = {}
    while loops:
        result = findings.of(_with_loop_passes(findings.model, loops, findings.target))
        after = _understanding(result)
        failed = {origin for origin in loops if origin in after and after[origin] <= before[origin]}
        if not failed:
            break
        # The changed loop shows what really stands in the way: its activation, say, and not its embedding.
        better_reasons |= _first_refusals(result.kept, failed)
        objection = f"{len(failed)} of {len(loops)} loops are understood no better"
        result = keep_or_drop("loop passes", findings, result, objection)
        loops -= failed
    kept = [replace(entry, refusal=better_reasons.get(origin_of(entry.node), entry.refusal)) for entry in result.kept]
    return replace(result, kept=kept)


def _first_refusals(kept: list[Kept], loops: Collection[str]) -> dict[str, Refusal]:
    """For each of these loops of the source, the refusal of the first kept layer that comes from the loop."""
    refusals: dict[str, Refusal] = {}
    for entry in kept:
        origin = origin_of(entry.node)
        if origin in loops:
            refusals.setdefault(origin, entry.refusal)
    return refusals


def _understanding(findings: Findings) -> dict[str, _Understood]:
    """For each loop of the source, how well the least understood of the layers that come from it is understood."""
    layers: list[tuple[Node, Recurrence | None]] = [(layer.node, layer) for layer in findings.fused]
    for kept in findings.kept:
        # A layer whose inner values are in use can never be rewritten as it stands, however well it is known.
        layers.append((kept.node, None if kept.refusal.code == "inner-value" else kept.recurrence))
    levels: dict[str, _Understood] = {}
    for node, layer in layers:
        if node.loop:
            origin = origin_of(node)
            levels[origin] = min(_level_of(layer), levels.get(origin, _Understood.AS_KNOWN_CELL))
    return levels


def _level_of(layer: Recurrence | None) -> _Understood:
    if layer is None:
        return _Understood.NOT_AT_ALL
    return _Understood.AS_CUSTOM_CELL if isinstance(layer.cell, CustomCell) else _Understood.AS_KNOWN_CELL


def _with_loop_passes(model: Model, loops: Collection[str], target: Target) -> Model:
    """The model after all the loop passes, one after another. `loops` has the `origin_of` each loop to change."""
    fold: LoopPass = functools.partial(projection.fold_projection, step_overhead=target.step_overhead)
    passes = LOOP_PASSES | {"fold a projection": fold}
    for name, loop_pass in passes.items():
        model = run_pass(name, model, functools.partial(_with_loop_pass, model, loop_pass, loops))
    return model


def _with_loop_pass(model: Model, loop_pass: LoopPass, loops: Collection[str]) -> Model:
    """The model after one pass over each of the given loops. It skips a loop that has another loop inside."""
    patch = Patch(model.scope)
    for node in model.scope.all_nodes():
        if not node.loop or origin_of(node) not in loops:
            continue
        if any(inner.loop for inner in node.loop.body.all_nodes()):
            continue
        with contextlib.suppress(Refusal, NotKnown):
            loop_pass(patch.inside(node.scope), node, node.loop)
    return patch.applied_to(model)


def normalise_steps(findings: Findings, options: Options) -> Findings:
    """Runs the step passes, if the model has unrolled steps that are not matched."""
    if not findings.loose_steps and not any(kept.form == "unrolled" for kept in findings.kept):
        return findings
    # A recurrent loop that stays has been through the loop passes in vain, and is left as the source has it.
    kept_loops = {origin_of(kept.node) for kept in findings.kept if kept.refusal.code != "not-recurrent"}
    model = findings.model
    for name, step_pass in STEP_PASSES.items():
        model = run_pass(name, model, functools.partial(_with_step_pass, model, step_pass, kept_loops))
    return findings.of(model)


def _with_step_pass(model: Model, step_pass: StepPass, kept_loops: Collection[str]) -> Model:
    """The model after one pass over each of its graphs, except the bodies of the kept loops."""
    patch = Patch(model.scope)
    skipped = {node.loop.body for node in model.scope.all_nodes() if node.loop and origin_of(node) in kept_loops}
    for scope in model.scope.all_scopes():
        if scope not in skipped:
            with contextlib.suppress(NotKnown):
                step_pass(patch.inside(scope))
    return patch.applied_to(model)


def line_up_steps(findings: Findings, options: Options) -> Findings:
    """Stacks the inputs of unmatched steps into sequences, again and again as long as more layers match.

    Each layer that is matched may bring the one above it within reach.
    """
    while findings.loose_steps:
        result = run_pass("line up", findings, functools.partial(_lined_up, findings))
        has_gained = _count_unrolled_layers(result) > _count_unrolled_layers(findings)
        objection = None if has_gained else "no more unrolled layers match"
        findings = keep_or_drop("line up", findings, result, objection)
        if not has_gained:
            break
    return findings


def _lined_up(findings: Findings) -> Findings:
    """The findings after the inputs of each group of unmatched steps are stacked into a sequence."""
    patch = Patch(findings.model.scope)
    for steps in findings.loose_steps:
        line_up(patch, steps)
    return findings.of(patch.applied_to(findings.model))


def _count_unrolled_layers(findings: Findings) -> int:
    """How many unrolled layers are matched. That includes those that only wait for a higher opset."""
    waiting = [kept.recurrence for kept in findings.kept if kept.recurrence and kept.refusal.code == "opset"]
    layers = [*findings.fused, *findings.as_wanted, *waiting]
    return len([layer for layer in layers if layer.form == "unrolled"])
