"""ONNX Runtime 1.18 writes a named output that nothing reads over live data, from a session's second run on.

LSTM --> Y, Y_h, Y_c        becomes        Y alone,  if nothing reads the others
Split                                      a Slice for each part that is read
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.names import NEW_PREFIX
from maskfuse.graph.native import natives_in
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import Node, Tensor


def settle_unread_outputs(patch: Patch, keeps_names: bool) -> None:
    """Drops the unread outputs at the end of a native op's list, and gives the others a reader.

    The tools of ONNX Runtime 1.18 fail on an empty name before a named output. With `keeps_names` none is dropped,
    since MNN and OpenCV need them all.
    """
    live = patch.scope.live
    for native in natives_in(patch.scope):
        node = native.node
        unread = [tensor for tensor in node.outputs if tensor not in live and not tensor.users]
        kept = list(node.outputs)
        while kept[-1] in unread and not (keeps_names and kept[-1].name):
            kept.pop()
        if len(kept) < len(node.outputs):
            del patch.edit(node).output[len(kept) :]
        if needing_a_reader := [tensor for tensor in kept if tensor.name and tensor in unread]:
            patch.names.follow(node.proto.name)
            zero = _zero_that_reads(patch.builder, needing_a_reader, native.dtype)
            last_used = [tensor for tensor in kept if tensor in live][-1]
            patch.define(last_used, patch.builder.op("Add", patch.former(last_used), zero))


def _zero_that_reads(builder: Builder, tensors: list[Tensor], dtype: int) -> str:
    corners = [builder.op("Gather", builder.flat(tensor.name), [0]) for tensor in tensors]
    corner = functools.reduce(functools.partial(builder.op, "Add"), corners)
    # tract fails on a sequence beside a cell state, but it drops what is multiplied by zero.
    corner = builder.op("Mul", corner, np.zeros((), numpy_type(dtype)))
    # No number is less than itself, NaN included. Optimisers cannot know that.
    return builder.cast(builder.op("Less", corner, corner), dtype)


def slice_what_is_read(patch: Patch) -> None:
    """Replaces a Split that has an unread part, as the copy of a custom cell may have."""
    live = patch.scope.live
    for node in patch.scope.live_nodes():
        if node.op != "Split" or not node.outputs[0].name.startswith(NEW_PREFIX) or live.issuperset(node.outputs):
            continue
        axis = node.attributes.get("axis", 0)
        sizes = _sizes_of_parts(node, axis)
        if sizes is None:
            continue
        for part, size, end in zip(node.outputs, sizes, itertools.accumulate(sizes), strict=True):
            if part in live:
                patch.define(part, patch.builder.slice(node.input(0).name, [end - size], [end], [axis]))


def _sizes_of_parts(split: Node, axis: int) -> list[int] | None:
    """None unless all are numbers."""
    sizes = []
    for part in split.outputs:
        size = part.shape[axis] if part.shape else None
        if not isinstance(size, int):
            return None
        sizes.append(size)
    return sizes
