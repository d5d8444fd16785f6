"""Writes a forward layer so that it takes its states from the chunk before, and hands them to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.stream.captures import require_same_in_every_chunk
from maskfuse.adapt.stream.initial_states import is_too_large_to_subtract, slot_of, state_inputs
from maskfuse.adapt.stream.states import StateStore
from maskfuse.adapt.stream.tracking import ChunkTracker, NotAlongTime, require_plain_steps
from maskfuse.graph.labels import STEPS, Axis, labels_in
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.operators import RESHAPES
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import AxisLabels, Mixed, Obstacle, is_even
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import CustomCell, InitialState, LengthMask, Output, Recurrence, StepMask
from maskfuse.lower import plain_loop
from maskfuse.lower.mask import Stepped, flags_below, flags_of
from maskfuse.lower.plain_loop import Run
from maskfuse.lower.states import matrix_of
from maskfuse.match.lengths import Unproved, count_behind
from maskfuse.match.timeline import axes_of, runs_whole

# What a state starts a chunk with, and the function that takes its final value.
_Start = tuple[str, Callable[[str], None]]


class LayerWriter:
    def __init__(
        self, tracker: ChunkTracker, speller: Respeller, patch: Patch, store: StateStore, layers: list[Recurrence]
    ) -> None:
        self.tracker = tracker
        self.speller = speller
        self.patch = patch
        self.store = store
        self.builder = patch.builder
        # The inputs that count a chunk's valid steps, each with the copy of it that may be read.
        self.lengths: dict[Tensor, str] = {}
        # The model's own state inputs, each with the final states of its slices.
        self.own_states: dict[Tensor, list[str]] = {t: [""] * count for t, count in state_inputs(patch.scope, layers)}
        self.along_time: list[Recurrence] = []
        # The other layers: those that read something computed from the steps, and those that do not.
        self.crossing: list[Recurrence] = []
        self.apart: list[Recurrence] = []
        self.warnings: list[str] = []
        self._values: list[tuple[Output, str]] = []
        # The sequences between stacked cells, which have no name in the source.
        self._handed_over: dict[Tensor, str] = {}

    def write(self, layer: Recurrence) -> None:
        tracker = self.tracker
        source = layer.input
        steps, rows = self._steps_and_rows(layer)
        order = tracker.row_order(layer.operands)
        if isinstance(layer.cell, CustomCell):
            require_same_in_every_chunk(tracker, layer.cell, rows, runs_along_time=bool(steps))
        x = Stepped(self._handed_over.get(source.tensor, source.tensor.name), source.steps_axis)
        valid = self._valid(layer, x, steps, rows)
        if steps:
            self.along_time.append(layer)
            run = self._carried(layer, x, valid, rows or tracker.factors(source.batch))
        else:
            is_reached = tracker.has_steps(source.tensor) or source.tensor in tracker.finals
            (self.crossing if is_reached else self.apart).append(layer)
            zeros = (plain_loop.zero_rows(self.builder, x, size, layer.dtype) for size in layer.cell.state_sizes)
            initial = tuple(self._added(zero, state, rows) for zero, state in zip(zeros, layer.initial, strict=True))
            run = plain_loop.write_loop(self.builder, layer, x, valid, initial)
        for output in layer.outputs:
            if steps and (output.reverse or output.step >= 0):
                tracker.layouts[output.tensor] = Mixed(STEPS).at(layer.node, f"an output of layer {layer.name!r}")
            elif _is_used(output):
                self._write_output(output, run)
                tracker.record(output.tensor, AxisLabels(axes_of(output, steps, rows)))
                tracker.mark_results(layer.operands, [output.tensor])
                if steps and output.part != "sequence":
                    tracker.finals.add(output.tensor)
                if order:
                    tracker.sorted_by[output.tensor] = order

    def _steps_and_rows(self, layer: Recurrence) -> tuple[Axis, Axis]:
        """What the first two axes of a layer's input hold. Raises if the layer cannot run on a chunk of it."""
        tracker = self.tracker
        source = layer.input
        layout = tracker.layout(source.tensor)
        steps = layout.axes[source.steps_axis]
        rows = layout.axes[source.batch_axis]
        # In a source of one step, a layer of one step may run along time, whichever axis the steps were followed to.
        may_be_time = not steps and layer.steps == tracker.fixed(STEPS) == 1
        if any(layout.axes[2:]) or steps not in ((), (STEPS,)) or may_be_time:
            require_plain_steps(labels_in([steps]))
            raise NotAlongTime("does not run along the steps of the model's input")
        if not tracker.positions.isdisjoint(layer.operands):
            raise Obstacle("reads the position of each step")
        if steps and source.reverse:
            raise Obstacle("runs backwards, so it looks across time", STEPS)
        if not runs_whole(tracker, layer):
            raise Obstacle("reads only some of the steps")
        return steps, rows

    def _write_output(self, output: Output, run: Run) -> None:
        value = plain_loop.value_of(self.builder, output, run)
        self._values.append((output, value))
        if not output.tensor.name:
            self._handed_over[output.tensor] = value

    def finish(self) -> None:
        plain_loop.define_outputs(self.patch, self._values)
        for tensor, finals in self.own_states.items():
            if any(finals) and not all(finals):
                raise Obstacle(f"input {tensor.name!r} holds the states of layers along time and of other layers")
            if all(finals) and tensor.name + STATE_SUFFIX not in self.patch.scope.tensors:
                stacked = self.builder.concat(finals, 0)
                self.patch.define(
                    tensor.name + STATE_SUFFIX, self.builder.op("Reshape", stacked, self.builder.op("Shape", tensor))
                )

    def require_states_without_steps(self) -> None:
        """A source of one step may return its sequence as its next state, which holds only for chunks of one step."""
        for tensor, finals in self.own_states.items():
            returned = self.patch.scope.tensors.get(tensor.name + STATE_SUFFIX)
            if all(finals) and returned and self.tracker.has_steps(returned):
                raise Obstacle(f"output {returned.name!r} has a value for each step, so it cannot be the next state")

    def _carried(self, layer: Recurrence, x: Stepped, valid: Stepped | None, rows: Axis) -> Run:
        builder = self.builder
        owner = layer.name.rpartition("/")[2] or layer.cell.kind
        starts = [self._start(layer, owner, index, rows) for index in range(len(layer.initial))]
        run = plain_loop.write_loop(builder, layer, x, valid, tuple(value for value, _ in starts))
        for (_, hand_on), final in zip(starts, run.final, strict=True):
            hand_on(final)
        # From zeros, the state is the previous output.
        sequences, last = ({**each, "previous": each["state"]} for each in (run.sequences, run.last))
        used = {(o.state, o.emit) for o in layer.outputs if _is_used(o)}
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
                sequences["previous"] = builder.op("Where", has_begun, sequences["state"], spread)
                last["previous"] = finals[0]
        return Run(sequences, last, tuple(finals))

    def _start(self, layer: Recurrence, owner: str, index: int, rows: Axis) -> _Start:
        """Zeros in a new state input stand for the state's initial value."""
        state = layer.initial[index]
        width = layer.cell.state_sizes[index]
        if state and (state.tensor in self.tracker.finals or self.tracker.has_steps(state.tensor)):
            raise Obstacle("starts from a state that depends on a whole sequence")
        if state and state.tensor in self.tracker.draws:
            raise Obstacle("starts from a random state, which each chunk would draw anew")
        if state and (slot := slot_of(state)) and slot.tensor in self.own_states:
            own = self._rows_of(state)
            if labels_in([rows, own]) and own != rows:
                raise Obstacle(f"starts from {slot.tensor.name!r}, whose rows are not those of its input")
            finals = self.own_states[slot.tensor]
            slices = self.builder.op("Reshape", slot.tensor, [len(finals), -1, width])
            return self.builder.op("Gather", slices, slot.position), functools.partial(
                finals.__setitem__, slot.position
            )
        name, value = self.store.new(owner, layer.dtype, [rows, (width,)])
        hand_on = functools.partial(self.store.hand_on, name)
        if state is None:
            return value, hand_on
        initial = self._matrix(state, rows)
        if is_too_large_to_subtract(state):
            has_run = self._has_run(owner, layer.dtype, [rows, (width,)])
            return self.builder.op("Where", has_run, value, initial), hand_on
        advice = ", so keep the inputs that this follows from the same for every chunk" if state.tensor.varies else ""
        self.warnings.append(f"state {name!r} is relative to the initial state of layer {layer.name!r}{advice}")
        return self.builder.op("Add", value, initial), lambda final: hand_on(self.builder.op("Sub", final, initial))

    def _has_run(self, owner: str, dtype: int, axes: list[Axis]) -> str:
        """Booleans that are false in the first chunk alone, by a new state that is all ones after it."""
        name, value = self.store.new(owner, dtype, axes)
        self.store.hand_on(name, self.builder.full(self.builder.op("Shape", value), 1, dtype))
        return self.builder.op("Greater", value, np.zeros((), numpy_type(dtype)))

    def _added(self, value: str, state: InitialState | None, rows: Axis) -> str:
        return self.builder.op("Add", value, self._matrix(state, rows)) if state else value

    def _matrix(self, state: InitialState, rows: Axis) -> str:
        """An initial state with the layer's rows, or with one row for all."""
        tensor = state.tensor
        own = self._rows_of(state)
        name = tensor.name
        self.tracker.require_no_step_count(tensor.symbolic or ())
        if labels_in([rows]) and not own and is_even(tensor, _rows_axis(state)):
            name = self.builder.slice(name, [0], [1], [_rows_axis(state)])
        elif labels_in([rows, own]) and own != rows:
            raise Obstacle(f"reads {tensor.name!r}, whose values differ along the batch")
        return matrix_of(self.builder, state, name)

    def _rows_of(self, state: InitialState) -> Axis:
        """What the rows of an initial state hold. Its other axes must keep their sizes."""
        axes = list(self.tracker.layout(state.tensor).axes)
        rows = axes.pop(_rows_axis(state))
        if labels := labels_in(axes):
            raise Obstacle(f"starts from {state.tensor.name!r}, which has the {labels[0].name} beside its rows")
        return rows

    def _valid(self, layer: Recurrence, x: Stepped, steps: Axis, rows: Axis) -> Stepped | None:
        mask = layer.mask
        if mask is None:
            return None
        if isinstance(mask, StepMask):
            self._require_mask_of_input(layer, mask, steps, rows)
            return flags_of(self.builder, mask)
        forward = mask.mirrored(layer.steps) if layer.input.reverse else mask
        if forward != LengthMask(mask.tensor, inverted=mask.inverted):
            raise Obstacle("does not count its lengths from the first step")
        if steps:
            lengths = self.within_chunk(mask.tensor)
        else:
            if self.tracker.layout(mask.tensor).axes[0] != rows:
                raise Obstacle("has lengths whose rows are not those of its input")
            self.tracker.require_no_step_count(mask.tensor.symbolic or ())
            lengths = mask.tensor.name
        return flags_below(self.builder, lengths, x, mask.inverted, mask.tensor.dtype)

    def _require_mask_of_input(self, layer: Recurrence, mask: StepMask, steps: Axis, rows: Axis) -> None:
        sequence = mask.sequence
        axes = self.tracker.layout(mask.tensor).axes
        if steps and not axes[sequence.steps_axis]:
            raise Obstacle("has a mask that is not known to have its steps; if it has, name both with --time-axis")
        has_its_steps = axes[sequence.steps_axis] == steps
        has_its_rows = axes[sequence.batch_axis] == rows or sequence.batch == 1
        is_whole = runs_whole(self.tracker, layer, sequence) and sequence.reverse == layer.input.reverse
        if not (has_its_steps and has_its_rows and is_whole):
            raise Obstacle("has a mask whose steps or rows are not those of its input")

    def within_chunk(self, lengths: Tensor) -> str:
        """The lengths in their own type, read from an input that from now on counts the steps of each chunk."""
        try:
            is_summed = count_behind(lengths) is not None
        except Unproved:
            is_summed = False
        if is_summed:
            raise Obstacle("has the sum of a mask as its lengths, which looks across time; add --repair")
        self.tracker.layout(lengths)
        given = lengths.origin
        casts: list[int] = []
        while given.node and self._keeps_lengths(given.node):
            if given.op == "Cast":
                casts.append(given.dtype)
            given = given.node.input(0).origin
        if given.node or not given.varies or given.dtype == TensorProto.BOOL or self.tracker.has_steps(given):
            raise Obstacle("compares the position of a step with something else than an input of lengths")
        if given not in self.lengths:
            self.lengths[given] = self.builder.op("Identity", given)
            self.warnings.append(f"input {given.name!r} now counts the steps within each chunk")
        # A Cast to integers drops a fraction that would otherwise count as one more step.
        return functools.reduce(self.builder.cast, reversed(casts), self.lengths[given])

    def _keeps_lengths(self, node: Node) -> bool:
        result = node.outputs[0]
        if node.op == "TopK":
            return result in self.tracker.sorted_by
        return node.op in (*RESHAPES, "Cast") and result.dtype != TensorProto.BOOL


def _rows_axis(state: InitialState) -> int:
    return 1 if state.slice_at and state.slice_at[0] == 0 else 0


def _is_used(output: Output) -> bool:
    """An output without a name is read by the next cell of a stack."""
    return output.tensor in output.tensor.scope.live or not output.tensor.name
