"""Sees through the blends of a loop's step, once with its mask true and once with it false.

    Where(m, new, old)        m * new + (1 - m) * old        old + m * (new - old)

Unlike `step.py`, this knows nothing of what is blended, so it works for any cell and for tensors of any rank.
"""

from __future__ import annotations

from maskfuse.graph.fold import on_numbers
from maskfuse.graph.operators import MOVES, RESHAPES
from maskfuse.graph.view import Node, Tensor


class Blends:
    """What the tensors of a step come to for one value of the mask."""

    def __init__(self) -> None:
        # The tensors that hold one number throughout, as the mask's own do.
        self.numbers: dict[Tensor, float] = {}
        self.same: dict[Tensor, Tensor] = {}

    def follow(self, node: Node) -> None:
        result = node.outputs[0]
        if result.alias or not any(tensor.origin in self.numbers for tensor in node.reads):
            return
        numbers = [self.number(tensor) for tensor in node.reads]
        known = [number for number in numbers if number is not None]
        if node.op in MOVES or node.op in ("ReduceMin", "ReduceMax") or (node.op == "Cast" and numbers[0] in (0, 1)):
            value = numbers[0]
        elif node.op == "Mul" and 0 in known:
            value = 0.0  # Keras does not spread a NaN in a masked step either
        elif node.op == "Where" and numbers[0] is not None:
            value = numbers[1 if numbers[0] else 2]
        else:
            value = on_numbers(node.op, known) if len(known) == len(numbers) else None
        chosen = _chosen(node, numbers)
        if value is not None:
            self.numbers[result] = value
        elif chosen and chosen.shape and result.shape and chosen.shape[1:] == result.shape[1:]:
            self.same[result] = self.same.get(chosen.origin, chosen.origin)

    def number(self, tensor: Tensor) -> float | None:
        uniform = tensor.uniform if tensor.fill is not None or tensor.size == 1 or tensor.rank == 2 else None
        return self.numbers.get(tensor.origin, uniform if isinstance(uniform, (int, float)) else None)

    def source(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The tensor whose elements it holds, and the order of axes that is left of the Transposes in between."""
        order: tuple[int, ...] = ()
        while True:
            tensor = self.same.get(tensor.origin, tensor.origin)
            node = tensor.node
            if node and node.op == "Transpose" and (perm := node.attributes.get("perm")):
                order = tuple(perm[axis] for axis in order or range(len(perm)))
                order = () if list(order) == sorted(order) else order
            elif not node or node.op not in RESHAPES or order:
                return tensor, order
            tensor = node.input(0)


def _chosen(node: Node, numbers: list[float | None]) -> Tensor | None:
    """The operand that a node passes on unchanged."""
    if node.op == "Where" and numbers[0] is not None:
        return node.input(1 if numbers[0] else 2)
    neutral = {"Mul": 1, "Add": 0, "Sum": 0, "Sub": 0}.get(node.op)
    if len(numbers) == 2 and neutral is not None:
        if numbers[1] == neutral:
            return node.input(0)
        if numbers[0] == neutral and node.op != "Sub":
            return node.input(1)
    return None
