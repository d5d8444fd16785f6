"""Finds the tensors of the source graph that are results of a layer, in whatever layout or merge they have.

Exporters put Transposes, reversals and merges after a layer. A block that knows the tensors behind those nodes can
write each result in its final form at once.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from maskfuse.graph import layout
from maskfuse.graph.operators import AXIS_REMOVERS, SCALINGS, SUM_AND_PRODUCT
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.ir.block import BlockOutput, Stage
from maskfuse.ir.recurrence import Output, Recurrence

# The axes of the sequence that a native op gives.
_STEPS, _DIRECTIONS, _BATCH, _HIDDEN = range(4)
# The mean of two directions is their sum times 0.5, or divided by 2. Only a factor of about that size is taken in.
_MAX_SCALE = 4


def find_outputs(scope: Scope, stages: list[Stage]) -> dict[Tensor, BlockOutput]:
    """Every tensor of the graph that one of the stages could produce, and how."""
    outputs = _direct_outputs(stages)
    for node in scope.nodes:
        if len(node.outputs) != 1 or node.outputs[0] in outputs:
            continue
        with contextlib.suppress(NotKnown):
            output = _derived_output(node, outputs)
            if output:
                outputs[node.outputs[0]] = output
    return outputs


def _direct_outputs(stages: list[Stage]) -> dict[Tensor, BlockOutput]:
    """The tensors that the layers themselves give."""
    outputs: dict[Tensor, BlockOutput] = {}
    for stage in stages:
        for member in stage.recurrences:
            for result in member.outputs:
                members: tuple[Recurrence, ...] = (member,)
                # A bidirectional native node gives both directions in one tensor.
                earlier = outputs.get(result.tensor)
                if earlier and earlier.stage is stage:
                    members = (*earlier.members, member)
                outputs[result.tensor] = _as_block_output(stage, members, result)
    return outputs


def _as_block_output(stage: Stage, members: tuple[Recurrence, ...], result: Output) -> BlockOutput:
    """`result` is an output of the last of the members."""
    return BlockOutput(
        stage,
        members,
        part=result.part,
        emit=result.emit,
        batch_major=result.batch_major,
        flipped=result.reverse != members[-1].input.reverse,
        step=result.step,
        stack_axis=result.stack_axis,
        state=result.state,
    )


def _derived_output(node: Node, outputs: dict[Tensor, BlockOutput]) -> BlockOutput | None:
    """The node's result as an output of a block, if the node only rearranges, cuts or merges known outputs."""
    tensor = node.outputs[0]
    unstacked = _without_directions_axis(node, outputs)
    if unstacked:
        return unstacked
    if tensor.rank == 2:
        return _last_step(tensor, outputs)
    if tensor.rank != 3:
        return None
    operands = [_sequence_output(operand, outputs) for operand in node.reads]
    sequences = [operand for operand in operands if operand]
    if not sequences:
        return None
    change = layout.layout_change_of(tensor)
    if change and operands[0]:
        return _rearranged(operands[0], change)
    if len(operands) != 2:
        return None
    if len(sequences) == 1:
        return _scaled(node, sequences[0])
    return _merged(node, sequences[0], sequences[1])


def _sequence_output(tensor: Tensor, outputs: dict[Tensor, BlockOutput]) -> BlockOutput | None:
    """The output that a tensor is, provided that it is a sequence with three axes."""
    output = outputs.get(tensor)
    if output and output.part == "sequence" and output.stack_axis is None:
        return output
    return None


def _time_axis(output: BlockOutput) -> int:
    return 1 if output.batch_major else 0


def _last_step(tensor: Tensor, outputs: dict[Tensor, BlockOutput]) -> BlockOutput | None:
    """A matrix as an output of a block, if the matrix is cut from a layer's sequence at the step that ran last."""
    cut = layout.before_reshapes(tensor)
    if not cut.node or not cut.node.reads:
        return None
    sequence = _sequence_output(cut.node.reads[0], outputs)
    if not sequence or len(sequence.members) != 1:
        return None
    layer = sequence.members[0]
    is_in_running_order = sequence.flipped == layer.input.reverse
    last_position = layer.steps - 1 if is_in_running_order else 0
    step = layout.step_slice_of(cut)
    if step is None or step.axis != _time_axis(sequence) or step.position != last_position:
        return None
    if tensor.shape != (layer.batch, layer.cell.hidden_size):
        return None
    return replace(sequence, part="step")


def _rearranged(sequence: BlockOutput, change: layout.LayoutChange) -> BlockOutput | None:
    """A sequence after a node that swaps steps and batch, or reverses the steps. None if it reverses the batch."""
    if change.flips not in (None, _time_axis(sequence)):
        return None
    if change.swaps:
        sequence = replace(sequence, batch_major=not sequence.batch_major)
    if change.flips is not None:
        sequence = replace(sequence, flipped=not sequence.flipped)
    return sequence


def _without_directions_axis(node: Node, outputs: dict[Tensor, BlockOutput]) -> BlockOutput | None:
    """The node's result as an output, if the node makes three axes of a native op's [steps, directions, batch, hidden].

    A Transpose may come between the native op and the node.
    """
    result = node.outputs[0]
    operand = node.optional(0)
    if operand is None or result.rank != 3 or node.op not in AXIS_REMOVERS:
        return None
    source, axes = _before_transpose(operand)
    output = outputs.get(source)
    if not output or output.part != "sequence" or output.stack_axis is None:
        return None
    # Two directions come to lie side by side only if their axis is next to the last one.
    if axes[-1] != _HIDDEN or (len(output.members) > 1 and axes[2] != _DIRECTIONS):
        return None
    layer = output.members[0]
    batch_major = axes.index(_BATCH) < axes.index(_STEPS)
    first_two_sizes = (layer.batch, layer.steps) if batch_major else (layer.steps, layer.batch)
    if result.shape != (*first_two_sizes, output.width):
        return None
    return replace(output, stack_axis=None, batch_major=batch_major)


def _before_transpose(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """For a tensor with four axes: the input of the Transpose that makes it, and the permutation.

    If no Transpose makes the tensor, the result is the tensor itself and the permutation that changes nothing.
    """
    node = tensor.origin.node
    if node and node.op == "Transpose":
        return node.input(0).origin, node.attributes.get("perm", [3, 2, 1, 0])
    return tensor.origin, [0, 1, 2, 3]


def _scaled(node: Node, sequence: BlockOutput) -> BlockOutput | None:
    """The node's result as an output, if the node scales two merged directions by a constant, to average them."""
    factor = node.reads[1]
    if node.op not in SCALINGS or len(sequence.members) != 2 or sequence.scale:
        return None
    if factor.size != 1 or not factor.is_constant:
        return None
    number = factor.uniform
    if not isinstance(number, float) or not 0 < number < _MAX_SCALE:
        return None
    return replace(sequence, scale=(node.op, number))


def _merged(node: Node, first: BlockOutput, second: BlockOutput) -> BlockOutput | None:
    """The node's result as an output, if the node merges the two directions of a stage as Keras' Bidirectional does."""
    joins_features = node.op == "Concat" and node.attributes.get("axis") in (2, -1)
    if node.op not in SUM_AND_PRODUCT and not joins_features:
        return None
    members = (*first.members, *second.members)
    if len(members) != 2 or members[0] == members[1]:
        return None
    if replace(second, members=first.members) != first:
        return None
    # A block merges the valid steps, and fills in the masked ones afterwards. That gives the same only for zeros.
    if members[0].mask and first.emit != "zero":
        return None
    return replace(first, members=members, merge=node.op)
