"""The rule for recurrent layers. One that gets a mask is written as a plain Loop, which every target then fuses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from maskfuse.adapt.padding.held import Held
from maskfuse.adapt.padding.masking import Masking
from maskfuse.adapt.padding.tracker import ReadsPadding, steps_in
from maskfuse.adapt.padding.valid import aligned
from maskfuse.graph.builder import Builder
from maskfuse.graph.labels import BATCH, Axis, Label
from maskfuse.graph.tracking import AxisLabels, Obstacle
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Emit, LengthMask, Output, Recurrence
from maskfuse.lower import plain_loop
from maskfuse.lower.mask import Stepped
from maskfuse.lower.plain_loop import Run
from maskfuse.match.sequences import output_axes
from maskfuse.match.timeline import axes_of, runs_whole


class Repair(NamedTuple):
    """The mask that a repaired layer gets in place of its summed lengths, and what it emits at masked steps."""

    # In the order of the layer's input.
    flags: Stepped
    emit: Emit
    # Whether its mask is the one that the other nodes are held to.
    has_the_sequences_mask: bool


class Layers:
    def __init__(self, masking: Masking, repairs: Mapping[Recurrence, Repair]) -> None:
        self._masking = masking
        self._repairs = repairs
        self._tracker = masking.tracker
        self._builder = masking.builder
        self._values: list[tuple[Output, str]] = []
        # The sequences between stacked cells, which have no name in the source.
        self._handed_over: dict[Tensor, str] = {}
        self.along_steps: list[Recurrence] = []
        self.rewritten: list[Recurrence] = []
        # The layers that run along another axis of what is computed from the steps.
        self.crossing: list[Recurrence] = []
        # The layers that read no steps.
        self.apart: list[Recurrence] = []

    def follow(self, layer: Recurrence) -> None:
        """Gives a layer a mask if it runs along the steps and needs one, and records what its outputs hold.

        Raises an Obstacle if the layer cannot be made to ignore the padding.
        """
        if repair := self._repairs.get(layer):
            self._write(layer, repair.flags, repair.emit)
        axes = self._tracker.layout(layer.input.tensor).axes
        steps = axes[layer.input.steps_axis]
        rows = axes[layer.input.batch_axis]
        label = steps_in(steps)
        if label:
            self.along_steps.append(layer)
        elif steps_in(rows):
            self.crossing.append(layer)
        else:
            self.apart.append(layer)
        self._require_rows_apart(layer, steps, rows)
        if label is None:
            self._tracker.require_free([layer.steps])
        elif repair and not repair.has_the_sequences_mask:
            raise ReadsPadding(", since its mask is not that of the first layer along these steps")
        elif repair:
            self._record_held(layer, Held(0, is_certain=repair.emit == "zero"))
        elif self._masks_itself(layer, label):
            self._record_held(layer, Held(0), only="zero")
        else:
            self._add_mask(layer, label, rows)
            self._record_held(layer, Held(0), only="zero" if layer.mask else None)
        self._record_layouts(layer, steps, rows)

    def finish(self) -> None:
        """Replaces the outputs of all rewritten layers with the results of their new Loops."""
        plain_loop.define_outputs(self._masking.patch, self._values)

    def _require_rows_apart(self, layer: Recurrence, steps: Axis, rows: Axis) -> None:
        """Raises unless a layer keeps the model's rows apart, and reads the steps only as its input and its mask.

        `steps` and `rows` are what the layer's own axes of time and batch hold.
        """
        label = steps_in(steps)
        if any(self._tracker.layout(layer.input.tensor).axes[2:]) or BATCH in steps:
            raise Obstacle("does not keep the rows of the model's input apart")
        if label and (steps != (label,) or not runs_whole(self._tracker, layer)):
            raise Obstacle("does not run one step for each of the input's")
        if label and BATCH.name in self._tracker.sizes and BATCH not in rows:
            raise Obstacle("does not have the rows of the model's input")
        for tensor in (*(state.tensor for state in layer.given_states), *layer.cell.reads):
            if set(self._tracker.steps_axes(tensor).values()) - {steps_in(rows)} or self._tracker.counts_steps(tensor):
                raise ReadsPadding(f" through {tensor.name!r}")
        if layer.mask and layer not in self._repairs:
            mask_labels = set(self._tracker.steps_axes(layer.mask.tensor).values())
            other_sequences = {each.name for each in mask_labels} - {
                each.name for each in (label, steps_in(rows)) if each
            }
            if other_sequences or self._tracker.counts_steps(layer.mask.tensor):
                raise ReadsPadding(" through its mask")

    def _masks_itself(self, layer: Recurrence, label: Label) -> bool:
        """Whether the layer's own mask already leaves out every masked step."""
        mask = layer.mask
        if mask is None:
            return False
        if isinstance(mask, LengthMask):
            self._tracker.require_valid_steps_first()
            forward = mask.mirrored(layer.steps) if layer.input.reverse else mask
            is_plain = forward == LengthMask(mask.tensor) and not _has_reversed_output(layer)
            return is_plain and self._masking.steps_counted_by(mask.tensor) == label
        sequence = mask.sequence
        mask_label = self._tracker.steps_axes(mask.tensor).get(sequence.steps_axis)
        is_turned = sequence.reverse != layer.input.reverse
        if mask_label != replace(label, mirrored=label.mirrored != is_turned) or not sequence.is_whole(layer.steps):
            raise ReadsPadding(", since its own mask has other steps than its input")
        held = self._masking.held.at(mask.tensor, sequence.steps_axis)
        if (
            held is None
            or not held.is_certain
            or (_has_reversed_output(layer) and self._tracker.valid_steps_come_first)
        ):
            return False
        is_marked = bool(held.value) if mask.padding is None else held.value != mask.padding
        return is_marked == mask.inverted and not _shows_the_last_padded_step(layer)

    def _add_mask(self, layer: Recurrence, label: Label, rows: Axis) -> None:
        """Rewrites a layer so that it skips the masked steps of `label`, as well as any that it skipped before."""
        self._masking.require_results_may_change(", since it has no mask")
        builder = self._builder
        valid = self._masking.valid(label)
        flags = valid.flags
        # The layer's batch merges the model's rows with another axis, so each row's flags are repeated.
        if len(rows) > 1:
            axes = self._tracker.layout(layer.input.tensor).axes
            like = self._masking.placed(self._input_of(layer).name, axes[:2])
            flags = Stepped(aligned(builder, valid.grid, like, layer.input.steps_axis), layer.input.steps_axis)
        if layer.mask:
            self._add_to_own_mask(layer, flags, label, rows)
        else:
            self._write(layer, flags, "zero", label, rows)

    def _add_to_own_mask(self, layer: Recurrence, flags: Stepped, label: Label, rows: Axis) -> None:
        """Rewrites a layer that has a mask already, so that it runs only the steps that `flags` also says are valid."""
        builder = self._builder
        if _shows_the_last_padded_step(layer) or not layer.input.tensor.name:
            raise ReadsPadding(", and has a mask of its own")
        _, old_flags = plain_loop.whole_operands(builder, layer)
        assert old_flags is not None
        grid = flags.name if flags.axis == old_flags.axis else builder.swap(flags.name, 2)
        self._write(layer, Stepped(builder.op("And", old_flags.name, grid), old_flags.axis), None, label, rows)

    def _input_of(self, layer: Recurrence) -> Stepped:
        """A layer's input sequence in the new graph. For a stacked cell, it is the result of the Loop below."""
        source = layer.input
        return Stepped(self._handed_over.get(source.tensor) or self._builder.name(source.tensor), source.steps_axis)

    def _write(
        self, layer: Recurrence, flags: Stepped, emit: Emit | None, label: Label | None = None, rows: Axis = ()
    ) -> None:
        """Writes a layer as a Loop masked by `flags`, and keeps the new values of its outputs for `finish`.

        `emit` is what the sequence shows at a masked step; with None, each output shows what it did before. `label` and
        `rows` say what the layer's axes hold, and are not given for a repair.
        """
        builder = self._builder
        x = self._input_of(layer)
        initial = plain_loop.initial_states(builder, layer, x)
        # A stream would take the guard for a cut by the number of steps.
        if not any(sequence.is_streamed for sequence in self._masking.sequences):
            flags = _as_long_as(builder, flags, x)
        run = plain_loop.write_loop(builder, layer, x, flags, initial)
        for output in layer.outputs:
            if output.tensor.name and output.tensor not in output.tensor.scope.live:
                continue
            if label and _is_an_earlier_step(layer, output):
                continue
            value = self._value_of(output, run, emit, is_counted=label is not None)
            if label and _is_reversed(layer, output) and self._tracker.valid_steps_come_first:
                turned = self._masking.placed(value, axes_of(output, (label,), rows))
                value = self._masking.padding_to_the_end(turned, output_axes(output)[0] or 0, label)
            self._values.append((output, value))
            if not output.tensor.name:
                self._handed_over[output.tensor] = value
        self.rewritten.append(layer)

    def _value_of(self, output: Output, run: Run, emit: Emit | None, is_counted: bool) -> str:
        """Writes one output of a rewritten layer. With `is_counted`, an output of one step is the last valid step's."""
        if is_counted:
            output = replace(output, step=-1)
        if emit is not None:
            is_final = output.part != "sequence" and output.step < 0
            output = replace(output, emit="state" if is_final else emit)
        return plain_loop.value_of(self._builder, output, run)

    def _record_held(self, layer: Recurrence, held: Held, only: Emit | None = None) -> None:
        """Records that a layer's output sequences hold `held` at masked steps.

        With `only`, this is recorded just for the outputs that emit in that way.
        """
        for output in layer.outputs:
            steps_axis, _ = output_axes(output)
            if steps_axis is not None and only in (None, output.emit):
                self._masking.held.record(output.tensor, steps_axis, held)

    def _record_layouts(self, layer: Recurrence, steps: Axis, rows: Axis) -> None:
        """Records which axes of each output of a layer hold the steps and the rows.

        `steps` and `rows` are what the layer's input has on its axes of time and batch. An output of a fixed step
        before the last is recorded as an obstacle, which matters only if it is used.
        """
        label = steps_in(steps)
        for output in layer.outputs:
            if label and layer not in self._repairs and _is_an_earlier_step(layer, output):
                obstacle = Obstacle("gives the output of a fixed step, which a shorter row does not have")
                self._tracker.layouts[output.tensor] = obstacle.at(layer.node, f"layer {layer.name!r}")
                continue
            output_steps = steps
            # Where the valid steps come first, `_write` has moved them to the front again, and the label stays.
            if label and _is_reversed(layer, output) and not self._tracker.valid_steps_come_first:
                output_steps = (replace(label, mirrored=not label.mirrored),)
            layout = AxisLabels(axes_of(output, output_steps, rows))
            # The two directions of a bidirectional node share an output tensor, so it is recorded twice.
            if self._tracker.layouts.get(output.tensor, layout) != layout:
                raise ReadsPadding(", since its two directions give their steps in different orders")
            self._tracker.record(output.tensor, layout)


def _is_reversed(layer: Recurrence, output: Output) -> bool:
    """Whether a sequence has its steps in the opposite order to the layer's input."""
    return output.part == "sequence" and output.reverse != layer.input.reverse


def _is_an_earlier_step(layer: Recurrence, output: Output) -> bool:
    """Whether an output is that of one step of an unrolled layer, other than the last."""
    return output.part == "step" and output.step >= 0 and output.step != layer.steps - 1


def _has_reversed_output(layer: Recurrence) -> bool:
    """Whether a layer has a used output sequence whose steps are in the opposite order to its input's."""
    return any(_is_reversed(layer, output) for output in _live_outputs(layer))


def _shows_the_last_padded_step(layer: Recurrence) -> bool:
    """Whether an output is what the layer emits at its last step, which is zeros if that step is masked."""
    return any(output.part == "step" and output.emit == "zero" for output in _live_outputs(layer))


def _live_outputs(layer: Recurrence) -> list[Output]:
    return [output for output in layer.outputs if output.tensor in output.tensor.scope.live]


def _as_long_as(builder: Builder, flags: Stepped, x: Stepped) -> Stepped:
    """The flags, in a form that fails at run time if they have another number of steps than the sequence."""
    steps = builder.axis_size(*x)
    surplus = builder.op("Abs", builder.op("Sub", builder.axis_size(*flags), steps))
    # Any index but 0 is out of range, so this Gather fails unless the two numbers of steps are equal.
    zero = builder.op("Gather", [0], surplus)
    return Stepped(builder.slice(flags.name, zero, steps, [flags.axis]), flags.axis)
