"""Plain steps, for runtimes and accelerators that have no recurrent op."""

from __future__ import annotations

from maskfuse import advice
from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower import plain_steps
from maskfuse.targets.base import PLAIN_STEPS, Target


class Unrolled(Target):
    allows_source = False
    allows_loops = False
    has_recurrent_ops = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        return plain_steps.lower_plain_steps(builder, block)

    def lowerings(self, block: Block) -> list[str]:
        return [PLAIN_STEPS]

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        """Refuses a layer whose number of steps is dynamic, or too large to write out."""
        if not plain_steps.can_write(block):
            reason = f"plain steps need a fixed number of steps, up to {plain_steps.MAX_STEPS}"
            if isinstance(recurrence.steps, int):
                return Refusal("target", f"{reason}, and it has {recurrence.steps}; use fewer, or another target")
            return Refusal("target", f"{reason}; {advice.to_pin('it')}")
        return super().veto(opset, block, recurrence)

    def leaves(self, block: Block) -> bool:
        return plain_steps.is_written_already(block)
