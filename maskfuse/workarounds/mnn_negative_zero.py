"""MNN 3.6 compares floats bit by bit, so it does not mask padding of -0.0, as `x * valid` makes of negative values.

Equal(x, 0.0)        becomes        Equal(Abs(x), 0.0),  if a mask comes of it
"""

from __future__ import annotations

from collections.abc import Iterable

from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, upstream


def take_negative_zero_for_zero(patch: Patch, masks: Iterable[str]) -> None:
    """Puts an Abs before each comparison of floats with zero from which one of the named masks is computed."""
    scope = patch.scope
    tensors = [scope.tensors[name] for name in masks if name in scope.tensors]
    for tensor in upstream(tensors, lambda node: node.op != "Equal"):
        node = tensor.node
        if node and node.op == "Equal" and node.scope is scope:
            _compare_magnitudes(patch, node)


def _compare_magnitudes(patch: Patch, equal: Node) -> None:
    """If an Equal compares floats with zero, makes it read their Abs instead."""
    for side, other_side in ((0, 1), (1, 0)):
        data = equal.input(side)
        may_be_negative = data.dtype in FLOATS and data.varies and data.op != "Abs"
        if may_be_negative and equal.input(other_side).uniform == 0:
            patch.edit(equal).input[side] = patch.builder.op("Abs", data)
