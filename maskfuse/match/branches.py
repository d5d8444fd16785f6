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
        return Branches(value, value)

    def oriented(self, inverted: bool) -> tuple[Value, Value]:
        """At a valid step and at a masked one."""
        return (self.false, self.true) if inverted else (self.true, self.false)


def lift(function: Callable[..., Value], *operands: Branches) -> Branches:
    masks = {operand.mask for operand in operands if operand.mask}
    if len(masks) > 1:
        raise Refusal("masking", "the step reads more than one mask; combine them before the layer")
    true = function(*(operand.true for operand in operands))
    return (
        Branches(true, function(*(operand.false for operand in operands)), masks.pop()) if masks else Branches.of(true)
    )


def mask_branches(read: Read, step_slice: StepSlice) -> Branches:
    width = ((step_slice.sequence.shape or ())[2:] or (1,))[0]
    if not isinstance(width, int):
        raise Refusal("shape", "the mask's last axis has no fixed size")
    return Branches(Value.constant(1, width), Value.constant(0, width), read)
