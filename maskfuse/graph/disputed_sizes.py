"""Takes out of onnx's inference the sizes on which the releases of the standard, or the runtimes, disagree."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from maskfuse.graph.dims import Dim
from maskfuse.graph.operators import CONVOLUTIONS, POOLINGS, RESIZES
from maskfuse.graph.view import Node


def without_disputed(node: Node, sizes: Sequence[Dim | None]) -> list[Dim | None]:
    """The sizes that onnx infers for an output of the node, with None for each that a runtime may not compute."""
    return [None if _is_disputed(node, axis, size) else size for axis, size in enumerate(sizes)]


def _is_disputed(node: Node, axis: int, inferred: Dim | None) -> bool:
    is_window = axis >= 2 and (node.op in POOLINGS or node.op in CONVOLUTIONS)
    is_resize = node.op in RESIZES
    if not isinstance(inferred, int) or not (is_window or is_resize):
        return False
    size = node.input(0).dim(axis)
    if not isinstance(size, int):
        return False
    if is_resize:
        return _is_resize_disputed(node, axis, size, inferred)
    if node.attributes.get("auto_pad", b"").startswith(b"SAME"):
        return _is_same_padding_disputed(node, axis, size, inferred)
    return bool(node.attributes.get("ceil_mode")) and _is_last_window_disputed(node, axis, size)


def _setting(node: Node, name: str, index: int, default: int) -> int:
    """One number of an attribute that lists one for each spatial axis."""
    numbers = node.attributes.get(name)
    return int(numbers[index]) if numbers else default


def _is_same_padding_disputed(node: Node, axis: int, size: int, inferred: int) -> bool:
    """Whether `auto_pad` may give another size than the stride alone asks for."""
    index = axis - 2
    stride = _setting(node, "strides", index, 1)
    if node.op == "ConvTranspose":
        if "output_shape" in node.attributes:
            return False
        return inferred != size * stride or _setting(node, "output_padding", index, 0) != 0
    # ONNX Runtime pads a pooling as if it were not dilated.
    if node.op in POOLINGS and _setting(node, "dilations", index, 1) != 1:
        return True
    return inferred != math.ceil(size / stride)


def _is_last_window_disputed(node: Node, axis: int, size: int) -> bool:
    """Whether the last window of a pooling with `ceil_mode` is one that only some runtimes compute."""
    index = axis - 2
    stride = _setting(node, "strides", index, 1)
    reach = (_setting(node, "kernel_shape", index, 1) - 1) * _setting(node, "dilations", index, 1)
    front = _setting(node, "pads", index, 0)
    end = _setting(node, "pads", index + len(node.attributes["kernel_shape"]), 0)
    room = front + size + end - reach - 1
    if node.attributes.get("auto_pad") == b"VALID":
        # The standard's formula for VALID never rounds up, and ONNX Runtime does.
        return room % stride != 0
    last_start = math.ceil(room / stride) * stride
    return last_start >= front + size


def _is_resize_disputed(node: Node, axis: int, size: int, inferred: int) -> bool:
    """Whether a resized axis may get another size, as 10 * 0.7 is 7 in float32 and just below 7 in float64."""
    rank = len(node.input(0).dims)
    axes = [each % rank for each in node.attributes.get("axes", range(rank))]
    if axis not in axes:
        return False
    scales = _scales(node)
    if len(scales) != len(axes):
        return bool(node.attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch")
    # The standard scales the region of interest, and ONNX Runtime the whole axis.
    if node.attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize":
        return True
    scale = scales[axes.index(axis)]
    products = (size * scale, float(np.float32(size) * np.float32(scale)))
    return any(math.floor(product) != inferred for product in products)


def _scales(node: Node) -> list[float]:
    """The constant scales of a Resize or an Upsample. Empty if it has none."""
    given = node.optional(1 if node.scope.opset < 11 else 2)
    if given is None or given.value is None:
        return list(node.attributes.get("scales", ()))
    return [float(scale) for scale in given.value.flat]
