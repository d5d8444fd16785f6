"""Writes what is applied to each of a fixed number of steps in turn as one piece of work on all of them.

    stack(f(x[0]), f(x[1]), f(x[2]))        becomes        f(x as [steps * batch, ...]) as [steps, batch, ...]

That is Keras 3's `TimeDistributed` over fixed steps, which could otherwise take no chunk of another length.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass

from maskfuse.graph.labels import BATCH
from maskfuse.graph.layout import cut_of
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.respelling import Respeller, RowWise
from maskfuse.graph.same_work import operand_key, operation_key
from maskfuse.graph.tracking import Obstacle, Tracker
from maskfuse.graph.view import Node, NotKnown, Tensor, upstream


@dataclass(frozen=True)
class _Work:
    """How a tensor is computed from one step of a time-major sequence."""

    sequence: Tensor
    step: Tensor
    # The nodes from the step to the tensor, in the graph's order.
    nodes: list[Node]
    # Equal for two tensors that are computed in the same way, from steps of the same sequence.
    key: list[Hashable]


def rolled_up(model: Model) -> Model:
    """The model with each Concat of the same work on every step of a sequence replaced by that work on the sequence."""
    patch = Patch(model.scope)
    for node in model.scope.live_nodes():
        if node.op == "Concat" and node.attributes["axis"] == 0 and len(node.outputs[0].dims) > 2:
            with contextlib.suppress(NotKnown, Obstacle):
                _roll_up(patch, node)
    return patch.applied_to(model)


def _roll_up(patch: Patch, stack: Node) -> None:
    """Replaces a Concat whose parts are the same work on each step in turn, if that work treats each row alone."""
    work = _work_of_every_part(stack)
    if work is None:
        return
    # The cut may leave axes of size 1 in the place of the steps. The rows come after those.
    rows_axis = len(work.step.dims) - len(work.sequence.dims) + 1
    tracker = Tracker()
    tracker.start(work.step, {rows_axis: BATCH})
    for node in work.nodes:
        tracker.follow(node)
    part = stack.input(0)
    if part.dims[:1] != (1,) or tracker.layout(part).axis_of(BATCH) != 1:
        return
    builder = patch.builder
    # The rows of all steps take the place of the rows of the first step.
    unit_axes = [1] * rows_axis
    all_rows = builder.op("Reshape", work.sequence, builder.sizes(*unit_axes, -1, *work.sequence.dims[2:]))
    row_count = builder.axis_size(all_rows, rows_axis)
    speller = Respeller(tracker, builder, {BATCH.name: row_count}, {work.step: all_rows})
    (results,) = RowWise(tracker).write(speller, [part])
    stacked_shape = builder.sizes(len(stack.reads), *part.dims[1:])
    patch.define(stack.outputs[0], builder.op("Reshape", results, stacked_shape))


def _work_of_every_part(stack: Node) -> _Work | None:
    """The work that makes a Concat's first part from step 0, if each part i is made in the same way from step i."""
    step_count = len(stack.reads)
    first = _work_on_step(stack.input(0), 0, step_count)
    if first is None:
        return None
    for position in range(1, step_count):
        work = _work_on_step(stack.reads[position], position, step_count)
        if work is None or work.key != first.key:
            return None
    return first


def _work_on_step(result: Tensor, position: int, step_count: int) -> _Work | None:
    """How a tensor is computed from step `position` of a sequence with `step_count` steps.

    None unless the tensor is made from exactly one such step.
    """

    def sequence_of(tensor: Tensor) -> Tensor | None:
        """The sequence that the tensor is the wanted step of, if any."""
        cut = cut_of(tensor)
        if not cut or cut.axis != 0 or cut.position != position:
            return None
        return cut.sequence if len(cut.sequence.dims) > 2 and cut.sequence.dim(0) == step_count else None

    def is_work(node: Node) -> bool:
        """Whether a node computes with data, and not with constants or sizes, and comes after the step is cut."""
        output = node.outputs[0]
        return output.varies and not output.symbolic and not any(map(sequence_of, node.outputs))

    tensors = list(upstream([result], is_work))
    steps = {tensor: sequence for tensor in tensors if (sequence := sequence_of(tensor))}
    if len(steps) != 1:
        return None
    step, sequence = steps.popitem()
    nodes = {tensor.node for tensor in tensors if tensor.node and is_work(tensor.node)}
    # The order in which the tensors were found does not depend on the order of the graph's nodes.
    numbers = {tensor: number for number, tensor in enumerate(tensors)}
    key: list[Hashable] = []
    for tensor in tensors:
        if tensor is step:
            key.append((sequence, step.shape))
        elif tensor.node and tensor.node in nodes:
            key.append(_result_key(tensor.node, tensor, numbers))
        else:
            key.append(operand_key(tensor))
    return _Work(sequence, step, sorted(nodes, key=lambda node: node.position), key)


def _result_key(node: Node, result: Tensor, numbers: dict[Tensor, int]) -> Hashable:
    """Describes one result of a node by the operation, the number of the output, and the numbers of the inputs."""
    inputs = tuple(numbers[tensor.origin] if tensor else None for tensor in node.inputs)
    return operation_key(node), node.outputs.index(result), inputs
