"""Finds a Python loop that was traced along a dynamic axis, and so reads the same few steps of an input of any length.

    x[:, 0] --> f --> f --> f --> f        Steps 0, 1, 2, ... are each cut out by a constant, and each gets
    x[:, 1] ----------'     |     |        the same work. The rest of the axis is never cut out.
    x[:, 2] ----------------'     |
    x[:, 3] ----------------------'

A right model may pick a few steps too, such as the first and the last. So the fewer the steps, the more work they must
have in common.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from maskfuse import advice
from maskfuse.graph.axes import links_of
from maskfuse.graph.dims import Dim, split_on
from maskfuse.graph.free_axes import FreeAxis, free_axis_behind
from maskfuse.graph.layout import StepSlice, cut_of
from maskfuse.graph.model import Model
from maskfuse.graph.operators import MOVES, SHAPE_READERS
from maskfuse.graph.view import Loop, Node, NotKnown, Scope, Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.step_slices import step_slices

# From this many steps on, any work that they share shows a loop.
_MANY_STEPS = 5
# From this many on, it takes several computations with the same constants.
_FEW_STEPS = 3
_SEVERAL_COMPUTATIONS = 2


class _Run(NamedTuple):
    """The first steps of an axis, which are read one by one."""

    along: FreeAxis
    steps: int
    layer: Node | None = None


def traced_steps(source: Model, findings: Findings) -> Iterator[tuple[Node | None, str]]:
    """A warning for each traced loop, with the node of the layer that it is about, if there is one."""
    for run in _traced_runs(source, findings):
        yield run.layer, _warning(run)


def traced_counts(source: Model, findings: Findings | None) -> dict[FreeAxis, int]:
    """For each dynamic axis along which a loop was traced, the number of steps that it was traced at.

    Without findings, it goes by the source's cuts alone, which is quick.
    """
    return {run.along: run.steps for run in _traced_runs(source, findings)}


def _traced_runs(source: Model, findings: Findings | None) -> list[_Run]:
    """The runs of steps that were traced along a dynamic axis of an input whose later steps nothing reads."""
    # Preparing a model can hide its cuts behind a window of a fixed length, or bring them out of a function.
    scopes = list(source.scope.all_scopes())
    if findings and findings.model is not source:
        scopes += findings.model.scope.all_scopes()
    longest = _longest_runs(scopes)

    runs = []
    layers = findings.layers if findings else []
    for layer in layers:
        run = _run_of_layer(layer)
        if run:
            # A layer may take its initial state from the first step, which is then not one of the layer's own.
            runs.append(run._replace(steps=max(run.steps, longest.get(run.along, 0))))
    axes_of_layers = {run.along for run in runs}
    runs += [_Run(along, steps) for along, steps in longest.items() if along not in axes_of_layers]
    return [run for run in runs if not _is_rest_read(run, scopes)]


def _longest_runs(scopes: list[Scope]) -> dict[FreeAxis, int]:
    """For each dynamic axis whose first steps are read one by one, the most steps that are read so."""
    longest: dict[FreeAxis, int] = {}
    for scope in scopes:
        for run in _runs_in(scope):
            longest[run.along] = max(run.steps, longest.get(run.along, 0))
    return longest


def _warning(run: _Run) -> str:
    """The warning that a traced loop reads only its first steps, with what to do about it."""
    remedy = advice.unless_given("dynamic", "--dynamic makes it run over all steps", instead="export it as a loop")
    subject = "it" if run.layer else "a loop"
    return (
        f"{subject} was traced at {run.steps} steps, and never reads further ones, though axis {run.along.axis} of "
        f"the input {run.along.input!r} is dynamic; {remedy}, or {advice.to_pin('the axis')}"
    )


def _run_of_layer(layer: Recurrence) -> _Run | None:
    """The steps that a layer reads, if it has a fixed number of them along a dynamic axis."""
    steps = layer.steps
    first = layer.input.first
    if not isinstance(steps, int) or not isinstance(first, int) or steps < 2:
        return None
    count = first + 1 if layer.input.reverse else first + steps
    along = free_axis_behind(layer.input.length)
    # An RNN of two steps may be no more than `x[:, 0] - x[:, 1]`.
    is_loop = steps >= _FEW_STEPS or layer.cell.kind != "RNN"
    return _Run(along, count, layer.node) if along and is_loop else None


def _runs_in(scope: Scope) -> Iterator[_Run]:
    """The runs of one graph: steps that are cut out by constants and get the same work, and Loops of a fixed count."""
    for size, cuts in _cuts_by_size(scope).items():
        along = free_axis_behind(size)
        positions = set(cuts.values())
        count = _count_from_the_start(positions)
        is_enough = len(positions & set(range(count))) >= _FEW_STEPS
        if along and is_enough and _is_repeated(scope, cuts, count):
            yield _Run(along, count)
    for node in scope.live_nodes():
        if node.loop:
            yield from _runs_of_loop(node.loop)


def _runs_of_loop(loop: Loop) -> Iterator[_Run]:
    """The steps that a Loop reads along a dynamic axis, if its count was taken from the example input."""
    if not isinstance(loop.trips, int) or loop.trips < _MANY_STEPS:
        return
    for cut in step_slices(loop).values():
        stride, first = split_on(cut.position, loop.iteration)
        along = free_axis_behind(_length_of(cut))
        if along and isinstance(first, int):
            yield _Run(along, first + loop.trips if stride == 1 else first + 1)


def _length_of(cut: StepSlice) -> Dim:
    """The size of the axis that a step is cut from, or 0 if the shape is not known."""
    shape = cut.sequence.shape
    return shape[cut.axis] if shape else 0


def _cuts_by_size(scope: Scope) -> dict[Dim, dict[Tensor, int]]:
    """For each size that is no number: the tensors that are one position of an axis of that size, and the position."""
    found = defaultdict[Dim, dict[Tensor, int]](dict)
    outputs = [output for node in scope.nodes for output in node.outputs]
    for tensor in outputs:
        if tensor not in scope.live:
            continue
        try:
            cut = cut_of(tensor)
        except NotKnown:
            continue
        if cut and isinstance(cut.position, int) and not isinstance(_length_of(cut), int):
            found[_length_of(cut)][tensor] = cut.position
    return found


def _count_from_the_start(positions: set[int]) -> int:
    """One past the last of the positions 1, 2, 3 and so on. Many loops treat position 0 apart, or skip it."""
    count = 1
    while count in positions:
        count += 1
    return count


def _is_repeated(scope: Scope, cuts: dict[Tensor, int], count: int) -> bool:
    """Whether the steps get the same work, running forwards or backwards."""
    for latest in (max, min):
        first, *middle, last = _work_by_step(scope, cuts, count, latest)
        # The step that runs first takes up no state, and the last hands none on. Together they do one step's work.
        steps = [*middle, first + last]
        if count >= _MANY_STEPS and _shared(steps, operator.attrgetter("op")):
            return True
        computations = [[node for node in step if node.op not in MOVES] for step in steps]
        if _shared(computations, _with_constants) >= _SEVERAL_COMPUTATIONS:
            return True
    return False


def _work_by_step(
    scope: Scope, cuts: dict[Tensor, int], count: int, latest: Callable[[list[int]], int]
) -> list[list[Node]]:
    """The nodes of each step. A node belongs to the latest step that it depends on.

    `latest` picks that step: it is `max` for a loop that runs forwards, and `min` for one that runs backwards.
    """
    step_of = {tensor: position for tensor, position in cuts.items() if position < count}
    work: list[list[Node]] = [[] for _ in range(count)]
    for node in scope.live_nodes():
        steps = [step_of[tensor] for tensor in node.reads if tensor in step_of]
        if not steps or node.op in SHAPE_READERS or not cuts.keys().isdisjoint(node.outputs):
            continue
        step = latest(steps)
        step_of.update(dict.fromkeys(node.outputs, step))
        if not node.outputs[0].alias:
            work[step].append(node)
    return work


def _shared(steps: list[list[Node]], kind_of: Callable[[Node], Hashable]) -> int:
    """How many nodes all steps have in common, where two nodes count as the same if `kind_of` gives the same."""
    kinds = [Counter(map(kind_of, step)) for step in steps]
    return functools.reduce(operator.and_, kinds).total()


def _with_constants(node: Node) -> Hashable:
    """A key that is equal for nodes with the same operator and the same constants.

    Tracing repeats a small constant at every step, so that is compared by its values. A large one is shared.
    """
    constants = [tensor.origin for tensor in node.reads if not tensor.varies]
    keys = [tuple(tensor.listed) if tensor.listed else tensor for tensor in constants]
    return node.op, *keys


def _is_rest_read(run: _Run, scopes: list[Scope]) -> bool:
    """Whether a Slice takes all the steps after the run, as when the first few are merely treated apart."""
    nodes = [node for scope in scopes for node in scope.live_nodes()]
    for node in nodes:
        if node.op != "Slice":
            continue
        try:
            links = links_of(node)[0]
        except NotKnown:
            continue
        for size, link in zip(node.input(0).dims, links, strict=True):
            if link and link.front == -run.steps and free_axis_behind(size) == run.along:
                return True
    return False
