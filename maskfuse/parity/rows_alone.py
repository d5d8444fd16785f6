"""The reference for a layer that was given a mask: the old model, on each row's valid steps alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maskfuse.graph.protos import Array, declared_shape
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Runner
from maskfuse.runtime.session import Rejected, Session

# Each row takes a run of its own.
_ROWS_PER_CASE = 6


class Place(NamedTuple):
    """Where a tensor has its rows and its steps."""

    batch_axis: int | None
    time_axis: int | None = None
    # The tensor of [batch, steps] that says which of those steps are valid.
    flags: str = ""
    is_mirrored: bool = False


@dataclass(frozen=True, kw_only=True)
class RowsAlone(Runner):
    """Its outputs are masked arrays, which leave out the padding and the rows that were not run."""

    places: Mapping[str, Place]
    # For each case: the flags, the tensors that are fed beside the inputs, and the outputs as the new model has them.
    seen: Mapping[Case, Mapping[str, Array]]
    # Whether the padding goes to the end, for a model that takes no other number of steps and is right on such rows.
    keeps_length: bool = False

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        seen = self.seen[case]
        if not set(self.model.outputs) <= self.places.keys() & seen.keys():
            raise Rejected("its rows and steps are not known")
        results = [np.ma.MaskedArray(np.zeros_like(seen[name]), mask=True) for name in self.model.outputs]
        grids = [seen[place.flags] for place in self.places.values() if place.flags]
        # A row without a valid step has nothing to be compared with.
        for row in np.flatnonzero(np.all([grid.any(axis=1) for grid in grids], axis=0))[:_ROWS_PER_CASE]:
            feeds = {
                name: self._alone(name, array, seen, row) for name, array in self.fed({**seen, **case.feeds}).items()
            }
            for name, result, answer in zip(self.model.outputs, results, session.run(feeds), strict=True):
                place = self.places[name]
                own, target = _rows_first(answer, place)[0], _rows_first(result, place)
                if place.time_axis is None:
                    target[row] = own
                else:
                    valid = self._valid(place, seen, row)
                    target[row, valid] = own[: valid.sum()]
        return list(results)

    def _valid(self, place: Place, seen: Mapping[str, Array], row: int) -> Array:
        return seen[place.flags][row, :: -1 if place.is_mirrored else 1]

    def _alone(self, name: str, array: Array, seen: Mapping[str, Array], row: int) -> Array:
        place = self.places.get(name, Place(None))
        if place.time_axis is not None:
            valid = self._valid(place, seen, row)
            array = array.take(
                np.argsort(~valid, kind="stable")[: None if self.keeps_length else valid.sum()], place.time_axis
            )
        if place.batch_axis is not None:
            fixed = (declared_shape(self.model.inputs[name]) or [None] * array.ndim)[place.batch_axis]
            array = array.take([row] * (fixed or 1), place.batch_axis)
        return array


def _rows_first(array: Any, place: Place) -> Any:
    """A view with the batch first, and then the steps."""
    first = [axis for axis in place[:2] if isinstance(axis, int)]
    return array.transpose([*first, *(axis for axis in range(array.ndim) if axis not in first)])
