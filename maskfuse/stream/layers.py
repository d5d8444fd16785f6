"""Writes a forward layer so that it takes its states from the chunk before, and hands them to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from maskfuse.graph.axes import links_of
from maskfuse.graph.fold import split_start
from maskfuse.graph.labels import STEPS, Axis, labels_in
from maskfuse.graph.layout import before_reshapes, cut_of
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.operators import RESHAPES
from maskfuse.graph.patch import Patch
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Layout, Mixed, Obstacle, is_even
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor, before, upstream
from maskfuse.ir.recurrence import InitialState, LengthMask, Output, Recurrence
from maskfuse.lower import plain_loop
from maskfuse.lower.plain_loop import Run, Stepped
from maskfuse.match.lengths import Unproved, count_behind
from maskfuse.match.timeline import axes_of, runs_whole
from maskfuse.stream.states import StateStore
from maskfuse.stream.tracking import ChunkTracker, require_plain_steps


class LayerWriter:
    def __init__(
        self, tracker: ChunkTracker, speller: Respeller, patch: Patch, store: StateStore, layers: list[Recurrence]
    ) -> None:
        self.tracker, self.speller, self.patch, self.store, self.builder = tracker, speller, patch, store, patch.builder
        # The inputs that count a chunk's valid steps, each with the copy of it that may be read.
        self.lengths: dict[Tensor, str] = {}
        # The model's own state inputs, each with the final states of its slices.
        self.own_states: dict[Tensor, list[str]] = {t: [""] * count for t, count in _state_inputs(patch.scope, layers)}
        self.along_time: list[Recurrence] = []
        self.warnings: list[str] = []
        self._values: list[tuple[Output, str]] = []
        # The sequences between stacked cells, which have no name in the source.
        self._handed_over: dict[Tensor, str] = {}

    def write(self, layer: Recurrence) -> None:
        tracker, source = self.tracker, layer.input
        layout, order = tracker.layout(source.tensor), tracker.row_order(layer.operands)
        steps, rows = layout.axes[source.batch_major], layout.axes[not source.batch_major]
        # In a source of one step, a layer of one step may run along time, whichever axis the steps were followed to.
        may_be_time = not steps and layer.steps == tracker.fixed(STEPS) == 1
        if any(layout.axes[2:]) or steps not in ((), (STEPS,)) or may_be_time:
            require_plain_steps(labels_in([steps]))
            raise Obstacle("does not run along the steps of the model's input")
        if source.tensor in tracker.positions:
            raise Obstacle("reads the position of each step")
        if steps and source.reverse:
            raise Obstacle("runs backwards, so it looks across time", STEPS)
        if not runs_whole(tracker, layer):
            raise Obstacle("reads only some of the steps")
        for tensor in layer.cell.reads:
            if tracker.layout(tensor).labels:
                raise Obstacle(f"reads {tensor.name!r} at every step, which cannot be followed")
        x = Stepped(self._handed_over.get(source.tensor, source.tensor.name), int(source.batch_major))
        valid = self._valid(layer, x, steps, rows)
        if steps:
            self.along_time.append(layer)
            run = self._carried(layer, x, valid, rows or tracker.factors(source.batch))
        else:
            # It runs along another axis, within one frame.
            zeros = (plain_loop.zero_rows(self.builder, x, size, layer.dtype) for size in layer.cell.state_sizes)
            initial = tuple(self._added(zero, state, rows) for zero, state in zip(zeros, layer.initial, strict=True))
            run = plain_loop.write_loop(self.builder, layer, x, valid, initial)
        for output in layer.outputs:
            if steps and (output.reverse or output.step >= 0):
                tracker.layouts[output.tensor] = Mixed(STEPS).at(layer.node, f"an output of layer {layer.name!r}")
            elif output.tensor in output.tensor.scope.live or not output.tensor.name:
                self._values.append((output, plain_loop.value_of(self.builder, output, run)))
                self._handed_over |= {} if output.tensor.name else {output.tensor: self._values[-1][1]}
                tracker.record(output.tensor, Layout(axes_of(output, steps, rows)))
                is_final = source.tensor in tracker.finals or (steps and output.part != "sequence")
                tracker.finals.update([output.tensor] if is_final else [])
                tracker.sorted_by |= {output.tensor: order} if order else {}

    def finish(self) -> None:
        plain_loop.define_outputs(self.patch, self._values)
        for tensor, finals in self.own_states.items():
            if all(finals) and tensor.name + STATE_SUFFIX not in self.patch.scope.tensors:
                stacked = self.builder.concat(finals, 0)
                self.patch.define(
                    tensor.name + STATE_SUFFIX, self.builder.op("Reshape", stacked, self.builder.op("Shape", tensor))
                )

    def _carried(self, layer: Recurrence, x: Stepped, valid: Stepped | None, rows: Axis) -> Run:
        builder, owner = self.builder, layer.name.rpartition("/")[2] or layer.cell.kind
        starts = [self._start(layer, owner, index, rows) for index in range(len(layer.initial))]
        run = plain_loop.write_loop(builder, layer, x, valid, tuple(value for value, _ in starts))
        for (_, hand_on), final in zip(starts, run.final, strict=True):
            hand_on(final)
        # From zeros, the state is the previous output.
        sequences, last = ({**each, "previous": each["state"]} for each in (run.sequences, run.last))
        used = {(o.state, o.emit) for o in layer.outputs if o.tensor in o.tensor.scope.live or not o.tensor.name}
        finals = list(run.final)
        for index in sorted(index for index, emit in used if emit == "previous" and valid and layer.given_states):
            assert valid
            # Before a row's first valid step, what was last shown is not its state.
            name, shown = self.store.new(owner, layer.dtype, [rows, (layer.cell.state_sizes[index],)])
            has_begun = plain_loop.is_positive(builder, plain_loop.valid_so_far(builder, valid))
            finals[index] = builder.op("Where", builder.op("Gather", has_begun, -1), run.final[index], shown)
            self.store.hand_on(name, finals[index])
            if index == 0:
                # MNN's Where is wrong if it has to broadcast both its condition and a matrix.
                spread = builder.op("Expand", shown, builder.op("Shape", sequences["state"]))
                sequences["previous"], last["previous"] = (
                    builder.op("Where", has_begun, sequences["state"], spread),
                    finals[0],
                )
        return Run(sequences, last, tuple(finals))

    def _start(self, layer: Recurrence, owner: str, index: int, rows: Axis) -> tuple[str, Callable[[str], None]]:
        """What a state starts a chunk with, and what takes its final value. Zeros stand for its initial value."""
        state, width = layer.initial[index], layer.cell.state_sizes[index]
        if state and (state.tensor in self.tracker.finals or self.tracker.has_steps(state.tensor)):
            raise Obstacle("starts from a state that depends on a whole sequence")
        if state and (slot := _slot_of(state)) and slot[0] in self.own_states:
            value = self.builder.op("Reshape", slot[0], [len(self.own_states[slot[0]]), -1, width])
            return self.builder.op("Gather", value, slot[1]), functools.partial(
                self.own_states[slot[0]].__setitem__, slot[1]
            )
        name, value = self.store.new(owner, layer.dtype, [rows, (width,)])
        if state is None:
            return value, functools.partial(self.store.hand_on, name)
        advice = ", so keep the inputs that this follows from the same for every chunk" if state.tensor.varies else ""
        self.warnings.append(f"state {name!r} is relative to the initial state of layer {layer.name!r}{advice}")
        offset = self._matrix(state, rows)
        return self.builder.op("Add", value, offset), lambda final: self.store.hand_on(
            name, self.builder.op("Sub", final, offset)
        )

    def _added(self, value: str, state: InitialState | None, rows: Axis) -> str:
        return self.builder.op("Add", value, self._matrix(state, rows)) if state else value

    def _matrix(self, state: InitialState, rows: Axis) -> str:
        """An initial state with the layer's rows, or with one row for all."""
        tensor, axis = state.tensor, int(state.slice_at is not None and state.slice_at[0] == 0)
        own, name = self.tracker.layout(tensor).axes[axis], tensor.name
        if labels_in([rows]) and not own and is_even(tensor, axis):
            name = self.builder.slice(name, [0], [1], [axis])
        elif labels_in([rows, own]) and own != rows:
            raise Obstacle(f"reads {tensor.name!r}, whose values differ along the batch")
        return plain_loop.matrix_of(self.builder, state, name)

    def _valid(self, layer: Recurrence, x: Stepped, steps: Axis, rows: Axis) -> Stepped | None:
        mask = layer.mask
        if mask is None:
            return None
        axes = self.tracker.layout(mask.tensor).axes if not isinstance(mask, LengthMask) or not steps else ()
        if not isinstance(mask, LengthMask):
            own_steps, own_rows = axes[mask.sequence.batch_major], axes[not mask.sequence.batch_major]
            is_whole = runs_whole(self.tracker, layer, mask.sequence) and mask.sequence.reverse == layer.input.reverse
            if own_steps != steps or not is_whole or (own_rows != rows and mask.sequence.batch != 1):
                raise Obstacle("has a mask whose steps or rows are not those of its input")
            return plain_loop.flags_of(self.builder, mask)
        if (mask.mirrored(layer.steps) if layer.input.reverse else mask) != LengthMask(
            mask.tensor, inverted=mask.inverted
        ):
            raise Obstacle("does not count its lengths from the first step")
        if not steps and axes[0] != rows:
            raise Obstacle("has lengths whose rows are not those of its input")
        lengths = self.within_chunk(mask.tensor) if steps else mask.tensor.name
        return plain_loop.flags_below(self.builder, lengths, x, mask.inverted)

    def within_chunk(self, lengths: Tensor) -> str:
        """A copy of the input that the lengths are, which from now on counts the steps of each chunk."""
        try:
            is_summed = count_behind(lengths) is not None
        except Unproved:
            is_summed = False
        if is_summed:
            raise Obstacle("has the sum of a mask as its lengths, which looks across time; add --repair")
        self.tracker.layout(lengths)
        given = before(
            lengths,
            lambda node: (
                node.op in (*RESHAPES, "Cast") or (node.op == "TopK" and node.outputs[0] in self.tracker.sorted_by)
            ),
        )
        if given.node or not given.varies or self.tracker.has_steps(given):
            raise Obstacle("compares the position of a step with something else than an input of lengths")
        if given not in self.lengths:
            self.lengths[given] = self.builder.op("Identity", given)
            self.warnings.append(f"input {given.name!r} now counts the steps within each chunk")
        return self.lengths[given]


def _slot_of(state: InitialState) -> tuple[Tensor, int] | None:
    """The input that a state is, and which of its slices if it is [layers, batch, units]."""
    tensor, index = before_reshapes(state.tensor), state.slice_at[1] if state.slice_at else 0
    if state.slice_at and (state.slice_at[0] != 0 and index):
        return None
    try:
        while (node := tensor.node) and node.op in ("Slice", "Split", "Gather") and node.input(0).rank == 3:
            cut, link = cut_of(tensor), links_of(node)[0]
            if cut and cut.axis == 0 and isinstance(cut.position, int):
                index += cut.position
            elif node.op == "Split" and split_start(node, 0)[0] == 0:
                index += split_start(node, node.outputs.index(tensor))[1]
            elif link[0] and not link[0].mirrored and all(other and other.is_kept for other in link[1:]):
                index -= link[0].front
            else:
                return None
            tensor = node.input(0).origin
    except NotKnown:
        return None
    return (tensor, index) if tensor.node is None and tensor.varies and tensor.rank in (2, 3) else None


def _state_inputs(scope: Scope, layers: list[Recurrence]) -> Iterator[tuple[Tensor, int]]:
    """The inputs of which each slice is one initial state, and that are nothing else, with their number of slices."""
    slots: dict[Tensor, list[int]] = {}
    for slot in filter(None, (_slot_of(state) for layer in layers for state in layer.given_states)):
        slots.setdefault(slot[0], []).append(slot[1])
    results = {output.tensor for layer in layers for output in layer.outputs}
    roots = [
        *scope.outputs,
        *(t for layer in layers for t in layer.operands if all(t is not s.tensor for s in layer.given_states)),
    ]
    used = set(upstream(roots, lambda node: node.op != "Shape" and results.isdisjoint(node.outputs)))
    for tensor, indices in slots.items():
        out = scope.tensors.get(tensor.name + STATE_SUFFIX)
        is_handed_on = out is None or (out in scope.outputs and not results.isdisjoint(upstream([out], _joins)))
        is_whole = (
            (tensor.shape or ())[0] == len(indices)
            if tensor.rank == 3 and any(user.op in ("Slice", "Split", "Gather") for user in tensor.users)
            else len(indices) == 1
        )
        if tensor not in used and is_handed_on and is_whole and sorted(indices) == [*range(len(indices))]:
            yield tensor, len(indices)


def _joins(node: Node) -> bool:
    return node.op in (*RESHAPES, "Concat")
