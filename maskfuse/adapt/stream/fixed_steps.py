"""Refuses a source of fixed steps in which a constant may be their number, or a place in the whole run.

With 12 steps, `y[:, :4]` and `y[:, :-8]` are the same tensor. In a longer run they differ.
"""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.adapt.padding.tracker import PaddingTracker
from maskfuse.adapt.stream.crossings import Crossing, pads_by_length
from maskfuse.adapt.stream.tracking import ChunkTracker
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.labels import STEPS, Factor
from maskfuse.graph.operators import PICKS_BY_PLACE, SHAPE_READERS, operator_of
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Tensor, upstream


class CountedSteps(PaddingTracker):
    """Shows a stream's labels to `HiddenCounts`. A single step is no count, since every 1 would look like it."""

    def __init__(self, chunks: ChunkTracker) -> None:
        super().__init__(valid_steps_come_first=True)
        self._chunks = chunks
        self.layouts = chunks.layouts
        self.sizes = chunks.sizes

    def fixed(self, factor: Factor) -> int | None:
        size = self._chunks.fixed(factor)
        return None if size == 1 else size


def require_same_in_a_longer_run(tracker: ChunkTracker, crossing: Crossing) -> None:
    """Raises if the fixed steps of the source do not show what a node that crosses time does with more of them."""
    steps = tracker.fixed(STEPS)
    if steps is None:
        return
    if pads_by_length(crossing):
        raise Obstacle("pads by the length of its input, which is not known; export it with explicit pads", STEPS)
    size = crossing.node.input(crossing.position).dim(crossing.axis)
    if not isinstance(size, int):
        return
    for cut in _cuts_by_place(crossing):
        cuts_only_padding = cut <= 0 or size - cut >= steps // crossing.label.period
        if not cuts_only_padding and size - cut not in _lengths_after_windows(tracker, crossing):
            raise Obstacle(
                "picks steps by their place in the whole run; if it is to cut off a number of steps, "
                "write that as in x[k:] or x[:-k], and export the model with dynamic steps",
                STEPS,
            )


def _cuts_by_place(crossing: Crossing) -> Iterator[int]:
    """How many frames the node cuts off each end of the steps at which it says what to keep, and not what to drop."""
    node = crossing.node
    front = -crossing.window.front
    end = -crossing.window.end
    if node.op == "Slice":
        start, stop, _ = slice_ranges(node)[crossing.axis]
        if start < 0 or _is_measured(node.optional(1)):
            yield front
        if stop >= 0 or _is_measured(node.optional(2)):
            yield end
    elif node.op in PICKS_BY_PLACE or (node.op == "Pad" and _is_measured(node.optional(1))):
        yield front
        yield end


def _is_measured(bounds: Tensor | None) -> bool:
    """Whether the bounds are computed from the shape of some tensor."""
    return bounds is not None and any(part.op in SHAPE_READERS for part in upstream([bounds], lambda _: True))


def _lengths_after_windows(tracker: ChunkTracker, cut: Crossing) -> set[object]:
    """The lengths that convolutions and poolings have left at the rate of a cut. A skip connection is cut to those."""
    lengths: set[object] = set()
    for node, crossing in tracker.crossings.items():
        if operator_of(node.op).rule == "window" and crossing.result.period == cut.label.period:
            lengths.add(node.outputs[0].dim(crossing.result_axis))
    return lengths
