"""ONNX Runtime 1.18 writes a named output that nothing reads over live data, from a session's second run on.

LSTM --> Y, Y_h, Y_c        becomes        Y alone,  if nothing reads the others
Split                                      a Slice for each part that is read
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.names import NEW_PREFIX
from maskfuse.graph.native import Native, natives_in
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import Node, Tensor


def settle_unread_outputs(patch: Patch, keeps_names: bool) -> None:
    """Drops the unread outputs at the end of a native op's list, and gives the others a reader.

    The tools of ONNX Runtime 1.18 fail on an empty name before a named output. With `keeps_names` none is dropped,
    since MNN and OpenCV need them all.
    """
    for native in natives_in(patch.scope):
        node = native.node
        unread = [tensor for tensor in node.outputs if tensor not in patch.scope.live and not tensor.users]
        kept = _without_unread_end(node.outputs, unread, keeps_names)
        if len(kept) < len(node.outputs):
            del patch.edit(node).output[len(kept) :]
        needing_a_reader = [tensor for tensor in kept if tensor.name and tensor in unread]
        if needing_a_reader:
            _give_a_reader(patch, native, needing_a_reader)


def _without_unread_end(outputs: Sequence[Tensor], unread: list[Tensor], keeps_names: bool) -> list[Tensor]:
    """The outputs without the unread ones at the end. With `keeps_names`, only outputs without a name are dropped."""
    kept = list(outputs)
    while kept[-1] in unread:
        if keeps_names and kept[-1].name:
            break
        kept.pop()
    return kept


def _give_a_reader(patch: Patch, native: Native, unread: list[Tensor]) -> None:
    """Computes a zero from a native op's unread outputs, and adds it to the op's last output that is in use."""
    patch.names.follow(native.node.proto.name)
    zero = _zero_that_reads(patch.builder, unread, native.dtype)
    used = [tensor for tensor in native.node.outputs if tensor in patch.scope.live]
    patch.define(used[-1], patch.builder.op("Add", patch.former(used[-1]), zero))


def _zero_that_reads(builder: Builder, tensors: list[Tensor], dtype: int) -> str:
    """A zero that is computed from the first element of each tensor, in a way that no optimiser removes."""
    corners = [builder.op("Gather", builder.flat(tensor.name), [0]) for tensor in tensors]
    total = corners[0]
    for corner in corners[1:]:
        total = builder.op("Add", total, corner)
    # tract fails on a sequence beside a cell state, but it drops what is multiplied by zero.
    total = builder.op("Mul", total, np.zeros((), numpy_type(dtype)))
    # No number is less than itself, NaN included. Optimisers cannot know that.
    return builder.cast(builder.op("Less", total, total), dtype)


def slice_what_is_read(patch: Patch) -> None:
    """Replaces each Split that maskfuse wrote, and that has an unread part, by a Slice for each part that is read."""
    live = patch.scope.live
    for node in patch.scope.live_nodes():
        is_new_split = node.op == "Split" and node.outputs[0].name.startswith(NEW_PREFIX)
        if not is_new_split or live.issuperset(node.outputs):
            continue
        axis = node.attributes.get("axis", 0)
        sizes = _sizes_of_parts(node, axis)
        if sizes is None:
            continue
        for part, size, end in zip(node.outputs, sizes, itertools.accumulate(sizes), strict=True):
            if part in live:
                patch.define(part, patch.builder.slice(node.input(0).name, [end - size], [end], [axis]))


def _sizes_of_parts(split: Node, axis: int) -> list[int] | None:
    """The size of each output of a Split along its axis, or None unless all of them are fixed."""
    sizes = []
    for part in split.outputs:
        size = part.dim(axis) if part.shape else None
        if not isinstance(size, int):
            return None
        sizes.append(size)
    return sizes
