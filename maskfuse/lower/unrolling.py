"""Writes out any Loop or Scan of a fixed count by copying its body, whatever that computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.copying import copy_node
from maskfuse.graph.counted_trips import counted_trips
from maskfuse.graph.dims import evaluate, symbols_in
from maskfuse.graph.native import Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.lower.plain_steps import MAX_STEPS

# Is called with each copy of a loop inside the body, and with the loop that it is a copy of.
NoteCopy = Callable[[NodeProto, Node], None]


def with_fixed_count(node: Node) -> Loop | None:
    """The node's loop with a number as its `trips`, if the loop is valid, and that number is small enough to unroll."""
    loop = node.loop
    if loop is None or any(inner.defect for inner in loop.body.all_nodes()):
        return None
    trips = loop.trips if isinstance(loop.trips, int) else counted_trips(node, MAX_STEPS)
    if trips is None or not 0 <= trips <= MAX_STEPS:
        return None
    if trips == 0 and any(entry.whole in node.scope.live for entry in loop.stacked):
        return None  # with no slice to stack, runtimes differ on the shape of the result
    return replace(loop, trips=trips)


def steps_written(node: Node) -> int:
    """How many plain steps a node becomes. A loop repeats the steps of the loops and recurrent ops inside it."""
    if node.op in NATIVE_OPS:
        x = Native(node).x
        steps = x.dim(0) if x.shape else None
        return steps if isinstance(steps, int) and steps > 1 else 0
    inside = 0
    for body in node.bodies.values():
        inside += sum(steps_written(inner) for inner in body.live_nodes())
    loop = with_fixed_count(node) or node.loop
    if loop and isinstance(loop.trips, int):
        return loop.trips * max(inside, 1)
    return inside


def unroll(patch: Patch, loop: Loop, note_copy: NoteCopy) -> None:
    """Replaces a loop's outputs by those of a copy of its body for each iteration."""
    assert isinstance(loop.trips, int)
    builder = patch.builder
    carried = [builder.name(slot.initial) for slot in loop.slots]
    # The slices of each stacked output. Those outputs include TorchScript's lists, which few runtimes have.
    slices: list[list[str]] = [[] for _ in loop.stacked]
    for step in range(loop.trips):
        carried, new_slices = _write_iteration(builder, loop, step, carried, note_copy)
        for entry, collected, value in zip(loop.stacked, slices, new_slices, strict=True):
            collected.append(builder.unsqueeze(value, entry.axis))
    for slot, name in zip(loop.slots, carried, strict=True):
        if slot.final:
            patch.define(slot.final, name)
    for entry, collected in zip(loop.stacked, slices, strict=True):
        if entry.reverse:
            collected.reverse()
        if collected:
            patch.define(entry.whole, builder.concat(collected, entry.axis))


def _write_iteration(
    builder: Builder, loop: Loop, step: int, carried: list[str], note_copy: NoteCopy
) -> tuple[list[str], list[str]]:
    """Copies the body for one iteration. Returns the carried values after it, and a slice of each stacked output."""
    assert isinstance(loop.trips, int)
    names = {slot.before: name for slot, name in zip(loop.slots, carried, strict=True)}
    for scanned in loop.scanned:
        position = loop.trips - 1 - step if scanned.reverse else step
        names[scanned.slice] = builder.op("Gather", scanned.whole, position, axis=scanned.axis)
    copy = _BodyCopy(builder, loop, step, names)
    copy.write_nodes(note_copy)
    after = [copy.name_of(slot.after) for slot in loop.slots]
    return after, [copy.name_of(entry.slice) for entry in loop.stacked]


@dataclass(frozen=True)
class _BodyCopy:
    """The copy of a loop's body for one iteration."""

    builder: Builder
    loop: Loop
    step: int
    # The new name for each tensor of the body that has been written so far.
    names: dict[Tensor, str]

    def write_nodes(self, note_copy: NoteCopy) -> None:
        """Copies the body's nodes, except those whose results are constant in this iteration."""
        for node in self.loop.body.live_nodes():
            parts = node.input(0).origin.parts if node.op == "SequenceAt" else None
            if parts:
                # The list holds the slices of a tensor, so a Gather from the tensor does the same without a list.
                whole, axis = parts
                gathered = self.builder.op("Gather", self.name_of(whole), self.name_of(node.input(1)), axis=axis)
                self.names[node.outputs[0]] = gathered
            elif not all(self._as_constant(output) for output in node.outputs):
                copy = copy_node(self.builder, node, {tensor: self.name_of(tensor) for tensor in node.reads})
                self.names.update(zip(node.outputs, copy.output, strict=True))
                if node.loop:
                    note_copy(copy, node)

    def name_of(self, tensor: Tensor) -> str:
        """The name that stands for a tensor of the body, or of the graph around it, in this iteration."""
        return self._as_constant(tensor) or self.names.get(tensor) or self.builder.name(tensor)

    def _as_constant(self, tensor: Tensor) -> str:
        """Names a tensor that is constant, or that follows from the iteration's number. Any other has no name here."""
        if tensor.is_constant and (tensor.value is not None or not tensor.node):
            return self.builder.name(tensor)
        if not tensor.symbolic or set(symbols_in(tensor.symbolic)) != {self.loop.iteration}:
            return ""
        values = [evaluate(element, {self.loop.iteration: self.step}) for element in tensor.symbolic]
        return self.builder.name(np.array(values, numpy_type(tensor.dtype)).reshape(tensor.fixed_shape))
