"""What every target answers."""

from __future__ import annotations

from abc import ABC, abstractmethod

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Refusal

# CumSum, Range and ScatterElements came with opset 11; Where and ConstantOfShape with 9.
MASKED_OPSET, UNMASKED_OPSET = 11, 9
# What any target may write.
BASE_OPERATORS = frozenset(
    {"LSTM", "GRU", "RNN", "Add", "Cast", "Concat", "ConstantOfShape", "CumSum", "Div", "Equal", "Expand", "Flatten"}
    | {"Gather", "GatherElements", "Greater", "Identity", "Less", "Max", "Min", "Mod", "Mul", "NonZero", "Not", "Pad"}
    | {"Range", "ReduceMax", "ReduceProd", "ReduceSum", "Reshape", "ScatterElements", "Shape", "Slice", "Squeeze"}
    | {"Sub", "Transpose", "Unsqueeze", "Where"}
)


class Target(ABC):
    # The builder writes no others.
    operators: frozenset[str] = BASE_OPERATORS

    @abstractmethod
    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        """Builds the block, and names the new tensor for each of its outputs."""

    def opset_for(self, recurrence: Recurrence) -> int:
        return MASKED_OPSET if recurrence.mask else UNMASKED_OPSET

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        """Why this target cannot write a recurrence of the block."""
        if opset < (needed := self.opset_for(recurrence)):
            return Refusal("opset", f"the rewrite needs opset {needed}, and the model has opset {opset}")
        return None

    def warnings(self, block: Block, recurrence: Recurrence) -> list[str]:
        """For a recurrence that was rewritten."""
        if any(activation.name == "Softplus" for activation in recurrence.cell.activations):
            return ["ONNX Runtime's recurrent kernels overflow in softplus once its argument exceeds 88"]
        return []

    def native_warnings(self, node: Node) -> list[str]:
        """For a native node that stays as it is."""
        return []

    def rows_for_every_branch(self, block: Block, steps: int) -> list[int]:
        """Batch sizes that the check must add to its own."""
        return []
