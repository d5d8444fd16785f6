"""The pass that writes out the loops that lowering has left, for a target without control flow."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.plain_steps import MAX_STEPS
from maskfuse.lower.unrolling import can_unroll, steps_written, unroll
from maskfuse.pipeline.lower import Rewrite
from maskfuse.prepare.findings import Findings, Replaced
from maskfuse.prepare.loops import origin_of
from maskfuse.targets.base import PLAIN_STEPS

_TOO_MANY_STEPS = Refusal("limit", f"with the steps inside it, the loop would be more than {MAX_STEPS} plain steps")


def without_loops(lowered: Rewrite) -> Rewrite:
    """Writes out every loop of a fixed count, the innermost first, unless that would make too many steps."""
    # Counted before any loop is written out, since the steps of an inner loop cannot be told apart afterwards.
    source_nodes = lowered.findings.model.scope.all_nodes()
    too_long = {origin_of(node) for node in source_nodes if steps_written(node) > MAX_STEPS}
    model = lowered.model
    unrolled: dict[str, Node] = {}
    refused: set[str] = set()
    while True:
        root = Patch(model.scope)
        for node in _loops_of_a_fixed_count(model):
            if origin_of(node) in too_long:
                refused.add(origin_of(node))
            elif node.loop and not any(inner.bodies for inner in node.loop.body.nodes):
                unroll(root.inside(node.scope), node.loop)
                unrolled[origin_of(node)] = node
        if root.is_empty:
            return Rewrite(_after_unrolling(lowered.findings, unrolled, refused), model)
        model = root.applied_to(model)


def _loops_of_a_fixed_count(model: Model) -> list[Node]:
    nodes = (node for scope in model.scope.all_scopes() for node in scope.live_nodes())
    return [node for node in nodes if can_unroll(node)]


def _after_unrolling(findings: Findings, unrolled: dict[str, Node], refused: set[str]) -> Findings:
    """Lists the unrolled loops as replaced, and gives the refused ones their reason. Both are known by their origin."""
    still_kept = []
    for kept in findings.kept:
        origin = origin_of(kept.node)
        if origin in refused:
            still_kept.append(replace(kept, refusal=_TOO_MANY_STEPS))
        elif origin not in unrolled:
            still_kept.append(kept)
    replaced = [Replaced(node, PLAIN_STEPS) for node in unrolled.values()]
    return replace(findings, kept=still_kept, replaced=(*findings.replaced, *replaced))
