"""What every target answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection

from onnx import GraphProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.stages import needs_lengths

# CumSum, Range and ScatterElements came with opset 11; Where and ConstantOfShape with 9.
MASKED_OPSET, UNMASKED_OPSET = 11, 9
# For masks, states and layouts, which every target needs.
LAYOUT_OPERATORS = frozenset(
    {"Abs", "Add", "Cast", "Clip", "Concat", "ConstantOfShape", "Div", "Equal", "Expand", "Gather", "Greater"}
    | {"Identity", "Less", "Mul", "Not", "Range", "Reshape", "Shape", "Slice", "Squeeze", "Sub", "Transpose"}
    | {"Unsqueeze", "Where"}
)
# For native ops, with the compaction and the guards around them.
NATIVE_OPERATORS = LAYOUT_OPERATORS | {
    "LSTM",
    "GRU",
    "RNN",
    "CumSum",
    "Flatten",
    "Min",
    "Pad",
    "ReduceSum",
    "ScatterElements",
}


class Target(ABC):
    # The builder writes no others.
    operators: frozenset[str]
    # Whether the layers that follow a masked sequence step by step become part of its block.
    takes_per_step_layers = False
    # Whether a layer that is a native op already is offered to it.
    rewrites_native_ops = True
    # Whether the runtimes that it is for honour `sequence_lens`.
    allows_lengths = True
    # Whether they run the source too, so that tuning may leave it as it is.
    allows_source = True

    @abstractmethod
    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        """Builds the block, and names the new tensor for each of its outputs."""

    def safeguard(self, builder: Builder, graph: GraphProto, blocks: list[Block], new: Collection[str]) -> None:
        """Amends the graph that the blocks went into, with more nodes from the builder. `new` names their nodes."""
        return

    def variants(self) -> dict[str, Target]:
        """Other ways to write for this target that tuning should time, by the names that it shows."""
        return {}

    def opset_for(self, recurrence: Recurrence) -> int:
        return MASKED_OPSET if recurrence.mask else UNMASKED_OPSET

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

    def warnings(self, block: Block, recurrence: Recurrence) -> list[str]:
        """For a recurrence that was rewritten."""
        if any(activation.name == "Softplus" for activation in recurrence.cell.activations):
            return ["ONNX Runtime's recurrent kernels overflow in softplus once its argument exceeds 88"]
        return []

    def native_warnings(self, node: Node) -> list[str]:
        """For a native node that stays as it is."""
        return []
