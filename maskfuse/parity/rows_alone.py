"""The reference for a model that was made blind to its padding: the old model, on each row's valid steps alone."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from maskfuse.graph.labels import BATCH, Axis, Factor, Label, labels_in
from maskfuse.graph.protos import Array, declared_shape
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Runner
from maskfuse.runtime.session import Rejected, Session

# Each row takes a run of its own.
_ROWS_PER_CASE = 6


class Padded(NamedTuple):
    """One case with its padding."""

    # What the reference is fed a row of, and tensors that have the shapes and types of its outputs.
    tensors: Mapping[str, Array]
    # For each sequence, [batch, steps] that is true at the valid steps.
    grids: Mapping[Label, Array]


@dataclass(frozen=True, kw_only=True)
class RowsAlone(Runner):
    """Its outputs are masked arrays, which leave out the padding and the rows that were not run."""

    # What each axis of its inputs and outputs holds.
    axes: Mapping[str, Sequence[Axis]]
    padded: Mapping[Case, Padded]
    # For each sequence, the fewest valid steps that the model can be run on.
    fewest_steps: Mapping[Label, int]

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        tensors, grids = self.padded[case]
        results = [np.ma.MaskedArray(np.zeros_like(tensors[name]), mask=True) for name in self.model.outputs]
        is_long_enough = [grid.sum(axis=1) >= self.fewest_steps[label] for label, grid in grids.items()]
        batch = len(is_long_enough[0])
        rows_run = 0
        for row in np.flatnonzero(np.all(is_long_enough, axis=0))[:_ROWS_PER_CASE]:
            valid = {label: grid[row] for label, grid in grids.items()}
            feeds = {name: self._alone(name, array, row, valid) for name, array in self.fed(tensors).items()}
            # The source need not take every row, for example one with fewer steps than its own lengths say.
            with contextlib.suppress(Rejected):
                answers = session.run(feeds)
                for name, result, answer in zip(self.model.outputs, results, answers, strict=True):
                    self._put_back(name, result, answer, _Row(row, batch, valid))
                rows_run += 1
        if not rows_run:
            raise Rejected("it takes no row of these inputs alone")
        return list(results)

    def _alone(self, name: str, array: Array, row: int, valid: Mapping[Label, Array]) -> Array:
        """A model whose batch is fixed gets that many copies of the row."""
        declared = declared_shape(self.model.inputs[name]) or [None] * array.ndim
        for index, axis in enumerate(self.axes.get(name, ())):
            for label in labels_in([axis]):
                taken = [row] * (declared[index] or 1) if label == BATCH else _places(label, valid)
                array = array.take(taken, index)
        return array

    def _put_back(self, name: str, result: Any, answer: Array, row: _Row) -> None:
        axes = self.axes[name]
        factors = [factor for axis in axes for factor in axis or (None,)]
        target = result.reshape(_split(result.shape, axes, row.batch))
        source = answer.reshape(_split(answer.shape, axes, self._copies()))
        places: list[Any] = []
        for index, factor in enumerate(factors):
            if factor == BATCH:
                source = source.take([0], index)
                places.append([row.number])
            elif isinstance(factor, Label) and replace(factor, mirrored=False) in row.valid:
                places.append(_places(factor, row.valid))
            else:
                # Where a window has changed the number of steps, the valid ones come first.
                places.append(np.arange(source.shape[index]))
        target[np.ix_(*places)] = source

    def _copies(self) -> int:
        """How many copies of a row the model is run on."""
        for name, value in self.model.inputs.items():
            for axis, size in zip(self.axes.get(name, ()), declared_shape(value) or (), strict=False):
                if axis == (BATCH,) and size:
                    return size
        return 1


class _Row(NamedTuple):
    number: int
    batch: int
    valid: Mapping[Label, Array]


def _places(label: Label, valid: Mapping[Label, Array]) -> Array:
    flags = valid[replace(label, mirrored=False)]
    return np.flatnonzero(flags[::-1] if label.mirrored else flags)


def _split(shape: Sequence[int], axes: Sequence[Axis], batch: int) -> list[int]:
    """A shape with one axis for each factor of an axis that merges several."""

    def known(factor: Factor) -> int | None:
        if factor == BATCH:
            return batch
        return factor if isinstance(factor, int) else None

    sizes = []
    for size, axis in zip(shape, axes, strict=True):
        numbers = [known(factor) for factor in axis] or [size]
        rest = size // int(np.prod([number for number in numbers if number]))
        sizes += [number or rest for number in numbers]
    return sizes
