"""Works out which sequence each `--add-mask NAME` or `--add-mask NAME=INPUT` is for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse import advice
from maskfuse.adapt.padding.marks import LengthsMark, PaddedSequence, StepsMark, batch_axes_of
from maskfuse.adapt.padding.masking import Aim, Masking
from maskfuse.adapt.padding.walk import Walk
from maskfuse.adapt.time import Reading, ask_for_the_axis, axes_with, named_places, only_reading
from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.graph.model import Model
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, all_names
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Tensor
from maskfuse.match.sequences import Place, Sequences, steps_place
from maskfuse.match.timeline import TimeAxes, time_readings
from maskfuse.prepare.findings import Findings

_NO_LAYER = "no recurrent layer runs along the steps of an input"


@dataclass(frozen=True)
class _Request:
    """One value of `--add-mask`."""

    name: str
    # The input of that name, unless it is to be a new input of lengths.
    tensor: Tensor | None
    # The input whose steps it marks, if the user has named that.
    owner: Tensor | None

    @property
    def grid(self) -> Tensor | None:
        """The named input if it is a mask with a value for each step, and None if the request is for lengths."""
        return self.tensor if self.tensor and not _holds_lengths(self.tensor) else None


class Requests:
    def __init__(self, findings: Findings, time_axis: Mapping[str, int]) -> None:
        self._findings = findings
        self._model = findings.model
        self._layers = findings.layers_in(self._model.scope)
        self._sequences = Sequences(self._model.scope, self._layers)
        self._named = named_places(self._model, time_axis)
        self._trials: dict[Place, Walk] = {}

    def sequences_for(self, texts: Sequence[str]) -> list[PaddedSequence]:
        """The sequence that each value of the option asks to mask."""
        requests = [_parsed(self._model, text) for text in dict.fromkeys(texts)]
        sequences = [self._sequence_for(request) for request in requests]
        _require_one_mask_each(requests, sequences)
        if not self._named and not any(self._has_layers(sequence.time_axes) for sequence in sequences):
            raise self._why_no_layer(sequences[0].time_axes, requests[0])
        return sequences

    def _sequence_for(self, request: _Request) -> PaddedSequence:
        """The axes of time and batch that a request masks, with the lengths or the mask that marks the valid steps."""
        time_axes = dict(self._time_axes_for(request))
        grid = request.grid
        if grid is None:
            rows_of_lengths = [Place(request.tensor, 0)] if request.tensor else []
            batch_axes = batch_axes_of(time_axes, rows_of_lengths, self._layers, self._sequences)
            return PaddedSequence(time_axes, batch_axes, LengthsMark(request.name, request.tensor))
        if grid not in time_axes:
            for tensor, axis in axes_with([self._orient(grid, time_axes)], self._sequences).items():
                time_axes.setdefault(tensor, axis)
        batch_axes = batch_axes_of(time_axes, [], self._layers, self._sequences)
        return PaddedSequence(time_axes, batch_axes, StepsMark(grid, time_axes[grid], padding=0))

    def _time_axes_for(self, request: _Request) -> TimeAxes:
        """The axes that a request masks: those that the user has named, or else those that the layers run along."""
        named = [axes_with([place], self._sequences) for place in self._named]
        found = time_readings(self._sequences, self._layers)
        # An input that is known to be part of the sequence.
        anchor = request.owner or self._tied(request.grid, [*named, *found])
        if anchor:
            named = [axes for axes in named if anchor in axes]
            found = [axes for axes in found if anchor in axes]
        elif request.grid:
            named = [axes for axes in named if request.grid not in axes]
        if any(axes != named[0] for axes in named):
            raise _ask_for_the_owner(request, named)
        if named:
            return named[0]
        return self._along_the_layers(request, anchor, found)

    def _along_the_layers(self, request: _Request, anchor: Tensor | None, found: list[TimeAxes]) -> TimeAxes:
        """Picks from `found` the axes of time that recurrent layers run along.

        Raises unless just one choice is left.
        """
        with_layers = [axes for axes in found if self._has_layers(axes)]
        if not with_layers and anchor:
            return self._only_steps_of(anchor, found)
        if not with_layers:
            raise self._why_no_layer(found[0] if found else None, request)
        if anchor is None and self._has_several_sequences(with_layers):
            raise _ask_for_the_owner(request, with_layers)
        if anchor and anchor is request.grid and len(with_layers) == 1:
            return with_layers[0]
        return self._only_one_of(with_layers)

    def _tied(self, grid: Tensor | None, readings: list[TimeAxes]) -> Tensor | None:
        """Returns the mask `grid` if the graph shows which sequence it belongs to, and otherwise None.

        The graph shows it by reading the mask's values, or by sharing its steps with another input that a layer runs
        along.
        """
        if grid is None:
            return None
        is_read = grid in self._model.scope.live and any(user.op != "Shape" for user in grid.users)
        goes_with_others = any(grid in axes and len(axes) > 1 and self._has_layers(axes) for axes in readings)
        return grid if is_read or goes_with_others else None

    def _has_layers(self, time_axes: TimeAxes) -> bool:
        """Whether a recurrent layer runs along these axes."""
        return bool(self._trial(time_axes).layers.along_steps)

    def _has_several_sequences(self, with_layers: list[TimeAxes]) -> bool:
        """Whether layers run along more than one input, or may do so along one that could not be followed."""
        first = with_layers[0]
        if any(first.keys().isdisjoint(axes) for axes in with_layers):
            return True
        other_layers = self._trial(first).layers.apart
        if all(self._sequences.is_repetition(steps_place(layer.input)) for layer in other_layers):
            return False
        return any(tensor not in first and (tensor.rank or 0) > 1 for tensor, _ in self._sequences.input_axes)

    def _only_one_of(self, candidates: list[TimeAxes]) -> TimeAxes:
        """Picks the candidate that is time among axes of one input, such as frames and frequency, or asks the user.

        Layers along other inputs play no part in the choice.
        """
        readings = [
            Reading(axes, self._trial(axes).layers.crossing, apart=[], has_sequence_output=True) for axes in candidates
        ]
        reading = only_reading(readings, self._sequences)
        if reading is None:
            raise ask_for_the_axis("add a mask", candidates)
        return reading.time_axes

    def _only_steps_of(self, tensor: Tensor, found: list[TimeAxes]) -> TimeAxes:
        """The axes of time for an input that no layer is known to run along.

        Time is the input's only axis, or only dynamic axis, beside the batch. If there are several, the user is asked.
        """
        batch_axes = batch_axes_of({}, [], self._layers, self._sequences)
        sizes = tensor.dims
        other_axes = [axis for axis in range(len(sizes)) if axis != batch_axes.get(tensor, 0)]
        dynamic = [axis for axis in other_axes if not isinstance(sizes[axis], int)]
        axes = dynamic or other_axes
        if len(axes) == 1 and (tensor in batch_axes or not self._layers):
            return axes_with([Place(tensor, axes[0])], self._sequences)
        # Masking these axes will fail with the obstacle, which tells the user more than a question would.
        if found and self._obstacle_in(found[0]):
            return found[0]
        raise ask_for_the_axis("add a mask", ({tensor: axis} for axis in axes))

    def _orient(self, grid: Tensor, time_axes: TimeAxes) -> Place:
        """The axis of time in a mask that the graph does not tie to its sequence. It is (batch, steps) by default."""
        for place in self._named:
            if place.tensor is grid:
                return place
        lead, time_axis = next(iter(time_axes.items()))
        batch_axes = batch_axes_of(time_axes, [], self._layers, self._sequences)
        if grid in batch_axes:
            return Place(grid, 1 - batch_axes[grid])
        steps = lead.dim(time_axis)
        if isinstance(steps, int) and grid.dims.count(steps) == 1:
            return Place(grid, grid.dims.index(steps))
        if time_axis == 0:
            raise ask_for_the_axis("add a mask", [{grid: 1}, {grid: 0}])
        return Place(grid, 1)

    def _trial(self, time_axes: TimeAxes) -> Walk:
        """A cached trial walk that takes these axes as time, to see which layers and obstacles they reach.

        Made-up lengths stand in for the real mask.
        """
        lead = Place(*next(iter(time_axes.items())))
        if lead not in self._trials:
            batch_axes = batch_axes_of(time_axes, [], self._layers, self._sequences)
            sequence = PaddedSequence(time_axes, batch_axes, LengthsMark("lengths", None))
            masking = Masking(self._model, [sequence], Aim.ADD_MASK, is_compacted=False)
            self._trials[lead] = Walk(masking, self._findings, self._layers, {})
            self._trials[lead].run()
        return self._trials[lead]

    def _obstacle_in(self, time_axes: TimeAxes) -> Obstacle | None:
        """The first obstacle that an output runs into if these axes are masked, or None."""
        try:
            self._trial(time_axes).require_outputs()
        except Obstacle as obstacle:
            return obstacle
        return None

    def _why_no_layer(self, time_axes: TimeAxes | None, request: _Request) -> MaskfuseError:
        """The error for a request whose steps reach no recurrent layer. It names the obstacle, if there is one."""
        has_layers = bool(self._layers or self._findings.kept or self._findings.refused_natives)
        obstacle = self._obstacle_in(time_axes) if time_axes and has_layers else None
        if obstacle:
            return MaskfuseError(f"cannot add a mask: {obstacle}")
        if request.grid and self._layers:
            return UsageError(
                f"cannot add a mask: no recurrent layer runs along the steps of {request.name!r}; "
                f"if it marks the steps of another input, pass --add-mask {request.name}=INPUT"
            )
        remedy = advice.unless_given("time_axis", "name the axis with --time-axis", instead="name its axis of time too")
        return MaskfuseError(f"cannot add a mask: {_NO_LAYER}; to mask it all the same, {remedy}")


def _require_one_mask_each(requests: list[_Request], sequences: list[PaddedSequence]) -> None:
    """Raises if two requests mark the steps of the same input."""
    mask_of: dict[Tensor, str] = {}
    for request, sequence in zip(requests, sequences, strict=True):
        for tensor in sequence.time_axes:
            other = mask_of.setdefault(tensor, request.name)
            if other != request.name:
                raise UsageError(
                    f"cannot add a mask: {other!r} and {request.name!r} both mark the steps of {tensor.name!r}"
                )


def _parsed(model: Model, text: str) -> _Request:
    """Reads `NAME` or `NAME=INPUT`. Text that is the name of an input is taken whole, even if it has an `=`."""
    name, sign, owner = text.partition("=")
    if text in model.inputs or not sign:
        return _Request(text, _mask_input(model, text), None)
    if owner not in model.inputs:
        raise UsageError(f"cannot add a mask to {owner!r}: the model's inputs are {list(model.inputs)}")
    return _Request(name, _mask_input(model, name), model.scope.tensors[owner])


def _mask_input(model: Model, name: str) -> Tensor | None:
    """The input of this name, or None if the name is free for a new input of lengths.

    Raises if another tensor has the name, or if the input can hold neither lengths nor a mask.
    """
    if name not in model.inputs:
        if not name or name in all_names(model.graph) - {node.name for node in model.graph.node}:
            raise UsageError(
                f"cannot add a mask from {name!r}: name an input of the model, or a name that it does not use"
            )
        return None
    tensor = model.scope.tensors[name]
    is_grid = tensor.rank == 2 and tensor.dtype in INDEX_TYPES | FLOATS | {TensorProto.BOOL}
    if not is_grid and not _holds_lengths(tensor):
        raise UsageError(
            f"cannot add a mask from {name!r}: it must hold lengths (batch), or booleans or token ids (batch, steps)"
        )
    return tensor


def _holds_lengths(tensor: Tensor) -> bool:
    """Whether an input holds lengths: integers of shape (batch) or (batch, 1).

    A column that indexes a constant table is not lengths, but token ids of shape (steps, 1).
    """
    is_column = tensor.rank == 1 or tensor.dims[1:] == (1,)
    is_looked_up = tensor.rank == 2 and any(
        user.op == "Gather" and user.input(0).is_constant and user.input(1) is tensor for user in tensor.users
    )
    return tensor.dtype in INDEX_TYPES and is_column and not is_looked_up


def _ask_for_the_owner(request: _Request, readings: Sequence[TimeAxes]) -> MaskfuseError:
    """The error that asks the user which of several sequences a mask belongs to."""
    owners = dict.fromkeys(next(iter(time_axes)).name for time_axes in readings)
    flags = " or ".join(f"--add-mask {request.name}={owner}" for owner in owners)
    return UsageError(
        f"cannot add a mask: the model has several sequences, and nothing shows which of them {request.name!r} "
        f"belongs to; say so, as in {flags}"
    )
