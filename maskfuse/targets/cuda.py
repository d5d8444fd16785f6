"""For ONNX Runtime's CUDA provider: as few native ops as can be, and with fixed sizes no node that runs on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import is_at_least
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower import plain_steps
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.merged import MergedOps, can_pair, can_stack
from maskfuse.lower.native import Kernels
from maskfuse.lower.outputs import chains_of, lower_with
from maskfuse.lower.packing import Reversible
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import MASKED_OPSET, NATIVE, PLAIN_STEPS, Target, no_native_op
from maskfuse.targets.generic import Generic

# Up to release 1.26, the provider lacks kernels for the recurrent ops from opset 22 on, and for Equal and Pad from 19.
_LAST_OPSET_ON_THE_GPU = 18


class Cuda(Target):
    runs_elsewhere = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        if plain_steps.suits_unusual(block):
            return plain_steps.lower_plain_steps(builder, block)
        # Trimming and `sequence_lens` both need the lengths on the CPU, which rules out capturing a CUDA graph.
        is_fixed = is_at_least(block.batch, 1) and is_at_least(block.steps, 1)
        packing: Reversible = Unmasked(builder, block)
        if block.mask:
            packing = Compaction(builder, block, block.mask, trim=not is_fixed, pad_type=TensorProto.FLOAT)
        native = NativeOps(packing, Kernels(builder, block), lengths=False)
        return lower_with(packing, MergedOps(native), functools.partial(_stacks, block, builder.opset))

    def lowerings(self, block: Block) -> list[str]:
        return [PLAIN_STEPS if plain_steps.suits_unusual(block) else NATIVE]

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        refusal = no_native_op(recurrence, "pin the steps with --fix, and it is written as plain steps")
        return (None if plain_steps.can_spell_out(block) else refusal) or super().veto(opset, block, recurrence)

    def variants(self) -> dict[str, Target]:
        return {"an op for each direction": Generic()}

    def leaves(self, block: Block) -> bool:
        if plain_steps.suits_unusual(block):
            return plain_steps.is_spelled_out(block)
        opset = block.recurrences[0].node.scope.opset
        chains = chains_of(block, functools.partial(_stacks, block, opset))
        merges = len(chains) < len(block.stages) or any(map(can_pair, block.stages))
        return block.is_native and not block.mask and not merges

    def warnings(self, parts: Sequence[str], opset: int) -> list[str]:
        found = []
        # cuDNN lacks the same parts, but for these two.
        if lacking := [part for part in parts if part not in ("sequence_lens", "direction")]:
            found.append(
                f"the CUDA provider will run this layer on the CPU, because of its {', '.join(lacking)}; "
                "with --fix for the steps, it is written as plain steps"
            )
        if opset > _LAST_OPSET_ON_THE_GPU:
            found.append(
                f"ONNX Runtime up to 1.26 runs some operators of opset {opset} on the CPU; "
                f"upgrade it, or export at opset {_LAST_OPSET_ON_THE_GPU}"
            )
        return found


def _stacks(block: Block, opset: int, chain: Sequence[Stage], stage: Stage) -> bool:
    return opset >= MASKED_OPSET and can_stack(block, chain, stage)
