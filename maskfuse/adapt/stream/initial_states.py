"""Finds the inputs of a source that are states already, and the initial states that need more than an offset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maskfuse.graph.axes import links_of
from maskfuse.graph.fold import fill_of, split_start
from maskfuse.graph.layout import before_reshapes, cut_of
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.graph.operators import CUTS, ELEMENTWISE, MOVES, RESHAPES
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor, before, upstream
from maskfuse.ir.recurrence import InitialState, Output, Recurrence, StepMask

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
    """The input of the model that an initial state is read from, and which slice of it. None if it is computed."""
    axis, position = state.slice_at or (0, 0)
    if axis != 0 and state.tensor.dims[axis] != 1:
        return None
    tensor = before_reshapes(state.tensor)
    try:
        while tensor.node and tensor.op in CUTS and tensor.node.input(0).rank == 3:
            position += _first_slice(tensor.node, tensor)
            tensor = tensor.node.input(0).origin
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
    if node.op == "Split":
        axis, start = split_start(node, node.outputs.index(part))
        if axis == 0:
            return start
    first, *others = links_of(node)[0]
    if first and not first.mirrored and all(other and other.is_kept for other in others):
        return -first.front
    raise NotKnown("it is not cut along its first axis alone")


def state_inputs(scope: Scope, layers: list[Recurrence]) -> Iterator[tuple[Tensor, int]]:
    """The inputs that can serve as a stream's states as they are, each with its number of slices.

    Each slice of such an input is the initial state of exactly one layer, and the input is used for nothing else.
    """
    has_other_uses = _used_beyond_initial_states(scope, layers)
    for tensor, unordered in _readers_by_input(layers).items():
        readers = sorted(unordered, key=lambda reader: reader.position)
        if tensor not in has_other_uses and _is_read_whole(tensor, readers) and _is_handed_on(scope, tensor, readers):
            yield tensor, len(readers)


def _readers_by_input(layers: list[Recurrence]) -> dict[Tensor, list[_Reader]]:
    """For each input of the model, the states of layers that start from it."""
    readers: dict[Tensor, list[_Reader]] = {}
    for layer in layers:
        for index, state in enumerate(layer.initial):
            slot = slot_of(state) if state else None
            if slot:
                readers.setdefault(slot.tensor, []).append(_Reader(slot.position, layer, index))
    return readers


def _used_beyond_initial_states(scope: Scope, layers: list[Recurrence]) -> set[Tensor]:
    """The tensors whose values are needed for more than being fed straight to a layer as its initial state.

    An input in this set cannot serve as a stream's state. The set is found by walking upstream from the model's outputs
    and from all else that the layers read.
    """
    layer_results: set[Tensor] = set()
    other_uses = list(scope.outputs)
    for layer in layers:
        layer_results.update(output.tensor for output in layer.outputs)
        other_uses += [layer.input.tensor, *layer.cell.reads]
        if layer.mask:
            other_uses.append(layer.mask.tensor)
        # An initial state that is computed, and not just cut from an input, is another use of what it comes from.
        other_uses += [state.tensor for state in layer.given_states if not slot_of(state)]
    # A Shape reads no values. The walk also stops at a layer's results, which would lead back to its initial states.
    return set(upstream(other_uses, lambda node: node.op != "Shape" and layer_results.isdisjoint(node.outputs)))


def _is_read_whole(tensor: Tensor, readers: list[_Reader]) -> bool:
    """Whether each slice of an input has exactly one reader, and a row for each of that layer's rows."""
    shape = tensor.dims
    is_stacked = tensor.rank == 3 and any(user.op in CUTS for user in tensor.users)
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
    results: set[Tensor] = set()
    for reader in readers:
        results.update(output.tensor.origin for output in reader.layer.outputs)
    parts = _stacked_parts(returned, results)
    if returned not in scope.outputs or len(parts) != len(readers):
        return False
    for part, reader in zip(parts, readers, strict=True):
        outputs = (output for output in reader.layer.outputs if output.tensor.origin is part)
        if not any(_is_final_state(output, reader) for output in outputs):
            return False
    return True


def _stacked_parts(tensor: Tensor, results: set[Tensor]) -> list[Tensor]:
    """The tensors that were joined along the first axis to make this one. The search stops at the layers' `results`."""
    tensor = before(tensor, lambda node: node.op in RESHAPES and results.isdisjoint(node.outputs))
    node = tensor.node
    if tensor in results or not node or node.op != "Concat":
        return [tensor]
    joins_first_axis = node.attributes["axis"] % (tensor.rank or 1) == 0
    if not joins_first_axis:
        return [tensor]
    parts = []
    for read in node.reads:
        parts += _stacked_parts(read, results)
    return parts


def _is_final_state(output: Output, reader: _Reader) -> bool:
    """Whether an output of a layer holds the reader's state after the last step, for every mask."""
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
    """Whether an initial state is made of a number such as -1e30, beside which a state would lose all its digits."""
    for tensor in upstream([state.tensor], _keeps_magnitude):
        if tensor.dtype not in FLOATS:
            continue
        values = fill_of(tensor.node) if tensor.node and tensor.op == "ConstantOfShape" else tensor.value
        if values is not None and not np.all(np.abs(values) <= _LARGEST_OFFSET):
            return True
    return False


def _keeps_magnitude(node: Node) -> bool:
    """Whether a huge value in an input of the node may still be huge in its result."""
    return node.op in ELEMENTWISE or node.op in MOVES or node.op == "Concat"
