"""Sees through the blends of a loop's step, once with its mask true and once with it false.

    Where(m, new, old)        m * new + (1 - m) * old        old + m * (new - old)

Unlike `step.py`, this knows nothing of what is blended, so it works for any cell and for tensors of any rank.
"""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph.fold import on_numbers
from maskfuse.graph.operators import EXTREME_REDUCTIONS, MOVES, RESHAPES
from maskfuse.graph.view import Node, Tensor

# For each operator, the operand that leaves the other one unchanged.
_NEUTRAL = {"Mul": 1, "Add": 0, "Sum": 0, "Sub": 0}


class Source(NamedTuple):
    """The tensor whose elements another one holds."""

    tensor: Tensor
    # The permutation of axes that the Transposes in between come to. It is empty if they cancel.
    order: tuple[int, ...] = ()


class Blends:
    """What the tensors of a step come to for one value of the mask."""

    def __init__(self) -> None:
        # The tensors that hold one number throughout, as the mask's own do.
        self.numbers: dict[Tensor, float] = {}
        # For each result of a blend, the tensor that the blend passes on.
        self.same: dict[Tensor, Tensor] = {}

    def follow(self, node: Node) -> None:
        """Records whether a node that reads the mask gives one number, or passes on one of its operands."""
        result = node.outputs[0]
        if result.alias or not any(tensor.origin in self.numbers for tensor in node.reads):
            return
        numbers = [self.number(tensor) for tensor in node.reads]
        number = _resulting_number(node, numbers)
        if number is not None:
            self.numbers[result] = number
            return
        passed = _passed_operand(node, numbers)
        if passed and passed.shape and result.shape and passed.shape[1:] == result.shape[1:]:
            self.same[result] = self.same.get(passed.origin, passed.origin)

    def number(self, tensor: Tensor) -> float | None:
        """The one number that a tensor holds throughout, if there is one."""
        if tensor.origin in self.numbers:
            return self.numbers[tensor.origin]
        if tensor.fill is None and tensor.size != 1 and tensor.rank != 2:
            return None
        uniform = tensor.uniform
        return uniform if isinstance(uniform, (int, float)) else None

    def source(self, tensor: Tensor) -> Source:
        """Follows a tensor upstream through blends, reshapes and Transposes."""
        order: tuple[int, ...] = ()
        while True:
            tensor = self.same.get(tensor.origin, tensor.origin)
            node = tensor.node
            if node and node.op == "Transpose" and node.attributes.get("perm"):
                order = _permuted(order, node.attributes["perm"])
            elif not node or node.op not in RESHAPES or order:
                return Source(tensor, order)
            tensor = node.input(0)

    def is_copy(self, tensor: Tensor, original: Tensor) -> bool:
        """Whether a tensor holds the elements of the original, in their order."""
        return self.source(tensor) == Source(original)


def _permuted(order: tuple[int, ...], perm: list[int]) -> tuple[int, ...]:
    """The permutation that `perm` and then `order` come to. An empty one leaves the axes as they are."""
    combined = tuple(perm[axis] for axis in order) if order else tuple(perm)
    return () if list(combined) == sorted(combined) else combined


def _resulting_number(node: Node, numbers: list[float | None]) -> float | None:
    """The one number that a node gives, if that follows from the numbers that its operands are known to be."""
    first = numbers[0]
    if node.op in MOVES or node.op in EXTREME_REDUCTIONS or (node.op == "Cast" and first in (0, 1)):
        return first
    if node.op == "Mul" and 0 in numbers:
        return 0.0  # Keras does not spread a NaN in a masked step either
    if node.op == "Where" and first is not None:
        return numbers[1] if first else numbers[2]
    known = [number for number in numbers if number is not None]
    return on_numbers(node.op, known) if len(known) == len(numbers) else None


def _passed_operand(node: Node, numbers: list[float | None]) -> Tensor | None:
    """The operand that a node passes on unchanged, given the numbers that its operands are known to be."""
    if node.op == "Where" and numbers[0] is not None:
        return node.input(1) if numbers[0] else node.input(2)
    if len(numbers) != 2 or node.op not in _NEUTRAL:
        return None
    if numbers[1] == _NEUTRAL[node.op]:
        return node.input(0)
    if numbers[0] == _NEUTRAL[node.op] and node.op != "Sub":
        return node.input(1)
    return None
