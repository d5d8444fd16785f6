"""MNN 3.6 compares floats bit by bit, so it does not mask padding of -0.0, as `x * valid` makes of negative values.

Equal(x, 0.0)        becomes        Equal(Abs(x), 0.0),  if a mask comes of it
"""

from __future__ import annotations

from collections.abc import Iterable

from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import upstream


def take_negative_zero_for_zero(patch: Patch, masks: Iterable[str]) -> None:
    scope = patch.scope
    tensors = [scope.tensors[name] for name in masks if name in scope.tensors]
    for tensor in upstream(tensors, lambda node: node.op != "Equal"):
        node = tensor.node
        if node is None or node.op != "Equal" or node.scope is not scope:
            continue
        for side in (0, 1):
            data = node.input(side)
            may_be_negative = data.dtype in FLOATS and data.varies and data.op != "Abs"
            if may_be_negative and node.input(1 - side).uniform == 0:
                patch.edit(node).input[side] = patch.builder.op("Abs", data)
