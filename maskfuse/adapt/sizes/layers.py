"""Writes recurrent layers for any batch and number of steps. A native op stays, and any other layer becomes a Loop."""

from __future__ import annotations

from maskfuse.adapt.padding.tracker import MayBeTheSteps
from maskfuse.adapt.sizes.measures import Measures
from maskfuse.adapt.sizes.tracker import SizeTracker, WeightForEachStep
from maskfuse.graph.labels import BATCH, Axis, holds, labels_in
from maskfuse.graph.native import BIAS, INITIAL_HIDDEN, KERNEL, LENGTHS, Native
from maskfuse.graph.operators import POSITION_CARRIERS
from maskfuse.graph.tracking import AxisLabels, Mixed, Obstacle, Untraceable, is_even
from maskfuse.graph.view import Node, Tensor, before
from maskfuse.ir.recurrence import CustomCell, InitialState, LengthMask, Output, Recurrence, StepMask
from maskfuse.lower import plain_loop
from maskfuse.lower.mask import Stepped, flags_below, flags_of
from maskfuse.lower.states import matrix_of
from maskfuse.match.timeline import axes_of, runs_whole


class LayerFreer:
    def __init__(self, tracker: SizeTracker, measures: Measures) -> None:
        self._tracker = tracker
        self._measures = measures
        self._patch = tracker.patch
        self._builder = tracker.patch.builder
        # The layers that have become Loops.
        self.rewritten: list[Recurrence] = []
        self._values: list[tuple[Output, str]] = []
        # The sequences between stacked cells, which have no name in the source.
        self._handed_over: dict[Tensor, str] = {}

    def free_native(self, node: Node) -> None:
        """Takes the old sizes out of the lengths and the initial states of an LSTM, a GRU or an RNN node."""
        native = Native(node)
        if native.is_batch_major or native.x.rank != 3:
            raise Untraceable("cannot be followed: it is batch-major, or the rank of its input is not known")
        if any(map(self._tracker.labelled, node.reads[KERNEL:BIAS])):
            raise WeightForEachStep()
        steps, rows = self._steps_and_rows(native.x, steps_axis=0)
        if native.lengths:
            self._patch.edit(node).input[LENGTHS] = self._native_lengths(native, native.lengths, steps, rows)
        for position, state in enumerate(native.initial, INITIAL_HIDDEN):
            if state and rows:
                is_zero = state.uniform == 0
                self._patch.edit(node).input[position] = "" if is_zero else self._with_rows(state, 1, rows)
        inputs = self._patch.edit(node).input
        while not inputs[-1]:
            inputs.pop()
        sequence, *finals = node.outputs
        self._tracker.record(sequence, AxisLabels((steps, (), rows, ())))
        for final in finals:
            self._tracker.record(final, AxisLabels(((), rows, ())))

    def _native_lengths(self, native: Native, lengths: Tensor, steps: Axis, rows: Axis) -> str:
        """The new `sequence_lens`. It is left out if it only says that every row has all the steps."""
        number = before(lengths, lambda node: node.op in POSITION_CARRIERS)
        if steps and self._measures.is_exactly(number, steps):
            return ""
        if isinstance(lengths.uniform, int) and self._measures.may_count_steps(lengths):
            # Lengths such as `min(steps, 50)` only look constant, and the graph computes them anew.
            return self._with_rows(lengths, 0, rows)
        if lengths.uniform == native.x.dim(0):
            return ""
        if steps and lengths.is_constant:
            raise MayBeTheSteps("has constant lengths")
        return self._with_rows(lengths, 0, rows)

    def _steps_and_rows(self, sequence: Tensor, steps_axis: int) -> tuple[Axis, Axis]:
        """What a layer's input holds on its axis of time and on its axis of the batch.

        Raises if the model's rows lie along any other axis than the batch, or its steps along the features.
        """
        axes = self._tracker.layout(sequence).axes
        steps = axes[steps_axis]
        if holds([steps, *axes[2:]], BATCH):
            raise Mixed(BATCH)
        if any(axes[2:]):
            raise WeightForEachStep()
        return steps, axes[1 - steps_axis]

    def _with_rows(self, tensor: Tensor, axis: int, rows: Axis) -> str:
        """A tensor with the layer's rows along an axis. If it has a fixed number of equal rows, one is repeated."""
        axes = list(self._tracker.layout(tensor).axes)
        if not axes:
            raise Untraceable(f"cannot be followed: the rank of {tensor.name!r} is not known")
        own_rows = axes.pop(axis)
        if any(axes) or own_rows not in ((), rows):
            raise Obstacle(f"reads {tensor.name!r}, whose rows are not those of its input")
        if own_rows == rows:
            return tensor.name
        if not is_even(tensor, axis):
            self._tracker.meets_values(tensor, labels_in([rows])[0])
        builder = self._builder
        sizes = [self._tracker.speller.size(rows) if index == axis else [1] for index in range(len(tensor.dims))]
        return builder.op("Expand", builder.slice(tensor, [0], [1], [axis]), builder.concat(sizes, 0))

    def free_layer(self, layer: Recurrence) -> None:
        """Writes a Loop or unrolled steps as a Loop over all the steps that its input turns out to have."""
        source = layer.input
        steps, rows = self._steps_and_rows(source.tensor, source.steps_axis)
        if not runs_whole(self._tracker, layer):
            raise Obstacle("reads only some of the steps")
        self._require_plain_cell(layer, rows)
        x = Stepped(self._handed_over.get(source.tensor, source.tensor.name), source.steps_axis)
        initial = []
        for state, width in zip(layer.initial, layer.cell.state_sizes, strict=True):
            zeros = plain_loop.zero_rows(self._builder, x, width, layer.dtype)
            initial.append(self._builder.op("Add", zeros, self._initial_matrix(state, rows)) if state else zeros)
        valid = self._valid_steps(layer, x, steps, rows)
        run = plain_loop.write_loop(self._builder, layer, x, valid, tuple(initial))
        self.rewritten.append(layer)
        for output in layer.outputs:
            if steps and output.step >= 0:
                obstacle = MayBeTheSteps(f"gives its step {output.step} alone")
                self._tracker.layouts[output.tensor] = obstacle.at(layer.node, f"layer {layer.name!r}")
            elif output.tensor in output.tensor.scope.live or not output.tensor.name:
                self._write_output(output, run)
                self._tracker.record(output.tensor, AxisLabels(axes_of(output, steps, rows)))

    def _write_output(self, output: Output, run: plain_loop.Run) -> None:
        value = plain_loop.value_of(self._builder, output, run)
        self._values.append((output, value))
        if not output.tensor.name:
            self._handed_over[output.tensor] = value

    def finish(self) -> None:
        """Gives the outputs of the new Loops their names in the source."""
        plain_loop.define_outputs(self._patch, self._values)

    def _require_plain_cell(self, layer: Recurrence, rows: Axis) -> None:
        """Raises if a custom cell reads something whose size will change, other than a row for each of its own."""
        cell = layer.cell
        if not isinstance(cell, CustomCell):
            return
        for tensor in cell.reads:
            axes = self._tracker.layout(tensor).axes
            own_rows = rows if tensor in cell.contexts else ()
            if tensor in self._measures or any(axes[1:]) or axes[:1] not in ((), (own_rows,)):
                raise Obstacle(f"reads {tensor.name!r} at every step, which depends on the batch or the steps")

    def _initial_matrix(self, state: InitialState, rows: Axis) -> str:
        is_stacked_first = state.slice_at is not None and state.slice_at[0] == 0
        name = self._with_rows(state.tensor, 1 if is_stacked_first else 0, rows)
        return matrix_of(self._builder, state, name)

    def _valid_steps(self, layer: Recurrence, x: Stepped, steps: Axis, rows: Axis) -> Stepped | None:
        """Booleans for the valid steps, from the layer's mask or lengths. None if it has neither."""
        mask = layer.mask
        if mask is None:
            return None
        if isinstance(mask, StepMask):
            sequence = mask.sequence
            has_same_axes = self._steps_and_rows(mask.tensor, sequence.steps_axis) == (steps, rows)
            runs_alike = runs_whole(self._tracker, layer, sequence) and sequence.reverse == layer.input.reverse
            if not has_same_axes or not runs_alike:
                raise Obstacle("has a mask whose steps or rows are not those of its input")
            return flags_of(self._builder, mask)
        forward = mask.mirrored(layer.steps) if layer.input.reverse else mask
        if forward != LengthMask(mask.tensor, inverted=mask.inverted) or (steps and mask.tensor.is_constant):
            raise MayBeTheSteps("has lengths that are constant, or do not count from the first step")
        lengths = self._with_rows(mask.tensor, 0, rows)
        return flags_below(self._builder, lengths, x, mask.inverted, mask.tensor.dtype)
