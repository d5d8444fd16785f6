"""Traces "one step of a sequence" back through transposes and reversals to the tensor that holds the data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnx import TensorProto

from maskfuse.graph.contents import ORDERINGS
from maskfuse.graph.dims import Dim, Linear, terms_of, without_ones
from maskfuse.graph.fold import RESHAPES, slice_ranges, split_start
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, Array
from maskfuse.graph.shapes import ENDLESS, takes_all
from maskfuse.graph.view import Tensor


@dataclass(frozen=True)
class Read:
    """Step `index` of an input sequence or of a mask, or the test `index < tensor` on lengths."""

    kind: Literal["input", "mask", "length"]
    tensor: Tensor
    index: Dim
    batch_major: bool = False
    # For a mask that is not boolean: the value that marks padding.
    padding: float | None = None


class Pick(NamedTuple):
    sequence: Tensor
    axis: int
    position: Dim


class Hop(NamedTuple):
    """One node that rearranges time and batch, or leaves them alone."""

    source: Tensor
    swaps: bool = False
    flips: int | None = None


def pick_of(tensor: Tensor) -> Pick | None:
    """The position along one of the first two axes that the tensor is cut from."""
    node = tensor.node
    if node is None or node.op not in ("Gather", "Slice", "Split", "SequenceAt"):
        return None
    source = node.input(0).origin
    if node.op == "SequenceAt" and source.parts and (position := node.input(1).integer) is not None:
        source, axis = source.parts
    elif source.shape is None or source.rank not in (2, 3) or tensor.shape is None:
        return None
    elif node.op == "Gather":
        axis, position = range(len(source.shape))[node.attributes.get("axis", 0)], node.input(1).integer
    elif node.op == "Split":
        axis = range(len(source.shape))[node.attributes.get("axis", 0)]
        position = split_start(node, node.outputs.index(tensor))[1] if tensor.shape[axis] == 1 else None
    else:
        axis, position = _sliced_position(tensor, source.shape)
    if position is None or axis > 1 or source.shape is None:
        return None
    # A negative position counts from the end, and so does -1 - i.
    factors = [factor for _, factor in terms_of(position)]
    from_end = (position.constant if isinstance(position, Linear) else position) < 0 and max(factors, default=-1) < 0
    return Pick(source, axis, position + source.shape[axis] if from_end else position)


def _sliced_position(tensor: Tensor, shape: tuple[Dim, ...]) -> tuple[int, Dim | None]:
    try:
        ranges = slice_ranges(tensor.node) if tensor.node else {}
    except ValueError:
        return 0, None
    cuts = [(axis, *r) for axis, r in ranges.items() if r[2] != 1 or not takes_all(shape[axis], *r)]
    if len(cuts) != 1 or cuts[0][3] != 1:
        return 0, None
    axis, start, end, _ = cuts[0]
    if isinstance(size := shape[axis], int) and isinstance(start, int) and isinstance(end, int):
        taken = range(size)[start:end]
        return axis, taken[0] if len(taken) == 1 else None
    last = start == -1 and (end == size or (isinstance(end, int) and end >= ENDLESS))
    return axis, start if last or (end - start == 1 and end != 0) else None


def hop_of(tensor: Tensor) -> Hop | None:
    """For tensors of rank 2 or 3. A trailing axis of size 1 may come or go."""
    node, shape = tensor.node, tensor.shape
    if tensor.alias:
        return Hop(tensor.alias)
    source = node and node.optional(0)
    if not node or not source or not shape or not source.shape or not {len(shape), len(source.shape)} <= {2, 3}:
        return None
    if node.op == "Transpose" and node.attributes.get("perm", [*range(len(shape))][::-1]) == [1, 0, 2][: len(shape)]:
        return Hop(source, swaps=True)
    if node.op == "ReverseSequence":
        axis = node.attributes.get("time_axis", 0)
        return Hop(source, flips=axis) if node.input(1).uniform == shape[axis] else None
    if node.op == "Slice" and shape == source.shape:
        try:
            flipped = [axis for axis, bounds in slice_ranges(node).items() if bounds[2] != 1]
        except ValueError:
            return None
        return Hop(source, flips=flipped[0]) if flipped in ([0], [1]) else None
    if node.op in RESHAPES and without_ones(shape[2:]) == without_ones(source.shape[2:]):
        if shape[:2] == source.shape[:2]:
            return Hop(source)
        if shape[:2] == source.shape[1::-1] and 1 in shape[:2]:  # optimisers write such a Transpose as a Reshape
            return Hop(source, swaps=True)
    return None


def _mask_hop(tensor: Tensor) -> Hop | None:
    """A mask also keeps its meaning through casts, and when it is repeated across the units."""
    if (hop := hop_of(tensor)) or not tensor.node or tensor.op not in ("Cast", "Tile", "Expand"):
        return hop
    source = tensor.node.input(0)
    repeated = source.shape and tensor.shape and source.shape == (*tensor.shape[:2], 1) and tensor.rank == 3
    return Hop(source) if tensor.op == "Cast" or repeated else None


def _upstream(pick: Pick, as_mask: bool) -> Iterator[Pick]:
    while True:
        yield pick
        sequence, axis, position = pick
        hop = (_mask_hop if as_mask else hop_of)(sequence)
        if hop is None or hop.flips not in (None, axis) or sequence.shape is None:
            return
        if hop.flips is not None:
            position = sequence.shape[axis] - 1 - position
        pick = Pick(hop.source, 1 - axis if hop.swaps else axis, position)


def _is_one_wide(tensor: Tensor) -> bool:
    return tensor.shape is not None and tensor.shape[2:] in ((), (1,))


def read_of(pick: Pick) -> Read | None:
    """A step of a mask if the data is boolean at heart, and otherwise of an input if it has features."""
    masks = [p for p in _upstream(pick, True) if p.sequence.dtype == TensorProto.BOOL and _is_one_wide(p.sequence)]
    if masks:
        return Read("mask", masks[-1].sequence, masks[-1].position, masks[-1].axis == 1)
    if pick.sequence.rank != 3 or pick.sequence.dtype not in FLOATS | {0}:
        return None
    furthest = [p for p in _upstream(pick, False) if p.sequence.rank == 3][-1]
    return Read("input", furthest.sequence, furthest.position, furthest.axis == 1)


def before_reshapes(tensor: Tensor) -> Tensor:
    """The tensor before axes of size 1 were added or dropped."""
    tensor = tensor.origin
    while tensor.node and only_moves_unit_axes(tensor):
        tensor = tensor.node.input(0).origin
    return tensor


def only_moves_unit_axes(tensor: Tensor) -> bool:
    if tensor.node is None or (tensor.op not in RESHAPES and tensor.op != "Transpose"):
        return False
    before, after = tensor.node.input(0).shape, tensor.shape
    if tensor.op == "Transpose":
        order = tensor.node.attributes.get("perm", range(len(before or ()))[::-1])
        moved = [axis for axis in order if before and before[axis] != 1]
        return before is not None and after is not None and moved == sorted(moved)
    same = before is not None and after is not None and without_ones(before) == without_ones(after)
    return same or tensor.op == "Squeeze"


def padding_test(tensor: Tensor) -> tuple[Pick, float, bool] | None:
    """For `step != padding` or a cast to bool: the step, the padding value, and whether the test is the opposite."""
    node = tensor.node
    if node and node.op == "Cast" and tensor.dtype == TensorProto.BOOL:
        data, padding = node.input(0), 0
    elif node and node.op == "Equal":
        data, other = sorted((node.input(0), node.input(1)), key=lambda operand: operand.compute is not None)
        if other.size != 1 or other.value is None or other.value.dtype.kind not in "iuf":
            return None
        padding = other.value.item()
    else:
        return None
    pick = pick_of(before_reshapes(data))
    return (pick, padding, node.op == "Equal") if pick and _is_one_wide(pick.sequence) else None


def padded_read(pick: Pick, padding: float) -> Read:
    furthest = list(_upstream(pick, False))[-1]
    return Read("mask", furthest.sequence, furthest.position, furthest.axis == 1, padding)


def length_tests(tensor: Tensor) -> Iterator[tuple[Read, bool]]:
    """The ways to read a comparison as `counter < lengths`, each with whether the test is the opposite."""
    node = tensor.node
    if node is None or node.op not in ORDERINGS:
        return
    for side in (0, 1):
        counter, lengths = node.input(side).integer, _lengths(node.input(1 - side))
        sign, slack = ORDERINGS[node.op]
        below = (sign == 1) == (side == 0)
        shift = -slack if below else slack - 1
        if counter is not None and lengths and (not shift or lengths.dtype in INDEX_TYPES):
            yield Read("length", lengths, counter + shift), not below


def _lengths(tensor: Tensor) -> Tensor | None:
    def is_column(candidate: Tensor) -> bool:
        return candidate.shape is not None and len(candidate.shape) >= 1 and candidate.shape[1:] in ((), (1,))

    tensor = tensor.origin
    while tensor.node and is_column(tensor):
        source = tensor.node.optional(0)
        widens = tensor.op == "Cast" and source and source.dtype in INDEX_TYPES and tensor.dtype in INDEX_TYPES | FLOATS
        if not source or not is_column(source) or not (widens or only_moves_unit_axes(tensor)):
            break
        tensor = source.origin
    return tensor if is_column(tensor) else None


def hoisted_projection(read: Read) -> tuple[Read, Array, Array | None] | None:
    """If the sequence is `inputs @ kernel + bias`, computed for all steps at once: the read of those inputs."""
    tensor, bias = before_flattening(read.tensor), None
    if tensor.node and tensor.op == "Add":
        data, offset = sorted((tensor.node.input(0), tensor.node.input(1)), key=lambda t: t.compute is not None)
        if offset.value is None or offset.value.shape[:-1] not in ((), (1,), (1, 1)):
            return None
        tensor, bias = before_flattening(data), offset.value.reshape(-1)
    if not tensor.node or tensor.op != "MatMul" or (kernel := tensor.node.input(1).value) is None or kernel.ndim != 2:
        return None
    source = before_flattening(tensor.node.input(0))
    if not source.shape or not read.tensor.shape or source.shape != (*read.tensor.shape[:2], kernel.shape[0]):
        return None
    inputs = read_of(Pick(source, int(read.batch_major), read.index))
    fits = read.tensor.shape[2] == kernel.shape[1] and (bias is None or bias.size in (1, kernel.shape[1]))
    return (inputs, kernel, bias) if inputs and inputs.kind == "input" and fits else None


def before_flattening(tensor: Tensor) -> Tensor:
    """TensorFlow multiplies a sequence by a matrix as rows, between two Reshapes that keep the last axis."""
    tensor = tensor.origin
    if tensor.node and tensor.op == "Reshape" and tensor.shape:
        source = tensor.node.input(0).origin
        if source.shape and source.shape[-1] == tensor.shape[-1] and {source.rank, tensor.rank} == {2, 3}:
            return source
    return tensor
