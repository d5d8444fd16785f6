"""Writes padding, convolutions and pooling along time so that they take their past frames from a state.

    x --> pad L in front --> Conv        becomes        Concat(state, x) --> Conv

The last L frames of that are the next state. It starts as zeros, which is the source's padding. Padding at the end is
only ever cut off again, and is left out.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.stream.states import StateStore
from maskfuse.graph.axes import AxisLink, pad_amounts, window_pads, with_explicit_pads
from maskfuse.graph.builder import END, Builder
from maskfuse.graph.labels import Label
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, numpy_type
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Untraceable
from maskfuse.graph.view import Node


def write_window(speller: Respeller, store: StateStore, node: Node, axis: int, link: AxisLink) -> str:
    """For a node that pads the steps of its data, which lie along `axis`, or reaches along them."""
    builder = speller.builder
    data = node.input(data_position(node))
    if not data.dtype:
        raise Untraceable("pads a tensor whose type is not known")
    if link.front <= 0:
        return _without_padding(builder, node, builder.name(data), axis, link)
    fill = _fill(node)
    x = _with_past(speller, store, node, builder.name(data), axis, link.front)
    if fill == 0:
        return _without_padding(builder, node, x, axis, link)
    # A second state tells the frames that were there from the padding before the first of them.
    ones = builder.full(builder.op("Shape", data), 1, data.dtype)
    seen = _with_past(speller, store, node, ones, axis, link.front)
    if fill is None:
        average = _without_padding(builder, node, x, axis, link)
        share_seen = _without_padding(builder, node, seen, axis, link)
        # With ceil_mode, ONNX Runtime 1.18 can add a window that holds nothing, and gives 0 for it.
        divisor = _filled_where_unseen(builder, share_seen, share_seen, 1, data.dtype)
        return builder.op("Div", average, divisor)
    padded = _filled_where_unseen(builder, x, seen, fill, data.dtype)
    return _without_padding(builder, node, padded, axis, link)


def _filled_where_unseen(builder: Builder, frames: str, seen: str, fill: float, dtype: int) -> str:
    if dtype in FLOATS | INDEX_TYPES:
        is_there = builder.op("Greater", seen, np.zeros((), numpy_type(dtype)))
        return builder.op("Where", is_there, frames, np.array(fill, numpy_type(dtype)))
    # Runtimes have no Greater or Where for booleans and for most other integers.
    wide = TensorProto.INT64
    wide_fill = np.array(fill, numpy_type(dtype)).astype(np.int64).item()
    filled = _filled_where_unseen(builder, builder.cast(frames, wide), builder.cast(seen, wide), wide_fill, wide)
    return builder.cast(filled, dtype)


def _without_padding(builder: Builder, node: Node, x: str, axis: int, link: AxisLink) -> str:
    """The node, for data that has its past frames in front already."""
    if node.op == "Concat":
        return x
    dropped = max(-link.front, 0)
    if node.op == "Pad":
        amounts = pad_amounts(node)
        amounts[axis] = -dropped
        amounts[len(amounts) // 2 + axis] = 0
        return builder.op("Pad", x, pads=amounts, constant_value=node.optional(2)) if any(amounts) else x
    _, pads = window_pads(node)
    # A transposed convolution pads by its whole reach, which its own pads cut off again.
    cut = link.reach if node.op == "ConvTranspose" else 0
    pads[axis - 2] = cut + dropped
    pads[len(pads) // 2 + axis - 2] = cut
    weights = (tensor or "" for tensor in node.inputs[1:])
    return builder.op(node.op, x, *weights, **with_explicit_pads(node, pads))


def data_position(node: Node) -> int:
    """Which input is padded. A Concat has its padding as its first one."""
    return int(node.op == "Concat")


def _fill(node: Node) -> float | None:
    """What the node pads with. None if it leaves the padding out of an average."""
    if node.op == "MaxPool":
        dtype = node.input(0).dtype
        return -np.inf if dtype in FLOATS else int(np.iinfo(numpy_type(dtype)).min)
    if node.op == "AveragePool" and not node.attributes.get("count_include_pad"):
        return None
    if node.op == "Concat":
        value = node.optional(0)
    elif node.op in ("Pad", "ConvInteger"):
        value = node.optional(2)  # a ConvInteger pads with its input's zero point
    else:
        value = None
    fill = value.uniform if value else 0
    if not isinstance(fill, (int, float)):
        raise Untraceable("pads with a value that is not known")
    return fill


def _with_past(speller: Respeller, store: StateStore, node: Node, frames: str, axis: int, count: int) -> str:
    builder = speller.builder
    data = node.input(data_position(node))
    axes = speller.axes(data)
    (label,) = axes[axis]
    axes[axis] = (count,)
    assert isinstance(label, Label)
    owner = node.proto.name.rpartition("/")[0].rpartition("/")[2] or node.op.lower()
    name, past = store.new(owner, data.dtype, axes)
    joined = builder.concat([past, frames], axis)
    # Frames that an earlier padding has put in front are computed again in the next chunk, so they are not its past.
    store.hand_on(name, builder.slice(joined, [-count - label.lead], [-label.lead or END], [axis]))
    return joined
