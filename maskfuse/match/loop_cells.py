"""Evaluates the body of a Loop or Scan, and finds the cell or the stack of cells in it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, is_at_least, is_inside, split_on
from maskfuse.graph.layout import StepSlice
from maskfuse.graph.protos import FLOATS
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
    """Whether an index goes up or down by one with each iteration, and never falls below zero, where it would wrap."""
    stride, first = split_on(position, loop.iteration)
    if abs(stride) != 1 or loop.trips is None:
        return False
    least_first = 0 if stride == 1 else loop.trips - 1
    return is_at_least(first, least_first)


def float_states(loop: Loop) -> list[Slot]:
    """The slots that may be the states of a cell."""
    return [slot for slot in loop.slots if slot.kind == "state" and slot.before.dtype in FLOATS]


def initial_of(slot: Slot) -> InitialState | None:
    """The value that a slot starts from, or None if that is zeros."""
    if slot.initial.uniform == 0:
        return None
    return InitialState(slot.initial.origin)


def step_slice_in(loop: Loop, tensor: Tensor) -> StepSlice | None:
    """The step of a sequence that a tensor of the body is, whether the body cuts it out or a Scan hands it in."""
    scanned = next((entry for entry in loop.scanned if entry.slice is tensor), None)
    if scanned is None or loop.trips is None:
        return layout.step_slice_of(tensor)
    if scanned.axis > 1 or scanned.whole.rank not in (2, 3):
        raise Refusal("sequence", f"{mention(scanned.whole)} is not scanned along its first or second axis")
    position = loop.trips - 1 - loop.index if scanned.reverse else loop.index
    return StepSlice(scanned.whole.origin, scanned.axis, position)


class Body(Step):
    """The step of a loop. Its states are slots, and its inputs are read from outside at the iteration's index."""

    def __init__(self, loop: Loop, trips: Dim, states: list[Slot]) -> None:
        super().__init__(states[0].before.dtype)
        self.loop = loop
        self.trips = trips
        self.states = {slot.before: slot for slot in states}

    def is_step(self, position: Dim) -> bool:
        return is_step_of(self.loop, position)

    def name(self, value: Value) -> Atom:
        """Makes a value a leaf from now on. With one cell's output as a leaf, the next cell matches like any other."""
        leaf = self.atoms.leaf(len(self.named), value.width)
        self.named.append((value, leaf.value))
        self.values.clear()
        return leaf

    def given(self, tensor: Tensor, consumer: Node | None) -> Branches | None:
        """The value of a state, or of this step of the mask or the input. None for what the body computes."""
        if tensor in self.states:
            if tensor.rank != 2:
                raise Refusal("shape", "the loop's state is not a matrix of batch by units")
            return self.leaf(self.states[tensor], tensor.dim(1))
        is_initializer = tensor.is_constant and not tensor.node
        if tensor.scope is not self.loop.body or is_initializer:
            raise not_constant(tensor)
        return self.flag(tensor) or self._step_of_sequence(tensor)

    def _step_of_sequence(self, tensor: Tensor) -> Branches | None:
        """The value of a tensor that is cut out of a sequence. None if the tensor is no such cut."""
        step_slice = step_slice_in(self.loop, tensor)
        if step_slice is None:
            return None
        sequence = step_slice.sequence
        if self.is_step(step_slice.position):
            read = reads.read_of(step_slice)
            if read and read.kind == "mask":
                return mask_branches(read, step_slice)
            if read:
                return InputStep(tensor, read).value_in(self)
            if sequence.rank == 2:
                raise unproved_mask()
        elif sequence.origin.scope is self.loop.body:
            # The body cuts up a value of its own, as it does to tell the gates apart.
            return None
        raise Refusal("sequence", f"{mention(sequence)} is not read as a sequence of features, one step in turn")

    def course(self, read: Read) -> tuple[Dim, bool]:
        """The index that the first iteration reads, and whether later ones go down from it."""
        stride, first = split_on(read.index, self.loop.iteration)
        if read.tensor.scope.depth >= self.loop.body.depth or is_inside(first, self.loop.body):
            raise Refusal("sequence", f"the sequence, {mention(read.tensor)}, is computed inside the loop")
        return first, stride < 0


@dataclass
class LoopCell:
    """A cell of the loop, with the slots of its hidden state and, for an LSTM, of its cell state."""

    match: CellMatch
    hidden: Slot
    cell: Slot | None
    # The cell's output as the cells above it see it.
    output: Value

    @property
    def slots(self) -> list[Slot]:
        return [self.hidden, self.cell] if self.cell else [self.hidden]


class CellStack(NamedTuple):
    """The cells of one loop, from the bottom up."""

    layers: list[LoopCell]
    # What the bottom cell reads.
    input: Read
    mask: Read | None
    # Whether the mask is true at padding.
    inverted: bool


@dataclass(frozen=True)
class EvaluatedOutput:
    """A layer's output as a value of the algebra, to compare the body's tensors with. It is an `emits.MaskedStep`."""

    body: Body
    output: Value
    # The tensor that updates the hidden state. Every tensor that holds the output has its shape.
    hidden: Tensor
    dtype: int
    mask: Read | None
    inverted: bool

    @property
    def has_mask(self) -> bool:
        return self.mask is not None

    def is_output(self, tensor: Tensor) -> bool:
        """Whether a tensor of the body equals the layer's output at a valid step, under the same mask."""
        try:
            found = self.body.value(tensor)
        except Refusal:
            return False
        if found.mask != self.mask or tensor.shape != self.hidden.shape or tensor.dtype != self.dtype:
            return False
        return found.at_valid_step(self.inverted).equals(self.output)

    def is_zeroed(self, tensor: Tensor) -> bool:
        return not self.at_masked_step(tensor).terms

    def repeats(self, tensor: Tensor, slot: Slot) -> bool:
        update = self.at_masked_step(slot.after)
        return update.equals(self.at_masked_step(tensor)) and update.equals(self.body.value(slot.before).true)

    def at_masked_step(self, tensor: Tensor) -> Value:
        return self.body.value(tensor).at_masked_step(self.inverted)


def find_layers(body: Body, states: list[Slot]) -> CellStack:
    """Finds the cell that reads the input sequence, and then each cell that reads the one below."""
    bottom, x, inverted = bottom_layer(body, states)
    mask = body.value(bottom.hidden.after).mask
    layers: list[LoopCell] = []
    layer: LoopCell | None = bottom
    while layer:
        require_held(body, layer, mask, inverted)
        layers.append(layer)
        taken = {slot for known in layers for slot in known.slots}
        free = [slot for slot in states if slot not in taken]
        others = [slot for slot in free if not _only_carries(body, slot, layer.output, inverted)]
        if not others:
            break
        below = body.name(layer.output)
        layer.output = below.value
        layer = layer_above(body, others, below, inverted)
    assert isinstance(x.tag, Read)
    return CellStack(layers, x.tag, mask, inverted)


def _only_carries(body: Body, slot: Slot, output: Value, inverted: bool) -> bool:
    """Whether a valid step merely stores a cell's output in the slot."""
    try:
        return body.value(slot.after).at_valid_step(inverted).equals(output)
    except Refusal:
        return False


def bottom_layer(body: Body, states: list[Slot]) -> tuple[LoopCell, Atom, bool]:
    """The cell that reads the input sequence, the leaf for that input, and whether the mask is true at padding."""
    # Each refusal with the depth of the update that was refused. One that cannot be evaluated counts as the deepest.
    refusals: list[tuple[float, Refusal]] = []
    for slot in states:
        try:
            update = body.value(slot.after)
        except Refusal as refusal:
            refusals.append((math.inf, refusal))
            continue
        for inverted in (False, True):
            new_h = update.at_valid_step(inverted)
            try:
                x = _input_of(new_h)
                layer = _layer(slot, new_h, x) if x else None
            except Refusal as refusal:
                refusals.append((new_h.depth, refusal))
                continue
            if x and layer:
                return layer, x, inverted
    if not refusals:
        raise Refusal("not-recurrent", "no state of the loop is updated from itself and a step of a sequence")
    # The hidden state is the deepest expression, and so the one whose refusal says the most.
    _, most_telling = max(refusals, key=lambda entry: entry[0])
    raise most_telling


def _input_of(update: Value) -> Atom | None:
    """The step of a sequence that a state's update is computed from, if there is one."""
    inputs = [leaf for leaf in update.leaves() if isinstance(leaf.tag, Read)]
    if len(inputs) > 1:
        raise Refusal("sequence", "the cell reads several sequences; concatenate them before the layer")
    return inputs[0] if inputs else None


def layer_above(body: Body, slots: list[Slot], below: Atom, inverted: bool) -> LoopCell | None:
    """The cell whose input is `below` and whose hidden state is one of the slots, if there is one.

    If there is none, and a slot that the body reads has an update that is refused, that refusal is raised.
    """
    refusals = []
    for slot in slots:
        try:
            new_h = body.value(slot.after).at_valid_step(inverted)
            leaves = new_h.leaves()
            # A slot that merely carries an output is not computed from itself.
            if below not in leaves or not any(leaf.tag is slot for leaf in leaves):
                continue
            layer = _layer(slot, new_h, below)
            if layer:
                return layer
        except Refusal as refusal:
            if slot.before.users and slot.after.rank == 2:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return None


def _layer(slot: Slot, new_h: Value, x: Atom) -> LoopCell | None:
    """The cell that computes `new_h` from `x`. None if the slot holds that cell's output and is not its state."""
    match = cells.recognise(new_h, x)
    if match.h.tag is not slot:
        return None
    cell_state = match.c.tag if match.c else None
    if cell_state is not None and not isinstance(cell_state, Slot):
        raise Refusal("equation", "the LSTM's cell state is not carried from step to step")
    return LoopCell(match, slot, cell_state, new_h)


def require_held(body: Body, layer: LoopCell, mask: Read | None, inverted: bool) -> None:
    """Raises unless a valid step updates each state by the cell's equations, and a masked step leaves it unchanged."""
    for slot, expected in ((layer.hidden, layer.match.new_h), (layer.cell, layer.match.new_c)):
        if slot is None or expected is None:
            continue
        update = body.value(slot.after)
        if not update.at_valid_step(inverted).equals(expected):
            raise Refusal("equation", "the cell state has a term that LSTM does not compute")
        is_held = mask is None or update.at_masked_step(inverted).equals(body.value(slot.before).true)
        if update.mask != mask or not is_held:
            raise Refusal("masking", "a masked step changes a state, where Keras would hold it")
