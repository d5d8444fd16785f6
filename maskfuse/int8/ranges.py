"""Proves between which values a tensor stays, whatever the model is fed. A NaN is not counted as a value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from maskfuse.graph.native import Native
from maskfuse.graph.operators import (
    BOUNDED_ACTIVATIONS,
    NATIVE_OPS,
    PICKS,
    POLYNOMIAL_ARITHMETIC,
    SIGMOIDS,
    ZERO_KEEPERS,
)
from maskfuse.graph.protos import Array
from maskfuse.graph.tracking import is_even
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS

# A longer chain of nodes counts as unbounded, so that the search cannot overflow the stack.
_MAX_DEPTH = 64
# The median of a larger constant is taken from a sample.
_SAMPLE_SIZE = 2**16


@dataclass(frozen=True)
class Range:
    """`low` and `high` are proved. `typical` estimates the magnitude of the values other than zero.

    `quietest` is the largest magnitude in the faintest step that is not all zeros, such as the faintest row of an
    embedding. It is 0 if a step can be as faint as the model's caller makes it.
    """

    low: float
    high: float
    typical: float
    quietest: float

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)


_ZEROS = Range(0, 0, math.inf, math.inf)
_FLAGS = Range(0, 1, 1, 1)
# The usual magnitude of the results of a bounded activation.
_TYPICAL_SQUASHED = 1 / 8


class Ranges:
    """Remembers what it has proved of one model's tensors."""

    def __init__(self) -> None:
        self._known: dict[Tensor, Range | None] = {}
        self._depth = 0

    def of(self, tensor: Tensor) -> Range | None:
        """The range in which the tensor's values stay, or None if no bound is proved."""
        tensor = tensor.origin
        if tensor not in self._known and self._depth < _MAX_DEPTH:
            self._depth += 1
            self._known[tensor] = self._proved(tensor)
            self._depth -= 1
        return self._known.get(tensor)

    def starts_rows_alike(self, native: Native) -> bool:
        """Whether all rows of a native op are proved to have the same initial states."""
        rows_axis = 0 if native.is_batch_major else 1
        states = [state for state in native.initial if state and self.of(state) != _ZEROS]
        return all(state.shape and is_even(state, rows_axis) for state in states)

    def _proved(self, tensor: Tensor) -> Range | None:
        """Works out a tensor's range from its type, from its constant values, or from the node that makes it."""
        if tensor.dtype == TensorProto.BOOL:
            return _FLAGS
        if isinstance(tensor.fill, (int, float)):
            return _of_values(np.array([tensor.fill]))
        values = tensor.evaluate() if tensor.evaluate else None
        if values is not None:
            return _of_values(values)
        if tensor.node is None:
            return None
        return self._of_result(tensor.node, tensor.node.outputs.index(tensor))

    def _of_result(self, node: Node, position: int) -> Range | None:
        """The range of the node's output at `position`, from the ranges of its inputs."""
        if node.op == "If":
            return self._of_any([body.outputs[position] for body in node.bodies.values()])
        if node.op in NATIVE_OPS:
            return self._of_recurrent(node, position)
        if node.op == "Split" or position == 0:
            return self._of_selection(node) or self._of_arithmetic(node)
        return None

    def _of_selection(self, node: Node) -> Range | None:
        """The range of a node that only chooses among the values of its inputs. None for any other node."""
        if node.op == "Gather" and node.input(0).rank == 2 and node.attributes.get("axis", 0) in (1, -1):
            # The steps of such an embedding are the columns of its table.
            table = node.input(0).value
            if table is not None:
                return _of_values(table.T)
        is_widening_cast = node.op == "Cast" and node.outputs[0].dtype == TensorProto.FLOAT
        if node.op in PICKS or is_widening_cast:
            return self.of(node.input(0))
        if node.op == "Concat":
            return self._of_any(node.reads)
        if node.op == "Where":
            return self._of_any([node.input(1), node.input(2)])
        if node.op == "Pad":
            filler = node.optional(2)
            return _union([self.of(node.input(0)), self.of(filler) if filler else _ZEROS])
        return None

    def _of_arithmetic(self, node: Node) -> Range | None:
        """The range of a bounded activation, or of arithmetic on bounded inputs. None for any other node."""
        if node.op in BOUNDED_ACTIVATIONS:
            return _squashed(self.of(node.input(0)))
        # The marks that put a NaN back are made of zeros by these operators.
        if node.op in ZERO_KEEPERS:
            return _ZEROS if self.of(node.input(0)) == _ZEROS else None
        if node.op not in POLYNOMIAL_ARITHMETIC:
            return None
        left = self.of(node.input(0))
        right = self.of(node.input(1))
        if left is None or right is None:
            return None
        return _combined(node.op, left, right)

    def _of_recurrent(self, node: Node, position: int) -> Range | None:
        """The range of a native op's output at `position`. Nothing bounds an LSTM's cell state."""
        is_cell_state = position == 2
        if is_cell_state or not has_bounded_output(node):
            return None
        native = Native(node)
        # Beside a row that starts from a loud state, another may be as quiet as its input leaves it.
        squashed = _squashed(self.of(native.x) if self.starts_rows_alike(native) else None)
        # A GRU blends its initial state into every output.
        initial = native.initial[0]
        if node.op == "GRU" and initial:
            return _union([squashed, self.of(initial)])
        return squashed

    def _of_any(self, tensors: Sequence[Tensor]) -> Range | None:
        """The smallest range that holds the values of all these tensors."""
        return _union([self.of(tensor) for tensor in tensors])


def has_bounded_output(node: Node) -> bool:
    """Whether a native op's activations keep its hidden state within [-1, 1], if it starts there."""
    defaults = [activation.name for activation in DEFAULT_ACTIVATIONS[node.op]]
    names = [name.decode(errors="replace") for name in node.attributes.get("activations", ())] or defaults
    # A GRU's gates weigh its old state against the new one, so they must stay within [0, 1].
    gate_of_each_direction = names[:: len(defaults)]
    if node.op == "GRU" and not SIGMOIDS.issuperset(gate_of_each_direction):
        return False
    return BOUNDED_ACTIVATIONS.issuperset(names)


def _squashed(source: Range | None) -> Range:
    """The range of a bounded activation or cell. Without a bias, its steps differ in size as those of its input do."""
    quietest = 0.0
    if source is not None and source.largest:
        quietest = min(source.quietest / source.largest, 1.0)
    return Range(-1, 1, _TYPICAL_SQUASHED, quietest)


def _of_values(values: Array) -> Range | None:
    """The range of an array. None unless it holds only finite numbers."""
    if values.dtype.kind not in "biuf":
        return None
    nonzero = values[values != 0]
    if not nonzero.size:
        return _ZEROS
    if not np.isfinite(nonzero).all():
        return None
    sample = np.random.default_rng(0).choice(nonzero, _SAMPLE_SIZE) if nonzero.size > _SAMPLE_SIZE else nonzero
    typical = float(np.median(np.abs(sample.astype(float))))
    rows = np.atleast_1d(values)
    peaks = np.maximum(rows.max(axis=-1).astype(float), -rows.min(axis=-1).astype(float))
    quietest = float(np.min(peaks, where=peaks > 0, initial=np.inf))
    return Range(float(values.min()), float(values.max()), typical, quietest)


def _union(ranges: Sequence[Range | None]) -> Range | None:
    """The smallest range that holds all these ranges. None if any of them is None."""
    known = [each for each in ranges if each is not None]
    if not known or len(known) < len(ranges):
        return None
    return Range(
        low=min(each.low for each in known),
        high=max(each.high for each in known),
        typical=min(each.typical for each in known),
        quietest=min(each.quietest for each in known),
    )


def _combined(op: str, left: Range, right: Range) -> Range:
    """The range of the result of an Add, a Sub or a Mul, from the ranges of its operands."""
    if op == "Mul":
        if _ZEROS in (left, right):
            return _ZEROS
        corners = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
        return Range(min(corners), max(corners), left.typical * right.typical, left.quietest * right.quietest)
    typical = min(left.typical, right.typical)
    quietest = min(left.quietest, right.quietest)
    if op == "Add":
        return Range(left.low + right.low, left.high + right.high, typical, quietest)
    return Range(left.low - right.high, left.high - right.low, typical, quietest)
