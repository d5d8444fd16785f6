"""Compares the inputs and masks of layers that may run in opposite directions."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.dims import Dim, is_size, symbols_in
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.ir.recurrence import Mask, Recurrence, Sequence, StepMask


def forward_input(recurrence: Recurrence) -> Sequence:
    """The steps that a layer reads, in the order that its input tensor has them, even if the layer runs backwards."""
    if recurrence.input.reverse:
        return recurrence.input.mirrored(recurrence.steps)
    return recurrence.input


def forward_mask(recurrence: Recurrence) -> Mask | None:
    """A layer's mask, in the same order of steps as `forward_input`."""
    if recurrence.mask and recurrence.input.reverse:
        return recurrence.mask.mirrored(recurrence.steps)
    return recurrence.mask


def from_its_origin(mask: Mask | None) -> Mask | None:
    """The same mask, read from before the Not and the `ids == 0` that make it. A lowering may need neither node."""
    if not isinstance(mask, StepMask) or mask.padding is not None or mask.tensor.node is None:
        return mask
    node = mask.tensor.node
    if node.op != "Not" and node.op != "Equal":
        return mask
    first = node.input(0).origin
    if first.shape != mask.tensor.shape:
        return mask
    earlier = replace(mask.sequence, tensor=first)
    if node.op == "Not":
        return from_its_origin(StepMask(earlier, inverted=not mask.inverted))
    if mask.inverted and first.dtype in INDEX_TYPES and node.input(1).uniform == 0:
        return StepMask(earlier, padding=0)
    return mask


def can_share_mask(first: Mask | None, second: Mask | None, steps: Dim) -> bool:
    """Whether two masks are equal, or are equal as long as the caller feeds a mask that is as long as the data.

    The second case is a pair of directions that read one mask input from opposite ends.
    """
    if first == second:
        return True
    if not isinstance(first, StepMask) or not isinstance(second, StepMask):
        return False
    second_from_same_step = replace(second, sequence=replace(second.sequence, first=first.sequence.first))
    if second_from_same_step != first:
        return False
    if not is_size(steps) or not is_size(first.sequence.length):
        return False
    surplus = first.sequence.length - steps
    starts = {first.sequence.start(steps), second.sequence.start(steps)}
    # Only the caller can make two inputs differ in length. Any other mask may well be longer, as after a trip limit.
    return starts <= {0, surplus} and _depends_on_input_sizes_alone(surplus)


def _depends_on_input_sizes_alone(size: Dim) -> bool:
    """Whether a size is dynamic, and is made only of sizes of tensors that no node computes."""
    if isinstance(size, int):
        return False
    return all(symbol.tensor and not symbol.tensor.node for symbol in symbols_in([size]))
