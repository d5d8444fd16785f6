"""What every target answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from maskfuse import advice
from maskfuse.graph.builder import Builder
from maskfuse.graph.model import Model
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.plain_steps import MAX_STEPS
from maskfuse.lower.stages import needs_lengths

# CumSum, Range and ScatterElements came with this opset.
MASKED_OPSET = 11
# Where and ConstantOfShape came with this opset.
UNMASKED_OPSET = 9

# The ways to write a block, by the names that reports give them.
NATIVE = "native ops"
LANES = "lanes"
LEAN_LOOP = "lean Loop"
PLAIN_STEPS = "plain steps"


@dataclass(frozen=True)
class Target(ABC):
    """The runtimes that a model is written for, and how to write a block for them."""

    # The threads that the model will run on, if the user has said.
    threads: int | None = None
    int8: bool = False
    # Whether the model is a stream.
    streams: bool = False

    # What a step without a native op costs beside its matrix products, in multiplications for each row.
    step_overhead = 3 * 2**14
    # Whether the target may use ONNX Runtime's own int8 operators.
    computes_in_int8 = False
    # Whether the target may write an If that chooses for each batch.
    may_branch = False
    # Whether the layers that follow a masked sequence step by step become part of that sequence's block.
    takes_per_step_layers = False
    # Whether a layer that is a native op already is offered to the target.
    rewrites_native_ops = True
    # Whether the target's runtimes have the native ops, and loops.
    has_recurrent_ops = True
    # Whether a loop that is no recurrent layer may stay in a model for the target's runtimes.
    allows_loops = True
    # Whether the target has other runtimes than ONNX Runtime, so that the graph needs the workarounds for their faults.
    runs_elsewhere = True
    # Whether the target's runtimes run the source too, so that tuning may leave the source as it is.
    allows_source = True
    # Whether the target may write a stream of one fixed frame in the form that is fastest in ONNX Runtime on a CPU.
    has_frame_form = False
    # Whether a Dense layer that reads a last step becomes one Gemm.
    writes_gemms = False

    @abstractmethod
    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        """Builds the block, and names the new tensor for each of its outputs."""

    def lowerings(self, block: Block) -> list[str]:
        """What the block is written as, for the report."""
        return [NATIVE]

    @property
    def writes_frames(self) -> bool:
        """Whether one fixed frame gets its fastest form. That form would change which weights int8 rounds."""
        return self.has_frame_form and self.streams and not self.int8

    def takes_one_plain_step(self, block: Block) -> bool:
        """Whether the block is one step of a stream, and is written as plain operators.

        Those are as fast as a native op, and need no nodes that put a NaN back. Neither does an op of the source.
        """
        has_per_step_layers = any(output.per_step for output in block.outputs.values())
        return self.writes_frames and block.steps == 1 and not block.was_native and not has_per_step_layers

    def names_all_outputs(self, model: Model) -> bool:
        """Whether each native op must list all its outputs, even unread ones, as MNN and OpenCV need."""
        return False

    def variants(self) -> dict[str, Target]:
        """Other ways to write for this target that tuning should time, by the names that tuning shows."""
        return {}

    def opset_for(self, recurrence: Recurrence) -> int:
        """The lowest opset in which this target can write the layer."""
        if recurrence.mask or recurrence.cell.why_not_native:
            return MASKED_OPSET
        return UNMASKED_OPSET

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        """Why this target cannot write a recurrence of the block, or None if it can."""
        needed = self.opset_for(recurrence)
        if opset < needed:
            return Refusal("opset", f"the rewrite needs opset {needed}, and the model has opset {opset}")
        return None

    def leaves(self, block: Block) -> bool:
        """Whether the source is already what this target wants, so that a rewrite would gain nothing."""
        return False

    def lengths_are_hints(self, block: Block) -> bool:
        """Whether the block's results stay the same if a runtime ignores `sequence_lens`."""
        return not any(needs_lengths(block, recurrence) for recurrence in block.recurrences)

    def warnings(self, parts: Sequence[str], opset: int) -> list[str]:
        """The warnings for a native op in the result. `parts` are the op's features that some runtime misreads."""
        return []


def fix_the_steps() -> str:
    """The remedy of the targets that write an unusual cell as plain steps."""
    return f"{advice.to_pin('the number of steps')}, and each step is written as plain operators, up to {MAX_STEPS}"


def no_native_op(recurrence: Recurrence, remedy: str) -> Refusal | None:
    """If no native op can compute the layer's cell, a refusal that says why and ends with `remedy`. Otherwise None."""
    why = recurrence.cell.why_not_native
    if why is None:
        return None
    return Refusal(why.code, f"{why.reason}; {remedy}")
