"""How a streamed model is fed, and the one loop that does it, for `maskfuse.Stream` and for the check alike."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from maskfuse.errors import BadFileError, UsageError
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.protos import Array, declared_shape, numpy_type
from maskfuse.parity.inputs.usage import batch_axis_beside

METADATA_KEY = "maskfuse.stream"


@dataclass(frozen=True)
class Chunking:
    """How a streamed model is fed."""

    # The inputs whose next values are the outputs of the same name plus `STATE_SUFFIX`.
    states: Sequence[str]
    # The axis of time of each input that is fed in chunks.
    time_axes: Mapping[str, int]
    # The inputs that count a chunk's valid steps.
    lengths: Sequence[str] = ()
    # A chunk's number of steps must be a multiple of this.
    hop: int = 1
    # The axis of time of each output that has steps.
    output_axes: Mapping[str, int] = field(default_factory=dict)
    # For each output, how many of its own steps come before the first step of the whole run.
    delays: Mapping[str, int] = field(default_factory=dict)
    # For each output, how many steps at the end of a whole run are still to come. Only the check needs this.
    unfinished: Mapping[str, int] = field(default_factory=dict)
    # The number of steps of the input after which nothing in the model is still waiting for the signal's start.
    warm_up: int = 0

    def noted_in(self, model: Model) -> Model:
        """A copy of the model whose metadata says how to feed it."""
        description = {
            "hop": self.hop,
            "delays": self.delays,
            "states": {name: name + STATE_SUFFIX for name in self.states},
            "time_axes": self.time_axes,
            "output_time_axes": self.output_axes,
            "lengths": self.lengths,
        }
        noted = model.copy()
        properties = {entry.key: entry.value for entry in noted.skeleton.metadata_props}
        helper.set_model_props(noted.skeleton, properties | {METADATA_KEY: json.dumps(description)})
        return noted

    @staticmethod
    def read_from(model: Model) -> Chunking:
        """What the model's metadata says of how to feed it. Raises if it says nothing that fits the model."""
        properties = {entry.key: entry.value for entry in model.skeleton.metadata_props}
        if METADATA_KEY not in properties:
            raise UsageError(f"the model has no metadata {METADATA_KEY!r}; convert its source with --stream")
        try:
            description = json.loads(properties[METADATA_KEY])
            chunking = Chunking(
                states=list(description["states"]),
                time_axes=dict(description["time_axes"]),
                lengths=list(description["lengths"]),
                hop=description["hop"],
                output_axes=dict(description["output_time_axes"]),
                delays=dict(description["delays"]),
            )
            if chunking._fits(model):
                return chunking
        except (ValueError, KeyError, TypeError):
            pass
        raise BadFileError(f"the model's metadata {METADATA_KEY!r} is damaged, or is that of another model")

    def _fits(self, model: Model) -> bool:
        """Whether this description, read from a model's metadata, has valid numbers and names that the model has."""
        numbers = [self.hop - 1, *self.time_axes.values(), *self.output_axes.values(), *self.delays.values()]
        if not all(isinstance(number, int) and number >= 0 for number in numbers):
            return False
        has_inputs = {*self.time_axes, *self.lengths} <= set(model.inputs) and set(self.states) <= set(model.states)
        if not has_inputs or not set(self.output_axes) <= set(model.outputs):
            return False
        return all(axis < len(declared_shape(model.inputs[name]) or ()) for name, axis in self.time_axes.items())

    def steps_of(self, feeds: Mapping[str, Array]) -> int:
        """The number of steps of the shortest input that is fed in chunks."""
        return min(self.step_counts(feeds), default=1)

    def has_one_batch(self, feeds: Mapping[str, Array]) -> bool:
        """Whether all inputs that are fed in chunks have the same batch, as the states of a stream require."""
        return len(set(self._batches(feeds))) <= 1

    def fixed_size(self, model: Model) -> int | None:
        """The number of steps in a chunk, if the model takes no other number."""
        if not self.time_axes:
            return 1
        name, time_axis = next(iter(self.time_axes.items()))
        sizes = declared_shape(model.inputs[name]) or []
        return sizes[time_axis] if time_axis < len(sizes) else None

    def with_zero_states(self, model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The feeds, with zeros for each state that they lack."""
        # Without an axis of time, the rows are those of the first input.
        batches = self._batches(feeds) or [len(feeds[name]) for name in model.inputs if np.ndim(feeds.get(name, 0))]
        batch = batches[0] if batches else 1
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

    def step_counts(self, feeds: Mapping[str, Array]) -> list[int]:
        """The number of steps of each input that is fed in chunks."""
        return [int(feeds[name].shape[axis]) for name, axis in self.time_axes.items()]

    def _batches(self, feeds: Mapping[str, Array]) -> list[int]:
        """The number of rows of each input that is fed in chunks."""
        return [feeds[name].shape[batch_axis_beside(axis)] for name, axis in self.time_axes.items()]


def hop_of(model: Model) -> int:
    """The number of steps that the model takes a multiple of. It is 1 for a model that is not streamed."""
    is_streamed = any(entry.key == METADATA_KEY for entry in model.skeleton.metadata_props)
    return Chunking.read_from(model).hop if is_streamed else 1


class Feeder:
    """Takes any number of steps at a time, runs the whole hops among them, and keeps the rest and the states."""

    def __init__(self, model: Model, chunking: Chunking, run: Callable[[dict[str, Array]], Sequence[Any]]) -> None:
        """`run` gives the model's outputs for its inputs."""
        self.model = model
        self.chunking = chunking
        self._run = run
        self._fixed_size = chunking.fixed_size(model)
        self._output_names = model.outputs
        # For each state, the position of the output that holds its next value.
        self._next_states = [(name, model.outputs.index(name + STATE_SUFFIX)) for name in chunking.states]
        self.reset()

    def reset(self) -> None:
        self.states: dict[str, Array] = {}
        # The steps that do not fill a chunk yet, with their lengths.
        self.waiting: dict[str, Array] = {}
        # For each output, how many steps from before the signal's start are still to be dropped.
        self._late = dict(self.chunking.delays)

    def push(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """The outputs that these steps complete. It is empty if they do not fill a chunk. An error changes nothing."""
        chunking = self.chunking
        feeds = self._after_waiting(feeds)
        states = self.states | {name: feeds[name] for name in chunking.states if name in feeds}
        if len(states) < len(chunking.states):
            with_zeros = chunking.with_zero_states(self.model, feeds | states)
            states = {name: with_zeros[name] for name in chunking.states}
        steps = chunking.steps_of(feeds)
        size = self._fixed_size or steps // chunking.hop * chunking.hop
        ready = steps // size * size if size else 0
        by_chunk = []
        for start in range(0, ready, size or 1):
            chunk = feeds if size == steps else chunking.chunk(feeds, start, start + size)
            results = self._run(chunk | states)
            states = {name: results[position] for name, position in self._next_states}
            by_chunk.append(dict(zip(self._output_names, results, strict=True)))
        self.states = states
        self.waiting = self._left_over(feeds, ready, steps)
        return self._joined(by_chunk) if by_chunk else {}

    def takes_as_one_chunk(self, feeds: Mapping[str, Array]) -> bool:
        """Whether a push of such feeds needs nothing but one run: no states to make, and no steps to cut or drop."""
        chunking = self.chunking
        if self.waiting or len(self.states) < len(chunking.states) or not self.states.keys().isdisjoint(feeds):
            return False
        if any(self._late.get(name) for name in chunking.output_axes):
            return False
        steps = chunking.steps_of(feeds)
        if self._fixed_size:
            return steps == self._fixed_size
        return steps > 0 and steps % chunking.hop == 0

    def push_chunk(self, feeds: dict[str, Array]) -> Sequence[Any]:
        """A quicker `push` for feeds that `takes_as_one_chunk` allows. Returns the outputs in the model's order."""
        results = self._run(feeds | self.states)
        for name, position in self._next_states:
            self.states[name] = results[position]
        return results

    def _after_waiting(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The feeds, with the waiting steps in front of theirs."""
        joined = dict(feeds)
        for name, waiting in self.waiting.items():
            if name in self.chunking.time_axes:
                joined[name] = np.concatenate([waiting, feeds[name]], self.chunking.time_axes[name])
            else:
                joined[name] = waiting + feeds[name]
        return joined

    def _left_over(self, feeds: Mapping[str, Array], start: int, end: int) -> dict[str, Array]:
        """Copies of the steps from `start` on, since a caller may fill the same array again for the next push."""
        if start == end:
            return {}
        rest = self.chunking.chunk(feeds, start, end)
        return {name: rest[name].copy() for name in (*self.chunking.time_axes, *self.chunking.lengths)}

    def _joined(self, by_chunk: list[dict[str, Any]]) -> dict[str, Any]:
        """Joins each output along its steps, without the late start. An output without steps is the last chunk's."""
        outputs = by_chunk[-1]
        for name, axis in self.chunking.output_axes.items():
            if name not in outputs:
                continue
            if len(by_chunk) > 1:
                outputs[name] = np.concatenate([chunk[name] for chunk in by_chunk], axis)
            dropped = min(self._late.get(name, 0), outputs[name].shape[axis])
            if dropped:
                outputs[name] = np.split(outputs[name], [dropped], axis)[1]
                self._late[name] -= dropped
        return outputs
