"""Recurrences written as a flat chain of identical steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, broadcast
from maskfuse.graph.native import is_native_step
from maskfuse.graph.operators import NATIVE_OPS, PLAIN_PRODUCTS
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.graph.writes import step_write_of
from maskfuse.ir.recurrence import Cell, Emit, InitialState, Kept, Output, Recurrence
from maskfuse.ir.refusal import Refusal
from maskfuse.match import reads
from maskfuse.match.chains import EMITS, Link, Steps, inner_tensors
from maskfuse.match.flat_step import FlatStep, Landmarks
from maskfuse.match.inputs import InputStep, consumers, hand_over, mask_from, sequence_from
from maskfuse.match.reads import Read
from maskfuse.match.reasons import require_kernel
from maskfuse.match.search import Search


def searches(scope: Scope) -> Iterator[Search]:
    """One for each sequence that is taken apart into steps."""
    slices = _input_slices(scope)
    if slices:
        landmarks = Landmarks(scope)
        for source, by_index in slices.items():
            if node := next(iter(by_index.values()))[0].tensor.node:
                yield Search("unrolled", node, functools.partial(_match, source, by_index, landmarks))


def _match(source: Read, by_index: dict[int, list[InputStep]], landmarks: Landmarks) -> list[Recurrence | Kept]:
    steps = Steps(source, landmarks)
    for index, entries in by_index.items():
        if all(isinstance(entry.width, int) for entry in entries):
            step = FlatStep(entries[0].tensor.dtype, landmarks)
            steps.add(index, step, {entry.tensor: entry.value_in(step) for entry in entries})
    return list(_roll(steps, None)) or list(_unrecognised(steps))


def _input_slices(scope: Scope) -> dict[Read, dict[int, list[InputStep]]]:
    """The tensors that are one step of a sequence, for each sequence that has several steps taken, or just one."""
    slices: dict[Read, dict[int, list[InputStep]]] = {}
    for tensor in (output for node in scope.nodes for output in node.outputs if output in scope.live):
        with contextlib.suppress(NotKnown):
            step_slice = None if tensor.is_constant or tensor.alias else layout.step_slice_of(tensor)
            read = reads.read_of(step_slice) if step_slice else None
            if read and read.kind == "input" and tensor.dtype:
                entry = InputStep(tensor, read)
                if isinstance(index := entry.read.index, int):
                    slices.setdefault(replace(entry.read, index=0), {}).setdefault(index, []).append(entry)
    return {source: by_index for source, by_index in slices.items() if len(by_index) > 1 or _is_one_step(source)}


def _is_one_step(source: Read) -> bool:
    """What a native op gives for one step is that step's output, and belongs to its chain."""
    maker = layout.before_reshapes(source.tensor).node
    steps_axis = 1 if source.batch_major else 0
    return (source.tensor.shape or ())[steps_axis] == 1 and not (maker and is_native_step(maker))


def _roll(steps: Steps, below: Recurrence | None) -> Iterator[Recurrence | Kept]:
    """The chains over one sequence, each followed by those that read its outputs step by step."""
    chains = steps.lone_steps() if len(steps.steps) == 1 else steps.chains()
    for cell, links in chains:
        recurrence = _recurrence(steps.source, cell, links)
        if below and (below.batch != recurrence.batch or (below.mask and not _shares_mask(recurrence, below))):
            continue
        try:
            require_kernel(recurrence.dtype)
            links[-1].step.require_all_features(cell)
        except Refusal as refusal:
            yield Kept.despite(recurrence, refusal)
            continue
        if len(links) == 1 or not _feeds_another_cell(*links[:2]):
            yield recurrence
            continue
        shape = (recurrence.steps, recurrence.batch, cell.hidden_size)
        output, sequence = hand_over(recurrence.node.scope, recurrence.dtype, shape, recurrence.input.reverse)
        above = Steps(Read("input", sequence.tensor, 0), steps.landmarks)
        for index, link in enumerate(links[::-1] if sequence.reverse else links):
            step = FlatStep(recurrence.dtype, steps.landmarks)
            x = step.leaf(above.source, cell.hidden_size)
            above.add(index, step, dict.fromkeys(_valid_outputs(link), x))
        stacked = list(_roll(above, recurrence))
        yield replace(recurrence, outputs=(*recurrence.outputs, output)) if stacked else recurrence
        yield from stacked


def _feeds_another_cell(link: Link, following: Link) -> bool:
    """Whether a step's output goes into a product that is not the next step's."""
    users = (user for tensor in _valid_outputs(link) for user in consumers(tensor))
    products = (user for user in users if user.op in (*PLAIN_PRODUCTS, *NATIVE_OPS, "Concat"))
    return any(
        user.outputs[0].rank == 2 or user.op != "Concat"
        for user in products
        if user.outputs[0] not in following.step.values
    )


def _valid_outputs(link: Link) -> list[Tensor]:
    """Tensors that hold the step's output wherever the step is valid."""
    computed = link.step.computed.items()
    candidates = (item for item in computed if item[0].rank == 2 and item[1].mask in (None, link.mask))
    return [tensor for tensor, found in candidates if found.oriented(link.inverted)[0].equals(link.new_h)]


def _shares_mask(recurrence: Recurrence, below: Recurrence) -> bool:
    """A cell may read the one below it unmasked only if it skips the same steps."""
    same_way = recurrence.input.reverse == below.input.reverse
    return same_way and (recurrence.steps, recurrence.mask) == (below.steps, below.mask)


def _recurrence(source: Read, cell: Cell, links: list[Link]) -> Recurrence:
    first, second, last = links[0], links[:2][-1], links[-1]
    result = next(iter(last.outputs))
    batch = (result.shape or ())[0]
    for link in links:
        for tensor in link.outputs:
            batch = broadcast(batch, (tensor.shape or ())[0])

    def fits(tensor: Tensor) -> bool:
        return tensor.shape == (batch, cell.hidden_size)

    positions = {tensor: (index, emits) for index, link in enumerate(links) for tensor, emits in link.outputs.items()}
    outputs = [
        Output(tensor, "step", min(emits, key=EMITS.index), step=-1 if index == len(links) - 1 else index)
        for tensor, (index, emits) in positions.items()
        if fits(tensor)
    ]
    outputs += [Output(tensor, "state", state=1) for tensor in last.cell_states if fits(tensor)]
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
        initial=tuple(InitialState(state) if state else None for state in (first.h, first.c)[: len(cell.state_sizes)]),
        outputs=tuple(outputs),
        interior=frozenset(tensor for link in links for tensor in inner_tensors(link)),
    )


def _stacks(scope: Scope, positions: dict[Tensor, tuple[int, set[Emit]]], count: int) -> Iterator[Output]:
    """Tensors that hold every step's output along a new time axis."""
    for node in scope.nodes:
        stack = node.outputs[0] if node.op in ("Concat", "ScatterND", "ScatterElements") else None
        if not stack or stack.rank != 3:
            continue
        axis, steps = _concatenated(node) if node.op == "Concat" else _written(stack, count)
        if len(steps) != count or not all(step in positions for step in steps):
            continue
        order = [positions[step][0] for step in steps]
        emits = set(EMITS).intersection(*(positions[step][1] for step in steps))
        if emits and [*range(count)] in (order, order[::-1]):
            yield Output(stack, "sequence", min(emits, key=EMITS.index), axis == 1, reverse=order[0] > 0)


def _concatenated(node: Node) -> tuple[int, list[Tensor]]:
    axis = node.attributes["axis"] % 3
    steps = [step for tensor in node.reads if (step := layout.matrix_behind(tensor, axis))]
    return axis, steps if len(steps) == len(node.reads) and axis < 2 else []


def _written(buffer: Tensor, count: int) -> tuple[int, list[Tensor]]:
    """The steps of a buffer that the last writes have filled, one each."""
    items: dict[Dim, Tensor] = {}
    last = write = step_write_of(buffer)
    while last and write and write.axis == last.axis and write.position not in items and len(items) < count:
        items[write.position] = write.item
        write = step_write_of(write.buffer)
    if not last or (buffer.shape or ())[last.axis] != count or items.keys() != {*range(count)}:
        return 0, []
    return last.axis, [items[position] for position in range(count)]


def _unrecognised(steps: Steps) -> Iterator[Kept]:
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
