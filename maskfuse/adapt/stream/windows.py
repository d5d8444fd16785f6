"""Writes padding, convolutions and pooling along time so that they take their past frames from a state.

    x --> pad L in front --> Conv        becomes        Concat(state, x) --> Conv

The last L frames of the Concat are the next state. The state starts as zeros, which is the source's padding.
Padding at the end is only ever cut off again, and is left out.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from maskfuse.adapt.stream.states import StateStore
from maskfuse.graph.axes import AxisLink, pad_amounts, window_pads, with_explicit_pads
from maskfuse.graph.builder import END, Builder
from maskfuse.graph.labels import Label
from maskfuse.graph.operators import PADS_WITH_THIRD_INPUT
from maskfuse.graph.protos import FLOATS, INDEX_TYPES, numpy_type
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Untraceable
from maskfuse.graph.view import Node


def write_window(speller: Respeller, store: StateStore, node: Node, axis: int, link: AxisLink) -> str:
    """Writes a node that pads or windows the steps along `axis`, with a state in place of its front padding.

    Returns the name of the result. `link` says how much the node pads, and how far it reaches.
    """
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
    """`frames`, with `fill` at each element where `seen` is 0."""
    if dtype in FLOATS | INDEX_TYPES:
        is_there = builder.op("Greater", seen, np.zeros((), numpy_type(dtype)))
        return builder.op("Where", is_there, frames, np.array(fill, numpy_type(dtype)))
    # Runtimes have no Greater or Where for booleans and for most other integers.
    wide = TensorProto.INT64
    wide_fill = np.array(fill, numpy_type(dtype)).astype(np.int64).item()
    filled = _filled_where_unseen(builder, builder.cast(frames, wide), builder.cast(seen, wide), wide_fill, wide)
    return builder.cast(filled, dtype)


def _without_padding(builder: Builder, node: Node, x: str, axis: int, link: AxisLink) -> str:
    """Writes the node again without its padding along `axis`, for data `x` that already has its past in front."""
    if node.op == "Concat":
        return x
    dropped = max(-link.front, 0)
    if node.op == "Pad":
        amounts = pad_amounts(node)
        amounts[axis] = -dropped
        amounts[len(amounts) // 2 + axis] = 0
        if not any(amounts):
            return x
        return builder.op("Pad", x, pads=amounts, constant_value=node.optional(2))
    _, pads = window_pads(node)
    # A transposed convolution pads by its whole reach, which its own pads cut off again.
    cut = link.reach if node.op == "ConvTranspose" else 0
    # `pads` lists all fronts and then all ends, and leaves out the axes of the batch and the channels.
    front_position = axis - 2
    end_position = len(pads) // 2 + front_position
    pads[front_position] = cut + dropped
    pads[end_position] = cut
    weights = (tensor or "" for tensor in node.inputs[1:])
    return builder.op(node.op, x, *weights, **with_explicit_pads(node, pads))


def data_position(node: Node) -> int:
    """The position of the input that the node pads. A Concat has the padding first, and the data second."""
    return 1 if node.op == "Concat" else 0


def _fill(node: Node) -> float | None:
    """What the node pads with. None if it leaves the padding out of an average."""
    if node.op == "MaxPool":
        dtype = node.input(0).dtype
        return -np.inf if dtype in FLOATS else int(np.iinfo(numpy_type(dtype)).min)
    if node.op == "AveragePool" and not node.attributes.get("count_include_pad"):
        return None
    if node.op == "Concat":
        value = node.optional(0)
    elif node.op in PADS_WITH_THIRD_INPUT:
        value = node.optional(2)
    else:
        value = None
    fill = value.uniform if value else 0
    if not isinstance(fill, (int, float)):
        raise Untraceable("pads with a value that is not known")
    return fill


def _with_past(speller: Respeller, store: StateStore, node: Node, frames: str, axis: int, count: int) -> str:
    """Puts the `count` frames before this chunk, from a new state, in front of `frames`, and hands the state on."""
    builder = speller.builder
    data = node.input(data_position(node))
    axes = speller.axes(data)
    (label,) = axes[axis]
    axes[axis] = (count,)
    assert isinstance(label, Label)
    name, past = store.new(_owner_name(node), data.dtype, axes)
    joined = builder.concat([past, frames], axis)
    # Frames that an earlier padding has put in front are computed again in the next chunk, so they are not its past.
    start = -count - label.lead
    end = -label.lead if label.lead else END
    store.hand_on(name, builder.slice(joined, [start], [end], [axis]))
    return joined


def _owner_name(node: Node) -> str:
    """What the node's states are named after: "conv1" for a node "model/conv1/Conv", or else its operator."""
    *scopes, _ = node.proto.name.split("/")
    return scopes[-1] if scopes and scopes[-1] else node.op.lower()
