"""Recurrences written as a Loop or Scan around one cell, or around a stack of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, at_least, split_on
from maskfuse.graph.layout import StepSlice
from maskfuse.graph.loops import is_inside
from maskfuse.graph.protos import CUDNN_OPS, FLOATS, NATIVE_OPS, STANDARD_DOMAINS, all_nodes
from maskfuse.graph.view import Loop, Node, Scanned, Scope, Slot, Tensor
from maskfuse.ir.recurrence import Emit, Output, Recurrence, State
from maskfuse.ir.refusal import Refusal
from maskfuse.match import cells, reads
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.cells import CellMatch
from maskfuse.match.inputs import InputStep, hand_over, mask_from, sequence_from
from maskfuse.match.reads import Read
from maskfuse.match.search import Search
from maskfuse.match.step import PRODUCTS, Branches, Step, mask_branches, require_kernel
from maskfuse.match.weights import not_constant


class _Body(Step):
    """The states are the loop's slots, and the inputs are what it reads from outside at the iteration's index."""

    def __init__(self, loop: Loop, trips: Dim, states: list[Slot]) -> None:
        super().__init__(states[0].before.dtype)
        self.loop, self.trips = loop, trips
        self.states = {slot.before: slot for slot in states}
        self.scanned = {entry.slice: entry for entry in loop.scanned}

    def is_step(self, position: Dim) -> bool:
        factor, first = split_on(position, self.loop.iteration)
        # Positions below zero would wrap around.
        return abs(factor) == 1 and at_least(first, 0 if factor == 1 else self.trips - 1)

    def given(self, tensor: Tensor, consumer: Node | None) -> Branches | None:
        if tensor in self.states:
            if tensor.rank != 2 or not tensor.shape:
                raise Refusal("shape", "the loop's state is not a matrix of batch by units")
            return self.leaf(self.states[tensor], tensor.shape[1])
        if tensor.scope is not self.loop.body or (tensor.compute and not tensor.node):
            raise not_constant(tensor)
        if flag := self.flag(tensor):
            return flag
        step_slice = (
            self._scanned_slice(self.scanned[tensor]) if tensor in self.scanned else layout.step_slice_of(tensor)
        )
        if step_slice is None or (
            step_slice.sequence.origin.scope is self.loop.body and not self.is_step(step_slice.position)
        ):
            return None
        read = reads.read_of(step_slice) if self.is_step(step_slice.position) else None
        if read is None:
            raise Refusal(
                "sequence", f"{step_slice.sequence.name!r} is not read as a sequence of features, one step in turn"
            )
        return mask_branches(read, step_slice) if read.kind == "mask" else InputStep(tensor, read).value_in(self)

    def _scanned_slice(self, entry: Scanned) -> StepSlice:
        if entry.axis > 1 or entry.whole.rank not in (2, 3):
            raise Refusal("sequence", f"{entry.whole.name!r} is not scanned along its first or second axis")
        index = self.loop.index
        return StepSlice(entry.whole.origin, entry.axis, self.trips - 1 - index if entry.reverse else index)

    def course(self, read: Read) -> tuple[Dim, bool]:
        """The index that the first iteration reads, and whether later ones go down from it."""
        factor, first = split_on(read.index, self.loop.iteration)
        if read.tensor.scope.depth >= self.loop.body.depth or is_inside(first, self.loop.body):
            raise Refusal("sequence", f"the sequence {read.tensor.name!r} is computed inside the loop")
        return first, factor < 0


@dataclass
class _Layer:
    """A cell of the loop, with its slots."""

    match: CellMatch
    hidden: Slot
    cell: Slot | None
    # The cell's output as the cells above it see it.
    output: Value


def searches(scope: Scope) -> Iterator[Search]:
    for node in scope.live_nodes():
        if node.proto.op_type in ("Loop", "Scan") and node.proto.domain in STANDARD_DOMAINS:
            yield Search(node.proto.op_type.lower(), node, functools.partial(_match, node))


def _match(node: Node) -> list[Recurrence]:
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
    body = _Body(loop, loop.trips, states)
    layers, read, mask, inverted = _find_layers(body, states)

    if read.tensor.dtype not in (0, body.dtype):
        raise Refusal("dtype", "the input is cast to another type at each step; cast it before the layer")
    batch = (layers[0].hidden.after.shape or ())[0]
    source = sequence_from(read, *body.course(read))
    recurrences = []
    for layer in layers:
        slots = [slot for slot in (layer.hidden, layer.cell) if slot]
        if any(slot.after.shape != (batch, layer.output.width) or slot.initial.dtype != body.dtype for slot in slots):
            raise Refusal("shape", "the loop's states do not all have one type, and one row per sequence")
        given_widths = [(slot.initial.shape or ())[1:] for slot in slots if _initial(slot)]
        if layer.output.width != 1 and (1,) in given_widths:
            raise Refusal("shape", "an initial state has one column, and not one for each unit")
        outputs = list(_Outputs(body, layer, mask, inverted))
        link, next_source = hand_over(node.scope, body.dtype, (loop.trips, batch, layer.output.width), source.reverse)
        recurrences.append(
            Recurrence(
                form=node.op.lower(),
                node=node,
                cell=layer.match.cell,
                dtype=body.dtype,
                input=source,
                steps=loop.trips,
                batch=batch,
                mask=mask_from(mask, *body.course(mask), inverted) if mask else None,
                initial_hidden=_initial(layer.hidden),
                initial_cell=_initial(layer.cell) if layer.cell else None,
                outputs=(*outputs, link) if layer is not layers[-1] else tuple(outputs),
                interior=frozenset(node.outputs),
            )
        )
        source = next_source
    return recurrences


def _wraps_native(node: Node) -> bool:
    inner = [inner for body in node.bodies.values() for inner in body.all_nodes()]
    natives = [n for n in inner if n.op in NATIVE_OPS and (n.input(0).shape or (None,))[0] != 1]
    return bool(natives) and not any(n.op in PRODUCTS for n in inner)


def _recurrent_loop(node: Node) -> Loop:
    if node.loop is None:
        raise Refusal("malformed", f"the {node.op} is not well formed, or older than opset 9")
    inside = {inner.op_type for inner in all_nodes(node.loop.body.graph)}
    if inside & {"Loop", "Scan", *CUDNN_OPS}:
        raise Refusal("not-recurrent", "the loop runs other loops, which are listed on their own")
    if "Conv" in inside:
        raise Refusal("operator", "the cell is convolutional, and ONNX has no native ConvLSTM")
    if not inside & {*PRODUCTS, *NATIVE_OPS}:
        raise Refusal("not-recurrent", "the loop has no MatMul or Gemm, so it is not a recurrent layer")
    return node.loop


def _find_layers(body: _Body, states: list[Slot]) -> tuple[list[_Layer], Read, Read | None, bool]:
    """The cells, what the first one reads, the mask, and whether the mask is true at padding."""
    bottom, x, inverted = _bottom_layer(body, states)
    mask = body.value(bottom.hidden.after).mask
    layers: list[_Layer] = []
    layer: _Layer | None = bottom
    while layer:
        for slot, new in ((layer.hidden, layer.match.new_h), (layer.cell, layer.match.new_c)):
            if slot and new:
                _require_held(body, slot, new, mask, inverted)
        layers.append(layer)
        taken = {slot for known in layers for slot in (known.hidden, known.cell)}
        others = [
            slot for slot in states if slot not in taken and not _only_carries(body, slot, layer.output, inverted)
        ]
        if not others:
            break
        # Seen as a fresh input, this cell's output lets the next cell match like any other.
        below = body.atoms.leaf(len(layers), layer.output.width)
        body.named.append((layer.output, below.value))
        body.values.clear()
        layer.output = below.value
        layer = _layer_above(body, others, below, inverted)
    assert isinstance(x.tag, Read)
    return layers, x.tag, mask, inverted


def _only_carries(body: _Body, slot: Slot, output: Value, inverted: bool) -> bool:
    try:
        return body.value(slot.after).oriented(inverted)[0].equals(output)
    except Refusal:
        return False


def _bottom_layer(body: _Body, states: list[Slot]) -> tuple[_Layer, Atom, bool]:
    refusals: list[tuple[float, Refusal]] = []
    for slot in states:
        try:
            update = body.value(slot.after)
        except Refusal as refusal:
            refusals.append((-math.inf, refusal))
            continue
        for inverted in (False, True):
            new_h = update.oriented(inverted)[0]
            inputs = [leaf for leaf in new_h.leaves() if isinstance(leaf.tag, Read)]
            try:
                if len(inputs) > 1:
                    raise Refusal("sequence", "the cell reads several sequences; concatenate them before the layer")
                if inputs and (layer := _layer(body, slot, new_h, inputs[0])):
                    return layer, inputs[0], inverted
            except Refusal as refusal:
                # The hidden state is the deepest expression, and so the one whose refusal says the most.
                refusals.append((-_depth(new_h), refusal))
    unread = Refusal("not-recurrent", "no state of the loop is updated from itself and a step of a sequence")
    raise min(refusals, key=lambda entry: entry[0], default=(0, unread))[1]


def _depth(value: Value) -> int:
    return 1 + max((_depth(atom.argument) for atom in value.atoms() if atom.argument), default=0)


def _layer_above(body: _Body, slots: list[Slot], below: Atom, inverted: bool) -> _Layer | None:
    """Raises only for a cell that is needed: slots that merely carry an output have no state among their leaves."""
    refusal = None
    for slot in slots:
        try:
            new_h = body.value(slot.after).oriented(inverted)[0]
            if (
                below in (leaves := new_h.leaves())
                and any(leaf.tag is slot for leaf in leaves)
                and (layer := _layer(body, slot, new_h, below))
            ):
                return layer
        except Refusal as error:
            refusal = refusal or (error if slot.before.users and slot.after.rank == 2 else None)
    if refusal:
        raise refusal
    return None


def _layer(body: _Body, slot: Slot, new_h: Value, x: Atom) -> _Layer | None:
    """None if the slot holds a cell's output but is not its hidden state."""
    match = cells.recognise(new_h, x)
    if match.h.tag is not slot:
        return None
    cell = match.c.tag if match.c else None
    if cell is not None and not isinstance(cell, Slot):
        raise Refusal("equation", "the LSTM's cell state is not carried from step to step")
    return _Layer(match, slot, cell, new_h)


def _require_held(body: _Body, slot: Slot, new: Value, mask: Read | None, inverted: bool) -> None:
    update = body.value(slot.after)
    valid, masked = update.oriented(inverted)
    if not valid.equals(new):
        raise Refusal("equation", "the cell state has a term that LSTM does not compute")
    if update.mask != mask or (mask and not masked.equals(body.value(slot.before).true)):
        raise Refusal("masking", "a masked step changes a state, where Keras would hold it")


def _initial(slot: Slot) -> State | None:
    return None if slot.initial.uniform == 0 else State(slot.initial.origin)


class _Outputs:
    """Finds the results of the loop that are one layer's states or outputs. Others only matter if they are used."""

    def __init__(self, body: _Body, layer: _Layer, mask: Read | None, inverted: bool) -> None:
        self.body, self.layer, self.mask, self.inverted = body, layer, mask, inverted

    def __iter__(self) -> Iterator[Output]:
        if self.layer.cell and self.layer.cell.final:
            yield Output(self.layer.cell.final, "cell")
        for slot in self.body.states.values():
            emit, start = self._emit(slot.after), self._start(slot)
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
        initial = _initial(slot)
        return "state" if initial == _initial(self.layer.hidden) else None if initial else "previous"
