"""For large batches on ONNX Runtime's CPU provider."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnx import GraphProto, helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, NeededOutputs, Stage
from maskfuse.lower import stages, stretches
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernel
from maskfuse.lower.outputs import RunStage, finish, run_stages
from maskfuse.lower.packing import PackedSequence
from maskfuse.lower.stages import DirectionResult
from maskfuse.targets.generic import Generic


class Cpu(Generic):
    operators = Generic.operators | {
        "If",
        "Loop",
        "TopK",
        "Ceil",
        "Sqrt",
        "SequenceConstruct",
        "SequenceInsert",
        "ConcatFromSequence",
    }

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        if not block.mask or not _may_stretch(block, builder.opset):
            return super().lower(builder, block)
        packing = Compaction(builder, block, block.mask, trim=True)
        return finish(packing, _choose_by_batch(packing, packing.input(), stages.shared_kernels(builder, block)))

    def rows_for_every_branch(self, block: Block, steps: int) -> list[int]:
        return [stretches.min_avoidable_steps(block) // steps + 8]


def _may_stretch(block: Block, opset: int) -> bool:
    has_rows = not isinstance(block.batch, int) or block.batch > stretches.FREE_ROWS
    return has_rows and any(
        stretches.can_stretch(stage.recurrences[0].cell, block.needed_of(stage), opset) for stage in block.stages
    )


def _choose_by_batch(packing: Compaction, stream: PackedSequence, kernel: Callable[[Stage], Kernel]) -> list[str]:
    """Large batches run in stretches, and small ones exactly as on the generic target, with the same weights."""
    builder, small, large = packing.builder, packing.nested(), packing.nested()

    def in_stretches(stage: Stage, source: PackedSequence, needed: NeededOutputs) -> list[DirectionResult]:
        if not stretches.can_stretch(stage.recurrences[0].cell, needed, builder.opset):
            return stages.run_as_one_node(large, kernel, stage, source, needed)
        kernels = kernel(stage).forwards(builder)
        return stages.run_each_forwards(large, kernels, stage, source, needed, stretches.forward_in_stretches)

    def branch(inner: Compaction, run_stage: RunStage) -> GraphProto:
        values = run_stages(inner, inner.indexed(stream.table, stream.index), run_stage)
        return inner.builder.graph([], [helper.make_tensor_value_info(v, packing.block.dtype, None) for v in values])

    return builder.node(
        "If",
        [stretches.is_large(packing)],
        [True] * len(packing.block.outputs),
        then_branch=branch(large, in_stretches),
        else_branch=branch(small, functools.partial(stages.run_as_one_node, small, kernel)),
    )
