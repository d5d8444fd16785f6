"""Spots the gating of an LSTM or a GRU by its operators alone: a gate times the tanh of something gated.

It proves nothing. It tells a cell that was not matched from a gated layer that is no cell, such as `tanh * sigmoid`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from maskfuse.graph.fold import MOVES
from maskfuse.graph.layout import joined_parts
from maskfuse.graph.view import Node, Tensor
from maskfuse.match.leftovers.flow import WEIGHTED

_KEEPS_KIND = MOVES | {"Add", "Sum", "Sub", "Neg", "Cast", "Clip", "Min", "Max", "Where"}


def cell_gates(nodes: Iterable[Node]) -> Iterator[tuple[Node, Tensor]]:
    """For nodes in order: each multiplication that ends a cell, with its gate."""
    gates: set[Tensor] = set()
    gated: set[Tensor] = set()
    squashed: set[Tensor] = set()
    operands: set[Tensor] = set()
    for node in nodes:
        data = [tensor.origin for tensor in node.reads if tensor.varies]
        if not data:
            continue
        if node.op in ("Sigmoid", "HardSigmoid"):
            gates.update(node.outputs)
        elif node.op == "Tanh" and data[0] in gated:
            squashed.update(node.outputs)
        elif node.op == "Mul" and (gate := next((tensor for tensor in data if tensor in gates), None)):
            gated.update(node.outputs)
            if not squashed.isdisjoint(data):
                yield node, gate
        elif node.op in WEIGHTED:
            parts = [part.origin for part in joined_parts(data[0])]
            # A GRU may reset its state, which the gates have read, before the product.
            resets = (part.node for part in parts if part in gated and part.node and part.op == "Mul")
            if any(read.origin in operands for reset in resets for read in reset.reads) or gated & {*data[1:]}:
                gated.update(node.outputs)
            operands.update(parts)
        elif node.op in _KEEPS_KIND:
            for kind in (gated, squashed, *([gates] if len(data) == 1 else [])):
                if not kind.isdisjoint(data):
                    kind.update(node.outputs)
