"""What a tensor of a step is at a valid step, and what at a masked one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from maskfuse.graph.layout import StepSlice
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import Value
from maskfuse.match.reads import Read


@dataclass(frozen=True)
class Branches:
    """A tensor's value where `mask` is true, and where it is false. Without a mask they are one object."""

    true: Value
    false: Value
    mask: Read | None = None

    @staticmethod
    def of(value: Value) -> Branches:
        """A value that no mask changes."""
        return Branches(value, value)

    def at_valid_step(self, inverted: bool) -> Value:
        """The value at a step that is not padding. An `inverted` mask is true at padding."""
        return self.false if inverted else self.true

    def at_masked_step(self, inverted: bool) -> Value:
        """The value at a step that is padding. An `inverted` mask is true at padding."""
        return self.true if inverted else self.false


def lift(function: Callable[..., Value], *operands: Branches) -> Branches:
    """Applies a function to the operands' values where the mask is true, and again where it is false."""
    masks = {operand.mask for operand in operands if operand.mask}
    if len(masks) > 1:
        raise Refusal("masking", "the step reads more than one mask; combine them before the layer")
    true = function(*(operand.true for operand in operands))
    if not masks:
        return Branches.of(true)
    false = function(*(operand.false for operand in operands))
    return Branches(true, false, masks.pop())


def mask_branches(read: Read, step_slice: StepSlice) -> Branches:
    """The value of one step of a mask: ones where it is true, and zeros where it is false."""
    sizes = step_slice.sequence.dims
    width = sizes[2] if len(sizes) > 2 else 1
    if not isinstance(width, int):
        raise Refusal("shape", "the mask's last axis has no fixed size")
    return Branches(Value.constant(1, width), Value.constant(0, width), read)
