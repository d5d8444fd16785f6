"""Follows a masked sequence through the layers that treat each step alone: Dense, activations and normalisation.

A block can run such layers on the valid steps only, before it puts the steps back in their places.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from maskfuse.graph.axes import operands_of
from maskfuse.graph.checked_operands import checked_operand
from maskfuse.graph.labels import BATCH, STEPS
from maskfuse.graph.operators import LEFT_IN_FLOAT32, NATIVE_OPS
from maskfuse.graph.respelling import RowWise
from maskfuse.graph.tracking import Tracker
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import BlockOutput, PerStep


class _Followed(NamedTuple):
    """A sequence that a block gives, and the nodes after it that are proved to treat each step alone."""

    sequence: Tensor
    nodes: RowWise


def per_step_outputs(scope: Scope, outputs: Mapping[Tensor, BlockOutput]) -> dict[Tensor, BlockOutput]:
    """The further tensors that blocks could produce, because they are computed step by step from one of `outputs`."""
    followed = {tensor: _start_following(tensor, output) for tensor, output in outputs.items() if _can_follow(output)}
    found = {}
    for node in scope.nodes:
        if node.outputs[0] in outputs or not _can_move_into_block(node):
            continue
        source = _only_source(node, followed)
        if source is None:
            continue
        tracker = source.nodes.tracker
        tracker.follow(node)
        for tensor in node.outputs:
            if not _keeps_steps_and_rows(tracker, tensor):
                continue
            followed[tensor] = source
            has_same_layout = tracker.layout(tensor) == tracker.layout(source.sequence)
            if has_same_layout and tensor.dtype == source.sequence.dtype:
                per_step = PerStep(source.nodes, source.sequence, tensor)
                found[tensor] = replace(outputs[source.sequence], per_step=per_step)
    return found


def _can_follow(output: BlockOutput) -> bool:
    """Whether an output is a masked sequence in which every step shows the output of a valid step, or zeros."""
    layer = output.members[0]
    if output.part != "sequence" or output.stack_axis is not None or not layer.mask:
        return False
    shows_initial_state = output.emit == "state" and layer.initial[0]
    return not shows_initial_state


def _start_following(sequence: Tensor, output: BlockOutput) -> _Followed:
    """A new tracker that knows which axes of the sequence are its steps and its batch."""
    tracker = Tracker()
    if sequence.rank == 3:
        labels = {1: STEPS, 0: BATCH} if output.batch_major else {0: STEPS, 1: BATCH}
        tracker.start(sequence, labels)
    return _Followed(sequence, RowWise(tracker))


def _can_move_into_block(node: Node) -> bool:
    """Whether a node does work of a kind that a block can take over, whatever the node reads."""
    if node.outputs[0].alias or node.bodies or node.op in NATIVE_OPS:
        return False
    # A block may stand in a subgraph, where ONNX Runtime's conversion to float16 would break such a node.
    if node.op in LEFT_IN_FLOAT32:
        return False
    # The rewrite also runs the node on a step of zeros, which the source may never give it. So it must not be able to
    # fail on its values, as a lookup or an integer division can.
    return not checked_operand(node)


def _only_source(node: Node, followed: Mapping[Tensor, _Followed]) -> _Followed | None:
    """The followed sequence that all of a node's operands come from, apart from constants. None if there is none."""
    data = [tensor for tensor in operands_of(node).values() if not tensor.is_constant]
    sources = {followed.get(tensor.origin) for tensor in data}
    return sources.pop() if len(sources) == 1 else None


def _keeps_steps_and_rows(tracker: Tracker, tensor: Tensor) -> bool:
    """Whether a tensor still has both the steps and the batch, and all its other axes have fixed sizes."""
    layout = tracker.labelled(tensor)
    if not layout or len(layout.labels) != 2:
        return False
    other_sizes = [size for labels, size in zip(layout.axes, tensor.dims, strict=True) if not labels]
    return not tracker.unknowns_in(other_sizes)
