"""Says in a few words where a mask comes from, as in `tokens != 0`. Names are read here for display only."""

from __future__ import annotations

from maskfuse.graph.names import NEW_PREFIX
from maskfuse.graph.operators import MASK_MAKERS, MOVES_CASTS_AND_SORTS
from maskfuse.graph.view import Tensor, before, upstream
from maskfuse.ir.recurrence import LengthMask, Mask


def describe_mask(mask: Mask) -> str:
    """A mask as a report shows it, such as `step < lengths` or `tokens != 0`."""
    if isinstance(mask, LengthMask):
        comparison = ">=" if mask.inverted else "<"
        return f"step {comparison} {_describe_lengths(mask.tensor)}"
    if mask.padding is not None:
        return f"{_before_moves(mask.tensor).name} != {mask.padding:g}"
    return describe_origin(mask.tensor)


def _describe_lengths(lengths: Tensor) -> str:
    origin = describe_origin(lengths)
    if _before_moves(lengths).op == "ReduceSum":
        return f"sum({origin})"
    return origin


def describe_origin(tensor: Tensor) -> str:
    """Names the comparison, the input or the tensor that a mask or a tensor of lengths is made from."""
    start = before(tensor, lambda node: node.op in MASK_MAKERS)
    if start.node and start.op == "Equal" and len(start.node.reads) == 2:
        data, constant = sorted(start.node.reads, key=lambda operand: operand.is_constant)
        if isinstance(constant.uniform, (int, float)):
            return f"{_before_moves(data).name} != {constant.uniform:g}"
    # A name that maskfuse made would tell the user nothing.
    if tensor.name.startswith(NEW_PREFIX):
        sources = upstream([tensor], lambda node: node.op != "Shape")
        inputs = [f"input {source.name}" for source in sources if source.varies and not source.node]
        return "from " + ", ".join(inputs)
    if start.node:
        return f"tensor {tensor.name}"
    return f"input {start.name}"


def _before_moves(tensor: Tensor) -> Tensor:
    """The earliest tensor upstream that has the same values, in any order and of any type."""
    return before(tensor, lambda node: node.op in MOVES_CASTS_AND_SORTS)
