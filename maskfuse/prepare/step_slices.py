"""Finds the steps that a loop reads of sequences from outside, and writes all those steps as one tensor."""

from __future__ import annotations

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import Shape, split_on
from maskfuse.graph.layout import StepSlice, cut_of
from maskfuse.graph.view import Loop, NotKnown, Tensor
from maskfuse.match.loop_cells import is_step_of


def step_slices(loop: Loop) -> dict[Tensor, StepSlice]:
    """The tensors of a loop's body that are this iteration's step of a sequence from outside."""
    assert loop.trips is not None
    found = {}
    for scanned in loop.scanned:
        position = loop.trips - 1 - loop.index if scanned.reverse else loop.index
        found[scanned.slice] = StepSlice(scanned.whole.origin, scanned.axis, position)
    for node in loop.body.live_nodes():
        cut = cut_from_outside(loop, node.outputs[0])
        if cut and is_step_of(loop, cut.position):
            found[node.outputs[0]] = cut
    return found


def cut_from_outside(loop: Loop, tensor: Tensor) -> StepSlice | None:
    """Where a tensor of a loop's body is cut from, if it is one slice of a tensor from outside the loop."""
    try:
        cut = cut_of(tensor)
    except NotKnown:
        return None
    return cut if cut and cut.sequence.scope is not loop.body else None


def shape_of_step(cut: StepSlice) -> Shape:
    """The shape of the sequence without the axis that is cut."""
    sizes = cut.sequence.dims
    return sizes[: cut.axis] + sizes[cut.axis + 1 :]


def all_steps_read(builder: Builder, loop: Loop, cut: StepSlice) -> str:
    """Writes the steps that `cut` takes over all iterations, in the order of the iterations, along the first axis."""
    assert loop.trips is not None
    stride, first = split_on(cut.position, loop.iteration)
    steps = builder.window(cut.sequence, cut.axis, first, loop.trips, stride)
    return with_axis_first(builder, steps, cut.axis, len(cut.sequence.dims))


def with_axis_first(builder: Builder, data: str, axis: int, rank: int) -> str:
    """Moves one axis to the front, and keeps the order of the others."""
    if axis == 0:
        return data
    others = [other for other in range(rank) if other != axis]
    return builder.op("Transpose", data, perm=[axis, *others])
