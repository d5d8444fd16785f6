"""The pass that writes out the loops that lowering has left, for a target without control flow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.plain_steps import MAX_STEPS
from maskfuse.lower.unrolling import steps_written, unroll, with_fixed_count
from maskfuse.pipeline.lower import Rewrite
from maskfuse.prepare.decided_branches import without_decided_ifs
from maskfuse.prepare.findings import Findings, Replaced
from maskfuse.prepare.loops import origin_of, stands_for
from maskfuse.prepare.written_out_lists import without_known_lists
from maskfuse.targets.base import PLAIN_STEPS

_TOO_MANY_STEPS = Refusal("limit", f"with the steps inside it, the loop would be more than {MAX_STEPS} plain steps")


def without_loops(lowered: Rewrite) -> Rewrite:
    """Writes out every loop of a fixed count, the innermost first, unless that would make too many steps.

    Writing out one loop can decide an If that was inside it, or the count of a later loop, so this goes in rounds.
    """
    # Counted before any loop is written out, since the steps of an inner loop cannot be told apart afterwards.
    source_nodes = lowered.findings.model.scope.all_nodes()
    too_long = {origin_of(node) for node in source_nodes if steps_written(node) > MAX_STEPS}
    model = lowered.model
    unrolled: dict[str, Node] = {}
    refused: set[str] = set()
    while True:
        previous = model
        model = without_decided_ifs(without_known_lists(model))
        loops = _loops_of_a_fixed_count(model)
        too_long |= _too_long_together(loops)
        refused |= too_long.intersection(map(origin_of, loops))
        root = Patch(model.scope)
        for node in _innermost([node for node in loops if origin_of(node) not in too_long]):
            unroll(root.inside(node.scope), loops[node], stands_for)
            unrolled.setdefault(origin_of(node), node)
        model = root.applied_to(model)
        if model is previous:
            return Rewrite(_after_unrolling(lowered.findings, unrolled, refused), model)


def _loops_of_a_fixed_count(model: Model) -> dict[Node, Loop]:
    nodes = (node for scope in model.scope.all_scopes() for node in scope.live_nodes())
    return {node: loop for node in nodes if (loop := with_fixed_count(node))}


def _too_long_together(loops: Iterable[Node]) -> set[str]:
    """The origins of the loops whose copies, in the written-out iterations of an outer loop, have too many steps."""
    steps: Counter[str] = Counter()
    for node in loops:
        steps[origin_of(node)] += steps_written(node)
    return {origin for origin, count in steps.items() if count > MAX_STEPS}


def _innermost(loops: list[Node]) -> list[Node]:
    """The loops that hold none of the others."""
    all_loops = set(loops)
    return [node for node in loops if node.loop and all_loops.isdisjoint(node.loop.body.all_nodes())]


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
