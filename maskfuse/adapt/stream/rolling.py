"""Writes what is applied to each of a fixed number of steps in turn as one piece of work on all of them.

    stack(f(x[0]), f(x[1]), f(x[2]))        becomes        f(x as [steps * batch, ...]) as [steps, batch, ...]

That is Keras 3's `TimeDistributed` over fixed steps, which could otherwise take no chunk of another length.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable

from maskfuse.graph.labels import BATCH
from maskfuse.graph.layout import cut_of
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.respelling import Respeller, RowWise
from maskfuse.graph.tracking import Obstacle, Tracker
from maskfuse.graph.view import Node, NotKnown, Tensor, upstream


def rolled_up(model: Model) -> Model:
    patch = Patch(model.scope)
    for node in model.scope.live_nodes():
        if node.op == "Concat" and node.attributes["axis"] == 0 and (node.outputs[0].rank or 0) > 2:
            with contextlib.suppress(NotKnown, Obstacle):
                _roll_up(patch, node)
    return patch.applied_to(model)


def _roll_up(patch: Patch, stack: Node) -> None:
    first = _Work(stack.input(0), 0, len(stack.reads))
    count = len(stack.reads)
    builder = patch.builder
    if any(_Work(part, at, count).recipe != first.recipe for at, part in enumerate(stack.reads[1:], 1)):
        return
    # A Slice leaves an axis of size 1 before the rows, and a Gather may not.
    rows_axis = (first.step.rank or 0) - (first.sequence.rank or 0) + 1
    tracker = Tracker()
    result = stack.input(0)
    tracker.start(first.step, {rows_axis: BATCH})
    for node in first.nodes:
        tracker.follow(node)
    if (result.shape or ())[:1] == (1,) and tracker.layout(result).axis_of(BATCH) == 1:
        sizes = builder.sizes(*[1] * rows_axis, -1, *(first.sequence.shape or ())[2:])
        rows = builder.op("Reshape", first.sequence, sizes)
        speller = Respeller(tracker, builder, {BATCH.name: builder.axis_size(rows, rows_axis)}, {first.step: rows})
        (merged,) = RowWise(tracker).write(speller, [result])
        patch.define(stack.outputs[0], builder.op("Reshape", merged, builder.sizes(count, *(result.shape or ())[1:])))


class _Work:
    """How a tensor is computed from one step of a sequence. Equal recipes do the same to steps of the same sequence."""

    def __init__(self, result: Tensor, position: int, count: int) -> None:
        def sequence_of(tensor: Tensor) -> Tensor | None:
            cut = cut_of(tensor)
            is_step = cut and cut[1:] == (0, position) and (cut.sequence.shape or ())[0] == count
            return cut.sequence if cut and is_step and (cut.sequence.rank or 0) > 2 else None

        def is_work(node: Node) -> bool:
            return node.outputs[0].varies and not node.outputs[0].symbolic and not any(map(sequence_of, node.outputs))

        tensors = list(upstream([result], is_work))
        steps = [(tensor, sequence) for tensor in tensors if (sequence := sequence_of(tensor))]
        if len(steps) != 1:
            raise NotKnown("it is not made of one step")
        ((self.step, self.sequence),) = steps
        self.nodes = sorted({t.node for t in tensors if t.node and is_work(t.node)}, key=lambda node: node.position)
        # The order in which the tensors were found does not depend on the order of the graph's nodes.
        numbers = {tensor: number for number, tensor in enumerate(tensors)}
        self.recipe = [self._entry(tensor, numbers) for tensor in tensors]

    def _entry(self, tensor: Tensor, numbers: dict[Tensor, int]) -> Hashable:
        if tensor is self.step:
            return self.sequence, tensor.shape
        if (node := tensor.node) and node in self.nodes:
            inputs = (read and numbers[read.origin] for read in node.inputs)
            return node.op, str(node.proto.attribute), node.outputs.index(tensor), *inputs
        return tensor if tensor.elements is None else (tensor.dtype, tensor.shape, *tensor.elements.flat)
