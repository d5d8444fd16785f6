"""Finds the native nodes whose `sequence_lens` is the sum of a mask, and proves that they can be repaired."""

from __future__ import annotations

from maskfuse.graph.native import Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.protos import QUANTISED_LSTM
from maskfuse.graph.view import Node, Scope
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.match.forms.native import recurrences_of
from maskfuse.match.lengths import Count, Lengths, Unproved, count_behind
from maskfuse.prepare.findings import Findings


def summed_lengths(findings: Findings) -> dict[Node, Count | Unproved]:
    """For each native node whose lengths come from a sum: what they count, if the node can be repaired, or why not."""
    found: dict[Node, Count | Unproved] = {}
    for scope in findings.plans:
        lengths = Lengths(scope, layers_as_written(findings, scope))
        for node in (
            node for node in scope.live_nodes() if node.op in (*NATIVE_OPS, QUANTISED_LSTM) and not node.is_ours
        ):
            try:
                if (given := Native(node).lengths) and (count := count_behind(given)):
                    _require_repairable(node, count, lengths, findings)
                    found[node] = count
            except Unproved as unproved:
                found[node] = unproved
    return found


def layers_as_written(findings: Findings, scope: Scope) -> list[Recurrence]:
    """The layers of a graph in order, with each native one read from its node alone.

    The findings may have merged the reversals around a native node into its layer, and a repair must see those.
    """
    layers = findings.layers_in(scope)
    natives = dict.fromkeys(layer.node for layer in layers if layer.form == NATIVE_FORM)
    as_written = [
        *(layer for layer in layers if layer.form != NATIVE_FORM),
        *(each for node in natives for each in recurrences_of(node)),
    ]
    return sorted(as_written, key=lambda layer: layer.node.position)


def _require_repairable(node: Node, count: Count, lengths: Lengths, findings: Findings) -> None:
    """Raises Unproved, with the reason, if a native node cannot be given the mask that `count` sums."""
    if node.op == QUANTISED_LSTM:
        raise Unproved("it is quantised; repair the model before that is done")
    if node.scope.parent:
        raise Unproved("it is inside a Loop, Scan or If")
    if all(layer.node is not node for layer in lengths.layers):
        raise Unproved(
            next(kept.refusal.reason for kept in (*findings.refused_natives, *findings.kept) if kept.node is node)
        )
    # This raises unless the mask's steps are proved to be those of the node's input, in either order.
    lengths.is_mirrored(Native(node).x, 0, count)
