"""Finds the recurrent layers of a graph. Matching reads the graph and never changes it."""

from __future__ import annotations

from maskfuse.graph.view import Node, Scope
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.match.forms import FORMS
from maskfuse.match.search import Finding


def match(scope: Scope) -> list[Finding]:
    """The layers of one graph, without those of its subgraphs, in the order they run."""
    findings = [finding for searches in FORMS for search in searches(scope) for finding in search.run()]
    others = (each for each in findings if isinstance(each, Recurrence) and each.form != NATIVE_FORM)
    claimed = {tensor.node for recurrence in others for tensor in recurrence.interior}
    is_step = scope.parent is not None and any(node.loop and node.loop.body is scope for node in scope.parent.nodes)

    def is_part(native: Node) -> bool:
        """A native node may be a single step of a loop or of unrolled steps, and then is no layer of its own."""
        return native in claimed or (is_step and (native.input(0).shape or ())[:1] == (1,))

    layers = (each for each in findings if each.form != NATIVE_FORM or not is_part(each.node))
    return sorted(layers, key=lambda finding: finding.node.position)
