"""Where a native node's `sequence_lens` come from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from onnx import TensorProto

from maskfuse.graph.fold import RESHAPES
from maskfuse.graph.view import Node, NotKnown, Tensor

# What stands between a sum and the node: casts, and guards against a length of 0 or an empty batch.
_CARRIES_LENGTHS = RESHAPES | {"Cast", "Clip", "Max", "Min", "Where", "Slice", "Concat", "Pad"}


@dataclass(frozen=True)
class SummedMask:
    """The lengths count the steps at which a tensor is not zero, or with `inverted` those at which it is."""

    tensor: Tensor
    batch_major: bool
    inverted: bool
    # Whether the rows' valid steps are moved to the front first, as maskfuse does, which makes the lengths right.
    is_compacted: bool
    total: Tensor = field(compare=False)


def summed_mask(native: Node) -> SummedMask | None:
    if not (summed := summed_lengths(native.optional(4))):
        return None
    return replace(summed, is_compacted=summed.tensor in compacting_masks(native.input(0)))


def compacting_masks(sequence: Tensor) -> set[Tensor]:
    """The masks whose running count places the sequence's steps. A count alone may just be a position embedding."""
    places = (node.input(1) for node in _upstream(sequence) if node.op.startswith("Scatter"))
    return {_before_casts(node.input(0)) for place in places for node in _upstream(place) if node.op == "CumSum"}


def summed_lengths(lengths: Tensor | None) -> SummedMask | None:
    inverted = False
    while lengths and (node := lengths.origin.node):
        if node.op in ("ReduceSum", "ReduceL1"):
            return _summed(node, inverted)
        operands = [tensor for tensor in node.reads if tensor.dtype != TensorProto.BOOL and not tensor.compute]
        if node.op == "Sub" and node.input(0).size == 1 and not inverted:  # steps - sum(is_padding)
            lengths, inverted = node.input(1), True
        else:
            lengths = operands[0] if operands and node.op in _CARRIES_LENGTHS else None
    return None


def _summed(total: Node, inverted: bool) -> SummedMask | None:
    flags = _before_casts(total.input(0))
    try:
        axes = total.integers("axes", 1) or []
    except NotKnown:
        return None
    if not flags.shape or flags.rank not in (2, 3) or flags.shape[2:] not in ((), (1,)):
        return None
    summed = {axis % len(flags.shape) for axis in axes if isinstance(axis, int)} - {2}
    if len(summed) != 1:
        return None
    return SummedMask(flags, summed == {1}, inverted, False, total.outputs[0])


def _before_casts(flags: Tensor) -> Tensor:
    flags = flags.origin
    while flags.node and flags.op == "Cast" and flags.dtype != TensorProto.BOOL:
        flags = flags.node.input(0).origin
    return flags


def _upstream(tensor: Tensor) -> Iterator[Node]:
    seen, pending = set(), [tensor]
    while pending:
        if (node := pending.pop().node) and node not in seen:
            seen.add(node)
            yield node
            pending += node.reads
