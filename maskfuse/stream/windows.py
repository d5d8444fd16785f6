"""Writes padding, convolutions and pooling along time so that they take their past frames from a state.

    x --> pad L in front --> Conv        becomes        Concat(state, x) --> Conv

The last L frames of that are the next state. It starts as zeros, which is the source's padding. Padding at the end is
only ever cut off again, and is left out.
"""

from __future__ import annotations

import numpy as np

from maskfuse.graph.axes import Link, pad_amounts, window_pads
from maskfuse.graph.builder import END
from maskfuse.graph.labels import Label
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Untraceable
from maskfuse.graph.view import Node
from maskfuse.stream.states import StateStore


def write_window(speller: Respeller, store: StateStore, node: Node, axis: int, link: Link) -> str:
    """For a node that pads the steps of its data, which lie along `axis`, or reaches along them."""
    builder, data = speller.builder, node.input(data_position(node))
    x, seen, fill = builder.name(data), "", _fill(node)
    if link.front > 0:
        x = _with_past(speller, store, node, x, axis, link.front)
        if fill != 0:
            # A second state tells the frames that were there from the padding before the first of them.
            ones = builder.full(builder.op("Shape", data), 1, data.dtype)
            seen = _with_past(speller, store, node, ones, axis, link.front)
    if seen and fill is not None:
        is_there = builder.op("Greater", seen, np.zeros((), numpy_type(data.dtype)))
        x = builder.op("Where", is_there, x, np.array(fill, numpy_type(data.dtype)))
    if node.op == "Concat":
        return x
    if node.op == "Pad":
        amounts = pad_amounts(node)
        amounts[axis], amounts[len(amounts) // 2 + axis] = min(link.front, 0), 0
        value = {"value": fill} if builder.opset < 11 else {"constant_value": node.optional(2)}
        return builder.op("Pad", x, pads=amounts, **value) if any(amounts) else x
    _, pads = window_pads(node)
    # A transposed convolution pads by its whole reach, which its own pads cut off again.
    cut = link.reach if node.op == "ConvTranspose" else 0
    pads[axis - 2], pads[len(pads) // 2 + axis - 2] = cut - min(link.front, 0), cut
    settings = {name: value for name, value in node.attributes.items() if name not in ("auto_pad", "output_shape")}
    settings["pads"] = pads
    result = builder.op(node.op, x, *(tensor or "" for tensor in node.inputs[1:]), **settings)
    return builder.op("Div", result, builder.op(node.op, seen, **settings)) if seen and fill is None else result


def data_position(node: Node) -> int:
    """Which input is padded. A Concat has its padding as its first one."""
    return int(node.op == "Concat")


def _fill(node: Node) -> float | None:
    """What the node pads with. None if it leaves the padding out of an average."""
    if node.op == "MaxPool":
        return -np.inf
    if node.op == "AveragePool" and not node.attributes.get("count_include_pad"):
        return None
    value = node.optional(2 * (node.op == "Pad")) if node.op in ("Pad", "Concat") else None
    fill = value.uniform if value else node.attributes.get("value", 0)
    if not isinstance(fill, (int, float)) or node.op == "ConvInteger":
        raise Untraceable("pads with a value that is not known")
    return fill


def _with_past(speller: Respeller, store: StateStore, node: Node, frames: str, axis: int, count: int) -> str:
    builder, data = speller.builder, node.input(data_position(node))
    axes = speller.axes(data)
    (label,), axes[axis] = axes[axis], (count,)
    assert isinstance(label, Label)
    owner = node.proto.name.rpartition("/")[0].rpartition("/")[2] or node.op.lower()
    name, past = store.new(owner, data.dtype, axes)
    joined = builder.concat([past, frames], axis)
    # Frames that an earlier padding has put in front are computed again in the next chunk, so they are not its past.
    store.hand_on(name, builder.slice(joined, [-count - label.lead], [-label.lead or END], [axis]))
    return joined
