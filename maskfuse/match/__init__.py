"""Finds the recurrent layers of a graph. Matching reads the graph and never changes it."""

from __future__ import annotations

from maskfuse.graph.view import Node, Scope
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.match.forms import FORMS
from maskfuse.match.search import Finding, is_loop_body


def match(scope: Scope) -> list[Finding]:
    """The layers of one graph, without those of its subgraphs, in the order they run."""
    findings: list[Finding] = []
    for searches in FORMS:
        for search in searches(scope):
            findings += search.run()
    steps = _native_steps(scope, findings)
    layers = [finding for finding in findings if finding.form != NATIVE_FORM or finding.node not in steps]
    return sorted(layers, key=lambda finding: finding.node.position)


def _native_steps(scope: Scope, findings: list[Finding]) -> set[Node]:
    """The native nodes that are a single step of a loop or of an unrolled layer, and so no layer of their own."""
    in_other_layers: set[Node | None] = set()
    for finding in findings:
        if isinstance(finding, Recurrence) and finding.form != NATIVE_FORM:
            in_other_layers.update(tensor.node for tensor in finding.interior)
    natives = {finding.node for finding in findings if finding.form == NATIVE_FORM}
    steps = {node for node in natives if node in in_other_layers}
    if is_loop_body(scope):
        steps.update(node for node in natives if node.input(0).dims[:1] == (1,))
    return steps
