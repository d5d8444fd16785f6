"""No `sequence_lens`, no control flow, no shape that depends on the data, and only cells that every runtime reads."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.model import Model
from maskfuse.graph.native import Native
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower import plain_steps
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernels
from maskfuse.lower.outputs import lower_with
from maskfuse.lower.stages import NativeOps, needs_lengths
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import MASKED_OPSET, NATIVE, PLAIN_STEPS, Target, no_native_op
from maskfuse.targets.unrolled import Unrolled
from maskfuse.workarounds.misread_ops import guard_warnings
from maskfuse.workarounds.openvino_shared_input import sharing_their_input


class Portable(Target):
    allows_source = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        if plain_steps.suits_unusual(block):
            return plain_steps.lower_plain_steps(builder, block)
        if block.mask:
            # tract has no CumSum of int64.
            packing: Compaction | Unmasked = Compaction(
                builder, block, block.mask, trim=False, count_type=TensorProto.INT32
            )
        else:
            packing = Unmasked(builder, block)
        return lower_with(packing, NativeOps(packing, Kernels(builder, block), lengths=False, cautious=True))

    def lowerings(self, block: Block) -> list[str]:
        return [PLAIN_STEPS if plain_steps.suits_unusual(block) else NATIVE]

    def names_all_outputs(self, model: Model) -> bool:
        return True

    def variants(self) -> dict[str, Target]:
        return {"plain steps": Unrolled()}

    def opset_for(self, recurrence: Recurrence) -> int:
        """Before opset 11, cutting, reversing or counting along a dynamic axis takes NonZero."""
        is_fixed = isinstance(recurrence.steps, int) and isinstance(recurrence.input.first, int)
        return super().opset_for(recurrence) if is_fixed else MASKED_OPSET

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        if plain_steps.suits_unusual(block):
            return super().veto(opset, block, recurrence)
        if refusal := no_native_op(recurrence, "pin the steps with --fix, and it is written as plain steps"):
            return refusal
        if needs_lengths(block, recurrence):
            reason = (
                "gates that do not saturate cannot hold the final cell state over padding; pin the steps with --fix"
            )
            return Refusal("target", reason)
        return super().veto(opset, block, recurrence)

    def leaves(self, block: Block) -> bool:
        if plain_steps.suits_unusual(block):
            return plain_steps.is_spelled_out(block)
        return block.is_native and all(map(_runs_everywhere, block.recurrences))

    def warnings(self, parts: Sequence[str], opset: int) -> list[str]:
        return guard_warnings(parts, "with --fix for the steps, it is written as plain steps")


def _runs_everywhere(recurrence: Recurrence) -> bool:
    """Whether a native node is as this target would write it."""
    node = recurrence.node
    native = Native(node)
    is_named = len(node.outputs) == 1 + len(native.initial) and all(node.proto.output)
    # OpenCV refuses a bidirectional node that lists its activations, even the default ones.
    lists_defaults = "activations" in node.attributes and recurrence.cell.is_usual
    faults = (
        not (all(native.initial) and is_named),
        native.lengths,
        native in sharing_their_input(node.scope),
        native.direction == "reverse" or _follows_reverse_sequence(native.x),
        native.direction == "bidirectional" and lists_defaults,
    )
    return not any(faults)


def _follows_reverse_sequence(sequence: Tensor) -> bool:
    """That is how tf2onnx flips the steps for a backward layer, and tract has no such op."""
    while (change := layout_change_of(sequence)) and change.source.rank == 3:
        if sequence.op == "ReverseSequence" and change.flips is not None:
            return True
        sequence = change.source
    return False
