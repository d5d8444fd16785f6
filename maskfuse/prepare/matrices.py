"""Hands states and steps on as matrices of batch by features, where the source gives them other shapes.

    [units]    [1, batch, units]    [batch, 1, units]    [batch, height, width, channels]

The second is how `nn.LSTM` and `nn.GRU` export when a hand-written loop calls them once for each step.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.dims import Shape, split_on
from maskfuse.graph.layout import StepSlice, cut_of, matrix_behind
from maskfuse.graph.loop_writer import Sliced, declared
from maskfuse.graph.native import INITIAL_HIDDEN, Native, is_native_step
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Loop, Node, NotKnown, Slot, Tensor
from maskfuse.match.leftovers.native_steps import chained_steps
from maskfuse.match.loop_cells import is_step_of
from maskfuse.prepare.loops import LoopDraft


@dataclass(frozen=True)
class Flattening:
    """Between one shape and a matrix. Both ways take the number of axes, such as time, that come before those."""

    # The axes of size 1 that go, or else the sizes that are joined. With neither, it is a vector.
    unit_axes: tuple[int, ...] = ()
    joined: tuple[int, ...] = ()

    @staticmethod
    def of(shape: Shape | None, is_image: bool = False) -> Flattening | None:
        """None for a matrix, and for a shape whose features are not fixed. An image has its rows first, even one."""
        if not shape or len(shape) == 2:
            return None
        longer = [axis for axis, size in enumerate(shape[:-1]) if size != 1]
        if len(longer) <= 1 and not is_image:
            rows = longer[0] if longer else len(shape) - 2
            return Flattening(tuple(axis for axis in range(len(shape) - 1) if axis != rows))
        sizes = tuple(size for size in shape[1:] if isinstance(size, int))
        return Flattening(joined=sizes) if len(sizes) == len(shape) - 1 else None

    def flat(self, builder: Builder, data: Operand, leading: int = 0) -> str:
        if self.joined:
            return builder.op("Reshape", data, [*[0] * (leading + 1), math.prod(self.joined)])
        if self.unit_axes:
            return builder.squeeze(data, *(leading + axis for axis in self.unit_axes))
        return builder.unsqueeze(data, leading)

    def restored(self, builder: Builder, data: str, leading: int = 0) -> str:
        if self.joined:
            return builder.op("Reshape", data, [*[0] * (leading + 1), *self.joined])
        if self.unit_axes:
            return builder.unsqueeze(data, *(leading + axis for axis in self.unit_axes))
        return builder.squeeze(data, leading)


def flatten_loop(patch: Patch, node: Node, loop: Loop) -> None:
    draft = LoopDraft(patch, node, loop)
    states = [slot for slot in loop.slots if slot.kind == "state" and slot.before.dtype in FLOATS]
    is_image = any(inner.op == "Conv" for inner in loop.body.nodes)
    _flatten_states(draft, states, is_image)
    if not draft.body.is_empty and loop.trips is not None:
        _flatten_stacked(draft, is_image)
        has_vectors = all(slot.before.rank == 1 for slot in states)
        _flatten_inputs(draft, has_vectors, is_image)
    draft.commit()


def _flatten_states(draft: LoopDraft, states: list[Slot], is_image: bool) -> None:
    outside, inside = draft.patch.builder, draft.body.builder
    filled = {entry.whole for entry in draft.loop.stacked}
    for index, slot in enumerate(draft.loop.slots):
        is_plain = slot in states and slot.final not in filled and slot.initial.rank == slot.before.rank
        if is_plain and (way := Flattening.of(slot.before.shape, is_image)):
            before = declared(draft.patch.names.tensor(), slot.before.dtype, 2)
            after = declared(way.flat(inside, slot.after), slot.before.dtype, 2)
            draft.body.define(slot.before, way.restored(inside, before.name))
            initial = way.flat(outside, slot.initial)
            draft.slots[index] = replace(draft.slots[index], initial=initial, before=before, after=after)
            if slot.final:
                draft.results[slot.final] = way.restored(outside, draft.slots[index].final)


def _flatten_inputs(draft: LoopDraft, has_vectors: bool, is_image: bool) -> None:
    loop = draft.loop
    outside, inside = draft.patch.builder, draft.body.builder
    assert loop.trips is not None
    for tensor, (sequence, axis, position) in step_slices(loop).items():
        shape = (sequence.shape or ())[:axis] + (sequence.shape or ())[axis + 1 :]
        if tensor.shape == shape and (len(shape) > 2 or has_vectors) and (way := Flattening.of(shape, is_image)):
            stride, first = split_on(position, loop.iteration)
            steps = outside.window(sequence, axis, first, loop.trips, stride)
            order = [axis, *(other for other in range(len(shape) + 1) if other != axis)]
            whole = way.flat(outside, outside.op("Transpose", steps, perm=order) if axis else steps, leading=1)
            draft.body.define(tensor, way.restored(inside, draft.step_of(whole, tensor.dtype, 2)))


def _flatten_stacked(draft: LoopDraft, is_image: bool) -> None:
    """Has the loop stack matrices. That includes the steps that TorchScript puts in a list and stacks afterwards."""
    outside, inside = draft.patch.builder, draft.body.builder
    for entry in draft.loop.stacked:
        is_list = entry.whole.op == "ConcatFromSequence"
        is_own = entry.whole in draft.source.outputs[len(draft.loop.slots) :]
        way = Flattening.of(entry.slice.shape, is_image)
        if not way or not (is_list or is_own):
            continue
        step = declared(way.flat(inside, entry.slice), entry.slice.dtype, 2)
        matrices = Sliced(draft.patch.names.tensor(), step)
        if is_own:
            draft.stacked[draft.loop.stacked.index(entry)] = matrices
        else:
            draft.stacked.append(matrices)
        whole = way.restored(outside, matrices.whole, leading=1)
        if entry.reverse:
            whole = outside.flip(whole, 0, draft.loop.trips)
        if entry.axis:
            order = list(range(1, (entry.slice.rank or 0) + 1))
            order.insert(entry.axis, 0)
            whole = outside.op("Transpose", whole, perm=order)
        draft.results[entry.whole] = whole


def step_slices(loop: Loop) -> dict[Tensor, StepSlice]:
    """The tensors of a loop's body that are this iteration's step of a sequence from outside."""
    assert loop.trips is not None
    last = loop.trips - 1
    found = {
        e.slice: StepSlice(e.whole.origin, e.axis, last - loop.index if e.reverse else loop.index) for e in loop.scanned
    }
    for tensor in (node.outputs[0] for node in loop.body.live_nodes()):
        try:
            cut = cut_of(tensor)
        except NotKnown:
            continue
        if cut and cut.sequence.scope is not loop.body and is_step_of(loop, cut.position):
            found[tensor] = cut
    return found


def flatten_native_steps(patch: Patch) -> None:
    _through_matrices(patch, patch.scope.live_nodes())


def flatten_chained_steps(patch: Patch) -> None:
    _through_matrices(patch, (node for chain in chained_steps(patch.scope.live_nodes()) for node in chain))


def _through_matrices(patch: Patch, nodes: Iterable[Node]) -> None:
    builder = patch.builder
    for node in filter(is_native_step, nodes):
        inputs: list[Operand | None] = list(node.inputs)
        for position, state in enumerate(Native(node).initial, INITIAL_HIDDEN):
            if state and not matrix_behind(state, 0):
                inputs[position] = builder.unsqueeze(builder.squeeze(state, 0), 0)
        count = 1 + len(Native(node).initial)
        finals = builder.node(node.op, [each or "" for each in inputs], count, **node.attributes)[1:]
        hidden, *cell = (builder.unsqueeze(builder.squeeze(name, 0), 0) for name in finals)
        for output, result in zip(node.outputs, (builder.unsqueeze(hidden, 0), hidden, *cell), strict=False):
            patch.define(output, result)
