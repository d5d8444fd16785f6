"""The sequences to mask, and the tensors that say which of their steps are valid."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.labels import Label
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Recurrence, Sequence, StepMask
from maskfuse.lower.mask import Stepped, flags_below, flags_of
from maskfuse.match.sequences import Place, Sequences, rows_place
from maskfuse.match.timeline import TimeAxes


@dataclass(frozen=True)
class LengthsMark:
    """An input with the number of valid steps in each row. They are the row's first steps."""

    name: str
    # None for an input that the source does not have.
    tensor: Tensor | None


@dataclass(frozen=True)
class StepsMark:
    """A tensor with one value for each step of each row."""

    tensor: Tensor
    time_axis: int
    # The value at a masked step.
    padding: bool | int = False
    # Whether it has the steps in the opposite order to the model's inputs.
    is_mirrored: bool = False

    def flags(self, builder: Builder) -> Stepped:
        """True at the valid steps, in the tensor's own order."""
        sequence = Sequence(self.tensor, batch_major=self.time_axis == 1, first=0, reverse=False)
        if self.tensor.dtype == TensorProto.BOOL:
            return flags_of(builder, StepMask(sequence, inverted=bool(self.padding)))
        return flags_of(builder, StepMask(sequence, padding=self.padding))


@dataclass(frozen=True, eq=False)
class PaddedSequence:
    """The input axes that are the steps of one sequence, and the tensor that says which steps are valid."""

    time_axes: TimeAxes
    # The axis of the rows in each input that has them.
    batch_axes: Mapping[Tensor, int]
    mark: LengthsMark | StepsMark
    # Whether the model is to be streamed next, which cuts the mask and the steps into the same chunks.
    is_streamed: bool = False

    @property
    def lead(self) -> Stepped:
        """The first input of the sequence, with its axis of time. It stands for all the others."""
        tensor, axis = next(iter(self.time_axes.items()))
        return Stepped(tensor.name, axis)

    @property
    def label(self) -> Label:
        """The label under which the tracker follows this sequence's steps."""
        return Label(f"steps of {self.lead.name!r}")

    @property
    def has_fixed_steps(self) -> bool:
        return any(isinstance(tensor.dim(axis), int) for tensor, axis in self.time_axes.items())

    def flags(self, builder: Builder) -> Stepped:
        """True at the valid steps, in the order of the model's inputs."""
        mark = self.mark
        if isinstance(mark, LengthsMark):
            return flags_below(builder, mark.tensor or mark.name, self.lead)
        flags = mark.flags(builder)
        if mark.is_mirrored:
            return Stepped(builder.flip(*flags), flags.axis)
        return flags


def batch_axes_of(
    time_axes: TimeAxes, also: Iterable[Place], layers: Iterable[Recurrence], sequences: Sequences
) -> dict[Tensor, int]:
    """The axes of the inputs that hold the rows: those that a layer's rows come from, and all that must equal them.

    Where no layer shows it, the batch of a sequence is its first axis other than time. A batch of 1 is not followed.
    """
    found: dict[Tensor, int] = {}

    def add(places: Iterable[Place]) -> None:
        for tensor, axis in places:
            if time_axes.get(tensor) != axis:
                found.setdefault(tensor, axis)

    for layer in layers:
        rows = sequences.inputs_along(rows_place(layer.input))
        if not time_axes or any(tensor in time_axes and time_axes[tensor] != axis for tensor, axis in rows):
            add(rows)
    defaults = [Place(tensor, 1 if axis == 0 else 0) for tensor, axis in time_axes.items() if (tensor.rank or 0) > 1]
    for place in (*defaults, *also):
        if place.tensor not in found:
            add(sequences.inputs_along(place))
    return {tensor: axis for tensor, axis in found.items() if tensor.dim(axis) != 1}
