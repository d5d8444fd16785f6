"""The one map of where a node's axes go.

    kept or moved    AxisLink(axis)                       position i stays position i, of that axis of the output
    mirrored         AxisLink(axis, mirrored=True)
    shifted          AxisLink(axis, reach, front, end)    padded or cut at both ends, then seen through a window
    mixed            AxisLink(axis, mixes=True), or None  results depend on other positions; None if the axis is gone
    unknown          NotKnown is raised

A Reshape may also merge axes, and part them again. That takes knowing what they hold, so `tracking.py` follows it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskfuse.graph.dims import Dim, size_symbols
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.operators import operator_of
from maskfuse.graph.shapes import ENDLESS, is_plain_resize, takes_all
from maskfuse.graph.view import Node, NotKnown, Tensor


class AxisLink(NamedTuple):
    axis: int
    mirrored: bool = False
    mixes: bool = False
    # Result i is made of positions i to i + reach, after `front` and `end` were added. Negative numbers cut.
    reach: int = 0
    front: int = 0
    end: int = 0

    @property
    def is_kept(self) -> bool:
        return self == AxisLink(self.axis)


# For each axis of one input.
AxisLinks = list[AxisLink | None]
BROADCASTING_NORMS = ("LayerNormalization", "RMSNormalization")


def links_of(node: Node, output: int = 0) -> dict[int, AxisLinks]:
    """For each input whose values matter, by its position. The others only give a shape or a type."""
    rule = operator_of(node.op).rule
    if rule == "unknown":
        raise NotKnown(f"nothing is known of {node.op}")
    if output and node.op in ("MaxPool", "BatchNormalization"):
        raise NotKnown("it gives indices or statistics, which count over all axes")
    if output and node.op == "DynamicQuantizeLinear":  # one scale and one zero point for all elements
        return {0: [None] * _rank(node.input(0))}
    found = dict(enumerate(_recurrent(node, output) if rule == "recurrent" else _RULES[rule](node)))
    # An input that the rule says nothing of is a setting, on all of which any result may depend.
    return {at: found.get(at, [None] * (tensor.rank or 0)) for at, tensor in operands_of(node).items()}


def operands_of(node: Node) -> dict[int, Tensor]:
    """The inputs whose values matter, by position. Sizes are proved by the view, and need not be followed."""
    rule = operator_of(node.op).rule
    is_all = rule not in ("reshape", "repeat", "slice", "resize") and node.op != "CastLike"
    count = len(node.inputs) if is_all else int(node.op != "ConstantOfShape")
    return {at: tensor for at, tensor in enumerate(node.inputs[:count]) if tensor}


def keeps_axis(node: Node, position: int, axis: int, in_any_order: bool = False) -> int | None:
    """The axis of the first output that an input's axis is kept as, if it is known to be."""
    try:
        link = links_of(node).get(position, [])[axis:][:1]
    except NotKnown:
        return None
    return link[0].axis if link and link[0] and (in_any_order or link[0].is_kept) else None


def size_difference(size: Dim, other: Dim) -> Dim:
    """A window's result has a size of its own, but tf2onnx crops a transposed convolution by comparing the two."""
    plain = size - other
    if isinstance(plain, int):
        return plain
    for symbol in size_symbols(size):
        node = symbol.tensor and symbol.tensor.node
        axis = symbol.axis or 0
        if node and node.op == "ConvTranspose" and (link := links_of(node)[0][axis]):
            behind = (node.input(0).shape or ())[axis] + link.front + link.end - link.reach - other
            return behind if isinstance(behind, int) else plain
    return plain


def _rank(tensor: Tensor) -> int:
    if tensor.rank is None:
        raise NotKnown(f"the rank of {tensor.name!r} is not known")
    return tensor.rank


def _kept(rank: int, gone: Iterable[int] = (), mixed: Iterable[int] = (), shift: int = 0) -> AxisLinks:
    gone, mixed = ({axis % rank for axis in axes} if rank else set() for axes in (gone, mixed))
    return [None if axis in gone else AxisLink(axis + shift, mixes=axis in mixed) for axis in range(rank)]


def _axis(node: Node) -> int:
    return int(node.attributes.get("axis", operator_of(node.op).axis))


def _elementwise(node: Node) -> list[AxisLinks]:
    rank = max(map(_rank, node.reads))
    return [_kept(_rank(tensor), shift=rank - _rank(tensor)) if tensor else [] for tensor in node.inputs]


def _first_alone(node: Node) -> list[AxisLinks]:
    if node.op == "Dropout" and (training := node.optional(2)) and training.uniform != 0:
        raise NotKnown("it may draw random numbers")
    return [_kept(_rank(node.input(0)))]


def _per_channel(node: Node) -> list[AxisLinks]:
    rank = _rank(node.input(0))
    if node.attributes.get("training_mode") or len(node.outputs) > 1:
        return [_kept(rank, mixed=(axis for axis in range(rank) if axis != 1))]
    if node.attributes.get("block_size"):
        raise NotKnown("it has a scale for each block")
    channel: AxisLinks = [AxisLink(_axis(node) % max(rank, 1))]
    return [_kept(rank), *(channel * _rank(tensor) if tensor else [] for tensor in node.inputs[1:])]


def _along_axis(node: Node) -> list[AxisLinks]:
    rank = _rank(node.input(0))
    if node.op.endswith("max") and node.scope.opset < 13:  # these took all axes from the given one on
        return [_kept(rank, mixed=range(rank)[node.attributes.get("axis", 1) :])]
    return [_kept(rank, mixed=(node.op == "CumSum" and node.integers("axis", 1)) or [_axis(node)])]


def _from_axis(node: Node) -> list[AxisLinks]:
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
    rank = _rank(node.input(0))
    listed = [_axis(node)] if node.op.startswith("Arg") else node.integers("axes", 1)
    links = _kept(rank, gone=listed or ([] if node.attributes.get("noop_with_empty_axes") else range(rank)))
    if node.attributes.get("keepdims", 1):
        return [links]
    return [[link and AxisLink(axis - links[:axis].count(None)) for axis, link in enumerate(links)]]


def window_pads(node: Node) -> tuple[list[int], list[int]]:
    """For a convolution or a pooling: how far it reaches along each spatial axis, and its pads as it means them."""
    count = _rank(node.input(0)) - 2
    kernel = node.attributes.get("kernel_shape") or (node.input(1).shape or ())[2:]
    if len(kernel) != count or not all(isinstance(size, int) for size in kernel):
        raise NotKnown("the size of its window is not known")
    dilations = node.attributes.get("dilations", [1] * count)
    reaches = [(size - 1) * gap for size, gap in zip(kernel, dilations, strict=True)]
    mode = node.attributes.get("auto_pad", b"NOTSET")
    if node.op == "ConvTranspose" and (mode.startswith(b"SAME") or "output_shape" in node.attributes):
        totals = [_total_cut(node, index, reach) for index, reach in enumerate(reaches)]
    elif mode.startswith(b"SAME"):
        if "Pool" in node.op and reaches != [size - 1 for size in kernel]:
            raise NotKnown("runtimes disagree on how auto_pad pads a dilated pooling")
        totals = [_total_padding(node, index, reach) for index, reach in enumerate(reaches)]
    elif mode == b"VALID":
        totals = [0] * count
    else:
        return reaches, list(node.attributes.get("pads", [0] * 2 * count))
    fronts = [total // 2 if mode == b"SAME_UPPER" else total - total // 2 for total in totals]
    ends = [total - front for total, front in zip(totals, fronts, strict=True)]
    return reaches, [*fronts, *ends]


def _total_padding(node: Node, index: int, reach: int) -> int:
    """What `auto_pad` adds along a spatial axis."""
    stride = _strides(node)[index]
    size = (node.input(0).shape or ())[2 + index]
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
    size = (node.input(0).shape or ())[2 + index]
    wanted = node.attributes.get("output_shape", ())
    if len(wanted) == len(strides) and "output_padding" not in node.attributes:
        total = strides[index] * (size - 1) + reach + 1 - wanted[index]
        if isinstance(total, int) and total >= 0:
            return total
    raise NotKnown("its padding depends on the size of its input")


def with_explicit_pads(node: Node, pads: Sequence[int]) -> dict[str, Any]:
    """The attributes of a convolution or a pooling, with these pads in place of all that decides its own."""
    dropped = {"auto_pad", "output_shape"}
    if node.attributes.get("auto_pad", b"").startswith(b"SAME"):
        dropped.add("ceil_mode")  # it has no effect beside SAME, and could add a window without it
    kept = {name: value for name, value in node.attributes.items() if name not in dropped}
    return {**kept, "pads": list(pads)}


def _strides(node: Node) -> Sequence[int]:
    return list(node.attributes.get("strides", [1] * (_rank(node.input(0)) - 2)))


def _window(node: Node) -> list[AxisLinks]:
    links: AxisLinks = [AxisLink(0), AxisLink(1) if "Pool" in node.op else None]
    try:
        reaches, pads = window_pads(node)
    except NotKnown:
        return [[*links, *[None] * (_rank(node.input(0)) - 2)]]
    extras = node.attributes.get("output_padding", [0] * len(reaches))
    for index, (reach, stride) in enumerate(zip(reaches, _strides(node), strict=True)):
        front = pads[index]
        end = pads[len(reaches) + index]
        if node.op == "ConvTranspose":  # it pads by its whole reach, and its pads cut
            front = reach - front
            end = reach - end
        is_plain = stride == 1 and not extras[index]
        links.append(AxisLink(2 + index, reach=reach, front=front, end=end) if is_plain else None)
    return [links]


def _matmul(node: Node) -> list[AxisLinks]:
    left = _rank(node.input(0))
    right = _rank(node.input(1))
    stacks = max(left, right, 2) - 2
    rows: AxisLinks = [AxisLink(stacks), None] if left > 1 else [None]
    columns_axis = stacks + 1 if left > 1 else stacks
    columns: AxisLinks = [None, AxisLink(columns_axis)] if right > 1 else [None]
    factors = [
        [*_kept(max(rank - 2, 0), shift=stacks - rank + 2), *own] for rank, own in ((left, rows), (right, columns))
    ]
    # MatMulInteger may have a zero point for each row of its first factor, and for each column of its second.
    vectors = [rows[:1], columns[-1:]]
    zero_points: list[AxisLinks] = []
    for tensor, factor, vector in zip(node.inputs[2:], factors, vectors, strict=False):
        rank = _rank(tensor) if tensor else 0
        zero_points.append(vector if rank == 1 else factor[len(factor) - rank :])
    return [*factors, *zero_points]


def _gemm(node: Node) -> list[AxisLinks]:
    """From opset 29 on, the first input may have any rank. The result has the same, with its columns last."""
    rank = _rank(node.input(0))
    rows = _kept(rank, gone=[-1])
    if node.attributes.get("transA"):
        rows[-2:] = reversed(rows[-2:])
    columns: AxisLinks = [None, AxisLink(rank - 1)]
    if node.attributes.get("transB"):
        columns.reverse()
    offsets = [_kept(_rank(offset), shift=rank - _rank(offset)) for offset in node.reads[2:]]
    return [rows, columns, *offsets]


def einsum_terms(node: Node) -> tuple[list[str], str]:
    """A letter for each axis of each input, and of the result."""
    operands, arrow, result = node.attributes["equation"].decode(errors="replace").replace(" ", "").partition("->")

    def letters(term: str, tensor: Tensor) -> str:
        return term.replace("...", "0123456789"[10 - (_rank(tensor) - len(term) + 3) :])

    terms = [letters(term, tensor) for term, tensor in zip(operands.split(","), node.reads, strict=False)]
    if list(map(len, terms)) != list(map(_rank, node.reads)):
        raise NotKnown("its equation does not fit its inputs")
    joined = "".join(terms)
    implied = "".join(sorted({letter for letter in joined if letter.isdigit() or joined.count(letter) == 1}))
    return terms, letters(result, node.outputs[0]) if arrow else implied


def _einsum(node: Node) -> list[AxisLinks]:
    terms, result = einsum_terms(node)
    on_a_diagonal = {letter for term in terms for letter in term if term.count(letter) > 1}
    kept = {letter: AxisLink(axis) for axis, letter in enumerate(result) if letter not in on_a_diagonal}
    return [[kept.get(letter) for letter in term] for term in terms]


def _recurrent(node: Node, output: int) -> list[AxisLinks]:
    if node.attributes.get("layout"):
        raise NotKnown("it is batch-major")
    rows = AxisLink(1 if output else 2)
    state: AxisLinks = [None, rows, None]
    return [
        [None if output else AxisLink(0, mixes=True), rows, None],
        [None] * 3,
        [None] * 3,
        [None] * 2,
        [rows],
        state,
        state,
    ]


def _reshape(node: Node) -> list[AxisLinks]:
    """Axes are kept for as long as their sizes agree, from the front and from the back."""
    rank = _rank(node.input(0))
    named = node.integers("axes", 1) if node.op.endswith("queeze") else None
    if named and node.op == "Unsqueeze":
        added = {axis % (rank + len(named)) for axis in named}
        return [[AxisLink(axis) for axis in range(rank + len(named)) if axis not in added]]
    if named:
        links = _kept(rank, gone=named)
        return [[link and AxisLink(axis - links[:axis].count(None)) for axis, link in enumerate(links)]]
    before = node.input(0).shape or ()
    after = node.outputs[0].shape or ()
    links = _kept(rank, gone=range(rank))
    for order in (range(min(rank, len(after))), range(-1, -1 - min(rank, len(after)), -1)):
        for axis in order:
            if before[axis] != after[axis] or links[axis] or AxisLink(axis % len(after)) in links:
                break
            links[axis] = AxisLink(axis % len(after))
    return [links]


def _repeat(node: Node) -> list[AxisLinks]:
    if node.op == "ConstantOfShape":
        return []
    before = node.input(0).shape or ()
    after = node.outputs[0].shape or ()
    added = _rank(node.outputs[0]) - _rank(node.input(0))
    stays = (old == new or (node.op == "Expand" and old != 1) for old, new in zip(before, after[added:], strict=True))
    return [_kept(len(before), gone=(axis for axis, kept in enumerate(stays) if not kept), shift=added)]


def _transpose(node: Node) -> list[AxisLinks]:
    order = list(node.attributes.get("perm", range(_rank(node.input(0)))[::-1]))
    return [[AxisLink(order.index(axis)) for axis in range(len(order))]]


def _gather(node: Node) -> list[AxisLinks]:
    data = node.input(0)
    index = node.input(1)
    axis = _axis(node) % _rank(data)
    count = _rank(index)
    picked = None
    size = (data.shape or ())[axis]
    if count == 1 and index.size == size != 1 and index.value is not None:
        mirrored = np.array_equal(index.value, np.arange(index.value.size)[::-1])
        picked = (
            AxisLink(axis, mirrored) if mirrored or np.array_equal(index.value, np.arange(index.value.size)) else None
        )
    later = _kept(_rank(data), shift=count - 1)[axis + 1 :]
    return [[*_kept(axis), picked, *later], [None] if picked else _kept(count, shift=axis)]


def _slice(node: Node) -> list[AxisLinks]:
    shape = node.input(0).shape or ()
    links = _kept(_rank(node.input(0)))
    for axis, (start, end, step) in slice_ranges(node).items():
        size = shape[axis]
        cut = _cut_at_end(shape[axis], end)
        start = start + size if isinstance(start, int) and isinstance(size, int) and -size <= start < 0 else start
        if takes_all(size, start, end, step):
            links[axis] = AxisLink(axis, mirrored=step == -1)
        elif step == 1 and isinstance(start, int) and start >= 0 and cut is not None:
            links[axis] = AxisLink(axis, front=-start, end=-cut)
        else:
            links[axis] = None
    return [links]


def _cut_at_end(size: Dim, end: Dim) -> int | None:
    if isinstance(end, int) and (end < 0 or end >= ENDLESS - 1):
        return max(-end, 0)
    return max(cut, 0) if isinstance(cut := size_difference(size, end), int) else None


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
    amounts = pad_amounts(node)
    is_constant = node.attributes.get("mode", b"constant") == b"constant"
    rank = len(amounts) // 2
    links = (AxisLink(axis, front=amounts[axis], end=amounts[rank + axis]) for axis in range(rank))
    return [[link if is_constant or link.is_kept else None for link in links]]


def _concat(node: Node) -> list[AxisLinks]:
    """Joining a block of one value in front of a tensor is another spelling of padding it."""
    links = [_kept(_rank(tensor), gone=[_axis(node)]) for tensor in node.reads]
    block = node.input(0)
    axis = _axis(node) % len(links[0])
    size = (block.shape or ())[axis]
    if len(links) == 2 and isinstance(size, int) and size and isinstance(block.uniform, (int, float)):
        links[1][axis] = AxisLink(axis, front=size)
    return links


def _resize(node: Node) -> list[AxisLinks]:
    scales = node.optional(1 if node.scope.opset < 11 else 2)
    mode = [node.attributes.get(name, b"") for name in ("coordinate_transformation_mode", "nearest_mode", "mode")]
    shifts = mode[0].startswith(b"tf_") and mode != [b"tf_half_pixel_for_nn", b"floor", b"nearest"]
    if shifts or not is_plain_resize(node):
        raise NotKnown("it may shift or scale any axis")
    if scales and scales.value is not None and scales.size == node.input(0).rank:
        return [_kept(scales.value.size, gone=np.flatnonzero(scales.value != 1))]
    pairs = list(zip(node.input(0).shape or (), node.outputs[0].shape or (), strict=False))
    if not node.optional(3) or not pairs or not all(old == new or isinstance(new, int) for old, new in pairs):
        raise NotKnown("it has no constant scale or size for each axis")
    return [_kept(len(pairs), gone=(axis for axis, (old, new) in enumerate(pairs) if old != new))]


def _one_hot(node: Node) -> list[AxisLinks]:
    rank = _rank(node.input(0))
    added = _axis(node) % (rank + 1)
    return [[AxisLink(axis) for axis in range(rank + 1) if axis != added]]


def _reverse(node: Node) -> list[AxisLinks]:
    data = node.input(0)
    time = node.attributes.get("time_axis", 0)
    batch = node.attributes.get("batch_axis", 1)
    links = _kept(_rank(data), gone=[time])
    if node.input(1).uniform == (data.shape or ())[time]:
        links[time] = AxisLink(time, mirrored=True)
    return [links, [AxisLink(batch)]]


def _triangle(node: Node) -> list[AxisLinks]:
    return [_kept(_rank(node.input(0)), mixed=[-2, -1])]


def _attention(node: Node) -> list[AxisLinks]:
    """The rows and the queries' steps are kept. The keys' steps are summed over, and heads may be shared."""
    if len(node.inputs) > 4 or len(node.outputs) > 1:
        raise NotKnown("it has a cache of keys, or gives its scores")
    rank = _rank(node.input(0))
    queries = AxisLink(rank - 2)
    keys: AxisLinks = [AxisLink(0), *[None] * (rank - 1)]
    mask: AxisLinks = [AxisLink(0), None, queries, None]
    masks = [mask[-_rank(tensor) :] for tensor in node.reads[3:]]
    return [[*keys[:-2], queries, None], keys, keys, *masks]


_RULES: dict[str, Callable[[Node], list[AxisLinks]]] = {
    "elementwise": _elementwise,
    "first_alone": _first_alone,
    "per_channel": _per_channel,
    "along_axis": _along_axis,
    "from_axis": _from_axis,
    "global_pool": lambda node: [_kept(_rank(node.input(0)), gone=range(2, _rank(node.input(0))))],
    "reduction": _reduction,
    "picks_along_axis": lambda node: [_kept(_rank(node.input(0)), gone=[_axis(node)])],
    "concat": _concat,
    "window": _window,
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
