"""No `sequence_lens`, no control flow, no shape that depends on the data, and only cells that every runtime reads."""

from __future__ import annotations

from collections.abc import Collection

from onnx import GraphProto, TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower import plain_steps
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernels
from maskfuse.lower.outputs import lower_with
from maskfuse.lower.safeguards import shares_its_input
from maskfuse.lower.stages import NativeOps, needs_lengths
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets import misreadings
from maskfuse.targets.base import MASKED_OPSET, NATIVE_OPERATORS, Target
from maskfuse.targets.generic import Generic
from maskfuse.targets.unrolled import Unrolled


class Portable(Target):
    operators = NATIVE_OPERATORS | Unrolled.operators
    allows_lengths = allows_source = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        if _as_plain_steps(block):
            return plain_steps.lower_plain_steps(builder, block)
        if block.mask:
            # tract has no CumSum of int64.
            packing: Compaction | Unmasked = Compaction(
                builder, block, block.mask, trim=False, count_type=TensorProto.INT32
            )
        else:
            packing = Unmasked(builder, block)
        return lower_with(packing, NativeOps(packing, Kernels(builder, block.dtype), lengths=False, cautious=True))

    def safeguard(self, builder: Builder, graph: GraphProto, blocks: list[Block], new: Collection[str]) -> None:
        Generic().safeguard(builder, graph, blocks, new)
        Unrolled().safeguard(builder, graph, blocks, new)

    def variants(self) -> dict[str, Target]:
        return {"plain steps": Unrolled()}

    def opset_for(self, recurrence: Recurrence) -> int:
        """Before opset 10, cutting or reversing a dynamic axis takes NonZero."""
        steps, source = recurrence.steps, recurrence.input
        cuts = source.reverse or not source.is_whole(steps) or any(output.reverse for output in recurrence.outputs)
        is_fixed = isinstance(steps, int) and isinstance(source.first, int)
        return MASKED_OPSET if cuts and not is_fixed else super().opset_for(recurrence)

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        if needs_lengths(block, recurrence) and not _as_plain_steps(block):
            reason = (
                "gates that do not saturate cannot hold the final cell state over padding; pin the steps with --fix"
            )
            return Refusal("target", reason)
        return super().veto(opset, block, recurrence)

    def leaves(self, block: Block) -> bool:
        if _as_plain_steps(block):
            return plain_steps.is_spelled_out(block)
        return block.is_native and all(map(_runs_everywhere, block.recurrences))

    def warnings(self, block: Block, recurrence: Recurrence) -> list[str]:
        if _as_plain_steps(block):
            return []
        remedy = "pin the steps with --fix, and it is written as plain steps"
        return super().warnings(block, recurrence) + misreadings.warnings(recurrence.cell, remedy)


def _runs_everywhere(recurrence: Recurrence) -> bool:
    """Whether a native node is as this target would write it."""
    node, state_count = recurrence.node, 2 if recurrence.cell.kind == "LSTM" else 1
    has_states = all(node.optional(5 + index) for index in range(state_count))
    is_named = len(node.outputs) == 1 + state_count and all(node.proto.output)
    direction = node.attributes.get("direction")
    # OpenCV refuses a bidirectional node that lists its activations, even the default ones.
    lists_defaults = "activations" in node.attributes and not recurrence.cell.unusual_part
    faults = (
        not (has_states and is_named),
        node.optional(4),
        direction == b"reverse" or _follows_reverse_sequence(node.input(0)),
        direction == b"bidirectional" and lists_defaults,
        shares_its_input(node),
    )
    return not any(faults)


def _follows_reverse_sequence(sequence: Tensor) -> bool:
    """That is how tf2onnx flips the steps for a backward layer, and tract has no such op."""
    while (change := layout_change_of(sequence)) and change.source.rank == 3:
        if sequence.op == "ReverseSequence" and change.flips is not None:
            return True
        sequence = change.source
    return False


def _as_plain_steps(block: Block) -> bool:
    is_unusual = any(recurrence.cell.unusual_part for recurrence in block.recurrences)
    return is_unusual and plain_steps.can_spell_out(block)
