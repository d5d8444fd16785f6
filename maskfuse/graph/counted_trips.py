"""Finds how often a Loop runs by evaluating its condition, where that depends only on constants and on itself.

`trips.py` proves the count of a loop that counts up by 1. This also covers `while t >= 0: t -= 1` and the like, but it
takes time for each iteration, so it is only asked about loops that are to be written out.
"""

from __future__ import annotations

import numpy as np

from maskfuse.graph.dims import evaluate, symbols_in
from maskfuse.graph.fold import FOLDABLE, fold
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import SMALL, Loop, Node, NotKnown, Tensor
from maskfuse.graph.walk import walk


def counted_trips(node: Node, most: int) -> int | None:
    """The number of iterations of a Loop node. None if the model's inputs decide it, or if it is over `most`."""
    first_condition = node.optional(1)
    # Runtimes disagree on whether the body's condition counts when the node is given none.
    if node.op != "Loop" or node.loop is None or first_condition is None or first_condition.elements is None:
        return None
    given_limit = node.optional(0)
    limit = given_limit.integer if given_limit else most + 1
    if not isinstance(limit, int):
        return None
    try:
        goes_on = bool(first_condition.uniform)
        counters = _Counters(node.loop)
        for trips in range(most + 1):
            if not goes_on or trips >= limit:
                return trips
            goes_on = counters.run_iteration(trips)
    except NotKnown:
        return None
    return None


class _Counters:
    """Evaluates the part of a loop's body that its condition depends on, one iteration after another."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._condition = loop.body.outputs[0]
        needed = set(walk([self._condition], self._operands))
        self._slots = [slot for slot in loop.slots if slot.before in needed and not self._is_given(slot.before)]
        self._carried = {slot.before: _constant(slot.initial) for slot in self._slots}
        self._computed = [
            tensor for node in loop.body.nodes for tensor in node.outputs if tensor in needed and self._operands(tensor)
        ]

    def run_iteration(self, step: int) -> bool:
        """Advances the carried values by the iteration of this number, and returns whether the loop goes on."""
        values = dict(self._carried)
        for tensor in self._computed:
            node = tensor.node
            if node is None or node.op not in FOLDABLE or tensor.size is None or tensor.size > SMALL:
                raise NotKnown("the condition cannot be evaluated")
            operands = [self._value(read, values, step) for read in node.reads]
            values[tensor] = fold(node, operands, node.outputs.index(tensor))
        self._carried = {slot.before: self._value(slot.after, values, step) for slot in self._slots}
        return bool(self._value(self._condition, values, step).all())

    def _is_given(self, tensor: Tensor) -> bool:
        """Whether the view knows the tensor's value for each iteration."""
        if tensor.symbolic:
            return set(symbols_in(tensor.symbolic)) == {self._loop.iteration}
        return tensor.is_constant

    def _operands(self, tensor: Tensor) -> list[Tensor]:
        """What a tensor of the body is computed from. For a carried value, that is the previous iteration's result."""
        if self._is_given(tensor) or tensor.scope is not self._loop.body:
            return []
        if tensor.node:
            return tensor.node.reads
        return [slot.after for slot in self._loop.slots if slot.before is tensor]

    def _value(self, tensor: Tensor, values: dict[Tensor, Array], step: int) -> Array:
        """A tensor's value in iteration `step`: from `values`, from the iteration's number, or as a constant."""
        if tensor in values:
            return values[tensor]
        if tensor.symbolic and self._is_given(tensor):
            numbers = [evaluate(element, {self._loop.iteration: step}) for element in tensor.symbolic]
            return np.array(numbers, numpy_type(tensor.dtype)).reshape(tensor.fixed_shape)
        return _constant(tensor)


def _constant(tensor: Tensor) -> Array:
    if tensor.value is None:
        raise NotKnown(f"{tensor.name!r} is not a constant")
    return tensor.value
