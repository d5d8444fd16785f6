"""Links the steps of an unrolled layer into chains.

Each slice of an input sequence is evaluated as a step of its own. Once a cell is recognised in one of them, its
equations predict what the neighbouring steps must compute, and the chain grows for as long as they do. The first
step needs no special pattern: its prediction is made from a zero state, and folds as the exporter's did.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from maskfuse.graph import layout
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Cell, Emit
from maskfuse.ir.refusal import Refusal
from maskfuse.match import cells
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.branches import Branches
from maskfuse.match.flat_step import FlatStep, Landmarks
from maskfuse.match.reads import Read

EMITS: tuple[Emit, ...] = ("state", "previous", "zero")


@dataclass
class Link:
    """One step that does what the cell predicts. States are tensors, and None is zero."""

    index: int
    step: FlatStep
    h: Tensor | None
    c: Tensor | None
    new_h: Value
    new_c: Value | None
    mask: Read | None = None
    inverted: bool = False
    # Tensors that hold the step's output, with what each would be right for at a masked step.
    outputs: dict[Tensor, set[Emit]] = field(default_factory=dict)
    cell_states: list[Tensor] = field(default_factory=list)


class Steps:
    """The steps over one input sequence, by their index in it."""

    def __init__(self, source: Read, landmarks: Landmarks) -> None:
        self.source, self.landmarks = source, landmarks
        self.steps: dict[int, FlatStep] = {}
        self.inputs: dict[int, Atom] = {}
        self.claimed: set[Tensor] = set()
        self.refusal: Refusal | None = None

    def add(self, index: int, step: FlatStep, seeds: dict[Tensor, Branches]) -> None:
        self.inputs[index] = step.atoms.known[0]
        step.explore(seeds)
        self.steps[index] = step

    def chains(self) -> Iterator[tuple[Cell, list[Link]]]:
        for index, step in sorted(self.steps.items()):
            for tensor, found in reversed(step.computed.items()):
                if tensor not in self.claimed and (seed := self._discover(index, tensor, found)):
                    cell, before, h, stride = seed
                    if links := self._chain(cell, before, h, stride):
                        self.claimed.update(t for link in links for t in (*link.outputs, *inner_tensors(link)))
                        self.claimed.update(t for link in links[1:] for t in _dependents(link))
                        if len(links) > 1:
                            yield cell, links

    def lone_steps(self) -> Iterator[tuple[Cell, list[Link]]]:
        """The cells over a sequence of one step, whose states come from elsewhere."""
        ((index, step),) = self.steps.items()
        for tensor, found in reversed(step.computed.items()):
            for value in (found.true, found.false)[: 1 + bool(found.mask)]:
                with contextlib.suppress(Refusal):
                    cell = None if tensor in self.claimed else cells.recognise(value, self.inputs[index]).cell
                    if cell and (link := self._explain(cell, index, tensor)):
                        _classify(link, None)
                        is_new = link.outputs and self.claimed.isdisjoint(link.outputs)
                        self.claimed.update([*link.outputs, *inner_tensors(link)])
                        if is_new and (cell.kind != "RNN" or _streams(link)):
                            yield cell, [link]

    def _discover(self, index: int, tensor: Tensor, found: Branches) -> tuple[Cell, int, Tensor, int] | None:
        """A cell whose hidden state comes from a neighbouring step: that step, the state, and the direction."""
        for value, stride in itertools.product({id(v): v for v in (found.true, found.false)}.values(), (1, -1)):
            before = self.steps.get(index - stride)
            states = [leaf.tag for leaf in value.leaves() if isinstance(leaf.tag, Tensor)]
            if before and states and all(state in before.computed for state in states):
                try:
                    match = cells.recognise(value, self.inputs[index])
                except Refusal as refusal:
                    after = self.steps.get(index + stride)
                    if after and tensor in after.states and not self.refusal:
                        self.refusal = refusal
                    continue
                if isinstance(match.h.tag, Tensor):
                    return match.cell, index - stride, match.h.tag, stride
        return None

    def _chain(self, cell: Cell, index: int, hidden: Tensor, stride: int) -> list[Link]:
        """Walks back to the first step, and from there forward."""
        first: Link | None = None
        while hidden not in self.claimed and (link := self._explain(cell, index, hidden)):
            if first and not _continues(link, first, (1, -1)):
                break
            first = link
            if link.h is None:
                break
            index, hidden = index - stride, link.h
        if first is None:
            return []
        _classify(first, None)
        links = [first]
        while link := self._next(cell, links, stride):
            links.append(link)
        return links

    def _predict(self, cell: Cell, index: int, h: Tensor | None, c: Tensor | None) -> Link | None:
        step = self.steps[index]
        old_h, old_c = (step.states[t].value if t else Value(cell.hidden_size, {}) for t in (h, c))
        if old_h.width != cell.hidden_size or old_c.width != cell.hidden_size:
            return None
        return Link(index, step, h, c, *cells.advance(cell, self.inputs[index].value, old_h, old_c))

    def _explain(self, cell: Cell, index: int, hidden: Tensor) -> Link | None:
        """The step that makes a tensor its new hidden state."""
        step = self.steps.get(index)
        if step is None or (found := step.computed.get(hidden)) is None:
            return None
        for inverted in (False, True)[: 1 + bool(found.mask)]:
            valid = found.oriented(inverted)[0]
            states = [leaf.tag for leaf in valid.leaves() if isinstance(leaf.tag, Tensor)]
            choices = [*states, None]
            for h, c in itertools.product(choices, choices if cell.kind == "LSTM" else [None]):
                link = self._predict(cell, index, h, c) if {h, c} >= set(states) else None
                if link and link.new_h.equals(valid):
                    return replace(link, mask=found.mask, inverted=inverted)
        return None

    def _next(self, cell: Cell, links: list[Link], stride: int) -> Link | None:
        last = links[-1]
        if (step := self.steps.get(last.index + stride)) is None:
            return None
        hidden = [tensor for tensor, emits in last.outputs.items() if "state" in emits and tensor in step.states]
        held = [tensor for tensor in last.cell_states if tensor in step.states]
        mask_strides = (
            (1, -1)
            if len(links) == 1 or not last.mask or not links[-2].mask
            else (last.mask.index - links[-2].mask.index,)
        )
        for h, c in itertools.product(hidden, held if cell.kind == "LSTM" else [None]):
            if (predicted := self._predict(cell, last.index + stride, h, c)) is None:
                continue
            for mask in dict.fromkeys(found.mask for found in step.computed.values()):
                link = replace(predicted, mask=mask, inverted=last.inverted, outputs={}, cell_states=[])
                if _continues(last, link, mask_strides):
                    _classify(link, last)
                    if link.outputs:
                        return link
        return None


def _streams(link: Link) -> bool:
    """One step of a simple RNN is a dense layer with two inputs, unless the model takes its state and returns it."""
    returned = {matrix for tensor in link.outputs for matrix in layout.returned_matrices(tensor.scope)}
    return link.h is not None and layout.is_fed(link.h) and not returned.isdisjoint(link.outputs)


def _continues(before: Link, after: Link, strides: tuple[object, ...]) -> bool:
    """Whether two steps read neighbouring positions of one mask, or none."""
    if before.mask is None or after.mask is None:
        return before.mask is after.mask
    same = replace(after.mask, index=before.mask.index) == before.mask and before.inverted == after.inverted
    return same and after.mask.index - before.mask.index in strides


def _held_tensor(value: Value) -> Tensor | None:
    atoms = value.atoms()
    return (
        atoms[0].tag if len(atoms) == 1 and isinstance(atoms[0].tag, Tensor) and value.equals(atoms[0].value) else None
    )


def _classify(link: Link, before: Link | None) -> None:
    """Finds the step's tensors that hold its output or its cell state."""
    for tensor, found in link.step.computed.items():
        valid, masked = found.oriented(link.inverted)
        if found.mask != link.mask or (tensor.shape or ())[1:] != (valid.width,) or tensor.dtype != link.step.dtype:
            continue
        if valid.equals(link.new_h):
            if emits := _emits(link, before, masked):
                link.outputs[tensor] = emits
        elif link.new_c and valid.equals(link.new_c):
            is_held = _held_tensor(masked) is link.c if link.c else not masked.terms
            if is_held or not link.mask:
                link.cell_states.append(tensor)


def _emits(link: Link, before: Link | None, masked: Value) -> set[Emit]:
    """The kinds of output that a tensor is right for, given what it is at a masked step."""
    if not link.mask:
        return set(EMITS)
    if not masked.terms:
        if before:
            return {"zero"}
        # At the first step the previous output is zero, and so is a state that was not given.
        return {"zero", "previous"} if link.h else set(EMITS)
    if (held := _held_tensor(masked)) is None:
        return set()
    if before:
        return before.outputs.get(held, set()) - {"zero"}
    return {"state"} if held is link.h else set()


def _dependents(link: Link) -> Iterator[Tensor]:
    """What else the step computes from the chain's own state, which no other chain can be made of."""
    state = link.step.states[link.h] if link.h else None
    return (t for t, found in link.step.computed.items() if state in found.oriented(link.inverted)[0].leaves())


def inner_tensors(link: Link) -> set[Tensor]:
    """What the step computes on the way to its outputs, beyond reshaping its input."""
    inner: set[Tensor] = set()
    pending = [*link.outputs, *link.cell_states]
    while pending:
        tensor = pending.pop().origin
        if tensor not in inner and tensor.node and (tensor in link.step.computed or tensor.op == "Concat"):
            inner.add(tensor)
            pending.extend(tensor.node.reads)
    return {tensor for tensor in inner if tensor in link.step.computed and not layout.only_moves_unit_axes(tensor)}
