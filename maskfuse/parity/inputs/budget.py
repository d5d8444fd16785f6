"""Keeps a case small enough that the check's memory does not grow with the width of a model's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from maskfuse.graph.dims import Shape, Symbol, evaluate, symbols_in
from maskfuse.graph.view import Scope

# No inputs are generated beyond this.
MAX_INPUT_ELEMENTS = 2**26
# Dynamic sizes shrink until no tensor is larger. Two models hold several such tensors at once.
MAX_TENSOR_ELEMENTS = 2**22
# Halving leaves a sequence at least this long.
_FEWEST_STEPS = 3


def shrunk(batch: int, steps: int, largest_tensor: Callable[[int, int], int]) -> tuple[int, int]:
    """Halves the batch or the steps until `largest_tensor(batch, steps)` is within the budget, or no longer falls."""
    while largest_tensor(batch, steps) > MAX_TENSOR_ELEMENTS:
        elements = largest_tensor(batch, steps)
        fewer_rows = ((batch + 1) // 2, steps)
        fewer_steps = (batch, max(steps // 2, min(steps, _FEWEST_STEPS)))
        # The smaller size is halved first, since the larger one is what the case is there to test.
        choices = [fewer_rows, fewer_steps] if batch < steps else [fewer_steps, fewer_rows]
        helpful = [sizes for sizes in choices if largest_tensor(*sizes) < elements]
        if not helpful:
            break
        batch, steps = helpful[0]
    return batch, steps


class Footprint:
    """Estimates the largest tensor that a model computes."""

    def __init__(self, scope: Scope) -> None:
        self.shapes = {tensor.shape for tensor in scope.tensors.values() if tensor.shape and tensor.varies}

    def elements(self, input_shapes: Mapping[str, list[int]], batch_times_steps: int) -> int:
        """The number of elements in the largest tensor, for inputs of these shapes."""
        return max((_elements_of(shape, input_shapes, batch_times_steps) for shape in self.shapes), default=0)


def _elements_of(shape: Shape, input_shapes: Mapping[str, list[int]], batch_times_steps: int) -> int:
    """The number of elements in a shape.

    If some size does not follow from the inputs' shapes, the dynamic sizes together count as `batch_times_steps`.
    """
    values: dict[Symbol, int] = {}
    for symbol in symbols_in(shape):
        if symbol.tensor is None or symbol.axis is None or symbol.tensor.name not in input_shapes:
            return batch_times_steps * math.prod(dim for dim in shape if isinstance(dim, int))
        values[symbol] = input_shapes[symbol.tensor.name][symbol.axis]
    return math.prod(evaluate(dim, values) for dim in shape)
