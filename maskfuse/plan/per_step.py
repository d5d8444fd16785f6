"""Follows a masked sequence through the layers that treat each step alone: Dense, activations and normalisation."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.axes import operands_of
from maskfuse.graph.checked_operands import checked_operand
from maskfuse.graph.labels import BATCH, STEPS
from maskfuse.graph.operators import operator_of
from maskfuse.graph.respelling import RowWise
from maskfuse.graph.tracking import Tracker
from maskfuse.graph.view import Scope, Tensor
from maskfuse.ir.block import BlockOutput, PerStep


def add_per_step_outputs(scope: Scope, outputs: dict[Tensor, BlockOutput]) -> None:
    # For each tensor that is followed: the sequence that it comes from, and the nodes since.
    followed = {tensor: (tensor, _starting_at(tensor, output)) for tensor, output in outputs.items() if _fits(output)}
    for node in scope.nodes:
        result = node.outputs[0]
        if result.alias or result in outputs or node.bodies or operator_of(node.op).rule == "recurrent":
            continue
        # The rewrite also runs these nodes on a step of zeros, which the source may never give them.
        if checked_operand(node):
            continue
        sources = {followed.get(t.origin) for t in operands_of(node).values() if not t.is_constant}
        if len(sources) != 1 or (found := sources.pop()) is None:
            continue
        source, nodes = found
        nodes.tracker.follow(node)
        for tensor in node.outputs:
            layout = nodes.tracker.labelled(tensor)
            if not layout or len(layout.labels) != 2 or not _has_fixed_features(nodes.tracker, tensor):
                continue
            followed[tensor] = found
            if layout == nodes.tracker.layout(source) and tensor.dtype == source.dtype:
                outputs[tensor] = replace(outputs[source], per_step=PerStep(nodes, source, tensor))


def _fits(output: BlockOutput) -> bool:
    """Whether it is a sequence in which every step shows a valid step's output, or zeros."""
    member = output.members[0]
    shows_initial = output.emit == "state" and member.initial[0]
    return output.part == "sequence" and output.stack_axis is None and bool(member.mask) and not shows_initial


def _starting_at(tensor: Tensor, output: BlockOutput) -> RowWise:
    tracker = Tracker()
    if tensor.rank == 3:
        tracker.start(tensor, {int(output.batch_major): STEPS, int(not output.batch_major): BATCH})
    return RowWise(tracker)


def _has_fixed_features(tracker: Tracker, tensor: Tensor) -> bool:
    others = (size for axis, size in zip(tracker.layout(tensor).axes, tensor.shape or (), strict=True) if not axis)
    return not tracker.unknowns_in(others)
