"""Checks what a custom cell reads from outside its step. That must be the same in every chunk as in the whole run."""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.graph.axes import operands_of
from maskfuse.graph.dims import Dim, Linear
from maskfuse.graph.labels import Label
from maskfuse.graph.tracking import Obstacle, Tracker
from maskfuse.graph.view import Node
from maskfuse.ir.recurrence import CustomCell
from maskfuse.stream.tracking import ChunkTracker


def require_same_in_every_chunk(tracker: ChunkTracker, cell: CustomCell, runs_along_time: bool) -> None:
    for tensor in cell.reads:
        if tracker.layout(tensor).labels:
            raise Obstacle(f"reads {tensor.name!r} at every step, which cannot be followed")
        if runs_along_time and tensor in tracker.finals:
            raise Obstacle(f"reads {tensor.name!r} at every step, which depends on a whole sequence")
        if runs_along_time and tensor in tracker.draws:
            raise Obstacle(f"reads the random {tensor.name!r} at every step, which each chunk would draw anew")
        tracker.require_no_step_count(tensor.symbolic or ())

    step_tracker = cell.step.tracker
    nodes, _ = cell.step.parts(cell.updates, [cell.x, *cell.contexts, *filter(None, cell.states)])
    for node in nodes:
        unknowns = step_tracker.unknowns_in(_numbers_used(step_tracker, node))
        # The only label inside a step is that of its rows, for which the step is written again.
        tracker.require_no_step_count(unknown for unknown in unknowns if not isinstance(unknown, Label))


def _numbers_used(step_tracker: Tracker, node: Node) -> Iterator[Dim]:
    """The sizes that a node of the step computes with, fills a tensor with, or gives to an axis other than the rows."""
    reads = node.reads if node.op == "Slice" else operands_of(node).values()
    for tensor in reads:
        yield from tensor.symbolic or ()
    for tensor in node.outputs:
        if isinstance(tensor.fill, Linear):
            yield tensor.fill
        layout = step_tracker.labelled(tensor)
        for axis, size in enumerate(tensor.shape or ()):
            if not layout or not layout.axes[axis]:
                yield size
