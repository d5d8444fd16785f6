"""Decides which axis of which input is time. Where the graph leaves a doubt, the user has to say."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.graph.dims import Dim
from maskfuse.graph.model import Model
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.sequences import Place, Sequences, steps_place
from maskfuse.match.timeline import TimeAxes


@dataclass(frozen=True, eq=False)
class Reading:
    """One choice of the axes of time, and what following it through the graph has shown."""

    time_axes: TimeAxes
    # The layers that run along another axis of something that is computed from these steps.
    crossing: Sequence[Recurrence]
    # The layers that these steps never reach, since they run along another input.
    apart: Sequence[Recurrence]
    # Whether an output of the model has a value for each of these steps.
    has_sequence_output: bool

    @property
    def size(self) -> Dim:
        """The number of steps, if these axes are time."""
        tensor, axis = next(iter(self.time_axes.items()))
        return tensor.dim(axis)

    @property
    def is_dynamic(self) -> bool:
        """Whether the model leaves the number of steps open."""
        return not isinstance(self.size, int)

    def outweighs(self, other: Reading) -> bool:
        """Whether the graph shows that this reading's axes are time, and that those of `other` are not."""
        if self.time_axes.keys() & other.time_axes.keys():
            # Within one input, time may have any length, and an axis such as frequency has just one.
            return self.is_dynamic and not other.is_dynamic
        return self.has_sequence_output and not other.has_sequence_output

    def is_beyond_doubt(self, sequences: Sequences) -> bool:
        """Whether the graph rules out every other axis as time, even one that could not be streamed or masked."""
        if not self.is_dynamic and self.size != 1 and self._has_another_dynamic_axis():
            return False
        # Layers along another input make that input as likely to be time, unless only these steps reach an output.
        if self.apart and not self.has_sequence_output:
            return False
        if any(sequences.is_in_an_output(steps_place(layer.input)) for layer in self.apart):
            return False
        # A recurrent layer over a single step makes sense only as one frame of a signal.
        is_like_time = self.is_dynamic or self.size == 1
        return all(
            sequences.is_repetition(steps_place(layer.input)) or (is_like_time and isinstance(layer.steps, int))
            for layer in self.crossing
        )

    def _has_another_dynamic_axis(self) -> bool:
        """Whether the first input has a dynamic axis besides time and the batch, which is its first other axis."""
        tensor, time_axis = next(iter(self.time_axes.items()))
        other_sizes = [size for axis, size in enumerate(tensor.dims) if axis != time_axis]
        return not all(isinstance(size, int) for size in other_sizes[1:])


def only_reading(readings: Sequence[Reading], sequences: Sequences) -> Reading | None:
    """The reading that no other outweighs, if there is exactly one and it is beyond doubt. Otherwise None."""
    remaining = [reading for reading in readings if not any(other.outweighs(reading) for other in readings)]
    if len(remaining) == 1 and remaining[0].is_beyond_doubt(sequences):
        return remaining[0]
    return None


def named_places(model: Model, time_axis: Mapping[str, int]) -> list[Place]:
    """The axes that the user has said are time."""
    places = []
    for name, axis in time_axis.items():
        if name not in model.inputs:
            raise UsageError(f"--time-axis names {name!r}, but the model's inputs are {list(model.inputs)}")
        tensor = model.scope.tensors[name]
        rank = tensor.rank or 0
        if not -rank <= axis < rank:
            raise UsageError(f"--time-axis names axis {axis} of {name!r}, which is declared with {rank} axes")
        if rank < 2:
            raise UsageError(f"--time-axis names {name!r}, which has no axis for the batch beside it")
        places.append(Place(tensor, axis % rank))
    return places


def axes_with(places: Iterable[Place], sequences: Sequences) -> TimeAxes:
    """The given axes of inputs, and every other input axis that is proved to be as long as one of them."""
    given = list(places)
    time_axes: dict[Tensor, int] = dict(given)
    for place in given:
        for tensor, axis in sequences.inputs_along(place):
            time_axes.setdefault(tensor, axis)
    return time_axes


def ask_for_the_axis(job: str, readings: Iterable[TimeAxes]) -> MaskfuseError:
    """The error for a graph that leaves several readings. `job` is what cannot be done, such as "stream the model"."""
    leads = dict.fromkeys(next(iter(time_axes.items())) for time_axes in readings)
    flags = " or ".join(f"--time-axis {tensor.name}:{axis}" for tensor, axis in leads)
    return UsageError(
        f"cannot {job}: the graph does not show which axis of which input is time; "
        f"name each such axis with --time-axis NAME:N, as in {flags}"
    )
