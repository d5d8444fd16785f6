"""Finds the recurrent layers of a graph. Matching reads the graph and never changes it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from maskfuse.graph.protos import CUDNN_OPS
from maskfuse.graph.view import Node, Scope
from maskfuse.match import unrolled
from maskfuse.match.cudnn import match_cudnn
from maskfuse.match.loop import match_loop
from maskfuse.recurrence import Form, Recurrence
from maskfuse.refusal import Kept, Refusal
from maskfuse.text import summary

Finding = Recurrence | Kept

# The forms that are one node, by its operator.
_MATCHERS: dict[str, tuple[Form, Callable[[Node], list[Recurrence]]]] = {
    "Loop": ("loop", match_loop),
    "Scan": ("scan", match_loop),
    **dict.fromkeys(CUDNN_OPS, ("cudnn", match_cudnn)),
}


def match(scope: Scope) -> list[Finding]:
    """The layers of one graph, without those of its subgraphs, in the order they run."""
    findings: list[Finding] = []
    for node in scope.nodes:
        entry = _MATCHERS.get(node.proto.op_type if node.proto.op_type in CUDNN_OPS else node.op)
        if entry and not scope.live.isdisjoint(node.outputs):
            form, matcher = entry
            findings += _contained(form, node, functools.partial(matcher, node))
    for node, search in unrolled.matchers(scope):
        findings += _contained("unrolled", node, search)
    return sorted(findings, key=lambda finding: finding.node.position)


def _contained(form: Form, node: Node, attempt: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A damaged graph can break any assumption of a matcher. That keeps the one layer, and the others go on."""
    try:
        with np.errstate(all="ignore"):
            return list(attempt())
    except Refusal as refusal:
        return [Kept(form, node, refusal)]
    except Exception as error:
        reason = f"it could not be analysed, and may be malformed ({type(error).__name__}: {summary(error)})"
        return [Kept(form, node, Refusal("malformed", reason))]
