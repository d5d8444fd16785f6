"""Writes running sums, and the counts of the steps so far that a running mean divides them by."""

from __future__ import annotations

import numpy as np

from maskfuse.adapt.stream.clock import Clock
from maskfuse.adapt.stream.frames import Frames, FrameWriter
from maskfuse.adapt.stream.timing import steps_label
from maskfuse.graph.builder import END
from maskfuse.graph.dims import Linear, dim_of, terms_of
from maskfuse.graph.labels import Label
from maskfuse.graph.tracking import Tracker
from maskfuse.graph.view import Node, Scope, Tensor


def write_running_sum(writer: FrameWriter, node: Node, frames: Frames) -> str:
    """Writes a CumSum along time, which starts from the sum of all earlier chunks."""
    builder = writer.builder
    x = writer.silent_before_start(frames).name
    name, earlier = writer.store.new(writer.owner(node), frames.dtype, frames.axes_with((1,)))
    # Summing the state with the frames adds them in the order of the whole run, and so rounds them alike.
    sums = builder.op("CumSum", builder.concat([earlier, x], frames.axis), frames.axis)
    writer.store.hand_on(name, builder.slice(sums, [-1], [END], [frames.axis]))
    if node.attributes.get("exclusive"):
        return builder.slice(sums, [0], [-1], [frames.axis])
    return builder.slice(sums, [1], [END], [frames.axis])


def has_running_sum(scope: Scope) -> bool:
    """Whether the model sums along some axis. Only then is a count of the steps taken for part of a running mean."""
    return any(node.op == "CumSum" for node in scope.nodes)


def counted_axis(constant: Tensor) -> int | None:
    """The only axis of a constant, if it holds `n, 2n, 3n` and so on: the elements that a running sum has taken in."""
    values = constant.value
    if values is None or values.dtype.kind not in "if" or values.size < 2 or values.size not in values.shape:
        return None
    each = values.flat[0]
    if each < 1 or not float(each).is_integer():
        return None
    is_count = np.array_equal(values.reshape(-1), float(each) * np.arange(1, values.size + 1))
    return values.shape.index(values.size) if is_count else None


def write_counts(clock: Clock, constant: Tensor, label: Label) -> str:
    """Writes the part of such a constant that belongs to this chunk. It counts on past the constant's end."""
    each = int(np.asarray(constant.value).flat[0])
    counts = _write_progression(clock, label, each, each, constant.dtype)
    return clock.builder.op("Reshape", counts, [1 if size == 1 else -1 for size in constant.dims])


def label_of_range(tracker: Tracker, node: Node) -> Label | None:
    """If the node is a Range with one number for each frame of some tensor: the label of those frames."""
    if node.op != "Range":
        return None
    start, limit, step = (tensor.integer for tensor in node.reads)
    if not isinstance(start, int) or not isinstance(step, int) or not isinstance(limit, Linear) or step < 1:
        return None
    terms = terms_of(limit)
    # The limit may lie anywhere after the last number, up to the one that would follow it.
    if len(terms) != 1 or terms[0][1] != step or not start - step < limit.constant <= start:
        return None
    return steps_label(tracker.factors(dim_of(terms[0][0])))


def write_range(clock: Clock, node: Node, label: Label) -> str:
    """Writes the part of such a Range that belongs to this chunk."""
    start = node.input(0).integer
    step = node.input(2).integer
    assert isinstance(start, int) and isinstance(step, int)
    return _write_progression(clock, label, start, step, node.outputs[0].dtype)


def _write_progression(clock: Clock, label: Label, start: int, step: int, dtype: int) -> str:
    """`start + step * i` for the number i that each frame of this chunk has in the whole run."""
    builder = clock.builder
    numbers = builder.op("Add", builder.op("Mul", clock.frame_numbers(label), step), start)
    return builder.cast(numbers, dtype)
