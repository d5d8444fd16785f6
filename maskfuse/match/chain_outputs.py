"""Lists the tensors that a rewrite of unrolled steps can produce: each step's output, the last states, and stacks."""

from __future__ import annotations

from typing import NamedTuple

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim
from maskfuse.graph.operators import STEP_WRITES
from maskfuse.graph.view import Node, Tensor
from maskfuse.graph.writes import step_write_of
from maskfuse.ir.recurrence import Emit, Output
from maskfuse.match.chains import Chain
from maskfuse.match.emits import EMITS, cheapest


class _StepOutput(NamedTuple):
    """Of a tensor that holds the output of one step."""

    # The step's place in the order that the steps run.
    position: int
    emits: set[Emit]


class _Stack(NamedTuple):
    """The matrices that a tensor of rank 3 holds along one of its axes, in order."""

    axis: int
    matrices: list[Tensor]


def outputs_of(chain: Chain, batch: Dim) -> list[Output]:
    """The chain's results that have all `batch` rows, and the tensors that stack the outputs of all its steps."""
    count = len(chain.steps)
    shape = (batch, chain.cell.hidden_size)
    step_outputs = {}
    for position, step in enumerate(chain.steps):
        for tensor, emits in step.outputs.items():
            if tensor.shape == shape:
                step_outputs[tensor] = _StepOutput(position, emits)

    outputs = []
    for tensor, (position, emits) in step_outputs.items():
        emit = cheapest(emits)
        assert emit is not None
        outputs.append(Output(tensor, "step", emit, step=-1 if position == count - 1 else position))
    last = chain.steps[-1]
    for tensor in last.cell_states:
        if tensor.shape == shape:
            outputs.append(Output(tensor, "state", state=1))
    scope = next(iter(last.outputs)).scope
    for node in scope.nodes:
        sequence = _as_sequence(node, step_outputs, count)
        if sequence:
            outputs.append(sequence)
    return outputs


def _as_sequence(node: Node, step_outputs: dict[Tensor, _StepOutput], count: int) -> Output | None:
    """A node's result as the sequence of the outputs of all `count` steps, forward or backward, if it is that."""
    stack = _stack_made_by(node, count)
    if stack is None or len(stack.matrices) != count or not all(matrix in step_outputs for matrix in stack.matrices):
        return None
    stacked = [step_outputs[matrix] for matrix in stack.matrices]
    positions = [output.position for output in stacked]
    in_order = list(range(count))
    emit = cheapest(set(EMITS).intersection(*(output.emits for output in stacked)))
    if emit is None or positions not in (in_order, in_order[::-1]):
        return None
    return Output(node.outputs[0], "sequence", emit, batch_major=stack.axis == 1, reverse=positions[0] > 0)


def _stack_made_by(node: Node, count: int) -> _Stack | None:
    if node.op == "Concat" and node.outputs[0].rank == 3:
        return _concatenated(node)
    if node.op in STEP_WRITES and node.outputs[0].rank == 3:
        return _written(node.outputs[0], count)
    return None


def _concatenated(node: Node) -> _Stack | None:
    """The matrices that a Concat joins along its first or second axis, if each of its inputs is one."""
    axis = node.attributes["axis"] % 3
    behind = [layout.matrix_behind(tensor, axis) for tensor in node.reads]
    matrices = [matrix for matrix in behind if matrix]
    if axis > 1 or len(matrices) != len(node.reads):
        return None
    return _Stack(axis, matrices)


def _written(buffer: Tensor, count: int) -> _Stack | None:
    """The matrices in a buffer of `count` steps, if its last writes have filled one step each."""
    write = step_write_of(buffer)
    if write is None:
        return None
    axis = write.axis
    items: dict[Dim, Tensor] = {}
    while write and write.axis == axis and write.position not in items and len(items) < count:
        items[write.position] = write.item
        write = step_write_of(write.buffer)
    if buffer.dim(axis) != count or set(items) != set(range(count)):
        return None
    return _Stack(axis, [items[position] for position in range(count)])
