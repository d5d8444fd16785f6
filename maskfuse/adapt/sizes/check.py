"""Confirms a model with freed sizes against its source, which runs at the old sizes only.

At the old sizes    the two are equal.
With other rows     each row gives what it gave in the source.
With more steps     a causal output begins as the source's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from maskfuse.adapt.sizes.walk import Freed
from maskfuse.graph.labels import BATCH, STEPS, Label
from maskfuse.graph.model import Model
from maskfuse.graph.protos import Array
from maskfuse.options import Options
from maskfuse.parity.compare import compare, on_generated, worst
from maskfuse.parity.inputs.generator import Case, Generator
from maskfuse.parity.runners import Runner
from maskfuse.parity.tolerance import Tolerance
from maskfuse.report import Comparison, Parity
from maskfuse.runtime.session import Runtime, Session

# From the size of an axis to the positions to take along it.
Choice = Callable[[int], Array]
_MORE_STEPS = 3
_OLD = "the source model"
_NEW = "the model with dynamic sizes"


@dataclass(frozen=True, kw_only=True)
class _Rearranged(Runner):
    """Runs a model with other positions along one axis of its inputs, or takes other positions of its outputs."""

    # The axis of each input and output that has it, by name.
    axes: Mapping[str, int]
    of_inputs: Choice = np.arange
    of_outputs: Choice = np.arange

    def outputs_for(self, session: Session, case: Case, like: Sequence[Any]) -> list[Any]:
        feeds = {name: self._taken(name, array, self.of_inputs) for name, array in self.fed(case.feeds).items()}
        outputs = zip(self.model.outputs, session.run(feeds), strict=True)
        return [self._taken(name, array, self.of_outputs) for name, array in outputs]

    def _taken(self, name: str, array: Array, choice: Choice) -> Array:
        if name not in self.axes:
            return array
        axis = self.axes[name]
        return array.take(choice(array.shape[axis]), axis)


def _last_row(rows: int) -> Array:
    return np.array([rows - 1])


def _rows_backwards_and_two_more(rows: int) -> Array:
    return np.arange(rows + 2)[::-1] % rows


def _with_more_steps(steps: int) -> Array:
    return np.arange(steps + _MORE_STEPS) % steps


def _without_the_added_steps(steps: int) -> Array:
    return np.arange(steps - _MORE_STEPS)


def check_freed(source: Model, freed: Freed, options: Options) -> Parity:
    """Runs the three comparisons, as far as the model has outputs for them."""
    with Runtime(options.provider) as runtime:
        attempt = partial(_compare_all, runtime, source, freed, Tolerance.choose(options, source))
        return on_generated(Generator(source, options), attempt).parity


def _compare_all(runtime: Runtime, source: Model, freed: Freed, tolerance: Tolerance, cases: list[Case]) -> Comparison:
    """Compares the freed model with its source at the old sizes and, if that passes, at other sizes."""
    cases = [case for case in cases if not case.has_nan and not case.uneven]
    at_old_sizes = compare(Runner(runtime, source, _OLD), Runner(runtime, freed.model, _NEW), cases, tolerance)
    if at_old_sizes.parity.status != "passed":
        return at_old_sizes
    checks = [at_old_sizes.parity]
    for situation, old, new in _pairs_at_other_sizes(runtime, source, freed):
        parity = compare(old, new, cases, tolerance, looks_inside=False).parity
        if parity.status == "failed":
            parity = replace(parity, detail=f"{situation}, {parity.detail}")
        checks.append(parity)
    return Comparison(runtime.provider, worst(checks))


def _pairs_at_other_sizes(runtime: Runtime, source: Model, freed: Freed) -> list[tuple[str, Runner, Runner]]:
    """For each comparison at other sizes: its words, the reference and the candidate."""
    pairs: list[tuple[str, Runner, Runner]] = []
    rows = _axes_with(freed, BATCH)
    with_rows = [name for name in source.outputs if name in rows]
    if with_rows:
        old = _Rearranged(runtime, source.showing(with_rows), _OLD, axes=rows)
        new = _Rearranged(runtime, freed.model.showing(with_rows), _NEW, axes=rows)
        for words, choice in (("on one row alone", _last_row), ("with more rows", _rows_backwards_and_two_more)):
            pairs.append((words, replace(old, of_outputs=choice), replace(new, of_inputs=choice)))
    steps = _axes_with(freed, STEPS)
    causal = [name for name in freed.causal if name in steps]
    if causal:
        new = _Rearranged(runtime, freed.model.showing(causal), _NEW, axes=steps)
        longer = replace(new, of_inputs=_with_more_steps, of_outputs=_without_the_added_steps)
        pairs.append(("with more steps", Runner(runtime, source.showing(causal), _OLD), longer))
    return pairs


def _axes_with(freed: Freed, label: Label) -> dict[str, int]:
    """For each input and output that has the label on exactly one axis, and nothing else there: that axis."""
    return {name: axes.index((label,)) for name, axes in freed.axes.items() if axes.count((label,)) == 1}
