"""Builds the view of a Loop or Scan: its body, the role of each input and output, and the types of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from maskfuse.graph.contents import make_alias, set_elements, set_integer
from maskfuse.graph.dims import Dim, Symbol, broadcast_shapes, dim_of, seen_from_outside, with_symbols
from maskfuse.graph.fold import axis_among
from maskfuse.graph.operators import LOOPS
from maskfuse.graph.protos import all_nodes
from maskfuse.graph.shapes import Sizes, Type
from maskfuse.graph.slots import SlotKind, SlotReader
from maskfuse.graph.stacking import filled_buffer, grown_sequence, stacked_shape
from maskfuse.graph.trips import trip_count
from maskfuse.graph.view import Loop, Node, NotKnown, Scanned, Scope, Slot, Tensor

# Records what is known of a body's inputs, before the body's nodes are looked at.
DescribeInputs = Callable[[Scope, list[Tensor]], None]
# Builds the view of a body.
ViewBody = Callable[[onnx.GraphProto, DescribeInputs], Scope]


def analyse_loop(node: Node, view_body: ViewBody) -> tuple[Loop, list[Type]]:
    """The view of a Loop or Scan node, and the types of its outputs."""
    analysis = _LoopAnalysis(node, view_body)
    body = analysis.settled_body()
    slots = analysis.slots(body.scope)
    stacked = analysis.stacked_outputs(body.scope)
    trips = _scan_length(body.scanned) if analysis.is_scan else trip_count(node, body.scope, body.iteration)

    types = [_final_type(slot, trips, body.scope) for slot in slots]
    types += [(output.slice.dtype, stacked_shape(output, trips, body.scope)) for output in stacked]
    for slot in slots:
        output = filled_buffer(slot, body.iteration, trips) or grown_sequence(slot)
        if output:
            stacked.append(output)
    return Loop(body.scope, body.iteration, trips, slots, body.scanned, stacked), types


@dataclass(frozen=True)
class _Body:
    """The view of a loop's body, under one assumption about the shapes of the carried values."""

    scope: Scope
    iteration: Symbol
    scanned: list[Scanned]


class _LoopAnalysis:
    """Matches the inputs and outputs of a Loop or Scan node with those of its body."""

    def __init__(self, node: Node, view_body: ViewBody) -> None:
        self.node = node
        self.view_body = view_body
        self.graph: onnx.GraphProto = node.attributes["body"]
        self.is_scan = node.op == "Scan"
        # Before the carried values, a Loop's body takes the iteration and a condition, and gives a condition.
        self.first_input = 0 if self.is_scan else 2
        self.first_output = 0 if self.is_scan else 1
        other_inputs = node.attributes["num_scan_inputs"] if self.is_scan else 2
        self.slot_count: int = len(node.inputs) - other_inputs
        self._require_fitting_body()
        self.initials = [node.input(self.first_input + index) for index in range(self.slot_count)]
        self.kinds = self._slot_kinds()

    def _require_fitting_body(self) -> None:
        result_count = len(self.graph.output) - self.first_output
        inputs_fit = len(self.graph.input) == len(self.node.inputs) and self.slot_count >= 0
        outputs_fit = result_count >= max(self.slot_count, len(self.node.outputs))
        if not inputs_fit or not outputs_fit:
            raise NotKnown("the body does not fit its node")

    def _slot_kinds(self) -> list[SlotKind]:
        """The kind of each loop variable, from how the body computes its next value."""
        reader = SlotReader(self.graph, self.node.scope)
        kinds = []
        for index, initial in enumerate(self.initials):
            input_name = self.graph.input[self.first_input + index].name
            output_name = self.graph.output[self.first_output + index].name
            kinds.append(reader.kind(input_name, output_name, initial))
        return kinds

    def settled_body(self) -> _Body:
        """The view of the body, in which a state has a known shape only if one iteration is proved to keep it.

        It first assumes the initial shapes. It then tries wider ones, since a step may broadcast a lone row. If neither
        holds, it assumes nothing.
        """
        # Viewing nested loops several times would take exponential time, so those assume nothing from the start.
        if not any(inner.op_type in LOOPS for inner in all_nodes(self.graph)):
            assumed: list[Sizes] = [initial.shape for initial in self.initials]
            body = self._body_assuming(assumed)
            if self._keeps_shapes(body.scope, assumed):
                return body
            assumed = [_widened(slot.initial, slot.after) for slot in self.slots(body.scope)]
            body = self._body_assuming(assumed)
            if self._keeps_shapes(body.scope, assumed):
                return body
        pairs = zip(self.initials, self.kinds, strict=True)
        return self._body_assuming([initial.shape if kind == "counter" else None for initial, kind in pairs])

    def _keeps_shapes(self, body: Scope, assumed: Sequence[Sizes]) -> bool:
        """Whether each carried value whose shape was assumed leaves the body in the shape in which it entered."""
        pairs = zip(assumed, self.slots(body), strict=True)
        return all(shape is None or slot.before.shape == slot.after.shape for shape, slot in pairs)

    def _body_assuming(self, shapes: Sequence[Sizes]) -> _Body:
        """Builds the view of the body, with these shapes for the carried values."""
        described: list[_Body] = []

        def describe(scope: Scope, inputs: list[Tensor]) -> None:
            described.append(self._describe_inputs(scope, inputs, shapes))

        self.view_body(self.graph, describe)
        return described[0]

    def _describe_inputs(self, scope: Scope, inputs: list[Tensor], shapes: Sequence[Sizes]) -> _Body:
        """Records what is known of each input of the body."""
        iteration = Symbol(scope)
        step = dim_of(iteration)
        scanned = []
        if self.is_scan:
            scanned = _scan_inputs(self.node, inputs[self.slot_count :])
        else:
            _describe_iteration(inputs[0], inputs[1], step)
        for index, shape in enumerate(shapes):
            inside = inputs[self.first_input + index]
            _describe_carried(inside, self.initials[index], self.kinds[index], shape, step)
        return _Body(scope, iteration, scanned)

    def slots(self, body: Scope) -> list[Slot]:
        """The carried values. One whose final value the node does not give has None for that."""
        outputs = self.node.outputs
        slots = []
        for index, initial in enumerate(self.initials):
            before = body.tensors[self.graph.input[self.first_input + index].name]
            after = body.outputs[self.first_output + index]
            final = outputs[index] if index < len(outputs) else None
            slots.append(Slot(self.kinds[index], initial, before, after, final))
        return slots

    def stacked_outputs(self, body: Scope) -> list[Scanned]:
        """The outputs that ONNX itself stacks, with one slice from each iteration."""
        wholes = self.node.outputs[self.slot_count :]
        slices = body.outputs[self.first_output + self.slot_count :]
        stacked = []
        for index, (whole, part) in enumerate(zip(wholes, slices, strict=False)):
            axis, reverse = _axis_and_direction(self.node, "output", index, len(part.dims) + 1)
            stacked.append(Scanned(whole, part, axis, reverse))
        return stacked


def _describe_iteration(number: Tensor, condition: Tensor, step: Dim) -> None:
    """Records the first two inputs of a Loop's body. The condition is true whenever the body runs."""
    number.dtype = TensorProto.INT64
    set_integer(number, step)
    condition.dtype = TensorProto.BOOL
    set_elements(condition, np.full([1] * len(condition.dims), True, object))


def _describe_carried(inside: Tensor, initial: Tensor, kind: SlotKind, shape: Sizes, step: Dim) -> None:
    """Records what is known of a carried value when it enters the body in iteration `step`."""
    if kind == "invariant":
        make_alias(inside, initial)
        return
    inside.dtype = initial.dtype or inside.dtype
    if shape is not None:
        inside.shape = with_symbols(inside, shape)
    if kind == "counter":
        set_integer(inside, step + (initial.integer or 0))


def _widened(initial: Tensor, after: Tensor) -> Sizes:
    """The shape that a carried value has after one iteration, if broadcasting its initial shape explains that."""
    if initial.shape is None or after.shape is None or initial.rank != after.rank:
        return None
    for old, new in zip(initial.shape, after.shape, strict=True):
        if isinstance(old, int) and isinstance(new, int) and old not in (1, new):
            return None
    return seen_from_outside(broadcast_shapes([initial.shape, after.shape]), after.scope)


def _final_type(slot: Slot, trips: Dim | None, body: Scope) -> Type:
    """The type of a carried value after the loop."""
    grown = grown_sequence(slot)
    if grown:
        return grown.slice.dtype, stacked_shape(grown, trips, body)
    return slot.after.dtype, seen_from_outside(slot.before.shape, body)


def _axis_and_direction(node: Node, side: str, index: int, rank: int) -> tuple[int, bool]:
    """The axis along which a scanned "input" or "output" of this rank has its slices, and whether they go backwards."""
    axes = node.attributes.get(f"scan_{side}_axes")
    directions = node.attributes.get(f"scan_{side}_directions")
    for listed in (axes, directions):
        if listed and index >= len(listed):
            raise NotKnown("the Scan lists too few axes or directions")
    axis = axis_among(rank, axes[index]) if axes else 0
    reverse = bool(directions[index]) if directions else False
    return axis, reverse


def _scan_inputs(node: Node, slices: list[Tensor]) -> list[Scanned]:
    """Pairs the last inputs of a Scan with their slices in the body, and gives each slice its type and shape."""
    first = len(node.inputs) - len(slices)
    scanned = []
    for index, part in enumerate(slices):
        whole = node.input(first + index)
        axis, reverse = _axis_and_direction(node, "input", index, len(whole.dims))
        if whole.shape:
            part.dtype = whole.dtype
            part.shape = whole.shape[:axis] + whole.shape[axis + 1 :]
        scanned.append(Scanned(whole, part, axis, reverse))
    return scanned


def _scan_length(scanned: list[Scanned]) -> Dim | None:
    """How often a Scan runs: the length of the first scanned input whose shape is known."""
    for entry in scanned:
        if entry.whole.shape:
            return entry.whole.shape[entry.axis]
    return None
