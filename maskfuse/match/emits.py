"""Says what a tensor emits at a masked step, given that it is a layer's output at a valid one.

    zero        zeros
    previous    the output of the last valid step, and zeros before the first
    state       the output of the last valid step, and the initial state before the first

Each source form has its own way to see what a tensor is at a masked step. The rules that follow from that are here.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Protocol

from maskfuse.graph.view import Loop, Slot, Tensor
from maskfuse.ir.recurrence import Emit, InitialState, Output
from maskfuse.match.loop_cells import initial_of

# Every kind, from the cheapest to write to the dearest.
EMITS: tuple[Emit, ...] = ("state", "previous", "zero")


def possible_emits(has_mask: bool, is_zero: bool, repeated: Collection[Emit] = ()) -> set[Emit]:
    """The kinds of output that a tensor is right for.

    `is_zero` says that the tensor is zero at a masked step. If it repeats an earlier value there, `repeated` are the
    kinds which that value is right for.
    """
    if not has_mask:
        return set(EMITS)
    # A value that is zero at its own masked step is an output at its valid step, so repeating it gives no zeros.
    emits: set[Emit] = {emit for emit in repeated if emit != "zero"}
    if is_zero:
        emits.add("zero")
    return emits


def emits_of_start(start: object | None, initial_state: object | None) -> set[Emit]:
    """The kinds of output that a value from before the first step is right for. None stands for zeros."""
    emits: set[Emit] = set()
    if start == initial_state:
        emits.add("state")
    if start is None:
        emits.add("previous")
    return emits


def cheapest(emits: Collection[Emit]) -> Emit | None:
    """The kind that takes the least work to write, or None if there is none to choose from."""
    return next((emit for emit in EMITS if emit in emits), None)


class MaskedStep(Protocol):
    """What a matcher has found out about the step of one layer in a loop."""

    @property
    def has_mask(self) -> bool: ...

    def is_output(self, tensor: Tensor) -> bool:
        """Whether the tensor is the layer's output at a valid step."""

    def is_zeroed(self, tensor: Tensor) -> bool:
        """Whether a tensor that is the output at a valid step is zero at a masked one."""

    def repeats(self, tensor: Tensor, slot: Slot) -> bool:
        """Whether, at a masked step, both the tensor and the slot's update are what the slot held before."""


class LoopOutputs:
    """Finds the results of a loop that are one layer's last output, or the sequence of its outputs."""

    def __init__(self, step: MaskedStep, loop: Loop, slots: Iterable[Slot], initial_state: InitialState | None) -> None:
        """`slots` are those that may carry the output. `initial_state` is where the layer's hidden state starts."""
        self._step = step
        self._loop = loop
        self._slots = [slot for slot in slots if step.is_output(slot.after)]
        self._initial_state = initial_state

    def __iter__(self) -> Iterator[Output]:
        """Yields each result of the loop that is the layer's output: of the last step first, and then the sequences."""
        for slot in self._slots:
            emit = self._emit_of_slot(slot)
            if slot.final and emit:
                yield Output(slot.final, "step", emit)
        for entry in self._loop.stacked:
            if entry.axis not in (0, 1) or not self._step.is_output(entry.slice):
                continue
            emit = self._emit(entry.slice)
            if emit:
                yield Output(entry.whole, "sequence", emit, batch_major=entry.axis == 1, reverse=entry.reverse)

    def _emit_of_slot(self, slot: Slot) -> Emit | None:
        """The kind of output that a slot's final value is.

        The slot's start matters even without a mask, because the slot still holds it after no steps at all.
        """
        start = cheapest(self._emits_of_start(slot))
        if not self._step.has_mask:
            return start
        emit = self._emit(slot.after)
        starts_alike = slot.initial.uniform == 0 if emit == "zero" else emit == start
        return emit if starts_alike else None

    def _emit(self, tensor: Tensor) -> Emit | None:
        """The kind of output that a tensor of the body is, given that it is the output at a valid step."""
        has_mask = self._step.has_mask
        is_zero = self._step.is_zeroed(tensor)
        if has_mask and not is_zero:
            for slot in self._slots:
                if self._step.repeats(tensor, slot):
                    return cheapest(possible_emits(has_mask, is_zero, self._emits_of_start(slot)))
        return cheapest(possible_emits(has_mask, is_zero))

    def _emits_of_start(self, slot: Slot) -> set[Emit]:
        return emits_of_start(initial_of(slot), self._initial_state)
