"""Recognises the other ways in which a loop stacks one result for each iteration: buffers, Concats and lists."""

from __future__ import annotations

from maskfuse.graph.dims import Dim, Symbol, dim_of, is_size, seen_from_outside, with_symbols
from maskfuse.graph.fold import axis_among
from maskfuse.graph.layout import matrix_behind
from maskfuse.graph.shapes import Sizes
from maskfuse.graph.view import Loop, Node, Scanned, Scope, Slot, Tensor
from maskfuse.graph.writes import step_write_of


def stacked_shape(output: Scanned, trips: Dim | None, body: Scope) -> Sizes:
    """The shape of a stacked output outside the loop: that of one slice, with an axis for the iterations."""
    sizes = seen_from_outside(output.slice.shape, body)
    if sizes is not None:
        is_length_known = trips is not None and is_size(trips)
        sizes.insert(output.axis, trips if is_length_known else None)
    return sizes


def filled_buffer(slot: Slot, iteration: Symbol, trips: Dim | None) -> Scanned | None:
    """Recognises a loop variable into which each iteration writes its own step, until all steps are written."""
    write = step_write_of(slot.after.origin)
    if write is None or write.buffer is not slot.before or slot.final is None or trips is None:
        return None
    if not slot.initial.shape or slot.initial.shape[write.axis] != trips:
        return None
    step = dim_of(iteration)
    if write.position not in (step, trips - 1 - step):
        return None
    return Scanned(slot.final, write.item, write.axis, reverse=write.position != step)


def grown_sequence(slot: Slot) -> Scanned | None:
    """Recognises a loop variable that starts empty and gains one step in each iteration, at its end or its front."""
    concat = slot.after.origin.node
    if concat is None or concat.op != "Concat" or len(concat.inputs) != 2:
        return None
    axis = concat.attributes["axis"] % 3
    if slot.final is None or slot.initial.rank != 3 or slot.initial.dim(axis) != 0:
        return None
    first = concat.input(0).origin
    second = concat.input(1).origin
    if slot.before not in (first, second):
        return None
    grows_at_front = second is slot.before
    item = matrix_behind(first if grows_at_front else second, axis)
    return Scanned(slot.final, item, axis, reverse=grows_at_front) if item else None


def stack_list(node: Node) -> None:
    """Records a ConcatFromSequence as one more stacked output of the loop that filled its list, as in TorchScript."""
    items = node.input(0).origin
    result = node.outputs[0]
    loop = _loop_that_fills(items, node.scope)
    appended = _appended(loop, items) if loop else None
    if loop is None or appended is None:
        return
    step = appended.slice
    item: Tensor | None = step
    if node.attributes.get("new_axis"):
        axis = axis_among(len(step.dims) + 1, node.attributes["axis"])
    else:
        axis = axis_among(len(step.dims), node.attributes["axis"])
        item = matrix_behind(step, axis)
    if item is None:
        return
    output = Scanned(result, item, axis, appended.reverse)
    loop.stacked.append(output)
    sizes = stacked_shape(output, loop.trips, loop.body)
    if sizes is not None:
        result.dtype = item.dtype
        result.shape = with_symbols(result, sizes)


def _loop_that_fills(items: Tensor, scope: Scope) -> Loop | None:
    """The loop of this graph that gives the list, or gives the tensor that the list was split from."""
    source = items.parts[0] if items.parts else items
    if source.node is None or source.node.scope is not scope:
        return None
    return source.node.loop


def _appended(loop: Loop, items: Tensor) -> Scanned | None:
    """What each iteration adds to a list. Before opset 13 the loop stacks that, and the list is split off after it."""
    if items.parts:
        return next((entry for entry in loop.stacked if (entry.whole, entry.axis) == items.parts), None)
    slot = next((slot for slot in loop.slots if slot.final is items), None)
    if slot is None or slot.initial.origin.op != "SequenceEmpty":
        return None
    insert = slot.after.origin.node
    if insert is None or insert.op != "SequenceInsert" or insert.input(0).origin is not slot.before:
        return None
    # Without a position, the item goes to the end of the list. Only the front is understood besides.
    position = insert.optional(2)
    if position and position.integer != 0:
        return None
    return Scanned(items, insert.input(1).origin, reverse=position is not None)
