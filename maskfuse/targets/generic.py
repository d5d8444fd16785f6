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
from maskfuse.lower.packing import Reversible
from maskfuse.lower.plain_steps import lower_plain_steps
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.lower.zeros_first import ZerosFirst, gains_from_zeros_first
from maskfuse.targets.base import NATIVE, PLAIN_STEPS, Target, no_native_op
from maskfuse.workarounds.misread_ops import guard_warnings

_USE_ANOTHER_TARGET = (
    "--target cpu runs it in a Loop that holds only the cell's arithmetic; if the number of steps is fixed, "
    "the targets unrolled, portable and cuda write each step as plain operators"
)
# With fewer features and units in all, copying a step of padding takes less time than counting it does.
_MIN_WIDTH_TO_TRIM = 256


class Generic(Target):
    rewrites_native_ops = False
    computes_in_int8 = True
    has_frame_form = True
    writes_gemms = True

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        if self.takes_one_plain_step(block):
            return lower_plain_steps(builder, block)
        packing: Reversible
        if block.mask:
            compaction = ZerosFirst if gains_from_zeros_first(block) else Compaction
            packing = compaction(builder, block, block.mask, trim=_gains_from_trimming(block))
        else:
            packing = Unmasked(builder, block)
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


def _gains_from_trimming(block: Block) -> bool:
    """Whether it pays to cut off the steps beyond the longest row.

    Given their lengths, an LSTM and a GRU only fill those steps with zeros. An RNN runs them.
    """
    cells = [member.gated_cell for member in block.recurrences]
    width = cells[0].input_size + sum(cell.hidden_size for cell in cells)
    return width >= _MIN_WIDTH_TO_TRIM or any(cell.kind == "RNN" for cell in cells)
