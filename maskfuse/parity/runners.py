"""One side of a comparison. `Runner` runs a model as it is; subclasses run it in chunks, row by row, or in Keras."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from maskfuse.graph.model import Model
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.parity.inputs.generator import Case
from maskfuse.runtime.session import Runtime, Session

# `run(case, like)` gives a model's outputs for a case, or raises Rejected or Crashed.
# For a candidate, `like` holds the reference's outputs, which show the shapes to expect. For a reference it is empty.
Run = Callable[[Case, Sequence[Any]], list[Any]]
_SomeRunner = TypeVar("_SomeRunner", bound="Runner")


@dataclass(frozen=True)
class Runner:
    """Runs a model on a case. `label` is what messages call the model."""

    runtime: Runtime
    model: Model
    label: str
    # Fed in every run, beside the case's own inputs.
    presets: Mapping[str, Array] = field(default_factory=dict)
    # The names that the model's inputs have in the cases, where those differ.
    fed_as: Mapping[str, str] = field(default_factory=dict)
    # A cache of the outputs for each case. With None, nothing is cached.
    answers: dict[Case, list[Any]] | None = None
    # What running the model has shown besides its outputs.
    warnings: list[str] = field(default_factory=list)
    # Whether `model` is what really runs, so that its inner tensors can be looked at. False for Keras.
    is_onnx: ClassVar[bool] = True

    def with_model(self: _SomeRunner, model: Model) -> _SomeRunner:
        """The same kind of runner for another model, with no cached answers or warnings."""
        return replace(self, model=model, answers=None, warnings=[])

    def showing(self: _SomeRunner, names: Iterable[str]) -> _SomeRunner:
        """A runner whose outputs are the named tensors of this runner's model."""
        return self.with_model(self.model.showing(names))

    @contextlib.contextmanager
    def started(self, is_reference: bool = False) -> Iterator[Run]:
        """Loads the model, and gives a function that runs it. On CUDA, a candidate notes what ran on the CPU."""
        is_profiled = self.runtime.provider == "cuda" and not is_reference
        with self.runtime.load(self.model, is_profiled, is_reference) as session:

            def run(case: Case, like: Sequence[Any]) -> list[Any]:
                if self.answers is None:
                    return self.outputs_for(session, case, like)
                if case not in self.answers:
                    self.answers[case] = self.outputs_for(session, case, like)
                return self.answers[case]

            yield run
            if is_profiled and self.runtime.is_running:
                self.warnings.extend(fallback_warnings(session))

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        """Computes the outputs for one case. Subclasses override this to run the model in another way."""
        return session.run(self.fed(case.feeds))

    def fed(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """All that the model is fed for a case's `feeds`: the arrays that it takes, and the presets."""
        return {**feeds_for(self.model, feeds, self.fed_as), **self.presets}


def feeds_for(model: Model, feeds: Mapping[str, Array], fed_as: Mapping[str, str]) -> dict[str, Array]:
    """Picks the feeds that the model takes, under the model's own names and in its own types.

    `fed_as` gives the name that an input has in `feeds`, where that is another.
    """
    taken = {}
    for value in model.graph.input:
        name_in_feeds = fed_as.get(value.name, value.name)
        if name_in_feeds in feeds:
            dtype = numpy_type(value.type.tensor_type.elem_type)
            taken[value.name] = feeds[name_in_feeds].astype(dtype, copy=False)
    return taken


def counterparts(names: Sequence[str], other_names: Sequence[str]) -> list[str]:
    """For each of `names`, the matching one of another model's names: the same name, or else the one at its position.

    Positions are needed because another converter may choose other names.
    """
    if set(names) <= set(other_names):
        return list(names)
    return list(other_names[: len(names)])


def fallback_warnings(session: Session) -> list[str]:
    """Warnings about the nodes of a CUDA session that ran on the CPU.

    Each recurrent node is named. The others are only counted by operator, since shape arithmetic belongs on the CPU.
    """
    on_cpu = session.ran_on_cpu()
    warnings = [f"the {op} node {name!r} fell back to the CPU" for op, name in on_cpu if op in NATIVE_OPS]
    other_ops = collections.Counter(op for op, _ in on_cpu if op not in NATIVE_OPS)
    if other_ops:
        counts = ", ".join(f"{count} {op}" for op, count in sorted(other_ops.items()))
        warnings.append(f"also run on the CPU: {counts}")
    return warnings
