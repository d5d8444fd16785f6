"""Native ops with `sequence_lens` as a hint, and no control flow."""

from __future__ import annotations

from collections.abc import Sequence

from maskfuse import advice
from maskfuse.graph.builder import Builder
from maskfuse.graph.model import Model
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import WeightStore
from maskfuse.lower.outputs import lower_with
from maskfuse.lower.plain_steps import lower_plain_steps
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import NATIVE, PLAIN_STEPS, Target, no_native_op
from maskfuse.workarounds.misread_ops import guard_warnings

_USE_ANOTHER_TARGET = (
    "--target cpu runs it in a Loop that holds only the cell's arithmetic; if the number of steps is fixed, "
    "the targets unrolled, portable and cuda write each step as plain operators"
)


class Generic(Target):
    rewrites_native_ops = False
    computes_in_int8 = True
    has_frame_form = True

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        if self.takes_one_plain_step(block):
            return lower_plain_steps(builder, block)
        packing = Compaction(builder, block, block.mask, trim=True) if block.mask else Unmasked(builder, block)
        return lower_with(packing, NativeOps(packing, WeightStore(builder, block)))

    def lowerings(self, block: Block) -> list[str]:
        return [PLAIN_STEPS if self.takes_one_plain_step(block) else NATIVE]

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        if self.takes_one_plain_step(block):
            return super().veto(opset, block, recurrence)
        return no_native_op(recurrence, _USE_ANOTHER_TARGET) or super().veto(opset, block, recurrence)

    def names_all_outputs(self, model: Model) -> bool:
        return model.has_fixed_sizes

    def warnings(self, parts: Sequence[str], opset: int) -> list[str]:
        remedy = "for those, use --target portable"
        # That target can do without `sequence_lens`. It avoids the other parts only by writing each step.
        if parts != ["sequence_lens"]:
            remedy += advice.unless_given("fix", " with --fix", instead=" on a fixed number of steps")
        return guard_warnings(parts, remedy)
