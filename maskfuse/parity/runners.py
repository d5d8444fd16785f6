"""The two sides of a comparison: a model as it is, or in chunks. Keras and rows alone are runners too."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from onnx import ValueInfoProto

from maskfuse.graph.labels import BATCH
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.protos import Array, declared_shape, numpy_type
from maskfuse.parity.inputs.generator import Case
from maskfuse.runtime.session import Runtime, Session

# From a case, and for a candidate the reference's outputs, to the outputs. It raises Rejected or Crashed.
Run = Callable[[Case, Sequence[Any]], list[Any]]
_R = TypeVar("_R", bound="Runner")


@dataclass(frozen=True)
class Runner:
    """Runs a model on a case. `label` is what messages call it."""

    runtime: Runtime
    model: Model
    label: str
    # Fed in every run, beside the case's own inputs.
    presets: Mapping[str, Array] = field(default_factory=dict)
    # The names that its inputs have in the cases, where those differ.
    fed_as: Mapping[str, str] = field(default_factory=dict)
    # What it gave for each case, if it is to be asked again.
    answers: dict[Case, list[Any]] | None = None
    # What running it has shown besides its outputs.
    warnings: list[str] = field(default_factory=list)
    # Whether its tensors can be looked at.
    is_onnx: ClassVar[bool] = True

    def with_model(self: _R, model: Model) -> _R:
        return replace(self, model=model, answers=None, warnings=[])

    def showing(self: _R, names: Iterable[str]) -> _R:
        return self.with_model(self.model.showing(names))

    @contextlib.contextmanager
    def started(self, is_reference: bool = False) -> Iterator[Run]:
        profile = self.runtime.provider == "cuda" and not is_reference
        with self.runtime.load(self.model, profile, is_reference) as session:

            def run(case: Case, like: Sequence[Any]) -> list[Any]:
                answers = {} if self.answers is None else self.answers
                if case not in answers:
                    answers[case] = self.outputs_for(session, case, like)
                return answers[case]

            yield run
            if profile and self.runtime.is_running:
                self.warnings.extend(fallback_warnings(session))

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        return session.run(self.fed(case.feeds))

    def fed(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return {**feeds_for(self.model, feeds, self.fed_as), **self.presets}


def feeds_for(model: Model, feeds: Mapping[str, Array], fed_as: Mapping[str, str]) -> dict[str, Array]:
    """Those of the feeds that the model takes, under its own names and in its own types."""
    given = ((value, feeds.get(fed_as.get(value.name, value.name))) for value in model.graph.input)
    return {v.name: x.astype(numpy_type(v.type.tensor_type.elem_type), copy=False) for v, x in given if x is not None}


def counterparts(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """For each name, the other model's. Another converter may choose other names, which then go by position."""
    return list(names if set(names) <= set(others) else others[: len(names)])


def fallback_warnings(session: Session) -> list[str]:
    """Shape arithmetic belongs on the CPU, so other nodes are counted by operator and recurrent ones named."""
    on_cpu = session.ran_on_cpu()
    warnings = [f"the {op} node {name!r} fell back to the CPU" for op, name in on_cpu if op in NATIVE_OPS]
    if others := collections.Counter(op for op, _ in on_cpu if op not in NATIVE_OPS):
        warnings.append("also run on the CPU: " + ", ".join(f"{count} {op}" for op, count in sorted(others.items())))
    return warnings


@dataclass(frozen=True)
class Chunking:
    """How a streamed model is fed."""

    # The inputs whose next values are the outputs of the same name plus the suffix.
    states: Sequence[str]
    time_axes: Mapping[str, int]
    # The inputs that count a chunk's valid steps.
    lengths: Sequence[str] = ()
    sizes: Sequence[int] = (1, 3, 1, 2, 8, 50)

    def steps_of(self, feeds: Mapping[str, Array]) -> int:
        """Of the shortest input that is fed in chunks."""
        return min(self._lengths(feeds))

    def _lengths(self, feeds: Mapping[str, Array]) -> list[int]:
        return [int(feeds[name].shape[axis]) for name, axis in self.time_axes.items()]

    def bounds(self, feeds: Mapping[str, Array]) -> list[tuple[int, int]]:
        """Where each chunk starts and ends. The last one holds all that is left of each input, however long."""
        steps = self.steps_of(feeds)
        starts = itertools.takewhile(lambda start: start < steps, itertools.accumulate(itertools.cycle(self.sizes)))
        return list(itertools.pairwise([0, *starts, max(self._lengths(feeds))]))

    def has_one_batch(self, feeds: Mapping[str, Array]) -> bool:
        """The states of a stream have one batch, so all that is fed in chunks must have it too."""
        return len({feeds[name].shape[axis == 0] for name, axis in self.time_axes.items()}) == 1

    def fixed_size(self, model: Model) -> int | None:
        """The steps of a chunk, if the model takes no other number."""
        name, axis = next(iter(self.time_axes.items()))
        return next(iter((declared_shape(model.inputs[name]) or [])[axis:]), None)

    def with_zero_states(self, model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
        batch, zeros = next(feeds[name].shape[axis == 0] for name, axis in self.time_axes.items()), {}
        for value in (model.inputs[name] for name in self.states):
            sizes = [size or batch for size in declared_shape(value) or []]
            zeros[value.name] = np.zeros(sizes, numpy_type(value.type.tensor_type.elem_type))
        return {**zeros, **feeds}

    def chunk(self, feeds: Mapping[str, Array], start: int, end: int) -> dict[str, Array]:
        chunk = dict(feeds)
        for name, array in feeds.items():
            if name in self.time_axes:
                chunk[name] = array[(slice(None),) * self.time_axes[name] + (slice(start, end),)]
            elif name in self.lengths:
                # Float lengths keep their fractions, and unsigned ones must not wrap round.
                chunk[name] = np.clip(array.astype(np.float64) - start, 0, end - start).astype(array.dtype)
        return chunk


@dataclass(frozen=True, kw_only=True)
class InChunks(Runner):
    """Runs a streamed model from zeros. Which outputs have steps shows in the reference's shapes."""

    chunking: Chunking
    # Whether the rows run after as many others. Nothing else tries a batch that the source has fixed, and this has not.
    is_crowded: bool = False

    def showing(self, names: Iterable[str]) -> InChunks:
        states = (name + STATE_SUFFIX for name in self.chunking.states)
        return super().showing(dict.fromkeys([*names, *states]))

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        chunking, results = self.chunking, []
        feeds = chunking.with_zero_states(self.model, self._crowded(case.feeds) if self.is_crowded else case.feeds)
        for start, end in chunking.bounds(feeds):
            results.append(session.run(self.fed(chunking.chunk(feeds, start, end))))
            by_name = dict(zip(self.model.outputs, results[-1], strict=True))
            feeds |= {name: by_name[name + STATE_SUFFIX] for name in chunking.states}
        if self.is_crowded:
            values = self.model.graph.output
            results = [[_own_rows(*pair) for pair in zip(values, each, strict=True)] for each in results]
        joined = [_joined(parts, whole) for parts, whole in zip(zip(*results, strict=True), like, strict=False)]
        return [*joined, *results[-1][len(like) :]]

    def _crowded(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The other rows are the case's own, turned round."""
        axes = {name: batch_axis(value) for name, value in self.model.inputs.items()}
        return {
            name: array if axes.get(name) is None else np.concatenate([np.flip(array), array], axes[name])
            for name, array in feeds.items()
        }


def batch_axis(value: ValueInfoProto) -> int | None:
    """Of an input or output of a streamed model, if that takes any batch."""
    return next((at for at, dim in enumerate(value.type.tensor_type.shape.dim) if dim.dim_param == BATCH.name), None)


def _own_rows(value: ValueInfoProto, result: Any) -> Any:
    axis = batch_axis(value)
    return result if axis is None else np.split(result, 2, axis)[1]


def _joined(parts: Sequence[Any], whole: Any) -> Any:
    shorter = [
        axis for axis, (own, size) in enumerate(zip(np.shape(parts[0]), np.shape(whole), strict=False)) if own < size
    ]
    return np.concatenate(parts, shorter[0]) if len(shorter) == 1 else parts[-1]
