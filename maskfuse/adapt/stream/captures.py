"""Checks what a custom cell reads from outside its step. That must be the same in every chunk as in the whole run."""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.adapt.stream.tracking import ChunkTracker
from maskfuse.graph.axes import operands_of
from maskfuse.graph.dims import Dim, Linear
from maskfuse.graph.labels import Axis, Label
from maskfuse.graph.tracking import Obstacle, Tracker
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.recurrence import CustomCell


def require_same_in_every_chunk(tracker: ChunkTracker, cell: CustomCell, rows: Axis, runs_along_time: bool) -> None:
    """`rows` is what the rows of the cell's layer hold."""
    for tensor in cell.reads:
        if not _fits_rows(tracker, cell, tensor, rows):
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


def _fits_rows(tracker: ChunkTracker, cell: CustomCell, tensor: Tensor, rows: Axis) -> bool:
    """Whether a context has the layer's rows, however many those become, and a weight has no label at all."""
    axes = tracker.layout(tensor).axes
    if tensor not in cell.contexts:
        return not any(axes)
    is_broadcast = not axes[0] and (tensor.shape or ())[0] == 1 != (cell.x.shape or ())[0]
    return (axes[0] == rows or is_broadcast) and not any(axes[1:])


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
