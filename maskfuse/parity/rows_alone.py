"""The reference for a model that was made blind to its padding: the old model, on each row's valid steps alone."""

from __future__ import annotations

import contextlib
import math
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

    # The reference's inputs for the whole batch, and tensors that have the shapes and types of its outputs.
    tensors: Mapping[str, Array]
    # For each sequence, [batch, steps] that is true at the valid steps.
    grids: Mapping[Label, Array]


class _Row(NamedTuple):
    """One row of a padded batch."""

    number: int
    # How many rows the batch has.
    batch: int
    # For each sequence, a vector that is true at this row's valid steps.
    valid: Mapping[Label, Array]

    def valid_positions(self, sequence: Label) -> Array:
        """The positions of the valid steps along an axis of this sequence, which may run backwards."""
        flags = self.valid[replace(sequence, mirrored=False)]
        return np.flatnonzero(flags[::-1] if sequence.mirrored else flags)


@dataclass(frozen=True, kw_only=True)
class RowsAlone(Runner):
    """Runs a model on one row at a time, without that row's padding, and puts the results back into padded form.

    The outputs are masked arrays, which leave out the padding and the rows that were not run.
    """

    # What each axis of the model's inputs and outputs holds.
    axes: Mapping[str, Sequence[Axis]]
    padded: Mapping[Case, Padded]
    # For each sequence, the fewest valid steps that the model can be run on.
    fewest_steps: Mapping[Label, int]

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        """Runs the model on each row's valid steps alone, and puts the results into arrays of the padded shape.

        Elements that no run gives stay masked. Raises Rejected if the model accepts no row.
        """
        tensors, grids = self.padded[case]
        if not set(self.model.outputs) <= self.axes.keys() & tensors.keys():
            raise Rejected("the rows and steps of an inner tensor are not known")
        results = [np.ma.MaskedArray(np.zeros_like(tensors[name]), mask=True) for name in self.model.outputs]
        rows_run = 0
        for row in self._rows_to_run(grids):
            feeds = {name: self._input_for_row(name, array, row) for name, array in self.fed(tensors).items()}
            # The source need not take every row, for example one with fewer steps than its own lengths say.
            with contextlib.suppress(Rejected):
                answers = session.run(feeds)
                for name, result, answer in zip(self.model.outputs, results, answers, strict=True):
                    self._put_back(name, result, answer, row)
                rows_run += 1
        if not rows_run:
            raise Rejected("it takes no row of these inputs alone")
        return list(results)

    def _rows_to_run(self, grids: Mapping[Label, Array]) -> list[_Row]:
        """The first few rows that have enough valid steps in every sequence."""
        is_long_enough = [grid.sum(axis=1) >= self.fewest_steps[label] for label, grid in grids.items()]
        batch = len(is_long_enough[0])
        usable = np.flatnonzero(np.all(is_long_enough, axis=0))
        rows = []
        for number in usable[:_ROWS_PER_CASE]:
            valid = {label: grid[number] for label, grid in grids.items()}
            rows.append(_Row(number, batch, valid))
        return rows

    def _input_for_row(self, name: str, array: Array, row: _Row) -> Array:
        """Cuts an input down to one row's valid steps. A model with a fixed batch gets that many copies of the row."""
        declared = declared_shape(self.model.inputs[name]) or [None] * array.ndim
        for index, axis in enumerate(self.axes.get(name, ())):
            for label in labels_in([axis]):
                if label == BATCH:
                    copies = declared[index] or 1
                    array = array.take([row.number] * copies, index)
                else:
                    array = array.take(row.valid_positions(label), index)
        return array

    def _put_back(self, name: str, result: Any, answer: Array, row: _Row) -> None:
        """Writes the model's `answer` for one row into `result`, the padded output, at that row's valid steps."""
        axes = self.axes[name]
        # Both arrays are seen with one axis for each factor, since an axis may merge rows and steps.
        factors: list[Factor | None] = []
        for axis in axes:
            factors += axis or [None]
        target = result.reshape(_unmerged_shape(result.shape, axes, row.batch))
        source = answer.reshape(_unmerged_shape(answer.shape, axes, self._copies()))
        positions: list[Any] = []
        for index, factor in enumerate(factors):
            if factor == BATCH:
                source = source.take([0], index)
                positions.append([row.number])
            elif isinstance(factor, Label) and replace(factor, mirrored=False) in row.valid:
                positions.append(row.valid_positions(factor))
            else:
                # Where a window has changed the number of steps, the valid ones come first.
                positions.append(np.arange(source.shape[index]))
        target[np.ix_(*positions)] = source

    def _copies(self) -> int:
        """How many copies of a row the model is run on: its fixed batch, or else 1."""
        for name, value in self.model.inputs.items():
            sizes = declared_shape(value) or []
            for axis, size in zip(self.axes.get(name, ()), sizes, strict=False):
                if axis == (BATCH,) and size:
                    return size
        return 1


def _unmerged_shape(shape: Sequence[int], axes: Sequence[Axis], batch: int) -> list[int]:
    """The shape in which each axis that merges several factors, such as rows and steps, is split into them."""
    sizes = []
    for size, axis in zip(shape, axes, strict=True):
        factor_sizes = [_known_size(factor, batch) for factor in axis] or [size]
        # A factor of unknown size gets what the others leave.
        rest = size // math.prod(known for known in factor_sizes if known)
        sizes += [known or rest for known in factor_sizes]
    return sizes


def _known_size(factor: Factor, batch: int) -> int | None:
    if factor == BATCH:
        return batch
    return factor if isinstance(factor, int) else None
