"""For ONNX Runtime's CUDA provider: as few native ops as can be, and with fixed sizes no node that runs on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import is_at_least
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower import plain_steps
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.merged import MergedOps, can_pair, can_stack, runs_in_chunks
from maskfuse.lower.native import WeightStore
from maskfuse.lower.outputs import chains_of, finish, run_stages
from maskfuse.lower.packing import Reversible
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import MASKED_OPSET, NATIVE, PLAIN_STEPS, Target, fix_the_steps, no_native_op
from maskfuse.targets.generic import Generic

# Up to release 1.26, the provider lacks kernels for the recurrent ops from opset 22 on, and for Equal and Pad from 19.
_LAST_OPSET_ON_THE_GPU = 18
# Of the features of a native op that some runtime misreads, cuDNN supports only these.
_SUPPORTED_BY_CUDNN = ("sequence_lens", "direction")


class Cuda(Target):
    runs_elsewhere = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        """Writes a block as few native ops, without `sequence_lens`.

        Returns the new name for each tensor it replaces.
        """
        if plain_steps.can_replace_unusual_cell(block):
            return plain_steps.lower_plain_steps(builder, block)
        packing: Reversible = Unmasked(builder, block)
        if block.mask:
            # Trimming and `sequence_lens` both need the lengths on the CPU, which rules out capturing a CUDA graph.
            is_fixed = is_at_least(block.batch, 1) and is_at_least(block.steps, 1)
            # Chunks have fixed sizes, so they rule out trimming too.
            trim = not is_fixed and not any(runs_in_chunks(chain) for chain in _chains(block))
            packing = Compaction(builder, block, block.mask, trim=trim)
        native = NativeOps(packing, WeightStore(builder, block), passes_lengths=False)
        values = run_stages(packing, MergedOps(native), functools.partial(_may_stack, block, builder.opset))
        return finish(packing, values, takes_nan_out=_would_merge_ops(block))

    def lowerings(self, block: Block) -> list[str]:
        return [PLAIN_STEPS if plain_steps.can_replace_unusual_cell(block) else NATIVE]

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        refusal = no_native_op(recurrence, fix_the_steps())
        if refusal and not plain_steps.can_write(block):
            return refusal
        return super().veto(opset, block, recurrence)

    def variants(self) -> dict[str, Target]:
        return {"an op for each direction": Generic()}

    def leaves(self, block: Block) -> bool:
        if plain_steps.can_replace_unusual_cell(block):
            return plain_steps.is_written_already(block)
        return block.is_native and not block.mask and not _would_merge_ops(block)

    def warnings(self, parts: Sequence[str], opset: int) -> list[str]:
        """Warns of the parts of a cell, and of an opset, that make the CUDA provider fall back to the CPU."""
        found = []
        unsupported = [part for part in parts if part not in _SUPPORTED_BY_CUDNN]
        if unsupported:
            found.append(
                f"the CUDA provider will run this layer on the CPU, because of its {', '.join(unsupported)}; "
                f"{fix_the_steps()}"
            )
        if opset > _LAST_OPSET_ON_THE_GPU:
            found.append(
                f"ONNX Runtime up to 1.26 runs some operators of opset {opset} on the CPU; "
                f"upgrade it, or export at opset {_LAST_OPSET_ON_THE_GPU}"
            )
        return found


def _may_stack(block: Block, opset: int, chain: Sequence[Stage], stage: Stage) -> bool:
    """Whether a stage can run in the same op as the chain of stages below it, in this opset."""
    return opset >= MASKED_OPSET and can_stack(block, chain, stage)


def _chains(block: Block) -> list[list[Stage]]:
    """The block's stages, grouped into the chains that run together."""
    opset = block.recurrences[0].node.scope.opset
    return chains_of(block, functools.partial(_may_stack, block, opset))


def _would_merge_ops(block: Block) -> bool:
    """Whether some of the block's layers, or the two directions of one, would become a single forward op."""
    return any(len(chain) > 1 for chain in _chains(block)) or any(can_pair(stage) for stage in block.stages)
