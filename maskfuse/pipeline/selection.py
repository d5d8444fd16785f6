"""Which of the layers that were found are offered to the target."""

from __future__ import annotations

from maskfuse.graph.protos import NATIVE_OPS
from maskfuse.graph.view import Node, Scope
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.match.lengths import summed_mask
from maskfuse.match.search import Finding


def is_choice_by_batch(node: Node) -> bool:
    """Whether an If holds several ways to run one native op's weights, as the cpu target writes them."""
    if node.op != "If" or len(node.bodies) != 2:
        return False
    has_native = any(inner.op in NATIVE_OPS for body in node.bodies.values() for inner in body.all_nodes())
    first, second = (
        {
            t
            for inner in body.all_nodes()
            for t in inner.reads
            if t.compute and t.rank == 3 and t.scope.depth < body.depth
        }
        for body in node.bodies.values()
    )
    return has_native and len(first & second) >= 2


def is_compacted(native: Node) -> bool:
    """Whether maskfuse wrote the node under a mask. Rewriting it again would compact its rows twice."""
    return bool((summed := summed_mask(native)) and summed.is_compacted)


def without_parts_of_others(scope: Scope, findings: list[Finding]) -> list[Finding]:
    """A native node may be a single step of a loop or of unrolled steps, and then is no layer of its own."""
    others = (each for each in findings if isinstance(each, Recurrence) and each.form != NATIVE_FORM)
    claimed = {tensor.node for recurrence in others for tensor in recurrence.interior}

    def is_part(node: Node) -> bool:
        return node in claimed or (scope.parent is not None and (node.input(0).shape or ())[:1] == (1,))

    return [each for each in findings if each.form != NATIVE_FORM or not is_part(each.node)]
