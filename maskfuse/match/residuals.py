"""Reads a loop around cells that cannot be one block, so that it can be split.

Either they add their input to their output, or each has fed states of its own, whose rows nothing ties together.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from maskfuse.graph.dims import broadcast
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Loop, Node, Scanned, Slot, Tensor
from maskfuse.ir.refusal import Refusal
from maskfuse.match.algebra import Atom, Value
from maskfuse.match.loop_cells import Body, LoopCell, bottom_layer, layer_above, require_held
from maskfuse.match.reads import Read


@dataclass
class Level:
    """One cell. What it passes on is its output, with its input added or not."""

    layer: LoopCell
    # The tensors through which it reads the level below.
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
    body: Body
    input: Read
    mask: Read | None
    inverted: bool
    levels: list[Level]
    results: list[StackedOutput]


def residual_stack(node: Node, loop: Loop) -> ResidualStack | None:
    """None unless there are several cells or one adds its input, and all that is used of the loop is accounted for."""
    states = [slot for slot in loop.slots if slot.kind == "state" and slot.before.dtype in FLOATS]
    if not states or loop.trips is None:
        return None
    try:
        stack = _stack(node, Body(loop, loop.trips, states), states)
    except Refusal:
        return None
    own = {slot.final for level in stack.levels for slot in (level.layer.hidden, level.layer.cell) if slot}
    plumbing = {slot.final for slot in loop.slots if slot.kind != "state"}
    results = {result.stacked.whole for result in stack.results}
    for tensor in node.scope.live & {*node.outputs} - own - plumbing - results:
        if tensor in node.scope.outputs or any(user.outputs[0] not in results for user in tensor.users):
            return None
    return stack if len(stack.levels) > 1 or stack.levels[0].adds_input else None


def _stack(node: Node, body: Body, states: list[Slot]) -> ResidualStack:
    bottom, x, inverted = bottom_layer(body, states)
    assert isinstance(x.tag, Read)
    mask = body.value(bottom.hidden.after).mask
    for read in filter(None, (x.tag, mask)):
        body.course(read)
    wanted = [entry for entry in body.loop.stacked if entry.whole in node.scope.live and entry.axis < 2]
    stack = ResidualStack(body, x.tag, mask, inverted, [], [])
    level: Level | None = Level(bottom, [])
    source, held_source = x, x.value
    while level:
        layer = level.layer
        require_held(body, layer, mask, inverted)
        stack.levels.append(level)
        states = [slot for slot in states if slot not in (layer.hidden, layer.cell)]
        held = body.value(layer.hidden.before).true
        # What it may pass on: at a valid step, at a masked one, and whether that includes its input.
        choices = [(output := body.name(layer.output), held, False)]
        if source.width == output.width:
            choices.insert(0, (body.name(output.value + source.value), held + held_source, True))
        above = None
        for source, held_source, adds_input in choices:
            level.adds_input = adds_input
            results = _results(stack, wanted, source, held_source)
            if (above := _level_above(body, states, layer, source, inverted)) or results:
                stack.results.extend(results)
                break
        level = above
    return stack


def _level_above(body: Body, states: list[Slot], below: LoopCell, source: Atom, inverted: bool) -> Level | None:
    with contextlib.suppress(Refusal):
        layer = layer_above(body, states, source, inverted)
        if layer and _has_rows_within(below.hidden.after, layer.hidden.after):
            inputs = [
                tensor
                for tensor, found in body.values.items()
                if (tensor.shape or ())[1:] == (source.width,)
                and _has_rows_within(tensor, below.hidden.after)
                and found.oriented(inverted)[0].equals(source.value)
                and tensor.node
                and len(tensor.node.outputs) == 1
            ]
            return Level(layer, inputs)
    return None


def _has_rows_within(tensor: Tensor, other: Tensor) -> bool:
    """Whether the rows of the one broadcast to those of the other."""
    return bool(tensor.shape and other.shape and broadcast(tensor.shape[0], other.shape[0]) == other.shape[0])


def _results(stack: ResidualStack, wanted: list[Scanned], passed: Atom, held: Value) -> list[StackedOutput]:
    results, hidden = [], stack.levels[-1].layer.hidden.after
    for entry in wanted:
        with contextlib.suppress(Refusal):
            found = stack.body.value(entry.slice)
            valid, masked = found.oriented(stack.inverted)
            fits = found.mask == stack.mask and (entry.slice.shape, entry.slice.dtype) == (hidden.shape, hidden.dtype)
            is_zeroed = stack.mask is not None and not masked.terms
            if fits and valid.equals(passed.value) and (is_zeroed or not stack.mask or masked.equals(held)):
                results.append(StackedOutput(entry, len(stack.levels) - 1, is_zeroed))
    return results
