"""No `sequence_lens`, no control flow, no shape that depends on the data, and only cells that every runtime reads."""

from __future__ import annotations

from collections.abc import Sequence

from maskfuse import advice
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
from maskfuse.lower.native import WeightStore
from maskfuse.lower.outputs import lower_with
from maskfuse.lower.packing import Reversible
from maskfuse.lower.stages import NativeOps, needs_lengths
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import MASKED_OPSET, NATIVE, PLAIN_STEPS, Target, fix_the_steps, no_native_op
from maskfuse.targets.unrolled import Unrolled
from maskfuse.workarounds.misread_ops import guard_warnings
from maskfuse.workarounds.openvino_shared_input import sharing_their_input


class Portable(Target):
    allows_source = False
    allows_loops = False

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        """Writes a block as native ops, or an unusual cell as plain steps. Returns the new name for each output."""
        if plain_steps.can_replace_unusual_cell(block):
            return plain_steps.lower_plain_steps(builder, block)
        packing: Reversible
        if block.mask:
            packing = Compaction(builder, block, block.mask, trim=False, is_portable=True)
        else:
            packing = Unmasked(builder, block)
        native = NativeOps(packing, WeightStore(builder, block), passes_lengths=False, for_mnn_and_tract=True)
        return lower_with(packing, native)

    def lowerings(self, block: Block) -> list[str]:
        return [PLAIN_STEPS if plain_steps.can_replace_unusual_cell(block) else NATIVE]

    def names_all_outputs(self, model: Model) -> bool:
        return True

    def variants(self) -> dict[str, Target]:
        return {PLAIN_STEPS: Unrolled()}

    def opset_for(self, recurrence: Recurrence) -> int:
        if isinstance(recurrence.steps, int) and isinstance(recurrence.input.first, int):
            return super().opset_for(recurrence)
        # In older opsets, cutting, reversing or counting along a dynamic axis takes NonZero, whose shape is not fixed.
        return MASKED_OPSET

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        """Refuses a layer that has no native op or needs `sequence_lens`, unless plain steps can replace it."""
        if plain_steps.can_replace_unusual_cell(block):
            return super().veto(opset, block, recurrence)
        refusal = no_native_op(recurrence, fix_the_steps())
        if refusal:
            return refusal
        if needs_lengths(block, recurrence):
            reason = "gates that do not saturate cannot hold the final cell state over padding"
            return Refusal("target", f"{reason}; {advice.to_pin('the steps')}")
        return super().veto(opset, block, recurrence)

    def leaves(self, block: Block) -> bool:
        if plain_steps.can_replace_unusual_cell(block):
            return plain_steps.is_written_already(block)
        return block.is_native and all(_runs_everywhere(recurrence) for recurrence in block.recurrences)

    def warnings(self, parts: Sequence[str], opset: int) -> list[str]:
        return guard_warnings(parts, fix_the_steps())


def _runs_everywhere(recurrence: Recurrence) -> bool:
    """Whether a native op of the source is already as this target would write it."""
    node = recurrence.node
    native = Native(node)
    # MNN needs every initial state to be given. MNN and OpenCV need every output to have a name.
    names_all_outputs = len(node.outputs) == 1 + len(native.initial) and all(node.proto.output)
    if not all(native.initial) or not names_all_outputs:
        return False
    if native.lengths or native.direction == "reverse" or _follows_reverse_sequence(native.x):
        return False
    # OpenCV refuses a bidirectional node that lists its activations, even the default ones.
    lists_defaults = "activations" in node.attributes and recurrence.cell.is_usual
    if native.direction == "bidirectional" and lists_defaults:
        return False
    return native not in sharing_their_input(node.scope)


def _follows_reverse_sequence(sequence: Tensor) -> bool:
    """Whether a ReverseSequence has flipped the sequence's steps, with only changes of layout since.

    tf2onnx flips the steps for a backward layer in that way, and tract has no such operator.
    """
    change = layout_change_of(sequence)
    while change and change.source.rank == 3:
        if sequence.op == "ReverseSequence" and change.flips is not None:
            return True
        sequence = change.source
        change = layout_change_of(sequence)
    return False
