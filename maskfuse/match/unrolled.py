"""Recurrences written as a flat chain of identical steps.

Each slice of an input sequence is evaluated as a step of its own. Once a cell is recognised in one of them, its
equations predict what the neighbouring steps must compute, and the chain grows for as long as they do. The first
step needs no special pattern: its prediction is made from a zero state, and folds as the exporter's did.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from maskfuse.graph.contents import UNKNOWABLE
from maskfuse.graph.dims import broadcast
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.match import cells, reads
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.flat_step import FlatStep, Landmarks
from maskfuse.match.inputs import InputStep, hand_over, mask_from, sequence_from
from maskfuse.match.reads import Read
from maskfuse.match.step import Branches, require_kernel
from maskfuse.recurrence import Cell, Emit, Output, Recurrence, State
from maskfuse.refusal import Kept, Refusal

_EMITS: tuple[Emit, ...] = ("state", "previous", "zero")


@dataclass
class _Link:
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


class _Steps:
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

    def chains(self) -> Iterator[tuple[Cell, list[_Link]]]:
        for index, step in sorted(self.steps.items()):
            for tensor, found in reversed(step.computed.items()):
                if tensor not in self.claimed and (seed := self._discover(index, tensor, found)):
                    cell, before, h, stride = seed
                    if links := self._chain(cell, before, h, stride):
                        self.claimed.update(t for link in links for t in (*link.outputs, *_inner_tensors(link)))
                        if len(links) > 1:
                            yield cell, links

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

    def _chain(self, cell: Cell, index: int, hidden: Tensor, stride: int) -> list[_Link]:
        """Walks back to the first step, and from there forward."""
        first: _Link | None = None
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

    def _predict(self, cell: Cell, index: int, h: Tensor | None, c: Tensor | None) -> _Link | None:
        step = self.steps[index]
        old_h, old_c = (step.states[t].value if t else Value(cell.hidden_size, {}) for t in (h, c))
        if old_h.width != cell.hidden_size or old_c.width != cell.hidden_size:
            return None
        return _Link(index, step, h, c, *cells.advance(cell, self.inputs[index].value, old_h, old_c))

    def _explain(self, cell: Cell, index: int, hidden: Tensor) -> _Link | None:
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

    def _next(self, cell: Cell, links: list[_Link], stride: int) -> _Link | None:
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


def _continues(before: _Link, after: _Link, strides: tuple[object, ...]) -> bool:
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


def _classify(link: _Link, before: _Link | None) -> None:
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


def _emits(link: _Link, before: _Link | None, masked: Value) -> set[Emit]:
    """The kinds of output that a tensor is right for, given what it is at a masked step."""
    if not link.mask:
        return set(_EMITS)
    if not masked.terms:
        return {"zero"} if before else {"zero", "previous"} if link.h else set(_EMITS)
    if (held := _held_tensor(masked)) is None:
        return set()
    if before:
        return before.outputs.get(held, set()) - {"zero"}
    return {"state"} if held is link.h else set()


def _inner_tensors(link: _Link) -> set[Tensor]:
    """What the step computes on the way to its outputs, beyond reshaping its input."""
    inner: set[Tensor] = set()
    pending = [*link.outputs, *link.cell_states]
    while pending:
        tensor = pending.pop().origin
        if tensor not in inner and tensor.node and (tensor in link.step.computed or tensor.op == "Concat"):
            inner.add(tensor)
            pending.extend(tensor.node.reads)
    return {tensor for tensor in inner if tensor in link.step.computed and not reads.only_moves_unit_axes(tensor)}


def match_unrolled(scope: Scope) -> Iterator[Recurrence | Kept]:
    slices = _input_slices(scope)
    landmarks = Landmarks(scope) if slices else None
    for source, by_index in slices.items():
        assert landmarks is not None
        steps = _Steps(source, landmarks)
        for index, entries in by_index.items():
            step = FlatStep(entries[0].tensor.dtype, landmarks)
            if isinstance(entries[0].width, int):
                steps.add(index, step, {entry.tensor: entry.value_in(step) for entry in entries})
        found = list(_roll(steps, None))
        yield from found or _unrecognised(steps)


def _input_slices(scope: Scope) -> dict[Read, dict[int, list[InputStep]]]:
    """The tensors that are one step of a sequence, for each sequence that has several steps taken."""
    slices: dict[Read, dict[int, list[InputStep]]] = {}
    for tensor in (output for node in scope.nodes for output in node.outputs if output in scope.live):
        try:
            pick = None if tensor.compute or tensor.alias else reads.pick_of(tensor)
            read = pick and reads.read_of(pick)
        except UNKNOWABLE:
            continue
        if read and read.kind == "input" and isinstance(read.index, int) and tensor.dtype:
            entry = InputStep(tensor, read)
            if isinstance(index := entry.read.index, int):
                slices.setdefault(replace(entry.read, index=0), {}).setdefault(index, []).append(entry)
    return {source: by_index for source, by_index in slices.items() if len(by_index) > 1}


def _roll(steps: _Steps, below: Recurrence | None) -> Iterator[Recurrence | Kept]:
    """The chains over one sequence, each followed by those that read its outputs step by step."""
    for cell, links in steps.chains():
        recurrence = _recurrence(steps.source, cell, links)
        if below and below.mask and not _shares_mask(recurrence, below):
            continue
        try:
            require_kernel(recurrence.dtype)
        except Refusal as refusal:
            yield Kept.despite(recurrence, refusal)
            continue
        shape = (recurrence.steps, recurrence.batch, cell.hidden_size)
        output, sequence = hand_over(recurrence.node.scope, recurrence.dtype, shape, recurrence.input.reverse)
        above = _Steps(Read("input", sequence.tensor, 0), steps.landmarks)
        for index, link in enumerate(links[::-1] if sequence.reverse else links):
            step = FlatStep(recurrence.dtype, steps.landmarks)
            x = step.leaf(above.source, cell.hidden_size)
            above.add(index, step, dict.fromkeys(_valid_outputs(link), x))
        stacked = list(_roll(above, recurrence))
        yield replace(recurrence, outputs=(*recurrence.outputs, output)) if stacked else recurrence
        yield from stacked


def _valid_outputs(link: _Link) -> list[Tensor]:
    """Tensors that hold the step's output wherever the step is valid."""
    computed = link.step.computed.items()
    candidates = (item for item in computed if item[0].rank == 2 and item[1].mask in (None, link.mask))
    return [tensor for tensor, found in candidates if found.oriented(link.inverted)[0].equals(link.new_h)]


def _shares_mask(recurrence: Recurrence, below: Recurrence) -> bool:
    """A cell may read the one below it unmasked only if it skips the same steps."""
    return all(getattr(recurrence, name) == getattr(below, name) for name in ("steps", "mask")) and (
        recurrence.input.reverse == below.input.reverse
    )


def _recurrence(source: Read, cell: Cell, links: list[_Link]) -> Recurrence:
    first, second, last = links[0], links[1], links[-1]
    result = next(iter(last.outputs))
    batch = (result.shape or ())[0]
    for link in links:
        for tensor in link.outputs:
            batch = broadcast(batch, (tensor.shape or ())[0])

    def fits(tensor: Tensor) -> bool:
        return tensor.shape == (batch, cell.hidden_size)

    positions = {tensor: (index, emits) for index, link in enumerate(links) for tensor, emits in link.outputs.items()}
    outputs = [
        Output(tensor, "step", min(emits, key=_EMITS.index), step=-1 if index == len(links) - 1 else index)
        for tensor, (index, emits) in positions.items()
        if fits(tensor)
    ]
    outputs += [Output(tensor, "cell") for tensor in last.cell_states if fits(tensor)]
    outputs += _stacks(result.scope, {t: entry for t, entry in positions.items() if fits(t)}, len(links))
    mask = None
    if first.mask and second.mask:
        mask = mask_from(first.mask, first.mask.index, second.mask.index - first.mask.index == -1, first.inverted)
    anchor = next(iter(first.outputs)).node
    assert anchor is not None
    return Recurrence(
        form="unrolled",
        node=anchor,
        cell=cell,
        dtype=first.step.dtype,
        input=sequence_from(source, first.index, second.index < first.index),
        steps=len(links),
        batch=batch,
        mask=mask,
        initial_hidden=State(first.h) if first.h else None,
        initial_cell=State(first.c) if first.c else None,
        outputs=tuple(outputs),
        interior=frozenset(tensor for link in links for tensor in _inner_tensors(link)),
    )


def _stacks(scope: Scope, positions: dict[Tensor, tuple[int, set[Emit]]], count: int) -> Iterator[Output]:
    """Concatenations of every step's output along a new time axis."""
    for node in scope.nodes:
        if node.op != "Concat" or len(node.reads) != count or node.outputs[0].rank != 3:
            continue
        axis, steps = node.attributes["axis"] % 3, [reads.before_reshapes(tensor) for tensor in node.reads]
        if axis == 2 or not all(step in positions for step in steps):
            continue
        shape = steps[0].shape or ()
        order = [positions[step][0] for step in steps]
        emits = set(_EMITS).intersection(*(positions[step][1] for step in steps))
        unit = all(tensor.shape == (*shape[:axis], 1, *shape[axis:]) for tensor in node.reads)
        if emits and unit and [*range(count)] in (order, order[::-1]):
            yield Output(node.outputs[0], "sequence", min(emits, key=_EMITS.index), axis == 1, reverse=order[0] > 0)


def _unrecognised(steps: _Steps) -> Iterator[Kept]:
    """Reports steps that each mix their input with a state, as a cell's would, without being one."""

    def mixing_node(index: int) -> Node | None:
        for tensor, found in steps.steps[index].computed.items():
            products = [product for product, weight in found.true.terms.items() if weight.ndim == 2]
            if (steps.inputs[index],) in products and len(products) > 1:
                return tensor.node
        return None

    mixing = {index: node for index in sorted(steps.steps) if (node := mixing_node(index))}
    if len(mixing) >= max(2, len(steps.steps) - 1):
        index = list(mixing)[len(mixing) // 2]
        named = [refusal for refusal in steps.steps[index].refusals if refusal.code in ("activation", "weights")]
        other = steps.refusal or Refusal("equation", "the unrolled steps are not one LSTM, GRU or RNN cell repeated")
        yield Kept("unrolled", mixing[index], named[0] if named else other)
