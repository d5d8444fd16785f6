"""Feeds a whole sequence to a streamed model chunk by chunk, and carries its states from each chunk to the next."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from maskfuse.graph.labels import BATCH
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.protos import Array
from maskfuse.parity.feeding import Chunking, Feeder
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Runner
from maskfuse.runtime.session import Session

# The numbers of hops in successive pushes. The list repeats.
_PUSHES = (1, 3, 1, 2, 8, 50)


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
        """Runs a case in chunks. Returns each output joined over the chunks, and then the states after the last."""
        feeds = self._with_other_rows_first(case.feeds) if self.doubles_batch else case.feeds
        by_chunk = self._run_chunks(session, feeds)
        if self.doubles_batch:
            by_chunk = [self._without_other_rows(outputs) for outputs in by_chunk]
        by_output = zip(self.model.outputs, zip(*by_chunk, strict=True), like, strict=False)
        joined = [self._whole(name, parts, whole) for name, parts, whole in by_output]
        final_states = by_chunk[-1][len(like) :]
        return joined + final_states

    def _run_chunks(self, session: Session, feeds: Mapping[str, Array]) -> list[list[Any]]:
        """The model's outputs for each push that gives any."""
        chunking = self.chunking
        if chunking.steps_of(feeds) == 0:
            return [session.run(self.fed(chunking.with_zero_states(self.model, feeds)))]
        feeder = Feeder(self.model, chunking, lambda chunk: session.run(self.fed(chunk)))
        by_chunk = []
        for start, end in self._bounds(feeds):
            chunk = chunking.chunk(feeds, start, end)
            if start:  # the case's own states are only the first ones
                chunk = {name: array for name, array in chunk.items() if name not in chunking.states}
            outputs = feeder.push(chunk)
            if outputs:
                by_chunk.append([outputs[name] for name in self.model.outputs])
        return by_chunk

    def _bounds(self, feeds: Mapping[str, Array]) -> list[tuple[int, int]]:
        """Where each push starts and ends. The last one holds all that is left of each input, however long."""
        step_counts = self.chunking.step_counts(feeds) or [1]
        unit = self.chunking.fixed_size(self.model)
        sizes = [unit] if unit else [hops * self.chunking.hop for hops in _PUSHES]
        bounds = []
        start = 0
        for size in itertools.cycle(sizes):
            if start + size >= min(step_counts):
                break
            bounds.append((start, start + size))
            start += size
        bounds.append((start, max(step_counts)))
        return bounds

    def _whole(self, name: str, parts: Sequence[Any], whole: Any) -> Any:
        """Makes one output of its parts. The steps that a stream is known not to have yet are taken from `whole`."""
        axis = self.chunking.output_axes.get(name)
        if axis is None:
            return _joined(parts, whole)
        joined = np.concatenate(parts, axis)
        unfinished = self.chunking.unfinished.get(name, 0)
        if unfinished <= 0 or np.delete(np.shape(whole), axis).tolist() != np.delete(joined.shape, axis).tolist():
            return joined
        return np.concatenate([joined, np.split(whole, [-unfinished], axis)[1]], axis)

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
