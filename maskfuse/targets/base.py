"""What every target answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from maskfuse.graph.builder import Builder
from maskfuse.graph.model import Model
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.stages import needs_lengths

# CumSum, Range and ScatterElements came with opset 11; Where and ConstantOfShape with 9.
MASKED_OPSET, UNMASKED_OPSET = 11, 9
NATIVE, LANES, LEAN_LOOP, PLAIN_STEPS = "native ops", "lanes", "lean Loop", "plain steps"


@dataclass(frozen=True)
class Target(ABC):
    # The threads that the model will run on, if the user has said.
    threads: int | None = None
    int8: bool = False

    # What a step costs beside its products where it has no native op, in multiplications for each row.
    step_overhead = 3 * 2**14
    # Whether it may use ONNX Runtime's own int8 operators.
    computes_in_int8 = False
    # Whether it may write an If that chooses for each batch.
    may_branch = False
    # Whether the layers that follow a masked sequence step by step become part of its block.
    takes_per_step_layers = False
    # Whether a layer that is a native op already is offered to it.
    rewrites_native_ops = True
    # Whether the runtimes that it is for have the native ops, and loops.
    has_recurrent_ops = True
    # Whether they include others than ONNX Runtime, against whose faults the graph is then guarded.
    runs_elsewhere = True
    # Whether they run the source too, so that tuning may leave it as it is.
    allows_source = True

    @abstractmethod
    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        """Builds the block, and names the new tensor for each of its outputs."""

    def lowerings(self, block: Block) -> list[str]:
        """What the block is written as, for the report."""
        return [NATIVE]

    def names_all_outputs(self, model: Model) -> bool:
        """Whether the model is for MNN and OpenCV too, which need that of a native op."""
        return False

    def variants(self) -> dict[str, Target]:
        """Other ways to write for this target that tuning should time, by the names that it shows."""
        return {}

    def opset_for(self, recurrence: Recurrence) -> int:
        return MASKED_OPSET if recurrence.mask or recurrence.cell.why_not_native else UNMASKED_OPSET

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        """Why this target cannot write a recurrence of the block."""
        if opset < (needed := self.opset_for(recurrence)):
            return Refusal("opset", f"the rewrite needs opset {needed}, and the model has opset {opset}")
        return None

    def leaves(self, block: Block) -> bool:
        """Whether the source is already what this target wants, so that a rewrite would gain nothing."""
        return False

    def lengths_are_hints(self, block: Block) -> bool:
        """Whether the block's results stay the same if a runtime ignores `sequence_lens`."""
        return not any(needs_lengths(block, recurrence) for recurrence in block.recurrences)

    def warnings(self, parts: Sequence[str], opset: int) -> list[str]:
        """For a native op of the result, new or not, with these parts that some runtime misreads."""
        return []


def no_native_op(recurrence: Recurrence, remedy: str) -> Refusal | None:
    why = recurrence.cell.why_not_native
    return why and Refusal(why.code, f"{why.reason}; {remedy}")
