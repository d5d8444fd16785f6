"""Changes to a finished graph that compute the same, and keep a runtime from getting it wrong.

x --> LSTM                 becomes        x --> Pad --> Slice --> LSTM,  if something else reads x too
Equal(x, 0.0)                             Equal(Abs(x), 0.0),            if a mask comes of it
LSTM --> Y, Y_h, Y_c                      Y alone,                       if nothing reads the others
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable

import numpy as np

from maskfuse.graph.builder import END
from maskfuse.graph.names import NEW_PREFIX
from maskfuse.graph.native import Native, X, natives_in
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, numpy_type
from maskfuse.graph.view import SMALL, Node, Scope, Tensor, upstream

_MAY_BE_NO_OPS = ("Cast", "Identity", "Slice", "Expand", "Dropout")


def give_inputs_of_their_own(patch: Patch) -> None:
    """OpenVINO puts a Transpose before a one-way op, merges it with any that is equal, and then rearranges it in place.

    Every other reader of that Transpose gets wrong numbers. Padding by another amount for each op prevents the merge.
    """
    builder = patch.builder
    for count, native in enumerate(sharing_their_input(patch.scope), 1):
        _name_after(patch, native.node)
        patch.edit(native.node).input[X] = builder.slice(
            builder.with_zeros(native.x.name, 3, before=count), [count], [END], [0]
        )


def sharing_their_input(scope: Scope) -> list[Native]:
    """The one-way native nodes whose sequence something else reads too, in either layout."""
    one_way = [native for native in natives_in(scope) if native.direction != "bidirectional"]
    # Each tensor as the first that is computed in the same way, and whether its first two axes are swapped.
    roots: dict[Tensor, tuple[object, bool]] = {}
    readers = collections.Counter[object]()
    computed: dict[object, Node] = {}

    def root(tensor: Tensor) -> tuple[object, bool]:
        if tensor.is_constant and (tensor.size or 0) <= SMALL and tensor.value is not None:
            return (tensor.dtype, tensor.shape, tensor.value.tobytes()), False
        return roots.get(tensor, (tensor, False))

    for node in scope.live_nodes() if one_way else ():
        swaps = node.op == "Transpose" and node.attributes.get("perm") == [1, 0, 2]
        if node.op == "Identity" or swaps:
            origin, is_swapped = root(node.input(0))
            roots[node.outputs[0]] = origin, is_swapped != swaps
            continue
        recipe = (node.op, *map(root, node.reads), *(entry.SerializeToString() for entry in node.proto.attribute))
        first = computed.setdefault(recipe, node)
        roots |= {tensor: (earlier, False) for tensor, earlier in zip(node.outputs, first.outputs, strict=False)}
        if node.op != "Shape":
            readers.update({root(tensor)[0] for tensor in node.reads})
    readers.update(root(tensor)[0] for tensor in scope.outputs)
    # Before a batch-major input of the model, the two Transposes cancel.
    safe = {(scope.tensors[value.name], True) for value in scope.graph.input}
    return [native for native in one_way if readers[root(native.x)[0]] > 1 and root(native.x) not in safe]


def take_negative_zero_for_zero(patch: Patch, masks: Iterable[str]) -> None:
    """MNN compares floats bit by bit. Padding that was made as `x * valid` is half -0.0, which it would not mask."""
    tensors = (patch.scope.tensors[name] for name in masks if name in patch.scope.tensors)
    for tensor in upstream(tensors, lambda node: node.op != "Equal"):
        node = tensor.node
        for side in (0, 1) if node and node.op == "Equal" and node.scope is patch.scope else ():
            assert node is not None
            data, other = node.input(side), node.input(1 - side)
            if data.dtype in FLOATS and data.varies and data.op != "Abs" and other.uniform == 0:
                patch.edit(node).input[side] = patch.builder.op("Abs", data)


def keep_softplus_finite(patch: Patch) -> None:
    """OpenCV, tract and MNN compute `log(1 + exp(x))` as it stands, which overflows in a state that has grown."""
    op = patch.builder.op
    for node in patch.scope.live_nodes():
        if node.op == "Softplus" and node.input(0).name.startswith(NEW_PREFIX):
            x = node.input(0)
            patch.define(node.outputs[0], op("Add", op("Relu", x), op("Softplus", op("Neg", op("Abs", x)))))


def keep_captures_apart(patch: Patch) -> None:
    """ONNX Runtime prints a warning where a subgraph reads both ends of a node that might be a no-op."""
    for node in (node for node in patch.scope.live_nodes() if node.is_ours and node.bodies):
        made = (tensor.node for tensor in node.reads if tensor.node and tensor.op in _MAY_BE_NO_OPS)
        for tensor in dict.fromkeys(each.input(0) for each in made if each.input(0) in node.reads):
            same = patch.builder.op("Reshape", tensor, patch.builder.op("Shape", tensor))
            for inner in (each for body in node.bodies.values() for each in body.all_nodes() if tensor in each.inputs):
                patch.inside(inner.scope).redirect(inner, tensor, same)


def settle_unread_outputs(patch: Patch, keeps_names: bool) -> None:
    """ONNX Runtime 1.18 writes a named output that nothing reads over live data, from a session's second run on.

    At the end of the list, such an output is dropped. Elsewhere it gets a reader, since that release's tools fail on
    an empty name. With `keeps_names` all do, since MNN and OpenCV need them.
    """
    builder, live = patch.builder, patch.scope.live
    for node in (native.node for native in natives_in(patch.scope)):
        used = [tensor for tensor in node.outputs if tensor in live]
        count = max(at for at, t in enumerate(node.outputs, 1) if t in live or t.users or (keeps_names and t.name))
        if count < len(node.outputs):
            del patch.edit(node).output[count:]
        if unread := [t for t in node.outputs[:count] if t.name and t not in live and not t.users]:
            _name_after(patch, node)
            # No number is less than itself, NaN included, so this is 0. Optimisers cannot know that.
            corners = [builder.op("Gather", builder.flat(tensor.name), [0]) for tensor in unread]
            corner = corners[0] if len(corners) == 1 else builder.op("Add", *corners)
            # tract fails on a sequence beside a cell state, but it drops what is multiplied by zero.
            corner = builder.op("Mul", corner, np.zeros((), numpy_type(Native(node).dtype)))
            zero = builder.cast(builder.op("Less", corner, corner), Native(node).dtype)
            patch.define(used[-1], builder.op("Add", patch.former(used[-1]), zero))


def slice_what_is_read(patch: Patch) -> None:
    """That release does the same with an unread part of a Split, which a copy of a custom cell may have."""
    splits = (node for node in patch.scope.live_nodes() if node.op == "Split")
    for node in (node for node in splits if node.outputs[0].name.startswith(NEW_PREFIX)):
        axis = node.attributes.get("axis", 0)
        sizes = [size for part in node.outputs for size in (part.shape or ())[axis:][:1] if isinstance(size, int)]
        if len(sizes) == len(node.outputs) and not patch.scope.live.issuperset(node.outputs):
            for part, size, end in zip(node.outputs, sizes, itertools.accumulate(sizes), strict=True):
                if part in patch.scope.live:
                    patch.define(part, patch.builder.slice(node.input(0).name, [end - size], [end], [axis]))


def give_norms_a_bias(patch: Patch) -> None:
    """That release aborts on a LayerNormalization without one, once its result has a second reader."""
    for node in (node for node in patch.scope.live_nodes() if node.op == "LayerNormalization"):
        if len(node.inputs) == 2 and len(node.outputs[0].users) > 1:
            patch.edit(node).input.append(patch.builder.op("Sub", node.input(1), node.input(1)))


def _name_after(patch: Patch, node: Node) -> None:
    patch.names.layer = node.proto.name.rpartition("/")[0] or "maskfuse"
