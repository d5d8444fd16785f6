"""Finds the values before an output that shows too little, such as a label or a saturated sigmoid."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.model import Model
from maskfuse.graph.operators import MOVES, NATIVE_OPS
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor
from maskfuse.parity.runners import counterparts


def values_before(reference: Model, candidate: Model, outputs: list[str]) -> dict[str, tuple[str, str]]:
    """For each output that both models compute by the same last steps: the tensor that goes into them, in each."""
    first, second = reference.scope.tensors, candidate.scope.tensors
    theirs = dict(zip(reference.outputs, counterparts(reference.outputs, candidate.outputs), strict=True))
    pairs = {name: _start_of_tail(first[name], second[theirs[name]]) for name in outputs}
    return {name: pair for name, pair in pairs.items() if pair}


def _start_of_tail(a: Tensor, b: Tensor) -> tuple[str, str] | None:
    start = None
    while (nodes := _same_step(a.origin, b.origin)) is not None:
        a, b = (next(tensor for tensor in node.reads if tensor.varies) for node in nodes)
        # Two models may slice the same values out of different ones.
        if nodes[0].op not in MOVES and a.dtype == b.dtype and a.dtype in FLOATS:
            start = a.name, b.name
    return start


def _same_step(a: Tensor, b: Tensor) -> tuple[Node, Node] | None:
    """Their nodes, if those apply one operator, with equal constants, to one value each."""
    x, y = a.node, b.node
    if not x or not y or x.bodies or x.op in (*NATIVE_OPS, "Shape", "Size") or x.op != y.op:
        return None
    if x.attributes != y.attributes or x.outputs.index(a) != y.outputs.index(b):
        return None
    varying = [tensor.varies for tensor in x.reads]
    if sum(varying) != 1 or varying != [tensor.varies for tensor in y.reads]:
        return None
    constants = ((p.value, q.value) for p, q in zip(x.reads, y.reads, strict=True) if not p.varies)
    return (x, y) if all(p is not None and q is not None and np.array_equal(p, q) for p, q in constants) else None
