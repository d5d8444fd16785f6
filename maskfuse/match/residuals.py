"""Reads a loop around cells that cannot be one block, so that it can be split.

Either they add their input to their output, or each has fed states of its own, whose rows nothing ties together.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from maskfuse.graph.dims import broadcast
from maskfuse.graph.view import Loop, Node, Scanned, Slot, Tensor
from maskfuse.ir.recurrence import Emit
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.emits import cheapest, possible_emits
from maskfuse.match.loop_cells import (
    Body,
    EvaluatedOutput,
    LoopCell,
    bottom_layer,
    float_states,
    layer_above,
    require_held,
)
from maskfuse.match.reads import Read


@dataclass
class Level:
    """One cell. What it passes on is its output, with its input added or not."""

    layer: LoopCell
    # The tensors through which the cell reads the level below.
    inputs: list[Tensor]
    adds_input: bool = False


@dataclass(frozen=True)
class StackedOutput:
    """A stacked output that is what one level passes on. At a masked step it is zero, or made of the held states."""

    stacked: Scanned
    level: int
    is_zeroed: bool


@dataclass(frozen=True)
class ResidualStack:
    """The cells of one loop from the bottom up, with what they read and the sequences that they give."""

    body: Body
    input: Read
    mask: Read | None
    # Whether the mask is true at padding.
    inverted: bool
    levels: list[Level]
    results: list[StackedOutput]


class _Passed(NamedTuple):
    """What a level passes on to the level above, or what the input passes to the bottom one."""

    at_valid_step: Atom
    at_masked_step: Value
    includes_input: bool = False


def residual_stack(node: Node, loop: Loop) -> ResidualStack | None:
    """The loop as a stack that is worth splitting: one of several cells, or of a cell that adds its input.

    None for any other loop, and for one with a used result that the stack does not account for.
    """
    states = float_states(loop)
    if not states or loop.trips is None:
        return None
    try:
        stack = _read_stack(node, Body(loop, loop.trips, states), states)
    except Refusal:
        return None
    if len(stack.levels) == 1 and not stack.levels[0].adds_input:
        return None
    return stack if _explains_all_results(node, stack) else None


def _explains_all_results(node: Node, stack: ResidualStack) -> bool:
    """Whether each used output of the loop is a final state, a counter or the like, or part of a known sequence."""
    final_states = {slot.final for level in stack.levels for slot in level.layer.slots}
    plumbing = {slot.final for slot in stack.body.loop.slots if slot.kind != "state"}
    sequences = {result.stacked.whole for result in stack.results}
    for tensor in node.outputs:
        if tensor not in node.scope.live or tensor in final_states | plumbing | sequences:
            continue
        # A list of steps is explained if it is only stacked into one of the sequences.
        if tensor in node.scope.outputs or any(user.outputs[0] not in sequences for user in tensor.users):
            return False
    return True


def _read_stack(node: Node, body: Body, states: list[Slot]) -> ResidualStack:
    """Finds the bottom cell, and then each cell that reads what the one below passes on."""
    bottom, x, inverted = bottom_layer(body, states)
    assert isinstance(x.tag, Read)
    mask = body.value(bottom.hidden.after).mask
    # These raise if the input or the mask is computed inside the loop.
    body.course(x.tag)
    if mask:
        body.course(mask)
    wanted = [entry for entry in body.loop.stacked if entry.whole in node.scope.live and entry.axis < 2]
    stack = ResidualStack(body, x.tag, mask, inverted, levels=[], results=[])
    level: Level | None = Level(bottom, inputs=[])
    passed = _Passed(x, x.value)
    while level:
        require_held(body, level.layer, mask, inverted)
        stack.levels.append(level)
        states = [slot for slot in states if slot not in level.layer.slots]
        above = None
        for candidate in _may_pass_on(body, level.layer, passed):
            passed = candidate
            results = _results_of_top_level(stack, wanted, passed)
            above = _level_above(body, states, level.layer, passed.at_valid_step, inverted)
            if above or results:
                stack.results.extend(results)
                break
        level.adds_input = passed.includes_input
        level = above
    return stack


def _may_pass_on(body: Body, layer: LoopCell, received: _Passed) -> list[_Passed]:
    """What a cell may pass on: the sum of its output and its input, if they are equally wide, or its output alone."""
    held = body.value(layer.hidden.before).true
    output = body.name(layer.output)
    alone = _Passed(output, held)
    if received.at_valid_step.width != output.width:
        return [alone]
    total = body.name(output.value + received.at_valid_step.value)
    return [_Passed(total, held + received.at_masked_step, includes_input=True), alone]


def _level_above(body: Body, states: list[Slot], below: LoopCell, source: Atom, inverted: bool) -> Level | None:
    """The cell whose input is `source`, with the tensors that hold that input. None if there is no such cell."""
    try:
        layer = layer_above(body, states, source, inverted)
    except Refusal:
        return None
    if layer is None or not _rows_broadcast_to(below.hidden.after, layer.hidden.after):
        return None
    inputs = []
    for tensor, found in body.values.items():
        if not tensor.node or len(tensor.node.outputs) != 1:
            continue
        fits = tensor.dims[1:] == (source.width,) and _rows_broadcast_to(tensor, below.hidden.after)
        if fits and found.at_valid_step(inverted).equals(source.value):
            inputs.append(tensor)
    return Level(layer, inputs)


def _rows_broadcast_to(tensor: Tensor, other: Tensor) -> bool:
    """Whether broadcasting the two tensors gives as many rows as `other` has."""
    if not tensor.shape or not other.shape:
        return False
    return broadcast(tensor.shape[0], other.shape[0]) == other.shape[0]


def _results_of_top_level(stack: ResidualStack, wanted: list[Scanned], passed: _Passed) -> list[StackedOutput]:
    """Those of the wanted sequences that stack what the highest level so far passes on."""
    hidden = stack.levels[-1].layer.hidden.after
    step = EvaluatedOutput(stack.body, passed.at_valid_step.value, hidden, hidden.dtype, stack.mask, stack.inverted)
    results = []
    for entry in wanted:
        if not step.is_output(entry.slice):
            continue
        repeated: set[Emit] = set()
        if step.at_masked_step(entry.slice).equals(passed.at_masked_step):
            repeated.add("state")
        emit = cheapest(possible_emits(step.has_mask, step.is_zeroed(entry.slice), repeated))
        if emit:
            results.append(StackedOutput(entry, len(stack.levels) - 1, is_zeroed=emit == "zero"))
    return results
