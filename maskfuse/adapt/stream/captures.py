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
    """Raises an Obstacle if the cell reads a tensor or a size that would differ from chunk to chunk.

    `rows` is what the rows of the cell's layer hold.
    """
    for tensor in cell.reads:
        if not _fits_rows(tracker, cell, tensor, rows):
            raise Obstacle(f"reads {tensor.name!r} at every step, which cannot be followed")
        if runs_along_time and tensor in tracker.finals:
            raise Obstacle(f"reads {tensor.name!r} at every step, which depends on a whole sequence")
        if runs_along_time and tensor in tracker.draws:
            raise Obstacle(f"reads the random {tensor.name!r} at every step, which each chunk would draw anew")
        tracker.require_no_step_count_in(tensor)
    _require_no_step_count_inside(tracker, cell)


def _require_no_step_count_inside(tracker: ChunkTracker, cell: CustomCell) -> None:
    """Raises an Obstacle if a node of the cell's step uses the number of steps of the whole run."""
    step_tracker = cell.step.tracker
    states = [state for state in cell.states if state]
    nodes, _ = cell.step.parts(cell.updates, [cell.x, *cell.contexts, *states])
    for node in nodes:
        unknowns = step_tracker.unknowns_in(_numbers_used(step_tracker, node))
        # The only label inside a step is that of its rows, for which the step is written again.
        tracker.require_no_step_count(unknown for unknown in unknowns if not isinstance(unknown, Label))


def _fits_rows(tracker: ChunkTracker, cell: CustomCell, tensor: Tensor, rows: Axis) -> bool:
    """Whether a tensor that the cell reads still fits when the batch and the number of steps change.

    A context must have the layer's rows, or one row for all. No other axis may hold the batch or the steps.
    """
    axes = tracker.layout(tensor).axes
    if tensor not in cell.contexts:
        return not any(axes)
    is_one_row_for_all = not axes[0] and tensor.dims[0] == 1 and cell.x.dims[0] != 1
    return (axes[0] == rows or is_one_row_for_all) and not any(axes[1:])


def _numbers_used(step_tracker: Tracker, node: Node) -> Iterator[Dim]:
    """The sizes that a node of the step computes with, fills a tensor with, or gives to an axis other than the rows."""
    reads = node.reads if node.op == "Slice" else operands_of(node).values()
    for tensor in reads:
        if tensor.symbolic:
            yield from tensor.symbolic
    for tensor in node.outputs:
        if isinstance(tensor.fill, Linear):
            yield tensor.fill
        layout = step_tracker.labelled(tensor)
        for axis, size in enumerate(tensor.dims):
            if not layout or not layout.axes[axis]:
                yield size
