"""Works out what value the masked steps of a tensor hold, to see where a model already keeps them out."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from maskfuse.adapt.padding.tracker import PaddingTracker
from maskfuse.graph.fold import on_numbers
from maskfuse.graph.operators import COPIES_AND_JOINS, ELEMENTWISE, MOVES, ZERO_AT_ZERO
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor

# Models hide a score from Softmax by adding this, or something lower still.
VERY_LOW = -1e4


class Held(NamedTuple):
    """The one value that a tensor has at all its masked steps."""

    value: float
    # False if it holds only while the padding is finite and not huge, as after a product with zero.
    is_certain: bool = True


class HeldValues:
    def __init__(self, tracker: PaddingTracker) -> None:
        self._tracker = tracker
        self._known: dict[tuple[Tensor, int], Held] = {}

    def at(self, tensor: Tensor, time_axis: int) -> Held | None:
        """The value that a tensor has at the masked steps along an axis, or None if it is not known."""
        return self._known.get((tensor.origin, time_axis))

    def record(self, tensor: Tensor, time_axis: int, held: Held) -> None:
        self._known[tensor.origin, time_axis] = held

    def record_mask(self, tensor: Tensor, time_axis: int, value: float) -> None:
        """Records a mask's value at masked steps, and what follows from it for the tensors that it is computed from."""
        self.record(tensor, time_axis, Held(value))
        node = tensor.origin.node
        if node is None or tensor.dtype != TensorProto.BOOL or node.input(0).shape != tensor.shape:
            return
        if node.op == "Not":
            self.record_mask(node.input(0), time_axis, float(not value))
        elif node.op == "Cast" and not value:
            self.record(node.input(0), time_axis, Held(0))
        elif node.op == "Equal" and value and isinstance(number := node.input(1).uniform, (int, float)):
            self.record(node.input(0), time_axis, Held(number))

    def follow(self, node: Node) -> None:
        """Records what a node's result holds at masked steps, for a node that keeps every step in its place."""
        result = node.outputs[0]
        for axis in self._tracker.steps_axes(result):
            if self.at(result, axis) is None and (held := self._in_result(node, axis)):
                self.record(result, axis, held)

    def _in_result(self, node: Node, axis: int) -> Held | None:
        """The value that a node's result has at the masked steps along an axis, or None if it is not known."""
        if node.op in ELEMENTWISE or node.op == "Concat":
            rank = node.outputs[0].rank or 0
            operands = [self._of_operand(tensor, axis - rank) for tensor in node.reads]
            return _combined(node, operands)
        if node.op not in MOVES:
            return None
        input_steps_axes = list(self._tracker.steps_axes(node.input(0)))
        if len(input_steps_axes) != 1 or len(self._tracker.steps_axes(node.outputs[0])) != 1:
            return self._through_link(node, axis)
        return self.at(node.input(0), input_steps_axes[0])

    def _through_link(self, node: Node, axis: int) -> Held | None:
        """The value at masked steps of the axis of a node's first input that becomes `axis` of its result."""
        for index, link in enumerate(self._tracker.links(node)[0]):
            if link and link.axis == axis:
                return self.at(node.input(0), index)
        return None

    def _of_operand(self, tensor: Tensor, axis_from_end: int) -> Held | None:
        """An operand's value at masked steps: its only value if it is uniform, or else the recorded one."""
        is_cheap = tensor.fill is not None or tensor.elements is not None
        if is_cheap and isinstance(number := tensor.uniform, (int, float)):
            return Held(number)
        return self.at(tensor, (tensor.rank or 0) + axis_from_end)


def _combined(node: Node, operands: list[Held | None]) -> Held | None:
    """The value that an element-wise node or a Concat gives at masked steps, from those of its operands, if known."""
    if node.op == "Where":
        return _chosen(*operands)
    known = [held for held in operands if held]
    if len(known) < len(operands):
        return _whatever_the_others_hold(node.op, known)
    values = [held.value for held in known]
    if node.op in COPIES_AND_JOINS:
        value = values[0] if len(set(values)) == 1 else None
    elif node.op == "Cast":
        value = _cast(values[0], node.outputs[0].dtype)
    elif node.op in ZERO_AT_ZERO:
        value = 0 if values[0] == 0 and all(values[1:]) else None
    else:
        value = on_numbers(node.op, values)
    if value is None:
        return None
    return Held(value, all(held.is_certain for held in known))


def _chosen(condition: Held | None, if_true: Held | None, if_false: Held | None) -> Held | None:
    """The value that a Where gives at masked steps. None unless its condition there is certain."""
    if condition is None or not condition.is_certain:
        return None
    return if_true if condition.value else if_false


def _whatever_the_others_hold(op: str, known: list[Held]) -> Held | None:
    """The result at masked steps if one known operand decides it alone, as False does for And, and 0 for Mul."""
    for held in known:
        if op == "And" and not held.value:
            return held
        if op == "Or" and held.value:
            return held
        if (op == "Mul" and held.value == 0) or (op == "Add" and held.value <= VERY_LOW):
            return Held(held.value, is_certain=False)
    return None


def _cast(value: float, dtype: int) -> float | None:
    """A value after a Cast to `dtype`. None for a cast to integers of anything but 0 or 1, which may change it."""
    if dtype == TensorProto.BOOL:
        return float(bool(value))
    return value if value in (0, 1) or dtype in FLOATS else None
