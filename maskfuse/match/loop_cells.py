"""Evaluates the body of a Loop or Scan, and finds the cell or the stack of cells in it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, is_at_least, split_on
from maskfuse.graph.layout import StepSlice
from maskfuse.graph.loops import is_inside
from maskfuse.graph.view import Loop, Node, Slot, Tensor
from maskfuse.ir.recurrence import InitialState
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.match import cells, reads
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.branches import Branches, mask_branches
from maskfuse.match.cells import CellMatch
from maskfuse.match.inputs import InputStep
from maskfuse.match.reads import Read
from maskfuse.match.reasons import unproved_mask
from maskfuse.match.step import Step
from maskfuse.match.weights import not_constant


def is_step_of(loop: Loop, position: Dim) -> bool:
    factor, first = split_on(position, loop.iteration)
    # Positions below zero would wrap around.
    return abs(factor) == 1 and loop.trips is not None and is_at_least(first, 0 if factor == 1 else loop.trips - 1)


def initial_of(slot: Slot) -> InitialState | None:
    return None if slot.initial.uniform == 0 else InitialState(slot.initial.origin)


def step_slice_in(loop: Loop, tensor: Tensor) -> StepSlice | None:
    """As `layout.step_slice_of`, and also for the slices that a Scan hands to its body."""
    entry = next((entry for entry in loop.scanned if entry.slice is tensor), None)
    if entry is None or loop.trips is None:
        return layout.step_slice_of(tensor)
    if entry.axis > 1 or entry.whole.rank not in (2, 3):
        raise Refusal("sequence", f"{mention(entry.whole)} is not scanned along its first or second axis")
    return StepSlice(entry.whole.origin, entry.axis, loop.trips - 1 - loop.index if entry.reverse else loop.index)


class Body(Step):
    """The states are the loop's slots, and the inputs are what it reads from outside at the iteration's index."""

    def __init__(self, loop: Loop, trips: Dim, states: list[Slot]) -> None:
        super().__init__(states[0].before.dtype)
        self.loop, self.trips = loop, trips
        self.states = {slot.before: slot for slot in states}

    def is_step(self, position: Dim) -> bool:
        return is_step_of(self.loop, position)

    def name(self, value: Value) -> Atom:
        """From now on the value is a leaf. Seen so, one cell's output lets the next cell match like any other."""
        leaf = self.atoms.leaf(len(self.named), value.width)
        self.named.append((value, leaf.value))
        self.values.clear()
        return leaf

    def given(self, tensor: Tensor, consumer: Node | None) -> Branches | None:
        if tensor in self.states:
            if tensor.rank != 2 or not tensor.shape:
                raise Refusal("shape", "the loop's state is not a matrix of batch by units")
            return self.leaf(self.states[tensor], tensor.shape[1])
        if tensor.scope is not self.loop.body or (tensor.is_constant and not tensor.node):
            raise not_constant(tensor)
        if flag := self.flag(tensor):
            return flag
        step_slice = step_slice_in(self.loop, tensor)
        if step_slice is None or (
            step_slice.sequence.origin.scope is self.loop.body and not self.is_step(step_slice.position)
        ):
            return None
        read = reads.read_of(step_slice) if self.is_step(step_slice.position) else None
        if read is None:
            if step_slice.sequence.rank == 2 and self.is_step(step_slice.position):
                raise unproved_mask()
            raise Refusal(
                "sequence", f"{mention(step_slice.sequence)} is not read as a sequence of features, one step in turn"
            )
        return mask_branches(read, step_slice) if read.kind == "mask" else InputStep(tensor, read).value_in(self)

    def course(self, read: Read) -> tuple[Dim, bool]:
        """The index that the first iteration reads, and whether later ones go down from it."""
        factor, first = split_on(read.index, self.loop.iteration)
        if read.tensor.scope.depth >= self.loop.body.depth or is_inside(first, self.loop.body):
            raise Refusal("sequence", f"the sequence, {mention(read.tensor)}, is computed inside the loop")
        return first, factor < 0


@dataclass
class LoopCell:
    """A cell of the loop, with its slots."""

    match: CellMatch
    hidden: Slot
    cell: Slot | None
    # The cell's output as the cells above it see it.
    output: Value


def find_layers(body: Body, states: list[Slot]) -> tuple[list[LoopCell], Read, Read | None, bool]:
    """The cells, what the first one reads, the mask, and whether the mask is true at padding."""
    bottom, x, inverted = bottom_layer(body, states)
    mask = body.value(bottom.hidden.after).mask
    layers: list[LoopCell] = []
    layer: LoopCell | None = bottom
    while layer:
        require_held(body, layer, mask, inverted)
        layers.append(layer)
        taken = {slot for known in layers for slot in (known.hidden, known.cell)}
        others = [
            slot for slot in states if slot not in taken and not _only_carries(body, slot, layer.output, inverted)
        ]
        if not others:
            break
        below = body.name(layer.output)
        layer.output = below.value
        layer = layer_above(body, others, below, inverted)
    assert isinstance(x.tag, Read)
    return layers, x.tag, mask, inverted


def _only_carries(body: Body, slot: Slot, output: Value, inverted: bool) -> bool:
    try:
        return body.value(slot.after).oriented(inverted)[0].equals(output)
    except Refusal:
        return False


def bottom_layer(body: Body, states: list[Slot]) -> tuple[LoopCell, Atom, bool]:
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
                refusals.append((-new_h.depth, refusal))
    unread = Refusal("not-recurrent", "no state of the loop is updated from itself and a step of a sequence")
    raise min(refusals, key=lambda entry: entry[0], default=(0, unread))[1]


def layer_above(body: Body, slots: list[Slot], below: Atom, inverted: bool) -> LoopCell | None:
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


def _layer(body: Body, slot: Slot, new_h: Value, x: Atom) -> LoopCell | None:
    """None if the slot holds a cell's output but is not its hidden state."""
    match = cells.recognise(new_h, x)
    if match.h.tag is not slot:
        return None
    cell = match.c.tag if match.c else None
    if cell is not None and not isinstance(cell, Slot):
        raise Refusal("equation", "the LSTM's cell state is not carried from step to step")
    return LoopCell(match, slot, cell, new_h)


def require_held(body: Body, layer: LoopCell, mask: Read | None, inverted: bool) -> None:
    for slot, new in ((layer.hidden, layer.match.new_h), (layer.cell, layer.match.new_c)):
        if slot and new:
            update = body.value(slot.after)
            valid, masked = update.oriented(inverted)
            if not valid.equals(new):
                raise Refusal("equation", "the cell state has a term that LSTM does not compute")
            if update.mask != mask or (mask and not masked.equals(body.value(slot.before).true)):
                raise Refusal("masking", "a masked step changes a state, where Keras would hold it")
