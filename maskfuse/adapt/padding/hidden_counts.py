"""Refuses a model of fixed steps that may have their number built in.

There that number is a constant like any other. `sum / 7` could be a mean or a scale, and that is not guessed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from maskfuse.adapt.padding.tracker import MayBeTheSteps, PaddingTracker, follows_from_data
from maskfuse.graph.axes import keeps_axis, operands_of
from maskfuse.graph.operators import ELEMENTWISE, RESHAPES, SCALINGS, SHAPE_READERS, operator_of
from maskfuse.graph.view import Node, Tensor, upstream
from maskfuse.ir.recurrence import CustomCell, Recurrence
from maskfuse.match.sequences import Place, Sequences

# A count of all the elements of a row is the steps times some width, which is taken to be at most this.
_WIDEST = 2**16


class HiddenCounts:
    def __init__(self, tracker: PaddingTracker, sequences: Sequences) -> None:
        self._tracker = tracker
        self._sequences = sequences
        # For each tensor that is computed from a fixed number of steps: that number.
        self._steps_behind: dict[Tensor, int] = {}
        # The tensors that come after a node which has taken in all those steps, such as a sum.
        self._after_all_steps: set[Tensor] = set()

    def note_results(self, reads: Iterable[Tensor], results: Iterable[Tensor], takes_all_steps: bool = False) -> None:
        """Records that `results` come from a fixed number of steps, if any tensor in `reads` has or comes from one.

        `takes_all_steps` says that the node combines all the steps, as a sum does.
        """
        reads = [tensor.origin for tensor in reads]
        steps = next(filter(None, map(self._steps_of, reads)), None)
        if steps is None:
            return
        for tensor in results:
            self._steps_behind[tensor.origin] = steps
            if takes_all_steps or not self._after_all_steps.isdisjoint(reads):
                self._after_all_steps.add(tensor.origin)

    def require_none_in_arithmetic(self, node: Node) -> None:
        """Raises if a node computes with a constant that may stand for the number of steps, or sums that many copies.

        `note_results` must have been called for the node.
        """
        result = node.outputs[0].origin
        steps = self._steps_behind.get(result)
        if steps is None:
            self._require_none_beside_the_steps(node)
            return
        self._require_no_repetition_taken_in(node)
        if node.op in ELEMENTWISE and any(self._is_read_from_a_shape(operand, steps) for operand in node.reads):
            raise MayBeTheSteps(f"computes with the size {steps}")
        for number in _numbers_of(node):
            if _may_stand_for_steps(node, abs(number), steps, result in self._after_all_steps):
                raise MayBeTheSteps(f"computes with {number:g}")

    def require_none_in_cell(self, layer: Recurrence) -> None:
        """Raises if a custom cell computes with a constant that may be the number of steps, as `h + f(x) / 12` does."""
        cell = layer.cell
        if not isinstance(cell, CustomCell):
            return
        nodes, _ = cell.step.parts(cell.updates, [cell.x, *filter(None, cell.states), *cell.contexts])
        for node in nodes:
            self.note_results(layer.operands, node.outputs)
            self.require_none_in_arithmetic(node)

    def _require_none_beside_the_steps(self, node: Node) -> None:
        """Raises if values that do not come from the steps are scaled by their number, as in `lengths / 7`."""
        counts = self._tracker.fixed_counts()
        if not counts or node.op not in SCALINGS or not follows_from_data(node.outputs[0]):
            return
        for number in _numbers_of(node):
            if any(_is_factor_or_divisor(abs(number), steps) for steps in counts):
                raise MayBeTheSteps(f"computes with {number:g}")

    def _require_no_repetition_taken_in(self, node: Node) -> None:
        """Raises if a node works across an axis that repeats a value as often as there are steps."""
        if operator_of(node.op).rule in ("elementwise", "reshape", "repeat", "unknown") or node.op in SHAPE_READERS:
            return
        for position, tensor in operands_of(node).items():
            layout = self._tracker.labelled(tensor)
            for axis, size in enumerate(tensor.dims):
                is_suspect = size == self._steps_behind.get(tensor.origin) and not (layout and layout.axes[axis])
                if is_suspect and keeps_axis(node, position, axis) is None:
                    self.require_no_repetition(Place(tensor, axis))

    def require_no_repetition(self, place: Place) -> None:
        """Raises if an axis that is not labelled as steps repeats a value exactly as often as there are steps."""
        steps = self._steps_behind.get(place.tensor.origin)
        if place.tensor.dim(place.axis) == steps and self._sequences.is_repetition(place):
            raise MayBeTheSteps(f"has something repeated {steps} times")

    def require_none_in_output(self, tensor: Tensor) -> None:
        """Raises if an output holds the fixed number of steps, or repeats a value that many times."""
        for steps in set(self._steps_behind.values()):
            if self._is_read_from_a_shape(tensor, steps):
                raise MayBeTheSteps(f"has the size {steps} in it")
        for axis, axis_contents in enumerate(self._tracker.layout(tensor).axes):
            if not axis_contents:
                self.require_no_repetition(Place(tensor, axis))

    def _steps_of(self, tensor: Tensor) -> int | None:
        """The fixed number of steps that a tensor has, or is computed from."""
        labels = self._tracker.steps_axes(tensor).values() if self._tracker.labelled(tensor) else ()
        return next(filter(None, map(self._tracker.fixed, labels)), self._steps_behind.get(tensor))

    def _is_read_from_a_shape(self, tensor: Tensor, steps: int) -> bool:
        """Whether a lone number is computed from the number of steps, as the shape of some tensor gives it."""
        if follows_from_data(tensor):
            return False
        parts = list(upstream([tensor], lambda node: node.op != "Shape"))
        measured = (part.node.input(0).origin for part in parts if part.node and part.op == "Shape")
        has_number = any(part.size == 1 and part.uniform == steps for part in parts)
        return tensor.size == 1 and has_number and any(self._steps_of(each) == steps for each in measured)


def _numbers_of(node: Node) -> list[float]:
    """The lone numbers that an element-wise node or a Gemm computes with."""
    if node.op == "Gemm":
        factors = [node.attributes.get(name, 1) for name in ("alpha", "beta")]
        return [factor for factor in factors if abs(factor) not in (0, 1)]
    if node.op in ELEMENTWISE:
        return [number for operand in node.reads for number in _numbers_behind(operand)]
    return []


def _numbers_behind(tensor: Tensor) -> list[float]:
    """The uniform constants that a tensor is computed from, other than 0, 1 and infinity, whatever their sign.

    Empty if the tensor depends on the values of an input.
    """
    if follows_from_data(tensor):
        return []
    parts = list(upstream([tensor], lambda node: node.op in ELEMENTWISE or node.op in RESHAPES))
    numbers = [part.uniform for part in parts if part.fill is not None or part.elements is not None]
    # A sum of ones over an axis is the size of that axis.
    numbers += [size for part in parts if part.node and part.op == "ReduceSum" for size in part.node.input(0).dims]
    return [number for number in numbers if isinstance(number, (int, float)) and abs(number) not in (0, 1, math.inf)]


def _may_stand_for_steps(node: Node, number: float, steps: int, is_after_all_steps: bool) -> bool:
    """Whether a positive number may come from the steps: as a factor, as an exponent, or as their logarithm."""
    if math.isclose(number, math.log(steps), rel_tol=1e-3):
        return True
    if node.op == "Pow":
        return _is_factor_or_divisor(number, steps)
    is_scaling = node.op in SCALINGS or node.op == "Gemm"
    return is_scaling and _may_follow_from(number, steps, is_after_all_steps)


def _is_factor_or_divisor(number: float, steps: int) -> bool:
    return math.isclose(max(number, 1 / number), steps, rel_tol=1e-3)


def _may_follow_from(number: float, steps: int, is_after_all_steps: bool) -> bool:
    """Whether a positive factor may come from the number of steps, as in a mean, a scaled sum or a variance."""
    divisor = max(number, 1 / number)
    suspects = [steps, math.sqrt(steps)]
    if is_after_all_steps:
        width = min(max(round(divisor / steps), 1), _WIDEST)
        suspects += [steps * width, steps - 1, steps / max(steps - 1, 1)]
    return any(math.isclose(divisor, suspect, rel_tol=1e-3) for suspect in suspects)
