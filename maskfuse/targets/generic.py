"""Native ops with `sequence_lens` as a hint, and no control flow."""

from __future__ import annotations

from collections.abc import Collection

from onnx import GraphProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernels
from maskfuse.lower.outputs import lower_with
from maskfuse.lower.safeguards import give_inputs_of_their_own, shares_its_input, sharing_their_input
from maskfuse.lower.stages import NativeOps, needs_lengths
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets import misreadings
from maskfuse.targets.base import NATIVE_OPERATORS, Target


class Generic(Target):
    operators = NATIVE_OPERATORS | {"ReduceMax", "NonZero"}
    rewrites_native_ops = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        packing = Compaction(builder, block, block.mask, trim=True) if block.mask else Unmasked(builder, block)
        return lower_with(packing, NativeOps(packing, Kernels(builder, block.dtype)))

    def safeguard(self, builder: Builder, graph: GraphProto, blocks: list[Block], new: Collection[str]) -> None:
        give_inputs_of_their_own(builder, [node for node in sharing_their_input(graph) if node.name in new])

    def warnings(self, block: Block, recurrence: Recurrence) -> list[str]:
        found = super().warnings(block, recurrence)
        remedy = "use --target portable with fixed steps (--fix)"
        found += misreadings.warnings(recurrence.cell, remedy, needs_lengths(block, recurrence))
        if recurrence.cell.kind == "RNN":
            found.append(
                "ONNX Runtime's RNN kernel can be slower than the source from about 32 rows on; "
                "for such batches, use --target cpu"
            )
        return found

    def native_warnings(self, node: Node) -> list[str]:
        if not shares_its_input(node):
            return []
        return [
            "OpenVINO can give wrong numbers where something else reads this op's input; use --target portable there"
        ]
