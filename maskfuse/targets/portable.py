"""No `sequence_lens`, no control flow, and no shape that depends on the data."""

from __future__ import annotations

import functools

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower import stages
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.outputs import finish, run_stages
from maskfuse.targets.generic import Generic


class Portable(Generic):
    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        if not block.mask:
            return super().lower(builder, block)
        packing = Compaction(builder, block, block.mask, trim=False)
        run_stage = functools.partial(stages.run_without_lengths, packing)
        return finish(packing, run_stages(packing, packing.input(), run_stage))

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        returns_cell = any(output.part == "cell" and recurrence in output.members for output in block.outputs.values())
        if recurrence.mask and returns_cell:
            reason = "a masked LSTM's final cell state needs sequence_lens, which the portable target does not use"
            return Refusal("target", reason)
        return super().veto(opset, block, recurrence)
