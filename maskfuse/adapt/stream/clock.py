"""Tells a streamed model where in the signal a chunk stands. A model that never asks gets no node and no state."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.stream.states import StateStore
from maskfuse.adapt.stream.timing import delay_of, overlap_of
from maskfuse.graph.builder import Operand
from maskfuse.graph.labels import BATCH, STEPS, Axis, Factor, Label, labels_in
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Obstacle

# float32 counts exactly up to here, with room for the rounding of a division by the period.
_LONGEST_DELAY = 2**21


class ChunkSpeller(Respeller):
    """Writes nodes for the sizes of a chunk, in which a tensor has `steps / period` frames and its overlap."""

    def _number(self, factor: Factor) -> int | None:
        if isinstance(factor, Label) and factor.name == STEPS.name:
            return None
        return super()._number(factor)

    def _dynamic_size(self, factor: Factor) -> Operand:
        """The run-time size of a factor. For steps, it is the chunk's size at the label's rate, plus any overlap."""
        if not isinstance(factor, Label) or factor.name != STEPS.name:
            return super()._dynamic_size(factor)
        size: Operand = self.sizes[STEPS.name]
        if factor.period.numerator > 1:
            size = self.builder.op("Div", size, factor.period.numerator)
        if factor.period.denominator > 1:
            size = self.builder.op("Mul", size, factor.period.denominator)
        if overlap_of(factor):
            size = self.builder.op("Add", size, overlap_of(factor))
        return size


class Clock:
    """Counts the steps that came before this chunk, in states that start at zero."""

    def __init__(self, speller: Respeller, store: StateStore) -> None:
        self.speller = speller
        self.builder = speller.builder
        self.store = store
        self._has_rows = store.batch == BATCH
        # The longest delay that was asked about, in steps of the input. The counter stops growing there.
        self._limit = 0

    @functools.cached_property
    def _counter(self) -> tuple[str, str]:
        """The name and the value of the state that counts each row's first steps, as [rows, 1]."""
        rows: Axis = (BATCH,) if self._has_rows else (1,)
        return self.store.new(self.store.stem_for(self, "warm_up"), TensorProto.FLOAT, [rows, (1,)])

    @functools.cached_property
    def _elapsed(self) -> str:
        """The number of all earlier steps, as a one-element vector. An int64 lasts for millions of years of audio."""
        name, value = self.store.new("elapsed", TensorProto.INT64, [(1,)])
        self.store.hand_on(name, self.builder.op("Add", value, self.speller.size((STEPS,))))
        return value

    def finish(self) -> None:
        """Hands the counter on, if there is one."""
        if not self._limit:
            return
        name, value = self._counter
        steps = self.builder.cast(self.speller.size((STEPS,)), TensorProto.FLOAT)
        counted = self.builder.op("Add", value, steps)
        self.store.hand_on(name, self.builder.op("Min", counted, np.array(self._limit, np.float32)))

    def frame_numbers(self, label: Label) -> str:
        """The number in the whole run of each frame of this chunk. Frames from before the signal's start get 0."""
        builder = self.builder
        earlier = builder.op("Mul", builder.op("Div", self._elapsed, label.period.numerator), label.period.denominator)
        numbers = builder.op("Add", builder.count(self.speller.size((label,)), -delay_of(label)), earlier)
        return builder.floored(numbers, 0) if delay_of(label) else numbers

    def has_begun(self, axes: Sequence[Axis]) -> str:
        """Booleans that are false at the frames from before the signal's start. They broadcast to these axes."""
        label = _steps_among(axes)
        numbers = self._rows_by_frames(label, delay_of(label))
        return self._arranged(self.builder.op("Greater", numbers, np.array(delay_of(label) - 0.5, np.float32)), axes)

    def distances_to_start(self, axes: Sequence[Axis], delay: int) -> str:
        """Floats that say how far each frame lies before the signal's start, or 0. They broadcast to these axes."""
        builder = self.builder
        numbers = builder.op("Round", self._rows_by_frames(_steps_among(axes), delay))
        return self._arranged(builder.op("Relu", builder.op("Sub", np.array(delay, np.float32), numbers)), axes)

    def _rows_by_frames(self, label: Label, delay: int) -> str:
        """Floats of [rows, frames] that number the frames since the stream began. They are exact up to `delay`."""
        builder = self.builder
        self._limit = max(self._limit, math.ceil(delay * label.period), 1)
        if max(self._limit, delay) > _LONGEST_DELAY:
            raise Obstacle(f"would be {self._limit} steps late, which is too many to count", STEPS)
        _, earlier = self._counter
        if label.period != 1:
            earlier = builder.op("Mul", earlier, np.array(float(1 / label.period), np.float32))
        frames = builder.count(self.speller.size((label,)))
        return builder.op("Add", earlier, builder.cast(frames, TensorProto.FLOAT))

    def _arranged(self, grid: str, axes: Sequence[Axis]) -> str:
        """Makes a grid of [rows, frames] broadcast to these axes."""
        names = [label.name for label in labels_in(axes)]
        if self._has_rows and BATCH.name not in names:
            grid = self.builder.slice(grid, [0], [1], [0])
        elif BATCH.name in names and names.index(BATCH.name) > names.index(STEPS.name):
            grid = self.builder.swap(grid, 2)
        return self._spread(grid, axes)

    def _spread(self, grid: str, axes: Sequence[Axis]) -> str:
        """Gives the grid, whose labels are in the order of `axes`, their rank. Labels may share an axis with sizes."""
        builder = self.builder
        size = self.speller.size
        labelled = [axis if labels_in([axis]) else (1,) for axis in axes]
        if len(labelled) == 2 and all(len(axis) == 1 and labels_in([axis]) for axis in labelled):
            return grid
        factors = [factor for axis in labelled for factor in axis]
        thin = [size((factor,)) if isinstance(factor, Label) else [1] for factor in factors]
        grid = builder.op("Reshape", grid, builder.concat(thin, 0))
        if len(factors) == len(axes):
            return grid
        grid = builder.op("Expand", grid, builder.concat([size((factor,)) for factor in factors], 0))
        return builder.op("Reshape", grid, builder.concat([size(axis) for axis in labelled], 0))


def _steps_among(axes: Sequence[Axis]) -> Label:
    return next(label for label in labels_in(axes) if label.name == STEPS.name)
