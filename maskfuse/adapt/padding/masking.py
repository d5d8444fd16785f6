"""The state that the rules share while they go through one graph."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.padding.held import VERY_LOW, Held, HeldValues
from maskfuse.adapt.padding.marks import LengthsMark, PaddedSequence, StepsMark
from maskfuse.adapt.padding.tracker import Crossing, PaddingTracker, ReadsPadding
from maskfuse.adapt.padding.valid import Placed, Resizing, ValidSteps, aligned, rearranged
from maskfuse.graph.builder import Operand
from maskfuse.graph.labels import BATCH, Axis, Label, holds
from maskfuse.graph.model import Model
from maskfuse.graph.operators import RESHAPES
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, Tensor, before
from maskfuse.match.lengths import Count, Unproved, count_behind


class Aim(enum.Enum):
    """What the masking is for, which decides how much the rules may change."""

    # Any node may change.
    ADD_MASK = enum.auto()
    # The source is right on rows that are padded at the end, so no result of such a row may change.
    REPAIR = enum.auto()
    # The user has said what the layers emit at masked steps, and the other nodes go on reading that.
    REPAIR_LAYERS = enum.auto()


class Masking:
    """The patch that is being written, and what is known so far of each tensor's axes and masked steps."""

    def __init__(self, model: Model, sequences: Sequence[PaddedSequence], aim: Aim, is_compacted: bool) -> None:
        """With `is_compacted`, the graph will get its inputs with the valid steps moved to the front."""
        self.model = model
        self.sequences = sequences
        self.aim = aim
        self.patch = Patch(model.scope)
        self.builder = self.patch.builder
        has_only_lengths = all(isinstance(sequence.mark, LengthsMark) for sequence in sequences)
        self.tracker = PaddingTracker(valid_steps_come_first=is_compacted or has_only_lengths)
        self.held = HeldValues(self.tracker)
        self._valid: dict[Label, ValidSteps] = {}
        self._start_labels()
        for sequence in sequences:
            self._start_valid_steps(sequence, is_compacted)

    def _start_labels(self) -> None:
        """Tells the tracker which axes of the model's inputs hold the rows, and which the steps of each sequence."""
        labels: dict[Tensor, dict[int, Label]] = {}
        for sequence in self.sequences:
            for tensor, axis in sequence.batch_axes.items():
                labels.setdefault(tensor, {})[axis] = BATCH
            for tensor, axis in sequence.time_axes.items():
                labels.setdefault(tensor, {})[axis] = sequence.label
        for tensor, label_by_axis in labels.items():
            self.tracker.start(tensor, label_by_axis)

    def _start_valid_steps(self, sequence: PaddedSequence, is_compacted: bool) -> None:
        """Writes the flags of a sequence's valid steps, and records what its mask holds at the masked ones."""
        mark = sequence.mark
        valid = ValidSteps(self.builder, sequence.flags(self.builder), come_first=isinstance(mark, LengthsMark))
        if isinstance(mark, StepsMark):
            self.held.record_mask(mark.tensor, mark.time_axis, mark.padding)
            valid = valid.moved_to_the_front() if is_compacted else valid
        self._valid[sequence.label] = valid

    # The valid steps.

    def valid(self, label: Label) -> ValidSteps:
        """The valid steps of a label. Those of a mirrored label are written when they are first asked for."""
        if label not in self._valid:
            self._valid[label] = self._valid[replace(label, mirrored=False)].mirrored()
        return self._valid[label]

    def steps_counted_by(self, lengths: Tensor) -> Label | None:
        """The label of the sequence whose number of valid steps `lengths` holds for each row, or None."""
        given = before(lengths, lambda node: node.op in RESHAPES or node.op == "Cast")
        try:
            count = count_behind(lengths)
        except Unproved:
            count = None
        for sequence in self.sequences:
            mark = sequence.mark
            if isinstance(mark, LengthsMark) and mark.tensor is given:
                return sequence.label
            if isinstance(mark, StepsMark) and count == Count(mark.tensor, mark.time_axis, bool(mark.padding), lengths):
                return sequence.label
        return None

    def resized(self, label: Label, resizing: Resizing, result: Tensor, axis: int) -> Label:
        """The label of a result whose number of steps a node has changed. Two equal changes give one label."""
        self.tracker.require_valid_steps_first()
        if resizing.times == resizing.over == 1:
            new_label = replace(label, trail=label.trail + resizing.added)
        else:
            change = f"{label.trail:+} * {resizing.times} {resizing.added:+} // {resizing.over}"
            new_label = Label(f"{label.name} ({change})")
            self.tracker.sizes.setdefault(new_label.name, result.dim(axis))
        if new_label not in self._valid:
            self._valid[new_label] = self.valid(label).resized(resizing)
        return new_label

    def fewest_steps(self, sequence: PaddedSequence) -> int:
        """How many valid steps a row needs for every window on its way to give a step."""
        derived_steps = [valid for label, valid in self._valid.items() if label.name.startswith(sequence.label.name)]

        def is_enough(steps: int, valid: ValidSteps) -> bool:
            for resizing in valid.resizings:
                steps = resizing.applied_to(steps)
            return steps > 0

        steps = 1
        while not all(is_enough(steps, valid) for valid in derived_steps):
            steps += 1
        return steps

    def placed(self, name: str, axes: Sequence[Axis]) -> Placed:
        """Pairs a tensor's name with its axes. Raises if the model has a batch and the tensor has no axis for it."""
        if BATCH.name in self.tracker.sizes and not holds(axes, BATCH):
            raise Obstacle("has no axis for the batch, and its results would differ from row to row")
        return Placed(name, axes)

    def input_of(self, node: Node, position: int) -> Placed:
        """A node's input with its axes, under the name that it has after the edits of earlier rules."""
        name = self.patch.edit(node).input[position]
        return self.placed(name, self.tracker.layout(node.input(position)).axes)

    def padding_to_the_end(self, data: Placed, time_axis: int, label: Label) -> str:
        """Rotates each row of a reversed sequence, whose padding is in front, so that its valid steps come first."""
        builder = self.builder
        valid = self.valid(replace(label, mirrored=False))
        past_the_end = builder.op("Sub", valid.positions, valid.lengths)
        index = builder.op("Where", valid.grid, builder.op("Add", past_the_end, valid.size), past_the_end)
        return rearranged(builder, data, time_axis, index)

    # Filling the padding.

    def require_results_may_change(self, how: str = "") -> None:
        """Raises ReadsPadding unless the aim is to add a mask.

        A rule calls this before it changes the results of rows that are padded at the end, which a repair must not do.
        `how` is added to the message.
        """
        if self.aim is not Aim.ADD_MASK:
            raise ReadsPadding(how)

    def holds(self, node: Node, crossing: Crossing, value: float) -> Held | None:
        """What a node's input holds at masked steps, if that is `value` or acts like it, and otherwise None.

        A huge number acts like the infinity of its sign.
        """
        held = self.held.at(node.input(crossing.position), crossing.axis)
        if held and (held.value == value or (math.isinf(value) and held.value * math.copysign(1, -value) <= VERY_LOW)):
            return held
        return None

    def neutralise(self, node: Node, crossing: Crossing, neutral: float) -> None:
        """Makes a node's input hold `neutral` at masked steps, so that the padding does not affect the result."""
        held = self.holds(node, crossing, neutral)
        if held and held.is_certain and held.value == neutral:
            return
        if not held or self.aim is Aim.REPAIR_LAYERS:
            self.require_results_may_change()
        dtype = node.input(crossing.position).dtype
        if held and self.aim is Aim.REPAIR:
            # The node sees what it saw in the source, though the layers may now emit something else there.
            self.fill(node, crossing, _finite(held.value, dtype))
        elif node.op == "Softmax":
            self._hide_scores(node, crossing, dtype)
        else:
            self.fill(node, crossing, _finite(neutral, dtype))

    def _hide_scores(self, node: Node, crossing: Crossing, dtype: int) -> None:
        """Sets the scores of a Softmax to minus infinity at masked steps, below any that the model itself lowers.

        A row without valid steps keeps its scores, since it would otherwise give NaN.
        """
        builder = self.builder
        valid = self.valid(crossing.label)
        scores = self.input_of(node, crossing.position)
        is_kept = valid.grid_with_empty_rows
        lowest = np.array(-math.inf, numpy_type(dtype))
        hidden = builder.op("Where", aligned(builder, is_kept, scores, crossing.axis), scores.name, lowest)
        self.patch.edit(node).input[crossing.position] = hidden

    def fill(self, node: Node, crossing: Crossing, value: Operand) -> None:
        """Rewires a node so that the crossing's input holds `value` at the masked steps."""
        data = self.input_of(node, crossing.position)
        is_valid = aligned(self.builder, self.valid(crossing.label).grid, data, crossing.axis)
        dtype = node.input(crossing.position).dtype
        self.patch.edit(node).input[crossing.position] = self.select(is_valid, data.name, value, dtype)

    def select(self, condition: str, if_true: Operand, if_false: Operand, dtype: int) -> str:
        """Writes an element-wise choice between two values.

        It is never a product, since the padding may hold a NaN. Booleans take And and Or, since ONNX Runtime has no
        Where for them.
        """
        builder = self.builder
        if dtype != TensorProto.BOOL:
            return builder.op("Where", condition, if_true, if_false)
        otherwise = builder.op("And", builder.op("Not", condition), if_false)
        return builder.op("Or", builder.op("And", condition, if_true), otherwise)


def _finite(number: float, dtype: int) -> Operand:
    """A scalar of the type. An infinity becomes the type's limit, so that a row without valid steps gives no NaN."""
    if not dtype:
        raise Obstacle("cannot be followed: the type of its input is not known")
    kind = numpy_type(dtype)
    if not math.isinf(number):
        return np.array(number, kind)
    if dtype == TensorProto.BOOL:
        return np.array(number > 0)
    limits = np.iinfo(kind) if kind.kind in "iu" else np.finfo(kind)
    return np.array(limits.max if number > 0 else limits.min, kind)
