"""Follows the numbers that a graph reads from the shapes of labelled tensors. Their nodes stay, and follow new sizes.

With fixed inputs the view takes such a number for a constant. To see which size it stands for, the arithmetic is
done once more, with a large prime in place of each label's size. One such trial only speaks for all sizes
in sums, products and copies, so the result of `steps % 2` or `min(steps, 50)` is taken to be unknown.
"""

from __future__ import annotations

import contextlib
import math

import numpy as np

from maskfuse.adapt.sizes.tracker import SizeTracker
from maskfuse.graph.fold import FOLDABLE, fold
from maskfuse.graph.labels import BATCH, Axis, Factor, Label, labels_in
from maskfuse.graph.operators import COMPARISONS, ELEMENTWISE_EXTREMES, KEEP_POLYNOMIALS
from maskfuse.graph.protos import Array
from maskfuse.graph.shapes import shape_window
from maskfuse.graph.tracking import Untraceable
from maskfuse.graph.view import Node, NotKnown, Tensor, upstream

# They lie far apart, and the product of two fits into int32.
_PRIMES = (10007, 13001, 17011, 19013, 23003, 29009, 31013, 37003, 41011, 43003)
# The most positions that padding is taken to add to an axis, or a window to take from it.
_LARGEST_SHIFT = 512
# What stands for a dynamic size that has no label.
_UNKNOWN_SIZE = 46337
_BOUNDS = ELEMENTWISE_EXTREMES | {"Clip"}


class Measures:
    def __init__(self, tracker: SizeTracker) -> None:
        self._tracker = tracker
        self._primes: dict[str, int] = {}
        # Each tensor that changes with a label's size, with its elements for the primes. None if they are not known.
        self._elements: dict[Tensor, Array | None] = {}

    def __contains__(self, tensor: Tensor | None) -> bool:
        return tensor in self._elements

    def follow_shape(self, node: Node) -> None:
        """Records the result of a Shape or a Size."""
        data = node.input(0)
        if not self._tracker.layout(data).labels:
            return
        sizes = [self._stand_in(axis) for axis in self._tracker.speller.axes(data)]
        elements = sizes[shape_window(node)] if node.op == "Shape" else math.prod(sizes)
        self._record(node.outputs[0], np.array(elements))

    def follow_arithmetic(self, node: Node) -> None:
        """Records the results of a node that computes with sizes and constants alone."""
        operands = [self._elements.get(tensor, tensor.value) for tensor in node.reads]
        known = [operand for operand in operands if operand is not None]
        for index, result in enumerate(node.outputs):
            elements = None
            if node.op in FOLDABLE and len(known) == len(operands) and self._holds_for_all_sizes(node, known):
                with contextlib.suppress(NotKnown, ValueError, IndexError, ArithmeticError):
                    elements = fold(node, known, index)
            self._record(result, elements)

    def _holds_for_all_sizes(self, node: Node, operands: list[Array]) -> bool:
        """Whether what the node makes of the primes shows what it makes of any sizes."""
        if node.op in KEEP_POLYNOMIALS:
            return True
        if node.op == "Div":
            dividend, divisor = operands
            return bool(divisor.all()) and not np.fmod(dividend, divisor).any()
        if node.op in COMPARISONS or node.op in _BOUNDS:
            return self._has_one_outcome(node, operands)
        return False

    def _has_one_outcome(self, node: Node, operands: list[Array]) -> bool:
        """Whether a size is compared with itself, or with numbers that all sizes lie on one side of, such as -1."""
        measured = [tensor for tensor in node.reads if tensor in self]
        if len(measured) > 1:
            return all(np.array_equal(operand, operands[0]) for operand in operands)
        below_all_sizes = 1 if node.op in _BOUNDS else 0
        for tensor, operand in zip(node.reads, operands, strict=True):
            if tensor in self:
                # A difference such as `steps - 4` can lie on either side.
                is_clear = (operand == tensor.value) | np.isin(operand, list(self._primes.values()))
            else:
                is_clear = (operand <= below_all_sizes) | (operand >= np.iinfo(np.int32).max)
            if not is_clear.all():
                return False
        return True

    def _record(self, tensor: Tensor, elements: Array | None) -> None:
        """A number that the primes have not changed, such as a width, is an ordinary constant."""
        is_unchanged = elements is not None and tensor.value is not None and np.array_equal(elements, tensor.value)
        if not is_unchanged:
            self._elements[tensor] = elements

    def sizes_in(self, tensor: Tensor) -> list[Axis]:
        """For each element of a tensor of sizes, its factors. They are empty for an element that no label changes."""
        elements = self._elements[tensor]
        if elements is None:
            raise Untraceable("cannot be followed: it computes a size from the batch or the steps")
        in_source = tensor.listed or [None] * elements.size
        pairs = zip(elements.flat, in_source, strict=True)
        return [() if number in (old, _UNKNOWN_SIZE) else self._factors(int(number)) for number, old in pairs]

    def labels_counted(self, tensor: Tensor) -> list[Label]:
        """The labels whose sizes the tensor is known to hold."""
        try:
            return labels_in(self.sizes_in(tensor))
        except Untraceable:
            return []

    def is_exactly(self, tensor: Tensor, axis: Axis) -> bool:
        """Whether each element of a tensor is known to be the size of this axis."""
        elements = self._elements.get(tensor)
        return elements is not None and bool((elements == self._stand_in(axis)).all())

    def may_count_steps(self, tensor: Tensor) -> bool:
        """Whether a tensor is computed from a size that is not known to be the batch."""
        parts = upstream([tensor], lambda node: node.outputs[0] not in self)
        return any(part in self and self.labels_counted(part) != [BATCH] for part in parts)

    def _stand_in(self, axis: Axis) -> int:
        """The size of an axis, if each label were as long as its prime."""
        size = 1
        for factor in axis:
            if isinstance(factor, Label):
                size *= self._prime_of(factor) + factor.lead
            else:
                size *= factor if isinstance(factor, int) else _UNKNOWN_SIZE
        return size

    def _prime_of(self, label: Label) -> int:
        if label.name not in self._primes:
            if len(self._primes) == len(_PRIMES):
                raise Untraceable("cannot be followed: the steps have too many different lengths")
            self._primes[label.name] = _PRIMES[len(self._primes)]
        return self._primes[label.name]

    def _factors(self, number: int) -> Axis:
        """The label that a number stands for, or that label and a plain factor. -1, 0 and 1 stand for none."""
        if abs(number) <= 1:
            return ()
        factors: list[Factor] = []
        for name, prime in self._primes.items():
            if not factors and abs(number - prime) <= _LARGEST_SHIFT:
                return (Label(name, lead=number - prime),)
            if number % prime == 0:
                factors.append(Label(name))
                number //= prime
        if len(factors) != 1:
            raise Untraceable("cannot be followed: it computes a size from the batch or the steps")
        return tuple(factors) if number == 1 else (*factors, number)
