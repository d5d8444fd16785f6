"""Finds the recurrent layers of a graph. Matching reads the graph and never changes it."""

from __future__ import annotations

from maskfuse.graph.view import Scope
from maskfuse.match.forms import FORMS, tensorflow
from maskfuse.match.search import Finding


def match(scope: Scope) -> list[Finding]:
    """The layers of one graph, without those of its subgraphs, in the order they run."""
    findings = [
        finding for searches in (*FORMS, tensorflow.searches) for search in searches(scope) for finding in search.run()
    ]
    return sorted(findings, key=lambda finding: finding.node.position)
