"""Finds the states that a model's caller feeds back, and compares two models over a long run with their own states.

A rounded model may drift in a state and still give the right outputs, or be right in one run and drift over many.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.native import Native
from maskfuse.graph.operators import COPIES, NATIVE_OPS
from maskfuse.graph.view import Node, Tensor, upstream
from maskfuse.parity.compare import compare
from maskfuse.parity.inputs.generator import Case
from maskfuse.parity.runners import Run, Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison

# A long run has this many steps, or else this many calls of the model, whichever comes first.
_STEPS = 2000
_MOST_CALLS = 200
_FEWEST_CALLS = 4


def fed_back_states(model: Model) -> dict[str, str]:
    """For each input that is a state: the output that is its next value.

    Those are the states of a stream, and inputs that are copied into a native op whose final state is copied out.
    """
    states = {name: name + STATE_SUFFIX for name in model.states}
    for name, output in zip(model.outputs, model.scope.outputs, strict=True):
        starts = [_initial_state(source) for source in _copied_from(output)]
        known_starts = [start for start in starts if start is not None]
        if not starts or len(known_starts) < len(starts):
            continue
        sources = {source for start in known_starts for source in _copied_from(start)}
        if len(sources) != 1:
            continue
        (source,) = sources
        if source.name in model.inputs and _have_one_shape(source, output):
            states.setdefault(source.name, name)
    return states


def _have_one_shape(first: Tensor, second: Tensor) -> bool:
    """Whether both have the same known rank, and no axis has two different fixed sizes."""
    if first.shape is None or second.shape is None or first.rank != second.rank:
        return False
    pairs = zip(first.shape, second.shape, strict=True)
    return all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def _copied_from(tensor: Tensor) -> list[Tensor]:
    """The inputs and the computed tensors whose values were copied into this one. Sizes and indices are left out."""
    behind = upstream([tensor], _copies)
    sources = [each for each in behind if each.node is None or not _copies(each.node)]
    return [each for each in sources if each.varies and each.dtype == tensor.dtype]


def _copies(node: Node) -> bool:
    return node.op in COPIES


def _initial_state(final: Tensor) -> Tensor | None:
    """If the tensor is a final state of a native op: the initial state that goes with it, if there is one."""
    node = final.node
    if node is None or node.op not in NATIVE_OPS:
        return None
    position = node.outputs.index(final)
    return Native(node).initial[position - 1] if position else None


@dataclass(frozen=True, kw_only=True)
class _FedBack(Runner):
    """Runs each case from the states that the case before it left."""

    states: Mapping[str, str]

    @contextlib.contextmanager
    def started(self, is_reference: bool = False) -> Iterator[Run]:
        """Yields a function that runs a case, with the states of its previous run in place of the case's own."""
        carried: dict[str, Any] = {}
        with super().started(is_reference) as run_once:

            def run(case: Case, like: Sequence[Any]) -> list[Any]:
                results = run_once(replace(case, feeds={**case.feeds, **carried}), like)
                for name, output in self.states.items():
                    carried[name] = results[self.model.outputs.index(output)]
                return results

            yield run


def compare_over_long_run(
    reference: Runner, candidate: Runner, states: Mapping[str, str], cases: Sequence[Case], tolerance: Tolerance
) -> Comparison:
    """Feeds both models the same cases over and over, and each model its own states."""
    both = [_FedBack(side.runtime, side.model, side.label, states=states) for side in (reference, candidate)]
    return compare(both[0], both[1], _long_run(cases, states), tolerance)


def _long_run(cases: Sequence[Case], states: Mapping[str, str]) -> list[Case]:
    """A repeating series of the cases. It takes the largest group of them whose states have the same shapes."""
    groups: dict[tuple[tuple[int, ...], ...], list[Case]] = {}
    for case in cases:
        if not case.has_nan and not case.uneven:
            shapes = tuple(case.feeds[name].shape for name in states)
            groups.setdefault(shapes, []).append(case)
    largest_group: list[Case] = max(groups.values(), key=len, default=[])
    series: list[Case] = []
    steps = 0
    for case in itertools.cycle(largest_group):
        series.append(case)
        steps += case.steps or 1
        if len(series) >= _MOST_CALLS or (steps >= _STEPS and len(series) >= _FEWEST_CALLS):
            break
    return series
