"""Moves work that each step does on its own input in front of the layer, where it is done once for all steps.

    Gather(table, ids[:, t])            becomes        Gather(table, ids)[:, t]
    (x[:, t] - mean) / std                             ((x - mean) / std)[:, t]
    ids[:, t] > 0                                      (ids > 0)[:, t]

The operators and their order stay the same, and so does the rounding.
"""

from __future__ import annotations

import functools

from maskfuse.graph import layout
from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.dims import Dim, is_inside, split_on
from maskfuse.graph.layout import StepSlice
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.match.loop_cells import is_step_of, step_slice_in
from maskfuse.prepare.loops import LoopDraft
from maskfuse.prepare.step_work import Applied, AsColumn, Formula, Given, StepWork, column_range

# In a sequence, the features come after the steps and the batch.
_FEATURES_AXIS = 2


def hoist_from_loop(patch: Patch, node: Node, loop: Loop) -> None:
    """Computes the work on a loop's inputs before the loop, and has the body read one step of each result."""
    if loop.trips is None:
        return
    draft = LoopDraft(patch, node, loop)
    scan_inputs = [scanned.slice for scanned in loop.scanned]
    work = StepWork(loop.body, functools.partial(_current_step, loop), scan_inputs)
    writers: dict[Dim, _SequenceWriter] = {}
    for tensor, step in work.last_results():
        stride, start = split_on(step.position, loop.iteration)
        reverse = stride == -1
        first = start if stride == 1 else start - (loop.trips - 1)
        if is_inside(first, loop.body):
            continue  # the position of the first step is not known before the loop runs
        writer = writers.setdefault(first, _SequenceWriter(patch.builder, first, loop.trips))
        sequence = writer.write(step.formula)
        draft.body.define(tensor, draft.step_of(sequence, tensor.dtype, tensor.rank, step.formula.steps_axis, reverse))
    draft.commit()


def _current_step(loop: Loop, tensor: Tensor) -> StepSlice | None:
    """The cut that a tensor of the body is, if it takes this iteration's step of a sequence from outside the loop."""
    cut = step_slice_in(loop, tensor)
    if cut and cut.sequence.scope is not loop.body and is_step_of(loop, cut.position):
        return cut
    return None


def hoist_from_unrolled_steps(patch: Patch) -> None:
    """Where consecutive steps of a graph without a loop do the same work, does that work once for all of them."""
    # For each formula, the tensors that are a step of it, each with the position of that step.
    positions_of: dict[Formula, dict[Tensor, int]] = {}
    for tensor, step in StepWork(patch.scope, _numbered_step, []).last_results():
        if isinstance(step.position, int):
            positions_of.setdefault(step.formula, {})[tensor] = step.position
    builder = patch.builder
    writers: dict[tuple[int, int], _SequenceWriter] = {}
    for formula, positions in positions_of.items():
        first = min(positions.values())
        last = max(positions.values())
        count = len(set(positions.values()))
        has_gaps = count != last - first + 1
        if count == 1 or has_gaps:
            continue
        writer = writers.setdefault((first, count), _SequenceWriter(builder, first, count))
        sequence = writer.write(formula)
        for tensor, position in positions.items():
            patch.define(tensor, builder.op("Gather", sequence, position - first, axis=formula.steps_axis))


def _numbered_step(tensor: Tensor) -> StepSlice | None:
    """The cut that a tensor is, if it takes a step of a sequence at a position that is a plain number."""
    cut = layout.step_slice_of(tensor)
    return cut if cut and isinstance(cut.position, int) else None


class _SequenceWriter:
    """Writes the nodes that compute formulas for `count` steps, from the step `first` on."""

    def __init__(self, builder: Builder, first: Dim, count: Dim) -> None:
        self._builder = builder
        self._first = first
        self._count = count
        self._written: dict[Formula, str] = {}

    def write(self, formula: Formula) -> str:
        """The name of the formula's value. Each formula is written once, after the formulas that it is made of."""
        # A formula may be as deep as the graph, which is too deep for recursion.
        pending = [formula]
        while pending:
            current = pending.pop()
            if current in self._written:
                continue
            missing = [part for part in _parts_of(current) if part not in self._written]
            if missing:
                pending += [current, *reversed(missing)]
            else:
                self._written[current] = self._write_last_node(current)
        return self._written[formula]

    def _write_last_node(self, formula: Formula) -> str:
        """Writes a formula whose parts are all written already."""
        builder = self._builder
        if isinstance(formula, Given):
            return builder.window(formula.sequence, formula.steps_axis, self._first, self._count)
        if isinstance(formula, AsColumn):
            return builder.unsqueeze(self._written[formula.numbers], _FEATURES_AXIS)
        assert isinstance(formula, Applied)
        node = formula.node
        operands: list[Operand] = [
            self._written[operand] if isinstance(operand, Formula) else operand for operand in formula.operands
        ]
        if node.op == "Slice":
            start, end = column_range(node)
            return builder.slice(operands[0], [start], [end], [_FEATURES_AXIS])
        if node.op == "Concat":
            return builder.concat(operands, _FEATURES_AXIS)
        return builder.copy(node, operands)[0]


def _parts_of(formula: Formula) -> list[Formula]:
    """The formulas that a formula reads directly."""
    if isinstance(formula, AsColumn):
        return [formula.numbers]
    if isinstance(formula, Applied):
        return [operand for operand in formula.operands if isinstance(operand, Formula)]
    return []
