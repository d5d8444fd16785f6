"""The operands for which some values make a runtime raise or crash: indices, lengths and integer divisors.

A node that has one may only see values that the source would have given it, and never filler.
"""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.native import LENGTHS
from maskfuse.graph.operators import DIVISIONS, GATHERS, NATIVE_OPS
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node


class CheckedOperand(NamedTuple):
    position: int
    # A value that the node accepts for any element of the operand.
    harmless: int


_CHECKED = {
    **dict.fromkeys(GATHERS, CheckedOperand(1, harmless=0)),
    **dict.fromkeys(DIVISIONS, CheckedOperand(1, harmless=1)),
    **dict.fromkeys(NATIVE_OPS, CheckedOperand(LENGTHS, harmless=1)),
    "ReverseSequence": CheckedOperand(1, harmless=1),
}


def checked_operand(node: Node) -> CheckedOperand | None:
    """The node's operand whose values a runtime checks. None if it has none, or if that operand is a constant."""
    checked = _CHECKED.get(node.op)
    if checked is None:
        return None
    tensor = node.optional(checked.position)
    if tensor is None or tensor.is_constant:
        return None
    if node.op in DIVISIONS and (not tensor.dtype or tensor.dtype in FLOATS):
        return None
    return checked
