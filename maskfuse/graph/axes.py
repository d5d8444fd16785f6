"""The one map of where a node's axes go.

    kept or moved    AxisLink(axis)                       position i stays position i, of that axis of the output
    mirrored         AxisLink(axis, mirrored=True)
    shifted          AxisLink(axis, reach, front, end)    padded or cut at both ends, then seen through a window
    mixed            AxisLink(axis, mixes=True), or None  results depend on other positions; None if the axis is gone
    unknown          NotKnown is raised

A Reshape may also merge axes, and part them again. That takes knowing what they hold, so `tracking.py` follows it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskfuse.graph.counting import is_count
from maskfuse.graph.dims import Dim, Shape, Symbol, size_symbols
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import (
    ARG_REDUCTIONS,
    BROADCASTING_NORMS,
    POOLINGS,
    SOFTMAXES,
    UNIT_AXIS_RESHAPES,
    WITH_GLOBAL_OUTPUTS,
    operator_of,
)
from maskfuse.graph.shapes import ENDLESS, is_plain_resize, takes_all
from maskfuse.graph.view import Node, NotKnown, Tensor


class AxisLink(NamedTuple):
    """Where one axis of a node's input goes in an output."""

    # The axis of the output.
    axis: int
    mirrored: bool = False
    # Whether a result at one position depends on the input at other positions.
    mixes: bool = False
    # Result i is made of positions i to i + reach, after `front` and `end` were added. Negative numbers cut.
    reach: int = 0
    front: int = 0
    end: int = 0

    @property
    def is_kept(self) -> bool:
        """Whether position i of the input gives position i of the output, and no other."""
        return self == AxisLink(self.axis)


# A link for each axis of one input. None stands for an axis that is gone.
AxisLinks = list[AxisLink | None]
# The rules of operators whose further inputs only give sizes or bounds.
_RULES_WITH_ONE_OPERAND = ("reshape", "repeat", "slice", "resize")


def links_of(node: Node, output: int = 0) -> dict[int, AxisLinks]:
    """Where the axes of each operand go in one output, by the operand's position. Raises NotKnown if no rule says."""
    rule = operator_of(node.op).rule
    if rule == "unknown":
        raise NotKnown(f"nothing is known of {node.op}")
    if output > 0 and node.op in WITH_GLOBAL_OUTPUTS:
        raise NotKnown("it gives indices or statistics, which count over all axes")
    if output > 0 and node.op == "DynamicQuantizeLinear":  # one scale and one zero point for all elements
        return {0: [None] * _rank(node.input(0))}
    listed = _recurrent(node, output) if rule == "recurrent" else _RULES[rule](node)
    links: dict[int, AxisLinks] = {}
    for position, tensor in operands_of(node).items():
        # An input that the rule says nothing of is a setting, on all of which any result may depend.
        links[position] = listed[position] if position < len(listed) else [None] * len(tensor.dims)
    return links


def operands_of(node: Node) -> dict[int, Tensor]:
    """The inputs whose values reach the result, by position. Inputs that only give sizes or a type are left out."""
    inputs = node.inputs
    if node.op == "ConstantOfShape":
        inputs = []
    elif node.op == "CastLike" or operator_of(node.op).rule in _RULES_WITH_ONE_OPERAND:
        inputs = inputs[:1]
    return {position: tensor for position, tensor in enumerate(inputs) if tensor}


def keeps_axis(node: Node, position: int, axis: int, in_any_order: bool = False) -> int | None:
    """The axis of the node's first output that an axis of the input at `position` becomes, if it is simply kept.

    With `in_any_order`, the axis may also be mirrored, shifted or mixed on the way.
    """
    try:
        links = links_of(node).get(position, [])
    except NotKnown:
        return None
    link = links[axis] if -len(links) <= axis < len(links) else None
    if link is None:
        return None
    return link.axis if in_any_order or link.is_kept else None


def size_difference(size: Dim, other: Dim) -> Dim:
    """`size - other`, as a number if `size` is the length of a transposed convolution whose input explains the rest.

    Such a length has a symbol of its own. tf2onnx crops the result by comparing that length with the input's.
    """
    difference = size - other
    if isinstance(difference, int):
        return difference
    for symbol in size_symbols(size):
        length = _length_of_transposed_convolution(symbol)
        if length is not None:
            exact = length - other
            return exact if isinstance(exact, int) else difference
    return difference


def _length_of_transposed_convolution(symbol: Symbol) -> Dim | None:
    """If the symbol is a size of a ConvTranspose's result: that size in terms of the node's input."""
    node = symbol.tensor.node if symbol.tensor else None
    if node is None or node.op != "ConvTranspose" or symbol.axis is None:
        return None
    link = links_of(node)[0][symbol.axis]
    if link is None:
        return None
    return node.input(0).dim(symbol.axis) + link.front + link.end - link.reach


def _rank(tensor: Tensor) -> int:
    if tensor.rank is None:
        raise NotKnown(f"the rank of {tensor.name!r} is not known")
    return tensor.rank


def _kept(rank: int, gone: Iterable[int] = (), mixed: Iterable[int] = (), shift: int = 0) -> AxisLinks:
    """Links that keep each of `rank` axes, `shift` places further on, but for the axes that are gone or mixed."""
    if rank == 0:
        return []
    gone = {axis % rank for axis in gone}
    mixed = {axis % rank for axis in mixed}
    return [None if axis in gone else AxisLink(axis + shift, mixes=axis in mixed) for axis in range(rank)]


def _closed_up(links: AxisLinks) -> AxisLinks:
    """The links for a result that drops the axes which are gone, so that later axes move forward."""
    next_axis = itertools.count()
    return [AxisLink(next(next_axis)) if link else None for link in links]


def _broadcast_to(rank: int, tensor: Tensor) -> AxisLinks:
    """Links for an operand that is broadcast to a result of this rank, so that their last axes meet."""
    return _kept(_rank(tensor), shift=rank - _rank(tensor))


def _axis(node: Node) -> int:
    """The node's `axis` attribute, or the operator's default for it."""
    return int(node.attributes.get("axis", operator_of(node.op).axis))


# The rules. Each gives the links of the node's inputs, in their order.


def _elementwise(node: Node) -> list[AxisLinks]:
    rank = max(_rank(tensor) for tensor in node.reads)
    return [_broadcast_to(rank, tensor) if tensor else [] for tensor in node.inputs]


def _first_alone(node: Node) -> list[AxisLinks]:
    """For operators that work on each element of their first input, and take only settings besides."""
    training_mode = node.optional(2) if node.op == "Dropout" else None
    if training_mode and training_mode.uniform != 0:
        raise NotKnown("it may draw random numbers")
    return [_kept(_rank(node.input(0)))]


def _per_channel(node: Node) -> list[AxisLinks]:
    """For operators whose further inputs are scalars, or vectors with one element for each channel."""
    rank = _rank(node.input(0))
    is_training = node.attributes.get("training_mode") or len(node.outputs) > 1
    if is_training:  # a batch normalisation then takes its statistics over all axes but the channels
        return [_kept(rank, mixed=[axis for axis in range(rank) if axis != 1])]
    if node.attributes.get("block_size"):
        raise NotKnown("it has a scale for each block")
    channel = AxisLink(_axis(node) % max(rank, 1))
    links = [_kept(rank)]
    for tensor in node.inputs[1:]:
        links.append([channel] * _rank(tensor) if tensor else [])
    return links


def _along_axis(node: Node) -> list[AxisLinks]:
    """For operators that mix the positions of one axis and keep the shape, such as Softmax and CumSum."""
    rank = _rank(node.input(0))
    if node.op in SOFTMAXES and node.scope.opset < 13:  # these took all axes from the given one on
        first = node.attributes.get("axis", 1)
        return [_kept(rank, mixed=range(rank)[first:])]
    given_as_input = node.integers("axis", 1) if node.op == "CumSum" else None
    return [_kept(rank, mixed=given_as_input or [_axis(node)])]


def _from_axis(node: Node) -> list[AxisLinks]:
    """For normalisations, which mix all axes from a given one on."""
    rank = _rank(node.input(0))
    data = _kept(rank, mixed=range(rank)[_axis(node) :])
    if node.op == "InstanceNormalization":
        return [data, [AxisLink(1)], [AxisLink(1)]]
    if node.op not in BROADCASTING_NORMS:
        return [data]
    # Before the normalised axes, the scale and the bias broadcast like the operands of an elementwise node.
    outer: AxisLinks = [link if link and link.is_kept else None for link in data]
    return [data, *(outer[rank - _rank(tensor) :] for tensor in node.reads[1:])]


def _reduction(node: Node) -> list[AxisLinks]:
    """The reduced axes are gone. Without a list of axes, all are reduced, unless `noop_with_empty_axes` is set."""
    rank = _rank(node.input(0))
    reduced = [_axis(node)] if node.op in ARG_REDUCTIONS else node.integers("axes", 1)
    if not reduced:
        reduced = [] if node.attributes.get("noop_with_empty_axes") else list(range(rank))
    links = _kept(rank, gone=reduced)
    return [links if node.attributes.get("keepdims", 1) else _closed_up(links)]


def _global_pool(node: Node) -> list[AxisLinks]:
    """The batch and the channels are kept, and all spatial axes are gone."""
    rank = _rank(node.input(0))
    return [_kept(rank, gone=range(2, rank))]


def _picks_along_axis(node: Node) -> list[AxisLinks]:
    """For operators that give some of the positions of one axis, which is therefore gone."""
    return [_kept(_rank(node.input(0)), gone=[_axis(node)])]


def window_pads(node: Node, sizes: Mapping[int, int] | None = None) -> tuple[list[int], list[int]]:
    """The reaches and the pads of a convolution or a pooling, with `auto_pad` and `output_shape` worked out.

    The reach along a spatial axis is the distance from a window's first position to its last. The pads are in ONNX's
    order: those in front of each spatial axis, and then those at the end of each.
    `sizes` has sizes to assume for some axes of the input.
    """
    reaches = _reaches(node)
    mode = node.attributes.get("auto_pad", b"NOTSET")
    is_same = mode.startswith(b"SAME")
    if node.op == "ConvTranspose" and (is_same or "output_shape" in node.attributes):
        totals = [_total_cut(node, index, reach) for index, reach in enumerate(reaches)]
    elif is_same:
        if node.op in POOLINGS and reaches != [size - 1 for size in _kernel(node)]:
            raise NotKnown("runtimes disagree on how auto_pad pads a dilated pooling")
        totals = [_total_padding(node, index, reach, sizes or {}) for index, reach in enumerate(reaches)]
    elif mode == b"VALID":
        totals = [0] * len(reaches)
    else:
        return reaches, list(node.attributes.get("pads", [0] * 2 * len(reaches)))
    return reaches, _halved(totals, more_at_end=mode == b"SAME_UPPER")


def _kernel(node: Node) -> list[int]:
    """The size of the node's window along each spatial axis."""
    count = _rank(node.input(0)) - 2
    kernel = node.attributes.get("kernel_shape") or node.input(1).dims[2:]
    sizes = [size for size in kernel if isinstance(size, int)]
    if len(kernel) != count or len(sizes) != count:
        raise NotKnown("the size of its window is not known")
    return sizes


def _reaches(node: Node) -> list[int]:
    """The distance from a window's first position to its last, along each spatial axis."""
    kernel = _kernel(node)
    dilations = node.attributes.get("dilations", [1] * len(kernel))
    return [(size - 1) * gap for size, gap in zip(kernel, dilations, strict=True)]


def _halved(totals: list[int], more_at_end: bool) -> list[int]:
    """Pads in ONNX's order that share each total between an axis' front and its end. An odd total favours one."""
    smaller = [total // 2 for total in totals]
    larger = [total - total // 2 for total in totals]
    return smaller + larger if more_at_end else larger + smaller


def _total_padding(node: Node, index: int, reach: int, sizes: Mapping[int, int]) -> int:
    """How many positions `auto_pad` adds along the spatial axis of this index, at both ends together."""
    stride = _strides(node)[index]
    size = sizes.get(2 + index, node.input(0).dim(2 + index))
    if stride == 1:
        return reach
    if not isinstance(size, int):
        raise NotKnown("its padding depends on the size of its input")
    total = reach - (size - 1) % stride
    # ONNX Runtime centres windows that leave positions over, and others begin at the first position.
    if total < -1:
        raise NotKnown("runtimes disagree on where auto_pad begins a stride that is longer than the window")
    return max(total, 0)


def _total_cut(node: Node, index: int, reach: int) -> int:
    """What a transposed convolution cuts off along a spatial axis, to get its `output_shape`."""
    strides = _strides(node)
    size = node.input(0).dim(2 + index)
    wanted = node.attributes.get("output_shape", ())
    if len(wanted) == len(strides) and "output_padding" not in node.attributes:
        total = strides[index] * (size - 1) + reach + 1 - wanted[index]
        if isinstance(total, int) and total >= 0:
            return total
    raise NotKnown("its padding depends on the size of its input")


def with_explicit_pads(node: Node, pads: Sequence[int]) -> dict[str, Any]:
    """The attributes of a convolution or a pooling, with `pads` in place of `auto_pad` and `output_shape`."""
    dropped = {"auto_pad", "output_shape"}
    if node.attributes.get("auto_pad", b"").startswith(b"SAME"):
        dropped.add("ceil_mode")  # it has no effect beside SAME, and could add a window without it
    kept = {name: value for name, value in node.attributes.items() if name not in dropped}
    return {**kept, "pads": list(pads)}


def _strides(node: Node) -> Sequence[int]:
    return list(node.attributes.get("strides", [1] * (_rank(node.input(0)) - 2)))


def _window(node: Node) -> list[AxisLinks]:
    """For convolutions and poolings. The batch is kept, and so are a pooling's channels.

    A spatial axis is shifted if its stride is 1, and is gone otherwise.
    """
    channels = AxisLink(1) if node.op in POOLINGS else None
    links: AxisLinks = [AxisLink(0), channels]
    try:
        reaches, pads = window_pads(node)
    except NotKnown:
        spatial_axes = _rank(node.input(0)) - 2
        return [links + [None] * spatial_axes]
    output_padding = node.attributes.get("output_padding", [0] * len(reaches))
    for index, (reach, stride) in enumerate(zip(reaches, _strides(node), strict=True)):
        front = pads[index]
        end = pads[len(reaches) + index]
        if node.op == "ConvTranspose":  # it pads by its whole reach, and its pads cut
            front = reach - front
            end = reach - end
        is_shifted = stride == 1 and not output_padding[index]
        links.append(AxisLink(2 + index, reach=reach, front=front, end=end) if is_shifted else None)
    return [links]


def _spectra(node: Node) -> list[AxisLinks]:
    """For STFT, which keeps the rows. The samples go into overlapping frames."""
    return [_kept(_rank(node.input(0)), gone=range(1, _rank(node.input(0))))]


def _fourier(node: Node) -> list[AxisLinks]:
    """For DFT, which keeps all axes but the transformed one, and the last, of the real and imaginary parts."""
    default = -2 if node.scope.opset >= 20 else 1
    given_as_input = node.optional(2)
    axis = given_as_input.integer if given_as_input else node.attributes.get("axis", default)
    if not isinstance(axis, int):
        raise NotKnown("its axis is not known")
    return [_kept(_rank(node.input(0)), gone=[axis, -1])]


def _matmul(node: Node) -> list[AxisLinks]:
    """The left factor's rows and the right factor's columns are kept, and so are the leading axes of both.

    The axes that are summed over are gone. A factor that is a vector has only such an axis.
    """
    left_rank = _rank(node.input(0))
    right_rank = _rank(node.input(1))
    leading = max(left_rank, right_rank, 2) - 2
    rows = AxisLink(leading) if left_rank > 1 else None
    columns_axis = leading + 1 if rows else leading
    columns = AxisLink(columns_axis) if right_rank > 1 else None

    left = _leading_axes(left_rank, leading)
    left += [rows, None] if rows else [None]
    right = _leading_axes(right_rank, leading)
    right += [None, columns] if columns else [None]
    links = [left, right]
    # MatMulInteger may have a zero point for each row of its first factor, and for each column of its second.
    for zero_point, factor, kept in zip(node.inputs[2:], (left, right), (rows, columns), strict=False):
        rank = _rank(zero_point) if zero_point else 0
        links.append([kept] if rank == 1 else factor[len(factor) - rank :])
    return links


def _leading_axes(rank: int, leading_in_result: int) -> AxisLinks:
    """Links for the axes of a matrix factor before its last two, which broadcast against the other factor's."""
    leading = max(rank - 2, 0)
    return _kept(leading, shift=leading_in_result - leading)


def _gemm(node: Node) -> list[AxisLinks]:
    """The rows of the first input and the columns of the second are kept, and the third is broadcast.

    From opset 29 on, the first input may have any rank. The result has the same, with its columns last.
    """
    rank = _rank(node.input(0))
    rows = _kept(rank, gone=[-1])
    if node.attributes.get("transA"):
        rows[-2:] = reversed(rows[-2:])
    columns: AxisLinks = [None, AxisLink(rank - 1)]
    if node.attributes.get("transB"):
        columns.reverse()
    offsets = [_broadcast_to(rank, offset) for offset in node.reads[2:]]
    return [rows, columns, *offsets]


def einsum_terms(node: Node) -> tuple[list[str], str]:
    """An Einsum's equation as one string for each input and one for the result, with a character for each axis."""
    equation = node.attributes["equation"].decode(errors="replace").replace(" ", "")
    operands, arrow, result = equation.partition("->")
    pairs = zip(operands.split(","), node.reads, strict=False)
    terms = [_without_ellipsis(term, tensor) for term, tensor in pairs]
    if [len(term) for term in terms] != [_rank(tensor) for tensor in node.reads]:
        raise NotKnown("its equation does not fit its inputs")
    if arrow:
        return terms, _without_ellipsis(result, node.outputs[0])
    # Without an arrow, the result has the axes of the ellipsis, and then the letters that come only once, sorted.
    joined = "".join(terms)
    kept = {letter for letter in joined if letter.isdigit() or joined.count(letter) == 1}
    return terms, "".join(sorted(kept))


def _without_ellipsis(term: str, tensor: Tensor) -> str:
    """The term with a digit for each axis that "..." stands for. The last is always 9, so that they line up."""
    count = _rank(tensor) - (len(term) - len("..."))
    return term.replace("...", "0123456789"[10 - count :])


def _einsum(node: Node) -> list[AxisLinks]:
    """An axis is kept if its letter is in the result, unless an input has that letter twice."""
    terms, result = einsum_terms(node)
    on_a_diagonal = {letter for term in terms for letter in term if term.count(letter) > 1}
    kept = {letter: AxisLink(axis) for axis, letter in enumerate(result) if letter not in on_a_diagonal}
    return [[kept.get(letter) for letter in term] for term in terms]


def _recurrent(node: Node, output: int) -> list[AxisLinks]:
    """For LSTM, GRU and RNN. The rows are kept. The steps are mixed in the output sequence, and gone in a state."""
    if node.attributes.get("layout"):
        raise NotKnown("it is batch-major")
    is_sequence = output == 0
    steps = AxisLink(0, mixes=True) if is_sequence else None
    rows = AxisLink(2 if is_sequence else 1)
    x: AxisLinks = [steps, rows, None]
    weights: AxisLinks = [None, None, None]
    bias: AxisLinks = [None, None]
    lengths: AxisLinks = [rows]
    state: AxisLinks = [None, rows, None]
    return [x, weights, list(weights), bias, lengths, state, state]


def _reshape(node: Node) -> list[AxisLinks]:
    """A Squeeze or an Unsqueeze keeps all axes that it does not name. Other reshapes keep those whose sizes show it."""
    rank = _rank(node.input(0))
    named = node.integers("axes", 1) if node.op in UNIT_AXIS_RESHAPES else None
    if not named:
        return [_axes_of_equal_size(node.input(0).dims, node.outputs[0].dims)]
    if node.op == "Squeeze":
        return [_closed_up(_kept(rank, gone=named))]
    new_rank = rank + len(named)
    added = {axis % new_rank for axis in named}
    return [[AxisLink(axis) for axis in range(new_rank) if axis not in added]]


def _axes_of_equal_size(before: Shape, after: Shape) -> AxisLinks:
    """Links that keep the axes of a reshape for as long as the sizes agree, from the front and then from the back."""
    shorter = min(len(before), len(after))
    links: AxisLinks = [None] * len(before)
    front = 0
    while front < shorter and before[front] == after[front]:
        links[front] = AxisLink(front)
        front += 1
    for axis in range(-1, front - shorter - 1, -1):
        if before[axis] != after[axis]:
            break
        links[axis] = AxisLink(len(after) + axis)
    return links


def _repeat(node: Node) -> list[AxisLinks]:
    """For Expand and Tile: an axis that is repeated is gone, and the others are kept."""
    if node.op == "ConstantOfShape":
        return []
    data = node.input(0)
    result = node.outputs[0]
    added = _rank(result) - _rank(data)
    repeated = []
    for axis, (old, new) in enumerate(zip(data.dims, result.dims[added:], strict=True)):
        # An Expand only repeats an axis of size 1.
        is_kept = old == new or (node.op == "Expand" and old != 1)
        if not is_kept:
            repeated.append(axis)
    return [_kept(_rank(data), gone=repeated, shift=added)]


def _transpose(node: Node) -> list[AxisLinks]:
    backwards = range(_rank(node.input(0)))[::-1]
    order = list(node.attributes.get("perm", backwards))
    return [[AxisLink(order.index(axis)) for axis in range(len(order))]]


def _gather(node: Node) -> list[AxisLinks]:
    """The index's axes take the place of the gathered axis, unless the index just lists that axis' positions."""
    data = node.input(0)
    index = node.input(1)
    axis = _axis(node) % _rank(data)
    gathered = _link_if_all_listed(index, axis, data.dim(axis))
    earlier = _kept(axis)
    later = _kept(_rank(data), shift=_rank(index) - 1)[axis + 1 :]
    index_links: AxisLinks = [None] if gathered else _kept(_rank(index), shift=axis)
    return [[*earlier, gathered, *later], index_links]


def _link_if_all_listed(index: Tensor, axis: int, size: Dim) -> AxisLink | None:
    """The link of a gathered axis, if the index is a constant that lists all its positions, forwards or backwards."""
    if index.rank != 1 or index.size != size or size == 1 or index.value is None:
        return None
    if is_count(index.value[::-1]):
        return AxisLink(axis, mirrored=True)
    return AxisLink(axis) if is_count(index.value) else None


def _slice(node: Node) -> list[AxisLinks]:
    data = node.input(0)
    links = _kept(_rank(data))
    for axis, (start, end, step) in slice_ranges(node).items():
        links[axis] = _sliced_link(axis, data.dim(axis), start, end, step)
    return [links]


def _sliced_link(axis: int, size: Dim, start: Dim, end: Dim, step: Dim) -> AxisLink | None:
    """A sliced axis is kept or mirrored if all is taken, and shifted if known amounts are cut off its ends."""
    if isinstance(start, int) and isinstance(size, int) and -size <= start < 0:
        start += size
    if takes_all(size, start, end, step):
        return AxisLink(axis, mirrored=step == -1)
    cut = _cut_at_end(size, end)
    if step != 1 or not isinstance(start, int) or start < 0 or cut is None:
        return None
    return AxisLink(axis, front=-start, end=-cut)


def _cut_at_end(size: Dim, end: Dim) -> int | None:
    """How many positions a slice with this end leaves off the end of an axis, if that is a fixed number."""
    if isinstance(end, int) and end < 0:
        return -end
    if isinstance(end, int) and end >= ENDLESS - 1:
        return 0
    cut = size_difference(size, end)
    return max(cut, 0) if isinstance(cut, int) else None


def pad_amounts(node: Node) -> list[int]:
    """What a Pad adds in front of each axis, and then at the end of each."""
    rank = _rank(node.input(0))
    pads = node.integers("pads", 1) or []
    padded = node.integers("axes", 3) or range(rank)
    if len(pads) != 2 * len(padded) or not all(isinstance(number, int) for number in (*pads, *padded)):
        raise NotKnown("its amounts are not known")
    amounts = [0] * 2 * rank
    for index, axis in enumerate(padded):
        amounts[axis % rank] = pads[index]
        amounts[rank + axis % rank] = pads[len(padded) + index]
    return amounts


def _pad(node: Node) -> list[AxisLinks]:
    """An axis that is padded with a constant is shifted. One that is padded with its own values is gone."""
    amounts = pad_amounts(node)
    pads_with_constant = node.attributes.get("mode", b"constant") == b"constant"
    rank = len(amounts) // 2
    links: AxisLinks = []
    for axis in range(rank):
        link = AxisLink(axis, front=amounts[axis], end=amounts[rank + axis])
        links.append(link if pads_with_constant or link.is_kept else None)
    return [links]


def _concat(node: Node) -> list[AxisLinks]:
    """The joined axis is gone. But a block of one value in front of a tensor is padding, which shifts that axis."""
    links = [_kept(_rank(tensor), gone=[_axis(node)]) for tensor in node.reads]
    block = node.input(0)
    axis = _axis(node) % len(links[0])
    size = block.dim(axis)
    if len(links) == 2 and isinstance(size, int) and size > 0 and isinstance(block.uniform, (int, float)):
        links[1][axis] = AxisLink(axis, front=size)
    return links


def _resize(node: Node) -> list[AxisLinks]:
    """An axis is kept if its scale is 1, or if it is given the size that it has. The others are gone."""
    if _shifts_unscaled_axes(node) or not is_plain_resize(node):
        raise NotKnown("it may shift or scale any axis")
    data = node.input(0)
    scales = node.optional(1 if node.scope.opset < 11 else 2)
    if scales and scales.value is not None and scales.size == data.rank:
        return [_kept(scales.value.size, gone=np.flatnonzero(scales.value != 1))]
    sizes = list(zip(data.dims, node.outputs[0].dims, strict=False))
    resized = {axis: new for axis, (old, new) in enumerate(sizes) if old != new}
    if not node.optional(3) or not sizes or not all(isinstance(new, int) for new in resized.values()):
        raise NotKnown("it has no constant scale or size for each axis")
    return [_kept(len(sizes), gone=resized)]


def _shifts_unscaled_axes(resize: Node) -> bool:
    """Whether the Resize has one of TensorFlow's modes that can move positions even where the scale is 1."""
    coordinates = resize.attributes.get("coordinate_transformation_mode", b"")
    rounds_down = resize.attributes.get("mode") == b"nearest" and resize.attributes.get("nearest_mode") == b"floor"
    if coordinates == b"tf_half_pixel_for_nn" and rounds_down:
        return False
    return bool(coordinates.startswith(b"tf_"))


def _one_hot(node: Node) -> list[AxisLinks]:
    """All axes are kept, around the new axis of the classes."""
    rank = _rank(node.input(0))
    added = _axis(node) % (rank + 1)
    return [[AxisLink(axis) for axis in range(rank + 1) if axis != added]]


def _reverse(node: Node) -> list[AxisLinks]:
    """For ReverseSequence: the time axis is mirrored if every row has the full length, and is gone otherwise."""
    data = node.input(0)
    time = node.attributes.get("time_axis", 0)
    batch = node.attributes.get("batch_axis", 1)
    links = _kept(_rank(data), gone=[time])
    if node.input(1).uniform == data.dim(time):
        links[time] = AxisLink(time, mirrored=True)
    return [links, [AxisLink(batch)]]


def _triangle(node: Node) -> list[AxisLinks]:
    """For Trilu, which makes each result depend on its position along the last two axes."""
    return [_kept(_rank(node.input(0)), mixed=[-2, -1])]


def _attention(node: Node) -> list[AxisLinks]:
    """The rows and the queries' steps are kept. The keys' steps are summed over, and heads may be shared."""
    if len(node.inputs) > 4 or len(node.outputs) > 1:
        raise NotKnown("it has a cache of keys, or gives its scores")
    rank = _rank(node.input(0))
    rows = AxisLink(0)
    # A causal one lets each query see as many keys as its own position says.
    query_steps = AxisLink(rank - 2, mixes=bool(node.attributes.get("is_causal")))
    keys_or_values: AxisLinks = [rows, *[None] * (rank - 1)]
    queries: AxisLinks = [*keys_or_values[:-2], query_steps, None]
    links = [queries, keys_or_values, keys_or_values]
    # A mask is broadcast to [rows, heads, query steps, key steps].
    whole_mask: AxisLinks = [rows, None, query_steps, None]
    for mask in node.reads[3:]:
        links.append(whole_mask[-_rank(mask) :])
    return links


_RULES: dict[str, Callable[[Node], list[AxisLinks]]] = {
    "elementwise": _elementwise,
    "first_alone": _first_alone,
    "per_channel": _per_channel,
    "along_axis": _along_axis,
    "from_axis": _from_axis,
    "global_pool": _global_pool,
    "reduction": _reduction,
    "picks_along_axis": _picks_along_axis,
    "concat": _concat,
    "window": _window,
    "spectra": _spectra,
    "fourier": _fourier,
    "matmul": _matmul,
    "gemm": _gemm,
    "einsum": _einsum,
    "reshape": _reshape,
    "repeat": _repeat,
    "transpose": _transpose,
    "gather": _gather,
    "slice": _slice,
    "pad": _pad,
    "resize": _resize,
    "one_hot": _one_hot,
    "triangle": _triangle,
    "attention": _attention,
    "reverse": _reverse,
}
