"""Writes a forward layer so that it takes its states from the chunk before, and hands them to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from maskfuse import advice
from maskfuse.adapt.stream.captures import require_same_in_every_chunk
from maskfuse.adapt.stream.frames import FrameWriter
from maskfuse.adapt.stream.initial_states import InputSlot, is_too_large_to_subtract, slot_of, state_inputs
from maskfuse.adapt.stream.timing import is_as_long, steps_label
from maskfuse.adapt.stream.tracking import ChunkTracker, NotAlongTime, require_last_step, require_no_padding_in_front
from maskfuse.graph.labels import STEPS, Axis, labels_in
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.operators import RESHAPES
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.tracking import AxisLabels, Mixed, Obstacle, is_even
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import CustomCell, InitialState, LengthMask, Output, Recurrence, StepMask
from maskfuse.lower import plain_loop
from maskfuse.lower.mask import Stepped, flags_below, flags_of
from maskfuse.lower.plain_loop import Run
from maskfuse.lower.states import matrix_of
from maskfuse.match.lengths import Unproved, count_behind
from maskfuse.match.timeline import axes_of, runs_whole


class _CarriedState(NamedTuple):
    """One state of a layer along time."""

    # The name of the value that the state starts a chunk with.
    start: str
    # Takes the name of the state's final value, and passes that on to the next chunk.
    hand_on: Callable[[str], None]


class LayerWriter:
    """Writes each recurrent layer as a Loop over one chunk, and collects what the stream needs to know of them."""

    def __init__(self, tracker: ChunkTracker, frames: FrameWriter, patch: Patch, layers: list[Recurrence]) -> None:
        self.tracker = tracker
        self.frames = frames
        self.patch = patch
        self.store = frames.store
        self.builder = patch.builder
        # The inputs that count a chunk's valid steps, each with the copy of it that may be read.
        self.lengths: dict[Tensor, str] = {}
        # The source's own state inputs, each with the final value of each slice. A name is empty until it is written.
        self.own_states = {tensor: [""] * slices for tensor, slices in state_inputs(patch.scope, layers)}
        # The layers that run along the steps.
        self.along_time: list[Recurrence] = []
        # The other layers: those that read something computed from the steps, and those that do not.
        self.crossing: list[Recurrence] = []
        self.apart: list[Recurrence] = []
        self.warnings: list[str] = []
        self._values: list[tuple[Output, str]] = []
        # The sequences between stacked cells, which have no name in the source.
        self._handed_over: dict[Tensor, str] = {}

    def write(self, layer: Recurrence) -> None:
        """Writes one layer and its outputs. A layer along time carries its states from chunk to chunk."""
        tracker = self.tracker
        source = layer.input
        # `steps` is empty if the layer runs along another axis than time.
        steps, rows = self._steps_and_rows(layer)
        order = tracker.row_order(layer.operands)
        if isinstance(layer.cell, CustomCell):
            require_same_in_every_chunk(tracker, layer.cell, rows, runs_along_time=bool(steps))
        x = Stepped(self._handed_over.get(source.tensor, source.tensor.name), source.steps_axis)
        valid = self._valid_steps(layer, x, steps, rows)
        if steps:
            all_rows = rows or tracker.factors(source.batch)
            run = self._write_along_time(layer, x, self._since_start(layer, valid, steps, all_rows), all_rows)
        else:
            run = self._write_within_chunk(layer, x, valid, rows)
        for output in layer.outputs:
            needs_whole_run = output.reverse or output.step >= 0
            if steps and needs_whole_run:
                tracker.layouts[output.tensor] = Mixed(STEPS).at(layer.node, f"an output of layer {layer.name!r}")
            elif _is_used(output):
                self._write_output(output, run)
                self._track_output(layer, output, steps, rows)
                if order:
                    tracker.sorted_by[output.tensor] = order

    def _since_start(self, layer: Recurrence, valid: Stepped | None, steps: Axis, rows: Axis) -> Stepped | None:
        """The valid steps of a layer along time. If it is late, those from before the signal's start are not valid."""
        mask_steps = steps
        if isinstance(layer.mask, StepMask):
            sequence = layer.mask.sequence
            axes = self.tracker.layout(layer.mask.tensor).axes
            mask_steps = axes[sequence.steps_axis]
            rows = axes[sequence.batch_axis] or self.tracker.factors(sequence.batch)
        mask_label, label = labels_in([mask_steps, steps])
        return self.frames.valid_since_start(valid, mask_label, label, rows)

    def _track_output(self, layer: Recurrence, output: Output, steps: Axis, rows: Axis) -> None:
        """Tells the tracker the axes of a layer's output, and whether it is right only after the last chunk."""
        self.tracker.record(output.tensor, AxisLabels(axes_of(output, steps, rows)))
        self.tracker.mark_results(layer.operands, [output.tensor])
        if steps and output.part != "sequence":
            self.tracker.finals.add(output.tensor)
            try:
                require_last_step(labels_in([steps])[0])
            except Obstacle as obstacle:
                self.tracker.layouts[output.tensor] = obstacle.at(layer.node, f"layer {layer.name!r}")

    def _write_within_chunk(self, layer: Recurrence, x: Stepped, valid: Stepped | None, rows: Axis) -> Run:
        """Writes a layer that does not run along time. It starts from its initial states in every chunk."""
        source = layer.input.tensor
        if self.tracker.has_steps(source) or source in self.tracker.finals:
            self.crossing.append(layer)
        else:
            self.apart.append(layer)
        initial = []
        for size, state in zip(layer.cell.state_sizes, layer.initial, strict=True):
            value = plain_loop.zero_rows(self.builder, x, size, layer.dtype)
            if state:
                value = self.builder.op("Add", value, self._initial_matrix(state, rows))
            initial.append(value)
        return plain_loop.write_loop(self.builder, layer, x, valid, tuple(initial))

    def _steps_and_rows(self, layer: Recurrence) -> tuple[Axis, Axis]:
        """What the axes of steps and of rows of a layer's input hold. Raises if the layer cannot run on a chunk."""
        tracker = self.tracker
        source = layer.input
        tracker.merge_into_steps(source.tensor, source.steps_axis)
        layout = tracker.layout(source.tensor)
        steps = layout.axes[source.steps_axis]
        rows = layout.axes[source.batch_axis]
        # In a source of one step, a layer of one step may run along time, whichever axis the steps were followed to.
        may_be_time = not steps and layer.steps == 1 and tracker.fixed(STEPS) == 1
        require_no_padding_in_front(labels_in([steps]))
        if any(layout.axes[2:]) or (steps and not steps_label(steps)) or may_be_time:
            raise NotAlongTime("does not run along the steps of the model's input")
        if not tracker.positions.isdisjoint(layer.operands):
            raise Obstacle("reads the position of each step")
        if steps and source.reverse:
            raise Obstacle("runs backwards, so it looks across time", STEPS)
        if not runs_whole(tracker, layer):
            raise Obstacle("reads only some of the steps")
        return steps, rows

    def _write_output(self, output: Output, run: Run) -> None:
        """Computes one output from the Loop's results. `finish` gives it its name in the source."""
        value = plain_loop.value_of(self.builder, output, run)
        self._values.append((output, value))
        if not output.tensor.name:
            self._handed_over[output.tensor] = value

    def finish(self) -> None:
        """Names the layers' outputs, and adds an output with the next value of each of the source's own states."""
        plain_loop.define_outputs(self.patch, self._values)
        for tensor, finals in self.own_states.items():
            if any(finals) and not all(finals):
                raise Obstacle(f"input {tensor.name!r} holds the states of layers along time and of other layers")
            next_name = tensor.name + STATE_SUFFIX
            if all(finals) and next_name not in self.patch.scope.tensors:
                stacked = self.builder.concat(finals, 0)
                shape = self.builder.op("Shape", tensor)
                self.patch.define(next_name, self.builder.op("Reshape", stacked, shape))

    def require_states_without_steps(self) -> None:
        """Raises if the source returns a sequence as a next state, which is right only for chunks of one step."""
        for tensor, finals in self.own_states.items():
            returned = self.patch.scope.tensors.get(tensor.name + STATE_SUFFIX)
            if all(finals) and returned and self.tracker.has_steps(returned):
                raise Obstacle(f"output {returned.name!r} has a value for each step, so it cannot be the next state")

    def _write_along_time(self, layer: Recurrence, x: Stepped, valid: Stepped | None, rows: Axis) -> Run:
        """Writes a layer that starts from the states of the chunk before, and hands its final states on."""
        self.along_time.append(layer)
        states = [self._carried_state(layer, index, rows) for index in range(len(layer.initial))]
        run = plain_loop.write_loop(self.builder, layer, x, valid, tuple(state.start for state in states))
        for state, final in zip(states, run.final, strict=True):
            state.hand_on(final)
        # For a layer that starts from zeros, the previous output is the state.
        run = Run(
            {**run.sequences, "previous": run.sequences["state"]},
            {**run.last, "previous": run.last["state"]},
            tuple(run.final),
        )
        if valid and layer.given_states:
            repeated = {output.state for output in layer.outputs if _is_used(output) and output.emit == "previous"}
            for index in sorted(repeated):
                run = self._with_previous_output(run, layer, index, valid, rows)
        return run

    def _with_previous_output(self, run: Run, layer: Recurrence, index: int, valid: Stepped, rows: Axis) -> Run:
        """Corrects what masked steps repeat of state `index`, for a layer that does not start from zeros.

        Until a row's first valid step, the previous output is not the row's state. So it gets a state of its own.
        """
        builder = self.builder
        name, shown_before = self.store.new(
            self._owner_name(layer), layer.dtype, [rows, (layer.cell.state_sizes[index],)]
        )
        has_begun = plain_loop.is_positive(builder, plain_loop.valid_so_far(builder, valid))
        has_any_valid_step = builder.op("Gather", has_begun, -1)
        shown_last = builder.op("Where", has_any_valid_step, run.final[index], shown_before)
        self.store.hand_on(name, shown_last)
        finals = list(run.final)
        finals[index] = shown_last
        # Only the first state has a sequence.
        if index != 0:
            return run._replace(final=tuple(finals))
        # MNN's Where is wrong if it has to broadcast both its condition and a matrix.
        at_every_step = builder.op("Expand", shown_before, builder.op("Shape", run.sequences["state"]))
        sequence = builder.op("Where", has_begun, run.sequences["state"], at_every_step)
        return Run({**run.sequences, "previous": sequence}, {**run.last, "previous": shown_last}, tuple(finals))

    def _carried_state(self, layer: Recurrence, index: int, rows: Axis) -> _CarriedState:
        """Carries one state of a layer: in the source's own input for it if there is one, or else in a new input."""
        state = layer.initial[index]
        width = layer.cell.state_sizes[index]
        if state is None:
            name, value = self.store.new(self._owner_name(layer), layer.dtype, [rows, (width,)])
            return _CarriedState(value, functools.partial(self.store.hand_on, name))
        if state.tensor in self.tracker.finals or self.tracker.has_steps(state.tensor):
            raise Obstacle("starts from a state that depends on a whole sequence")
        if state.tensor in self.tracker.draws:
            raise Obstacle("starts from a random state, which each chunk would draw anew")
        slot = slot_of(state)
        if slot and slot.tensor in self.own_states:
            return self._carried_in_own_input(state, slot, rows, width)
        return self._carried_from_initial_value(layer, state, rows, width)

    def _carried_in_own_input(self, state: InitialState, slot: InputSlot, rows: Axis, width: int) -> _CarriedState:
        """Carries a state in the slice of the source's input that it starts from."""
        state_rows = self._rows_of(state)
        if labels_in([rows, state_rows]) and state_rows != rows:
            raise Obstacle(f"starts from {slot.tensor.name!r}, whose rows are not those of its input")
        finals = self.own_states[slot.tensor]

        def hand_on(final: str) -> None:
            finals[slot.position] = final

        slices = self.builder.op("Reshape", slot.tensor, [len(finals), -1, width])
        return _CarriedState(self.builder.op("Gather", slices, slot.position), hand_on)

    def _carried_from_initial_value(
        self, layer: Recurrence, state: InitialState, rows: Axis, width: int
    ) -> _CarriedState:
        """Carries a state in a new input, so that zeros in that input stand for the state's initial value.

        The input holds the difference from the initial value. If that value is huge, the input holds the state itself,
        and a second input tells whether this is the first chunk.
        """
        axes: list[Axis] = [rows, (width,)]
        name, value = self.store.new(self._owner_name(layer), layer.dtype, axes)
        initial = self._initial_matrix(state, rows)
        if is_too_large_to_subtract(state):
            has_run = self._has_run(self._owner_name(layer), layer.dtype, axes)
            start = self.builder.op("Where", has_run, value, initial)
            return _CarriedState(start, functools.partial(self.store.hand_on, name))
        warning = f"state {name!r} is relative to the initial state of layer {layer.name!r}"
        if state.tensor.varies:
            warning += ", so keep the inputs that this follows from the same for every chunk"
        self.warnings.append(warning)

        def hand_on_difference(final: str) -> None:
            self.store.hand_on(name, self.builder.op("Sub", final, initial))

        return _CarriedState(self.builder.op("Add", value, initial), hand_on_difference)

    def _has_run(self, owner: str, dtype: int, axes: list[Axis]) -> str:
        """Booleans that are false in the first chunk alone, by a new state that is all ones after it."""
        name, value = self.store.new(owner, dtype, axes)
        self.store.hand_on(name, self.builder.full(self.builder.op("Shape", value), 1, dtype))
        return self.builder.op("Greater", value, np.zeros((), numpy_type(dtype)))

    def _initial_matrix(self, state: InitialState, rows: Axis) -> str:
        """An initial state as a matrix that has the layer's rows, or one row for all. Raises if it has other rows."""
        tensor = state.tensor
        state_rows = self._rows_of(state)
        name = tensor.name
        self.tracker.require_no_step_count_in(tensor)
        if labels_in([rows]) and not state_rows and is_even(tensor, _rows_axis(state)):
            name = self.builder.slice(name, [0], [1], [_rows_axis(state)])
        elif labels_in([rows, state_rows]) and state_rows != rows:
            raise Obstacle(f"reads {tensor.name!r}, whose values differ along the batch")
        return matrix_of(self.builder, state, name)

    def _rows_of(self, state: InitialState) -> Axis:
        """What the rows of an initial state hold. Raises if another of its axes holds the batch or the steps."""
        axes = list(self.tracker.layout(state.tensor).axes)
        rows = axes.pop(_rows_axis(state))
        labels = labels_in(axes)
        if labels:
            raise Obstacle(f"starts from {state.tensor.name!r}, which has the {labels[0].name} beside its rows")
        return rows

    def _valid_steps(self, layer: Recurrence, x: Stepped, steps: Axis, rows: Axis) -> Stepped | None:
        """Booleans for the valid steps of this chunk, from the layer's mask or lengths. None if it has neither."""
        mask = layer.mask
        if mask is None:
            return None
        if isinstance(mask, StepMask):
            self._require_mask_of_input(layer, mask, steps, rows)
            return flags_of(self.builder, mask)
        forward = mask.mirrored(layer.steps) if layer.input.reverse else mask
        if forward != LengthMask(mask.tensor, inverted=mask.inverted):
            raise Obstacle("does not count its lengths from the first step")
        if steps and steps != (STEPS,):
            raise Obstacle("has lengths, and comes after a stride or a look-ahead, so a chunk cannot count them", STEPS)
        if steps:
            lengths = self.within_chunk(mask.tensor)
        else:
            if self.tracker.layout(mask.tensor).axes[0] != rows:
                raise Obstacle("has lengths whose rows are not those of its input")
            self.tracker.require_no_step_count_in(mask.tensor)
            lengths = mask.tensor.name
        return flags_below(self.builder, lengths, x, mask.inverted, mask.tensor.dtype)

    def _require_mask_of_input(self, layer: Recurrence, mask: StepMask, steps: Axis, rows: Axis) -> None:
        """Raises unless the mask has the same steps and rows as the layer's input, so that both are cut alike."""
        sequence = mask.sequence
        axes = self.tracker.layout(mask.tensor).axes
        if steps and not axes[sequence.steps_axis]:
            raise Obstacle("has a mask that is not known to have its steps; if it has, name both with --time-axis")
        has_its_steps = _can_wait_for(axes[sequence.steps_axis], steps)
        has_its_rows = axes[sequence.batch_axis] == rows or sequence.batch == 1
        # A mask that is less late than the input has another size symbol, though its label shows it to be as long.
        is_just_earlier = axes[sequence.steps_axis] != steps and sequence.first == 0
        has_all_steps = is_just_earlier or runs_whole(self.tracker, layer, sequence)
        is_whole = has_all_steps and sequence.reverse == layer.input.reverse
        if not (has_its_steps and has_its_rows and is_whole):
            raise Obstacle("has a mask whose steps or rows are not those of its input")

    def within_chunk(self, lengths: Tensor) -> str:
        """The lengths in their own type, read from an input that from now on counts the steps of each chunk."""
        if _is_sum_of_mask(lengths):
            remedy = advice.unless_given("repair", "; add --repair")
            raise Obstacle(f"has the sum of a mask as its lengths, which looks across time{remedy}")
        self.tracker.require_no_obstacle(lengths)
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
        # The casts are made again, since one to integers drops a fraction that would otherwise count as one more step.
        value = self.lengths[given]
        for dtype in reversed(casts):
            value = self.builder.cast(value, dtype)
        return value

    def _keeps_lengths(self, node: Node) -> bool:
        """Whether the node only reshapes, casts or sorts the lengths that it gets."""
        result = node.outputs[0]
        if node.op == "TopK":
            return result in self.tracker.sorted_by
        return (node.op in RESHAPES or node.op == "Cast") and result.dtype != TensorProto.BOOL

    def _owner_name(self, layer: Recurrence) -> str:
        """What a layer's states are named after: the last part of its name, or else its kind of cell."""
        return self.store.stem_for(layer, layer.name.rpartition("/")[2] or layer.cell.kind)


def _can_wait_for(mask_steps: Axis, steps: Axis) -> bool:
    """Whether a mask has the steps of a layer's input, and has them no later."""
    mask_label = steps_label(mask_steps)
    label = steps_label(steps)
    if mask_label is None or label is None:
        return mask_steps == steps
    return is_as_long(mask_label, label) and label.lead <= mask_label.lead <= 0


def _is_sum_of_mask(lengths: Tensor) -> bool:
    try:
        return count_behind(lengths) is not None
    except Unproved:
        return False


def _rows_axis(state: InitialState) -> int:
    """The axis of an initial state's tensor that counts rows: the first, unless states are stacked along that."""
    return 1 if state.slice_at and state.slice_at[0] == 0 else 0


def _is_used(output: Output) -> bool:
    """Whether anything reads a layer's output. One without a name is read by the next cell of a stack."""
    return output.tensor in output.tensor.scope.live or not output.tensor.name
