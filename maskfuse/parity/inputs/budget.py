"""Keeps a case small enough that the check's memory does not grow with the width of a model's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from maskfuse.graph.dims import Symbol, evaluate, symbols_in
from maskfuse.graph.view import Scope

# No inputs are generated beyond this.
MAX_INPUT_ELEMENTS = 2**26
# Dynamic sizes shrink until no tensor is larger. Two models hold several such tensors at once.
MAX_TENSOR_ELEMENTS = 2**22


def shrunk(batch: int, steps: int, elements: Callable[[int, int], int]) -> tuple[int, int]:
    """The sizes, halved until `elements` of them is within the budget, or until that no longer helps."""
    # A case keeps what it is for as long as it can: many rows, or many steps.
    while (size := elements(batch, steps)) > MAX_TENSOR_ELEMENTS:
        smaller = [((batch + 1) // 2, steps), (batch, max(min(steps, 3), steps // 2))][:: 1 if batch < steps else -1]
        helpful = [sizes for sizes in smaller if elements(*sizes) < size]
        if not helpful:
            break
        batch, steps = helpful[0]
    return batch, steps


class Footprint:
    """Estimates the largest tensor that a model computes."""

    def __init__(self, scope: Scope) -> None:
        self.shapes = {tensor.shape for tensor in scope.tensors.values() if tensor.shape and tensor.varies}

    def elements(self, inputs: Mapping[str, list[int]], positions: int) -> int:
        """`positions` is batch times steps, which stands for any sizes that do not follow from the inputs' shapes."""
        largest = 0
        for shape in self.shapes:
            values: dict[Symbol, int] = {}
            symbols = symbols_in(shape)
            for symbol in symbols:
                if symbol.tensor and symbol.axis is not None and symbol.tensor.name in inputs:
                    values[symbol] = inputs[symbol.tensor.name][symbol.axis]
            if all(symbol in values for symbol in symbols):
                largest = max(largest, math.prod(evaluate(dim, values) for dim in shape))
            else:
                largest = max(largest, positions * math.prod(dim for dim in shape if isinstance(dim, int)))
        return largest
