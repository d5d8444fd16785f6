"""Feeds a whole sequence to a streamed model chunk by chunk, and carries its states from each chunk to the next."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from maskfuse.graph.labels import BATCH
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.protos import Array, declared_shape, numpy_type
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.inputs.usage import batch_axis_beside
from maskfuse.parity.runners import Runner
from maskfuse.runtime.session import Session


@dataclass(frozen=True)
class Chunking:
    """How a streamed model is fed."""

    # The inputs whose next values are the outputs of the same name plus `STATE_SUFFIX`.
    states: Sequence[str]
    # The axis of time of each input that is fed in chunks.
    time_axes: Mapping[str, int]
    # The inputs that count a chunk's valid steps.
    lengths: Sequence[str] = ()
    # The numbers of steps of successive chunks. The list repeats.
    sizes: Sequence[int] = (1, 3, 1, 2, 8, 50)

    def steps_of(self, feeds: Mapping[str, Array]) -> int:
        """The number of steps of the shortest input that is fed in chunks."""
        return min(self._step_counts(feeds))

    def bounds(self, feeds: Mapping[str, Array]) -> list[tuple[int, int]]:
        """Where each chunk starts and ends. The last one holds all that is left of each input, however long."""
        step_counts = self._step_counts(feeds)
        bounds = []
        start = 0
        for size in itertools.cycle(self.sizes):
            if start + size >= min(step_counts):
                break
            bounds.append((start, start + size))
            start += size
        bounds.append((start, max(step_counts)))
        return bounds

    def has_one_batch(self, feeds: Mapping[str, Array]) -> bool:
        """Whether all inputs that are fed in chunks have the same batch, as the states of a stream require."""
        return len(set(self._batches(feeds))) == 1

    def fixed_size(self, model: Model) -> int | None:
        """The number of steps in a chunk, if the model takes no other number."""
        name, time_axis = next(iter(self.time_axes.items()))
        sizes = declared_shape(model.inputs[name]) or []
        return sizes[time_axis] if time_axis < len(sizes) else None

    def with_zero_states(self, model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The feeds, with zeros for each state that they lack."""
        batch = self._batches(feeds)[0]
        zeros = {}
        for name in self.states:
            value = model.inputs[name]
            declared = declared_shape(value) or []
            shape = [size or batch for size in declared]
            zeros[name] = np.zeros(shape, numpy_type(value.type.tensor_type.elem_type))
        return {**zeros, **feeds}

    def chunk(self, feeds: Mapping[str, Array], start: int, end: int) -> dict[str, Array]:
        """The feeds for the steps from `start` up to `end`. Sequences are cut, and lengths count within the chunk."""
        chunk = dict(feeds)
        for name, array in feeds.items():
            if name in self.time_axes:
                earlier_axes = (slice(None),) * self.time_axes[name]
                chunk[name] = array[(*earlier_axes, slice(start, end))]
            elif name in self.lengths:
                # Float lengths keep their fractions, and unsigned ones must not wrap round.
                chunk[name] = np.clip(array.astype(np.float64) - start, 0, end - start).astype(array.dtype)
        return chunk

    def _step_counts(self, feeds: Mapping[str, Array]) -> list[int]:
        """The number of steps of each input that is fed in chunks."""
        return [int(feeds[name].shape[axis]) for name, axis in self.time_axes.items()]

    def _batches(self, feeds: Mapping[str, Array]) -> list[int]:
        """The number of rows of each input that is fed in chunks."""
        return [feeds[name].shape[batch_axis_beside(axis)] for name, axis in self.time_axes.items()]


@dataclass(frozen=True, kw_only=True)
class InChunks(Runner):
    """Runs a streamed model chunk by chunk from zero states, and joins the outputs of the chunks."""

    chunking: Chunking
    # Whether as many other rows are put before the case's own. If the source has a fixed batch and the streamed model
    # takes any, this is the only way in which another batch gets tried.
    doubles_batch: bool = False

    def showing(self, names: Iterable[str]) -> InChunks:
        """As for any runner, but the states stay among the outputs, since the next chunk needs them."""
        next_states = [name + STATE_SUFFIX for name in self.chunking.states]
        return super().showing(dict.fromkeys([*names, *next_states]))

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        feeds = self._with_other_rows_first(case.feeds) if self.doubles_batch else case.feeds
        by_chunk = self._run_chunks(session, feeds)
        if self.doubles_batch:
            by_chunk = [self._without_other_rows(outputs) for outputs in by_chunk]
        by_output = zip(*by_chunk, strict=True)
        joined = [_joined(parts, whole) for parts, whole in zip(by_output, like, strict=False)]
        final_states = by_chunk[-1][len(like) :]
        return joined + final_states

    def _run_chunks(self, session: Session, feeds: Mapping[str, Array]) -> list[list[Any]]:
        """The model's outputs for each chunk in turn."""
        current = self.chunking.with_zero_states(self.model, feeds)
        by_chunk = []
        for start, end in self.chunking.bounds(current):
            outputs = session.run(self.fed(self.chunking.chunk(current, start, end)))
            by_chunk.append(outputs)
            by_name = dict(zip(self.model.outputs, outputs, strict=True))
            for name in self.chunking.states:
                current[name] = by_name[name + STATE_SUFFIX]
        return by_chunk

    def _with_other_rows_first(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Doubles the batch of each input. The added rows are the input itself, reversed along every axis."""
        doubled = dict(feeds)
        for name, value in self.model.inputs.items():
            axis = free_batch_axis(value)
            if name in feeds and axis is not None:
                doubled[name] = np.concatenate([np.flip(feeds[name]), feeds[name]], axis)
        return doubled

    def _without_other_rows(self, outputs: Sequence[Any]) -> list[Any]:
        """Keeps the second half of each output's batch, which belongs to the case's own rows."""
        kept = []
        for value, output in zip(self.model.graph.output, outputs, strict=True):
            axis = free_batch_axis(value)
            kept.append(output if axis is None else np.split(output, 2, axis)[1])
        return kept


def free_batch_axis(value: ValueInfoProto) -> int | None:
    """The axis on which an input or output of a streamed model takes any batch, if it has such an axis."""
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.dim_param == BATCH.name:
            return axis
    return None


def _joined(parts: Sequence[Any], whole: Any) -> Any:
    """Makes one output of its values in each chunk, in the shape of `whole`, which is the reference's output.

    The axis of time is the one along which a chunk is shorter. An output without one is that of the last chunk.
    """
    sizes = zip(np.shape(parts[0]), np.shape(whole), strict=False)
    shorter_axes = [axis for axis, (in_part, in_whole) in enumerate(sizes) if in_part < in_whole]
    if len(shorter_axes) == 1:
        return np.concatenate(parts, shorter_axes[0])
    return parts[-1]
