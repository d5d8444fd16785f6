"""Plain steps, for runtimes and accelerators that have no recurrent op."""

from __future__ import annotations

from collections.abc import Collection

from onnx import GraphProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower import plain_steps
from maskfuse.lower.equations import ACTIVATION_OPERATORS
from maskfuse.lower.safeguards import take_negative_zero_for_zero
from maskfuse.targets.base import LAYOUT_OPERATORS, Target


class Unrolled(Target):
    operators = LAYOUT_OPERATORS | ACTIVATION_OPERATORS | {"MatMul", "Split", "Or"}
    allows_lengths = allows_source = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        return plain_steps.lower_plain_steps(builder, block)

    def safeguard(self, builder: Builder, graph: GraphProto, blocks: list[Block], new: Collection[str]) -> None:
        take_negative_zero_for_zero(builder, graph, [block.mask.tensor for block in blocks if block.mask])

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        if not plain_steps.can_spell_out(block):
            reason = f"plain steps need a fixed number of steps, up to {plain_steps.MAX_STEPS}; pin it with --fix"
            return Refusal("target", reason)
        return super().veto(opset, block, recurrence)

    def leaves(self, block: Block) -> bool:
        return plain_steps.is_spelled_out(block)

    def warnings(self, block: Block, recurrence: Recurrence) -> list[str]:
        return []
