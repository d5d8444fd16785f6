"""Writes the traced steps of any cell as one Loop. Nothing need be known of the cell, but that each step is the same.

    x[0] -> f -> f -> f -> y        becomes        Loop(f) over x
    x[1] --------'    |
    x[2] -------------'

A node belongs to the latest step that it depends on. The second step is the pattern, and what it reads of the first
step are the states. A tensor is only replaced if it is proved to be computed as the pattern says.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import NamedTuple

from maskfuse.graph.layout import cut_of
from maskfuse.graph.loop_writer import NewLoop
from maskfuse.graph.model import Model
from maskfuse.graph.operators import SHAPE_READERS, Trait, has_trait
from maskfuse.graph.patch import Patch
from maskfuse.graph.same_work import operand_key, operation_key
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor

# The first step, the pattern, and one that shows how the pattern hands its states on.
_FEWEST_STEPS = 3
_MOST_LOOPS = 16
# For each tensor of the pattern, the one that stands in its place in another step.
_Counterparts = dict[Tensor, Tensor]


class _Source(NamedTuple):
    """A sequence that steps are cut from."""

    sequence: Tensor
    axis: int
    # Whether a step keeps that axis, with size 1.
    keeps_axis: bool


def with_traced_cells_as_loops(model: Model) -> Model:
    """The model with a Loop for each run of traced steps, forwards or backwards."""
    for _ in range(_MOST_LOOPS):
        looped = _with_one_more_loop(model)
        if looped is model:
            break
        model = looped
    return model


def _with_one_more_loop(model: Model) -> Model:
    """Tries equally long sequences together, as features and their mask are read, and then each alone."""
    groups = _cuts_by_length(model.scope)
    alone = [{source: steps} for group in groups if len(group) > 1 for source, steps in group.items()]
    for cuts, reverse in itertools.product([*groups, *alone], (False, True)):
        patch = Patch(model.scope)
        with contextlib.suppress(NotKnown):
            _Steps(model.scope, cuts, reverse).write_loop(patch)
            if not patch.is_empty:
                return patch.applied_to(model)
    return model


def _cuts_by_length(scope: Scope) -> list[dict[_Source, list[Tensor]]]:
    """The sequences of which every step is cut out, with those steps in order. Equally long ones are in one group."""
    found = defaultdict[_Source, dict[int, Tensor]](dict)
    for tensor in (tensor for node in scope.live_nodes() for tensor in node.outputs if tensor.varies):
        with contextlib.suppress(NotKnown):
            cut = cut_of(tensor)
            if cut and isinstance(cut.position, int) and len(cut.sequence.dims) > 1:
                source = _Source(cut.sequence, cut.axis, keeps_axis=tensor.rank == cut.sequence.rank)
                found[source].setdefault(cut.position, tensor)
    groups = defaultdict[int, dict[_Source, list[Tensor]]](dict)
    for source, steps in found.items():
        if len(steps) == source.sequence.dim(source.axis) and len(steps) >= _FEWEST_STEPS:
            groups[len(steps)][source] = [steps[position] for position in sorted(steps)]
    return list(groups.values())


class _Steps:
    """The nodes of a graph, sorted into the steps of some sequences, in the order in which those run."""

    def __init__(self, scope: Scope, cuts: dict[_Source, list[Tensor]], reverse: bool) -> None:
        self._scope = scope
        self._reverse = reverse
        self._cuts = {source: steps[::-1] if reverse else steps for source, steps in cuts.items()}
        self._step_of = {tensor: number for steps in self._cuts.values() for number, tensor in enumerate(steps)}
        self._count = max(self._step_of.values()) + 1
        self._nodes: list[list[Node]] = [[] for _ in range(self._count)]
        for node in scope.live_nodes():
            steps = [self._step_of[read] for read in node.reads if read in self._step_of]
            if steps and node.op not in SHAPE_READERS and self._step_of.keys().isdisjoint(node.outputs):
                self._nodes[max(steps)].append(node)
                self._step_of |= dict.fromkeys(node.outputs, max(steps))
        self._pattern = self._nodes[1]
        reads = dict.fromkeys(read for node in self._pattern for read in node.reads)
        self._states = [tensor for tensor in reads if self._step_of.get(tensor) == 0]

    def _counterparts(self, step: int, states: _Counterparts | None) -> _Counterparts:
        """Matches the pattern with a step, as far as that goes. Without `states`, the step shows what they are."""
        found = {steps[1]: steps[step] for steps in self._cuts.values()} | (states or {})
        unmatched = defaultdict[Hashable, list[Node]](list)
        for node in self._nodes[step]:
            unmatched[operation_key(node)].append(node)
        for node in self._pattern:
            candidates = unmatched[operation_key(node)]
            for candidate in candidates:
                operands = self._paired_operands(node, candidate, found, step if states is None else None)
                if operands is not None:
                    found |= operands | dict(zip(node.outputs, candidate.outputs, strict=True))
                    candidates.remove(candidate)
                    break
        return found

    def _paired_operands(
        self, node: Node, candidate: Node, found: _Counterparts, open_step: int | None
    ) -> _Counterparts | None:
        """The states that a node of `open_step` shows, if it reads what the pattern's node does. Otherwise None."""
        has_same_form = list(map(bool, node.inputs)) == list(map(bool, candidate.inputs))
        if not has_same_form or len(node.outputs) != len(candidate.outputs) or has_trait(node.op, Trait.RANDOM):
            return None
        known = dict(found)
        for pattern_read, other in zip(node.reads, candidate.reads, strict=False):
            is_earlier = open_step is not None and self._step_of.get(other, -1) < open_step
            if pattern_read in self._states and is_earlier and pattern_read.shape == other.shape:
                known.setdefault(pattern_read, other)
            expected = known.get(pattern_read) if pattern_read in self._step_of else pattern_read
            if expected is None or not self._are_equal(expected, other) or node.bodies:
                return None
        return known

    def _are_equal(self, one: Tensor, other: Tensor) -> bool:
        """Whether two operands are one tensor, or are from outside the steps and hold the same values."""
        if one in self._step_of or other in self._step_of:
            return one is other
        return operand_key(one.origin) == operand_key(other.origin)

    def write_loop(self, patch: Patch) -> None:
        """Replaces the results of the last step, and the stacks of all steps. Does nothing unless the steps repeat."""
        first = self._counterparts(0, None)
        third = self._counterparts(2, None)
        if not self._states or not all(state in first and state in third for state in self._states):
            return
        updates = {state: third[state] for state in self._states}
        is_handed_on = all(first.get(update) is state for state, update in updates.items())
        if not is_handed_on or any(state.rank != 2 or state.dtype != self._states[0].dtype for state in self._states):
            return
        steps = [first]
        for step in range(1, self._count):
            earlier = steps[-1]
            states = {state: earlier[update] for state, update in updates.items() if update in earlier}
            steps.append(self._counterparts(step, states))
        self._write(patch, steps, updates)

    def _write(self, patch: Patch, steps: list[_Counterparts], updates: _Counterparts) -> None:
        """Writes the steps as one Loop, and replaces the final states and stacked sequences with its results.

        Replaces nothing if the Loop would have no result, or would need one of its own results as an input.
        """
        builder = patch.builder
        loop = NewLoop(builder, self._states[0].dtype)
        lead = next(iter(self._cuts))
        count = builder.op("Gather", builder.op("Shape", lead.sequence), lead.axis)
        names = {state: loop.carry(builder.name(steps[0][state])) for state in self._states}
        names |= self._write_step(loop, count, names)
        for state, update in updates.items():
            loop.update(names[state], names[update])
        results = self._results(loop, steps, updates, names)
        if not results or self._reads_any(results, steps[0]):
            return
        loop.close(count, "")
        for tensor, value in results.items():
            patch.define(tensor, value)

    def _reads_any(self, results: Collection[Tensor], first: _Counterparts) -> bool:
        """Whether the loop would need one of its own results, as for a sequence that is stacked from them."""
        reads = [read for node in self._pattern for read in node.reads if read not in self._step_of]
        reads += [source.sequence for source in self._cuts]
        reads += [first[state] for state in self._states]
        return not self._scope.needed_for(reads).isdisjoint(results)

    def _write_step(self, loop: NewLoop, count: str, states: dict[Tensor, str]) -> dict[Tensor, str]:
        """Writes the pattern into the loop's body. Returns the names that its tensors have there."""
        body = loop.builder
        position = body.op("Sub", body.op("Sub", count, 1), loop.step) if self._reverse else loop.step
        names = dict(states)
        for source, steps in self._cuts.items():
            step = body.op("Gather", source.sequence, position, axis=source.axis)
            names[steps[1]] = body.unsqueeze(step, source.axis) if source.keeps_axis else step
        for node in self._pattern:
            inputs = [names.get(tensor, tensor.origin) if tensor else None for tensor in node.inputs]
            names.update(zip(node.outputs, body.copy(node, inputs), strict=True))
        return names

    def _results(
        self, loop: NewLoop, steps: list[_Counterparts], updates: _Counterparts, names: dict[Tensor, str]
    ) -> dict[Tensor, str]:
        """The loop's value for each final state, and for each Concat of one matrix from every step."""
        results = {}
        for state, update in updates.items():
            if update in steps[-1]:
                results[steps[-1][update]] = loop.final(names[state])
        in_order_of_time = steps[::-1] if self._reverse else steps
        for node in self._pattern:
            matrix = node.input(0)
            if node.op != "Unsqueeze" or matrix.rank != 2 or matrix.dtype != loop.dtype:
                continue
            parts = [step.get(node.outputs[0]) for step in in_order_of_time]
            for stack in node.outputs[0].users:
                axis = stack.attributes.get("axis", 0) % 3
                is_new_axis = [added % 3 for added in node.integers("axes", 1) or []] == [axis]
                if stack.op == "Concat" and axis < 2 and is_new_axis and stack.reads == parts:
                    results[stack.outputs[0]] = self._stacked(loop, names[matrix], axis)
        return results

    def _stacked(self, loop: NewLoop, matrix: str, axis: int) -> str:
        """A matrix of the body for all steps, in the order of time, along the first or the second axis."""
        value = loop.stack(matrix)
        if self._reverse:
            value = loop.outer.flip(value, 0)
        return loop.outer.swap(value, 3) if axis == 1 else value
