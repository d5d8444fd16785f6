"""Finds the tensors of the source graph that are results of a layer, in whatever layout or merge they have."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from maskfuse.graph import layout
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.ir.block import BlockOutput, Stage


def find_outputs(scope: Scope, stages: list[Stage]) -> dict[Tensor, BlockOutput]:
    outputs: dict[Tensor, BlockOutput] = {}
    for stage in stages:
        for member in stage.recurrences:
            for result in member.outputs:
                flipped = result.reverse != member.input.reverse
                other = outputs.get(result.tensor)
                members = (*other.members, member) if other and other.stage is stage else (member,)
                details = (
                    result.part,
                    result.emit,
                    result.batch_major,
                    flipped,
                    result.step,
                    result.stack_axis,
                    result.state,
                )
                outputs[result.tensor] = BlockOutput(stage, members, *details)
    for node in scope.nodes:
        with contextlib.suppress(NotKnown):
            if len(node.outputs) == 1 and node.outputs[0] not in outputs and (output := _derived(node, outputs)):
                outputs[node.outputs[0]] = output
    return outputs


def _derived(node: Node, outputs: dict[Tensor, BlockOutput]) -> BlockOutput | None:
    """Follows a sequence through what exporters put after it, so that it can be written in its final form at once."""
    tensor = node.outputs[0]
    if (by_direction := _by_direction(node, outputs)) is not None:
        return by_direction
    cut = layout.before_reshapes(tensor) if tensor.rank == 2 else tensor
    operands = [outputs.get(read) for read in (cut.node.reads if cut.node else ())]
    sequences = [output for output in operands if output and output.part == "sequence" and output.stack_axis is None]
    if not sequences:
        return None
    output, lead = sequences[0], sequences[0].members[0]
    time_axis = int(output.batch_major)
    if tensor.rank == 2:
        last = lead.steps - 1 if output.flipped == lead.input.reverse else 0
        step_slice = layout.step_slice_of(cut)
        is_last = step_slice is not None and (step_slice.axis, step_slice.position) == (time_axis, last)
        is_whole_step = tensor.shape == (lead.batch, lead.cell.hidden_size) and len(output.members) == 1
        return replace(output, part="step") if is_last and is_whole_step and operands[0] is output else None
    if tensor.rank != 3:
        return None
    if (change := layout.layout_change_of(tensor)) and operands[0] is output:
        if change.flips not in (None, time_axis):
            return None
        return replace(
            output, batch_major=output.batch_major != change.swaps, flipped=output.flipped != (change.flips is not None)
        )
    return _merged(node, sequences) if len(node.reads) == 2 else None


def _by_direction(node: Node, outputs: dict[Tensor, BlockOutput]) -> BlockOutput | None:
    """From a native node's [steps, directions, batch, hidden] to a sequence of three axes."""
    tensor, source = node.outputs[0], node.optional(0)
    if source is None or tensor.rank != 3 or node.op not in ("Squeeze", "Reshape"):
        return None
    source, order = source.origin, [0, 1, 2, 3]
    if (transpose := source.node) and transpose.op == "Transpose":
        source, order = transpose.input(0).origin, transpose.attributes.get("perm", [3, 2, 1, 0])
    output = outputs.get(source)
    if not output or output.part != "sequence" or output.stack_axis is None:
        return None
    lead, batch_major = output.members[0], order.index(2) < order.index(0)
    keeps_order = order[-1] == 3 and (len(output.members) == 1 or order[2] == 1)
    grid = (lead.batch, lead.steps) if batch_major else (lead.steps, lead.batch)
    fits = tensor.shape == (*grid, output.width)
    return replace(output, stack_axis=None, batch_major=batch_major) if keeps_order and fits else None


def _merged(node: Node, sequences: list[BlockOutput]) -> BlockOutput | None:
    """The merge modes of Bidirectional. They commute with expansion only where masked steps emit zero."""
    first, last = sequences[0], sequences[-1]
    if len(sequences) == 1:
        factor = node.reads[1]
        number = factor.uniform if factor.size == 1 and factor.is_constant else None
        averages = node.op in ("Mul", "Div") and len(first.members) == 2 and not first.scale
        return (
            replace(first, scale=(node.op, number))
            if averages and isinstance(number, float) and 0 < number < 4
            else None
        )
    joins = node.op in ("Add", "Mul") or (node.op == "Concat" and node.attributes.get("axis") in (2, -1))
    members = (*first.members, *last.members)
    pair = len(members) == len(set(members)) == 2 and replace(last, members=first.members) == first
    silent = first.emit == "zero" or not members[0].mask
    return replace(first, members=members, merge=node.op) if joins and pair and silent else None
