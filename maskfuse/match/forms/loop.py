"""Recurrences written as a Loop or Scan around one cell, or around a stack of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from maskfuse.graph.native import Native
from maskfuse.graph.operators import CUDNN_OPS, NATIVE_OPS, PRODUCTS, Trait, has_trait
from maskfuse.graph.protos import FLOATS, STANDARD_DOMAINS, all_nodes
from maskfuse.graph.view import Loop, Node, NotKnown, Scope, Slot, Tensor
from maskfuse.ir.recurrence import Emit, Output, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import Value
from maskfuse.match.custom import custom_recurrence
from maskfuse.match.forms import tensorflow
from maskfuse.match.inputs import hand_over, mask_from, sequence_from
from maskfuse.match.loop_cells import Body, LoopCell, find_layers, initial_of
from maskfuse.match.reads import Read
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Search


def searches(scope: Scope) -> Iterator[Search]:
    for node in scope.live_nodes():
        if node.proto.op_type in ("Loop", "Scan") and node.proto.domain in STANDARD_DOMAINS and not node.is_ours:
            yield Search(node.proto.op_type.lower(), node, functools.partial(recurrences_of, node))


def recurrences_of(node: Node) -> list[Recurrence]:
    """The loop's cells from the bottom up, or nothing for a loop that only hands batches to native operators."""
    if _wraps_native(node):
        return []
    loop = _recurrent_loop(node)
    states = [slot for slot in loop.slots if slot.kind == "state" and slot.before.dtype in FLOATS]
    if not states:
        raise Refusal("not-recurrent", "the loop carries no state from step to step, so it is not a recurrent layer")
    require_kernel(states[0].before.dtype)
    if loop.trips is None:
        raise Refusal("trip-count", "the loop does not provably run once per time step")
    try:
        return _plain_cells(node, Body(loop, loop.trips, states), states)
    except (Refusal, NotKnown) as error:
        refusal = error if isinstance(error, Refusal) else Refusal("shape", str(error))
        if refusal.code in ("limit", "dtype") or any(inner.defect for inner in loop.body.all_nodes()):
            raise refusal from None
        return [custom_recurrence(node, Body(loop, loop.trips, states), refusal)]


def _plain_cells(node: Node, body: Body, states: list[Slot]) -> list[Recurrence]:
    inside = {inner.op for inner in body.loop.body.all_nodes()}
    if inside & {"MatMulInteger", "DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"}:
        raise Refusal("operator", "the step is quantised; convert the model before that is done, and pass --int8")
    if "Conv" in inside:
        raise Refusal("operator", "the cell is convolutional, and ONNX has no native ConvLSTM")
    layers, read, mask, inverted = find_layers(body, states)

    body.require_all_features(layers[0].match.cell)
    if read.tensor.dtype not in (0, body.dtype):
        raise Refusal("dtype", "the input is cast to another type at each step; cast it before the layer")
    batch = (layers[0].hidden.after.shape or ())[0]
    source = sequence_from(read, *body.course(read))
    recurrences = []
    for layer in layers:
        slots = [slot for slot in (layer.hidden, layer.cell) if slot]
        if any(slot.after.shape != (batch, layer.output.width) or slot.initial.dtype != body.dtype for slot in slots):
            raise Refusal("shape", "the loop's states do not all have one type, and one row per sequence")
        given_widths = [(slot.initial.shape or ())[1:] for slot in slots if initial_of(slot)]
        if layer.output.width != 1 and (1,) in given_widths:
            raise Refusal("shape", "an initial state has one column, and not one for each unit")
        outputs = list(_Outputs(body, layer, mask, inverted))
        link, next_source = hand_over(node.scope, body.dtype, (body.trips, batch, layer.output.width), source.reverse)
        recurrences.append(
            Recurrence(
                form=node.op.lower(),
                node=node,
                cell=layer.match.cell,
                dtype=body.dtype,
                input=source,
                steps=body.trips,
                batch=batch,
                mask=mask_from(mask, *body.course(mask), inverted) if mask else None,
                initial=tuple(map(initial_of, slots)),
                outputs=(*outputs, link) if layer is not layers[-1] else tuple(outputs),
                interior=frozenset(node.outputs),
            )
        )
        source = next_source
    return recurrences


def _wraps_native(node: Node) -> bool:
    inner = [inner for body in node.bodies.values() for inner in body.all_nodes()]
    natives = [n for n in inner if n.op in NATIVE_OPS and not _may_be_one_step(n, node)]
    return bool(natives) and not any(n.op in PRODUCTS for n in inner)


def _may_be_one_step(native: Node, loop: Node) -> bool:
    steps = (native.input(0).shape or (None,))[0]
    if isinstance(steps, int) or not loop.loop:
        return steps == 1
    carried = {slot.before for slot in loop.loop.slots if slot.kind == "state" and slot.before.dtype in FLOATS}
    for node in loop.loop.body.nodes:
        if node.op != "Shape" and not carried.isdisjoint(node.reads):
            carried.update(node.outputs)
    return Native(native).initial[0] in carried


def _recurrent_loop(node: Node) -> Loop:
    if node.loop is None:
        if node.op == "Scan" and node.scope.opset < 9:
            raise Refusal(
                "opset",
                "maskfuse does not read the batched Scan of opset 8; export at opset 11 or later",
            )
        raise Refusal("malformed", f"the body of the {node.proto.op_type} does not fit its inputs and outputs")
    inside = {inner.op_type for inner in all_nodes(node.loop.body.graph)}
    if inside & {"Loop", "Scan", *CUDNN_OPS}:
        raise Refusal("not-recurrent", "the loop runs other loops, which are listed on their own")
    if raw := sorted(filter(tensorflow.is_recurrent_op, inside)):
        raise tensorflow.refusal_for(raw[0])
    if not any(map(_may_use_weights, node.loop.body.all_nodes())):
        raise Refusal("not-recurrent", "the loop multiplies by no weights, so it is not a recurrent layer")
    return node.loop


def _may_use_weights(node: Node) -> bool:
    # An invalid node counts by its plain name, so that the loop is kept for that defect.
    names = (node.op, node.proto.op_type)
    return any(has_trait(name, Trait.WEIGHS | Trait.PRODUCT) for name in names)


class _Outputs:
    """Finds the results of the loop that are one layer's states or outputs. Others only matter if they are used."""

    def __init__(self, body: Body, layer: LoopCell, mask: Read | None, inverted: bool) -> None:
        self.body, self.layer, self.mask, self.inverted = body, layer, mask, inverted

    def __iter__(self) -> Iterator[Output]:
        if self.layer.cell and self.layer.cell.final:
            yield Output(self.layer.cell.final, "state", state=1)
        for slot in self.body.states.values():
            emit = self._emit(slot.after)
            start = self._start(slot)
            # The start matters even without a mask: after no steps at all, it is what the slot still holds.
            if slot.final and emit and start and (not self.mask or emit == start):
                yield Output(slot.final, "step", start)
            elif slot.final and emit == "zero" and slot.initial.uniform == 0:
                yield Output(slot.final, "step", "zero")
        for entry in self.body.loop.stacked:
            if (emit := self._emit(entry.slice)) and entry.axis in (0, 1):
                yield Output(entry.whole, "sequence", emit, batch_major=entry.axis == 1, reverse=entry.reverse)

    def _at_masked_step(self, tensor: Tensor) -> Value | None:
        """What a tensor is at a masked step, if at a valid one it is the layer's output."""
        try:
            found = self.body.value(tensor)
        except Refusal:
            return None
        valid, masked = found.oriented(self.inverted)
        fits = found.mask == self.mask and (tensor.shape, tensor.dtype) == (
            self.layer.hidden.after.shape,
            self.body.dtype,
        )
        return masked if fits and valid.equals(self.layer.output) else None

    def _emit(self, tensor: Tensor) -> Emit | None:
        masked = self._at_masked_step(tensor)
        if masked is None:
            return None
        if not self.mask or not masked.terms:
            return "zero" if self.mask else "state"
        for slot in self.body.states.values():
            held = self._at_masked_step(slot.after)
            if held and held.equals(masked) and held.equals(self.body.value(slot.before).true):
                return self._start(slot)
        return None

    def _start(self, slot: Slot) -> Emit | None:
        """How a slot that holds the last valid output behaves, going by its initial value."""
        initial = initial_of(slot)
        if initial == initial_of(self.layer.hidden):
            return "state"
        return None if initial else "previous"
