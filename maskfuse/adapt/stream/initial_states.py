"""Finds the inputs of a source that are states already, and the initial states that need more than an offset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maskfuse.graph.axes import links_of
from maskfuse.graph.fold import fill_of, split_start
from maskfuse.graph.layout import before_reshapes, cut_of
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.operators import ELEMENTWISE, MOVES, RESHAPES
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor, before, upstream
from maskfuse.ir.recurrence import InitialState, Output, Recurrence, StepMask

_CUTS = ("Slice", "Split", "Gather")
# Subtracting an initial value of this size from a float32 state, and adding it again, costs up to 2e-6.
_LARGEST_OFFSET = 32


class InputSlot(NamedTuple):
    """An input of the model, and which of its slices if it is [layers, batch, units]."""

    tensor: Tensor
    position: int


class _Reader(NamedTuple):
    """A state of a layer that starts from a slice of an input."""

    position: int
    layer: Recurrence
    state: int


def slot_of(state: InitialState) -> InputSlot | None:
    """The slice of an input that an initial state is, if it is one."""
    axis, position = state.slice_at or (0, 0)
    if axis != 0 and (state.tensor.shape or ())[axis] != 1:
        return None
    tensor = before_reshapes(state.tensor)
    try:
        while (node := tensor.node) and node.op in _CUTS and node.input(0).rank == 3:
            position += _first_slice(node, tensor)
            tensor = node.input(0).origin
    except NotKnown:
        return None
    if tensor.node is None and tensor.varies and tensor.rank in (2, 3):
        return InputSlot(tensor, position)
    return None


def _first_slice(node: Node, part: Tensor) -> int:
    """Where a part begins along the first axis of the tensor that it is cut from. Raises for any other cut."""
    cut = cut_of(part)
    if cut and cut.axis == 0 and isinstance(cut.position, int):
        return cut.position
    if node.op == "Split" and split_start(node, 0)[0] == 0:
        return split_start(node, node.outputs.index(part))[1]
    first, *others = links_of(node)[0]
    if first and not first.mirrored and all(other and other.is_kept for other in others):
        return -first.front
    raise NotKnown("it is not cut along its first axis alone")


def state_inputs(scope: Scope, layers: list[Recurrence]) -> Iterator[tuple[Tensor, int]]:
    """The inputs of which each slice is one initial state, and that are nothing else, with their number of slices."""
    readers: dict[Tensor, list[_Reader]] = {}
    for layer in layers:
        for index, state in enumerate(layer.initial):
            if state and (slot := slot_of(state)):
                readers.setdefault(slot.tensor, []).append(_Reader(slot.position, layer, index))
    used = _used_otherwise(scope, layers)
    for tensor, own in readers.items():
        own.sort(key=lambda reader: reader.position)
        if tensor not in used and _is_read_whole(tensor, own) and _is_handed_on(scope, tensor, own):
            yield tensor, len(own)


def _used_otherwise(scope: Scope, layers: list[Recurrence]) -> set[Tensor]:
    """The tensors whose values reach an output or a layer in another way than as an initial state."""
    results = {output.tensor for layer in layers for output in layer.outputs}
    roots = list(scope.outputs)
    for layer in layers:
        roots += [layer.input.tensor, *layer.cell.reads]
        if layer.mask:
            roots.append(layer.mask.tensor)
        roots += [state.tensor for state in layer.given_states if not slot_of(state)]
    return set(upstream(roots, lambda node: node.op != "Shape" and results.isdisjoint(node.outputs)))


def _is_read_whole(tensor: Tensor, readers: list[_Reader]) -> bool:
    """Whether each slice has one reader, and a row for each of that layer's rows."""
    shape = tensor.shape or ()
    is_stacked = tensor.rank == 3 and any(user.op in _CUTS for user in tensor.users)
    slices = shape[0] if is_stacked else 1
    if slices != len(readers) or [reader.position for reader in readers] != list(range(len(readers))):
        return False
    row_sizes = shape[1:2] if is_stacked else shape[:-1]
    has_one_row = all(size == 1 for size in row_sizes)
    return not has_one_row or all(reader.layer.input.batch == 1 or reader.layer.batch == 1 for reader in readers)


def _is_handed_on(scope: Scope, tensor: Tensor, readers: list[_Reader]) -> bool:
    """Whether the name for the input's next value is free, or is that of an output with exactly that value."""
    returned = scope.tensors.get(tensor.name + STATE_SUFFIX)
    if returned is None:
        return True
    results = {output.tensor.origin for reader in readers for output in reader.layer.outputs}
    parts = _stacked_parts(returned, results)
    if returned not in scope.outputs or len(parts) != len(readers):
        return False
    for part, reader in zip(parts, readers, strict=True):
        outputs = (output for output in reader.layer.outputs if output.tensor.origin is part)
        if not any(_is_final_state(output, reader) for output in outputs):
            return False
    return True


def _stacked_parts(tensor: Tensor, results: set[Tensor]) -> list[Tensor]:
    """The tensors that lie one after another in this one, as far back as the results of layers."""
    tensor = before(tensor, lambda node: node.op in RESHAPES and results.isdisjoint(node.outputs))
    node = tensor.node
    if tensor in results or not node or node.op != "Concat" or node.attributes["axis"] % (tensor.rank or 1):
        return [tensor]
    return [part for read in node.reads for part in _stacked_parts(read, results)]


def _is_final_state(output: Output, reader: _Reader) -> bool:
    layer = reader.layer
    is_last = layer.steps == 1 or (output.part != "sequence" and output.step < 0)
    if output.state != reader.state or not is_last:
        return False
    if layer.mask is None or output.emit == "state":
        return True
    # The previous output differs from the state only before a row's first valid step, and lengths have no gap there.
    has_gaps = isinstance(layer.mask, StepMask) or layer.mask.inverted
    return output.emit == "previous" and not has_gaps


def is_too_large_to_subtract(state: InitialState) -> bool:
    """True if it is made of a number such as -1e30, beside which a state would lose all its digits."""
    for tensor in upstream([state.tensor], _keeps_magnitude):
        if tensor.dtype not in FLOATS:
            continue
        values = fill_of(tensor.node) if tensor.node and tensor.op == "ConstantOfShape" else tensor.value
        if values is not None and not np.all(np.abs(values) <= _LARGEST_OFFSET):
            return True
    return False


def _keeps_magnitude(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op in MOVES or node.op == "Concat"
