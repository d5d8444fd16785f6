"""Names the role of each slot of a Loop or Scan, and proves how often it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto

from maskfuse.graph.contents import conditions, make_alias, set_elements, set_integer
from maskfuse.graph.dims import Dim, Symbol, broadcast_shapes, dim_of, is_at_least, is_size, split_on, symbols_in
from maskfuse.graph.fold import axis_among
from maskfuse.graph.layout import matrix_behind
from maskfuse.graph.protos import INDEX_TYPES, all_nodes
from maskfuse.graph.shapes import ENDLESS, Sizes, Type
from maskfuse.graph.view import Loop, Node, NotKnown, Scanned, Scope, Slot, Tensor
from maskfuse.graph.writes import step_write_of

SlotKind = Literal["invariant", "counter", "state"]
# Builds the view of a body, after a callback has said what is known of its inputs.
Enter = Callable[[onnx.GraphProto, Callable[[Scope, list[Tensor]], None]], Scope]


def analyse_loop(node: Node, enter: Enter) -> tuple[Loop, list[Type]]:
    """The loop's plumbing and the types of its outputs."""
    graph: onnx.GraphProto = node.attributes["body"]
    is_scan = node.op == "Scan"
    extra_inputs, extra_outputs = (0, 0) if is_scan else (2, 1)
    count = len(node.inputs) - (node.attributes["num_scan_inputs"] if is_scan else 2)
    result_count = len(graph.output) - extra_outputs
    if len(graph.input) != len(node.inputs) or count < 0 or result_count < max(count, len(node.outputs)):
        raise NotKnown("the body does not fit its node")
    initials = [node.input(extra_inputs + index) for index in range(count)]
    kinds = [_slot_kind(graph, node, extra_inputs + i, extra_outputs + i, initials[i]) for i in range(count)]
    iteration: list[Symbol] = []
    scanned: list[Scanned] = []

    def view_body(shapes: Sequence[Sizes]) -> Scope:
        def describe(body: Scope, inputs: list[Tensor]) -> None:
            iteration[:] = [Symbol(body)]
            step = dim_of(iteration[0])
            if is_scan:
                scanned[:] = _scan_inputs(node, inputs[count:])
            else:
                inputs[0].dtype, inputs[1].dtype = TensorProto.INT64, TensorProto.BOOL
                set_integer(inputs[0], step)
                set_elements(inputs[1], np.full([1] * (inputs[1].rank or 0), True, object))
            for inside, initial, kind, shape in zip(inputs[extra_inputs:], initials, kinds, shapes, strict=False):
                if kind == "invariant":
                    make_alias(inside, initial)
                    continue
                inside.dtype = initial.dtype or inside.dtype
                if shape is not None:
                    inside.shape = with_symbols(inside, shape)
                if kind == "counter":
                    set_integer(inside, step + (initial.integer or 0))

        return enter(graph, describe)

    def unsettled(body: Scope, shapes: Sequence[Sizes]) -> bool:
        each = zip(shapes, graph.input[extra_inputs:], body.outputs[extra_outputs:], strict=False)
        return any(s is not None and body.tensors[before.name].shape != after.shape for s, before, after in each)

    # A state's shape is assumed and then confirmed by the step. It may widen once, when a lone row is broadcast.
    # Viewing nested loops again would take exponential time, so those assume nothing from the start.
    unknown: list[Sizes] = [t.shape if kind == "counter" else None for t, kind in zip(initials, kinds, strict=True)]
    nested = any(inner.op_type in ("Loop", "Scan") for inner in all_nodes(graph))
    assumed = unknown if nested else [initial.shape for initial in initials]
    body = view_body(assumed)
    if not nested and unsettled(body, assumed):
        assumed = [_widened(*pair) for pair in zip(initials, body.outputs[extra_outputs:], strict=False)]
        body = view_body(assumed)
        if unsettled(body, assumed):
            body = view_body(unknown)

    results = body.outputs[extra_outputs:]
    slots = [
        Slot(kinds[i], initials[i], body.tensors[graph.input[extra_inputs + i].name], results[i], final)
        for i in range(count)
        for final in [node.outputs[i] if i < len(node.outputs) else None]
    ]
    stacked = [
        Scanned(whole, part, *_placement(node, "output", index, (part.rank or 0) + 1))
        for index, (whole, part) in enumerate(zip(node.outputs[count:], results[count:], strict=False))
    ]
    trips = _scan_length(scanned) if is_scan else _trip_count(node, body, iteration[0])
    types: list[Type] = [(slot.after.dtype, seen_from_outside(slot.before.shape, body)) for slot in slots]
    types += [(output.slice.dtype, _stacked_shape(output, trips, body)) for output in stacked]
    stacked += [output for slot in slots if (output := _filled_buffer(slot, iteration[0], trips) or _grown(slot))]
    for index, slot in enumerate(slots):
        if grown := _grown(slot):
            types[index] = grown.slice.dtype, _stacked_shape(grown, trips, body)
    return Loop(body, iteration[0], trips, slots, scanned, stacked), types


def _filled_buffer(slot: Slot, iteration: Symbol, trips: Dim | None) -> Scanned | None:
    """A slot into which each iteration writes its own step, until all are written, is a stacked output too."""
    write = step_write_of(slot.after.origin)
    if not write or not slot.final or write.buffer is not slot.before or trips is None:
        return None
    step = dim_of(iteration)
    is_filled = (slot.initial.shape or (None, None))[write.axis] == trips and write.position in (step, trips - 1 - step)
    return Scanned(slot.final, write.item, write.axis, reverse=write.position != step) if is_filled else None


def _grown(slot: Slot) -> Scanned | None:
    """So is a slot that starts without steps, and to which each iteration joins one at the end or at the front."""
    node, shape = slot.after.origin.node, slot.initial.shape
    if not node or node.op != "Concat" or len(node.inputs) != 2 or not slot.final or not shape or len(shape) != 3:
        return None
    axis, parts = node.attributes["axis"] % 3, [node.input(0).origin, node.input(1).origin]
    if slot.before not in parts or shape[axis] != 0:
        return None
    at_front = parts[1] is slot.before
    item = matrix_behind(parts[not at_front], axis)
    return Scanned(slot.final, item, axis, at_front) if item else None


def with_symbols(tensor: Tensor, sizes: Sequence[Dim | None]) -> tuple[Dim, ...]:
    return tuple(dim_of(Symbol(tensor.scope, tensor, axis)) if d is None else d for axis, d in enumerate(sizes))


def is_inside(dim: Dim, body: Scope) -> bool:
    return any(symbol.scope.depth >= body.depth for symbol in symbols_in([dim]))


def seen_from_outside(shape: Sequence[Dim] | None, body: Scope) -> list[Dim | None] | None:
    return None if shape is None else [None if is_inside(dim, body) else dim for dim in shape]


def _slot_kind(graph: onnx.GraphProto, node: Node, before: int, after: int, initial: Tensor) -> SlotKind:
    producers = {inner.output[0]: inner for inner in graph.node if inner.output and not inner.domain}

    def source(name: str) -> str:
        for _ in producers:
            if name not in producers or producers[name].op_type != "Identity":
                break
            name = producers[name].input[0]
        return name

    def is_one(name: str) -> bool:
        stored = [tensor for tensor in graph.initializer if tensor.name == name]
        if name in producers and producers[name].op_type == "Constant":
            stored = [attribute.t for attribute in producers[name].attribute if attribute.name == "value"]
        if stored:
            keeps_rank = len(stored[0].dims) <= (initial.rank or 0)
            return keeps_rank and onnx.numpy_helper.to_array(stored[0]).tolist() in (1, [1])
        local = name in producers or any(value.name == name for value in graph.input)
        outer = None if local else node.scope.find(name)
        return outer is not None and outer.integer == 1 and (outer.rank or 0) <= (initial.rank or 0)

    name, result = graph.input[before].name, source(graph.output[after].name)
    if result == name:
        return "invariant"
    update = producers.get(result)
    if update and update.op_type == "Add" and initial.dtype in INDEX_TYPES and initial.integer is not None:
        others = [operand for operand in map(source, update.input) if operand != name]
        if len(others) == len(update.input) - 1 == 1 and is_one(others[0]):
            return "counter"
    return "state"


def _widened(initial: Tensor, after: Tensor) -> Sizes:
    if initial.shape is None or after.shape is None or initial.rank != after.rank:
        return None
    pairs = zip(initial.shape, after.shape, strict=True)
    if any(isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs):
        return None
    widened = broadcast_shapes([initial.shape, after.shape])
    return [None if is_inside(dim, after.scope) else dim for dim in widened]


def _placement(node: Node, side: str, index: int, rank: int) -> tuple[int, bool]:
    axes, directions = (node.attributes.get(f"scan_{side}_{what}") for what in ("axes", "directions"))
    if any(listed and index >= len(listed) for listed in (axes, directions)):
        raise NotKnown("the Scan lists too few axes or directions")
    return axis_among(rank, axes[index]) if axes else 0, bool(directions and directions[index])


def _scan_inputs(node: Node, slices: list[Tensor]) -> list[Scanned]:
    scanned = []
    for index, part in enumerate(slices):
        whole = node.input(len(node.inputs) - len(slices) + index)
        axis, reverse = _placement(node, "input", index, whole.rank or 0)
        if whole.shape:
            part.dtype, part.shape = whole.dtype, whole.shape[:axis] + whole.shape[axis + 1 :]
        scanned.append(Scanned(whole, part, axis, reverse))
    return scanned


def _scan_length(scanned: list[Scanned]) -> Dim | None:
    return next((entry.whole.shape[entry.axis] for entry in scanned if entry.whole.shape), None)


def _stacked_shape(output: Scanned, trips: Dim | None, body: Scope) -> Sizes:
    sizes = seen_from_outside(output.slice.shape, body)
    if sizes is not None:
        sizes.insert(output.axis, trips if trips is not None and is_size(trips) else None)
    return sizes


def _trip_count(node: Node, body: Scope, iteration: Symbol) -> Dim | None:
    """N, if the loop runs N times when N is positive and not at all otherwise."""
    limit, first = node.optional(0), node.optional(1)
    entry, repeat = conditions(first) if first else (), conditions(body.outputs[0])
    # Runtimes disagree on whether the body's condition counts when the node is given none.
    if entry is None or repeat is None or (repeat and not first) or (limit and limit.integer is None):
        return None
    limits = [limit.integer] if limit and limit.integer is not None else []
    bounds = list(limits)
    for test in repeat:
        factor, rest = split_on(test, iteration)
        if factor != 1 or is_inside(rest, body):
            return None
        bounds.append(1 - rest)  # it goes on after iteration i while i + rest < 0
    gates = [-test for test in entry]  # it starts only if all of these are positive

    def allows(bound: Dim, trips: Dim) -> bool:
        return is_at_least(bound, trips) or (is_at_least(bound, ENDLESS) and not isinstance(trips, int))

    for trips in bounds:
        stops_at_zero = is_at_least(trips, 1) or trips in limits or trips in gates
        starts = all(is_at_least(gate, 1) or is_at_least(gate, trips) for gate in gates)
        if stops_at_zero and starts and all(allows(bound, trips) for bound in bounds):
            # An expression that may go negative would be a length of less than nothing.
            is_plain = is_size(trips) or [dim_of(s) for s in symbols_in([trips]) if s.tensor] == [trips]
            return trips if is_plain and not is_at_least(trips, ENDLESS) else None
    return None


def stack_list(node: Node) -> None:
    """Makes a ConcatFromSequence one more stacked output of the loop that filled its list, as TorchScript writes it."""
    items, result = node.input(0).origin, node.outputs[0]
    maker = (items.parts[0] if items.parts else items).node
    loop = maker.loop if maker and maker.scope is node.scope else None
    appended = loop and _appended(loop, items)
    if not loop or not appended:
        return
    step, axis = appended.slice, node.attributes["axis"]
    axis = axis_among((step.rank or 0) + bool(node.attributes.get("new_axis")), axis)
    if item := step if node.attributes.get("new_axis") else matrix_behind(step, axis):
        loop.stacked.append(entry := Scanned(result, item, axis, appended.reverse))
        if (sizes := _stacked_shape(entry, loop.trips, loop.body)) is not None:
            result.dtype, result.shape = item.dtype, with_symbols(result, sizes)


def _appended(loop: Loop, items: Tensor) -> Scanned | None:
    """What each iteration adds to a list. Before opset 13 the loop stacks that, and the list is split off after it."""
    if items.parts:
        return next((entry for entry in loop.stacked if (entry.whole, entry.axis) == items.parts), None)
    slot = next((slot for slot in loop.slots if slot.final is items), None)
    insert = slot and slot.after.origin.node
    if not slot or not insert or slot.initial.origin.op != "SequenceEmpty" or insert.op != "SequenceInsert":
        return None
    place = insert.optional(2)
    if insert.input(0).origin is not slot.before or (place and place.integer != 0):
        return None
    return Scanned(items, insert.input(1).origin, reverse=place is not None)
