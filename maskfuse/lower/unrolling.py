"""Writes out any Loop or Scan of a fixed count by copying its body, whatever that computes."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import evaluate, symbols_in
from maskfuse.graph.native import Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import Loop, Node, Tensor
from maskfuse.lower.plain_steps import MAX_STEPS


def can_unroll(node: Node) -> bool:
    """Its body may hold other such loops, which go first, but no other control flow."""
    loop = node.loop
    if loop is None or not isinstance(loop.trips, int) or not 0 < loop.trips <= MAX_STEPS:
        return False
    return all(can_unroll(inner) and not inner.defect for inner in loop.body.nodes if inner.bodies or inner.defect)


def steps_written(node: Node) -> int:
    """How many plain steps a node becomes. A loop repeats those of the loops and recurrent ops inside it."""
    if node.op in NATIVE_OPS:
        steps = (Native(node).x.shape or (None,))[0]
        return steps if isinstance(steps, int) and steps > 1 else 0
    inside = sum(steps_written(inner) for body in node.bodies.values() for inner in body.live_nodes())
    if node.loop and isinstance(node.loop.trips, int):
        return node.loop.trips * max(inside, 1)
    return inside


def unroll(patch: Patch, loop: Loop) -> None:
    """For a loop whose body has no subgraph."""
    assert isinstance(loop.trips, int)
    # These include TorchScript's lists, for which few runtimes have the operators.
    builder, stacked = patch.builder, loop.stacked
    carried, steps = [builder.name(slot.initial) for slot in loop.slots], [list[str]() for _ in stacked]
    for step in range(loop.trips):
        names = {slot.before: name for slot, name in zip(loop.slots, carried, strict=True)}
        for entry in loop.scanned:
            position = loop.trips - 1 - step if entry.reverse else step
            names[entry.slice] = builder.op("Gather", entry.whole, position, axis=entry.axis)
        copy = _Iteration(builder, loop, step, names)
        results = copy.write([*(slot.after for slot in loop.slots), *(entry.slice for entry in stacked)])
        carried = results[: len(carried)]
        for entry, own, value in zip(stacked, steps, results[len(carried) :], strict=True):
            own.append(builder.unsqueeze(value, entry.axis))
    for slot, name in zip(loop.slots, carried, strict=True):
        if slot.final:
            patch.define(slot.final, name)
    for entry, own in zip(stacked, steps, strict=True):
        patch.define(entry.whole, builder.concat(own[::-1] if entry.reverse else own, entry.axis))


class _Iteration:
    def __init__(self, builder: Builder, loop: Loop, step: int, names: dict[Tensor, str]) -> None:
        self.builder, self.loop, self.step, self.names = builder, loop, step, names

    def write(self, results: list[Tensor]) -> list[str]:
        for node in self.loop.body.live_nodes():
            if node.op == "SequenceAt" and (parts := node.input(0).origin.parts):
                whole, position = self._name(parts[0]), self._name(node.input(1))
                self.names[node.outputs[0]] = self.builder.op("Gather", whole, position, axis=parts[1])
            elif not all(map(self._known, node.outputs)):
                copies = self.builder.copy(node, [tensor and self._name(tensor) for tensor in node.inputs])
                self.names |= dict(zip(node.outputs, copies, strict=True))
        return [self._name(tensor) for tensor in results]

    def _known(self, tensor: Tensor) -> str:
        """Constants, and the loop's own counting, need no node."""
        if tensor.is_constant and (tensor.value is not None or not tensor.node):
            return self.builder.name(tensor)
        if not tensor.symbolic or set(symbols_in(tensor.symbolic)) != {self.loop.iteration}:
            return ""
        values = [evaluate(element, {self.loop.iteration: self.step}) for element in tensor.symbolic]
        return self.builder.name(np.array(values, numpy_type(tensor.dtype)).reshape(tensor.fixed_shape))

    def _name(self, tensor: Tensor) -> str:
        return self._known(tensor) or self.names.get(tensor) or self.builder.name(tensor)
