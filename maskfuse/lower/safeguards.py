"""Changes to a rewritten graph that compute the same, and keep another runtime from misreading it.

    x --> LSTM                 becomes        x --> Pad --> Slice --> LSTM,  if something else reads x too
    Equal(x, 0.0)                             Equal(Abs(x), 0.0),            if a mask comes of it

Each writes its nodes with the builder, and points the graph's own nodes at them.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Iterator

from onnx import GraphProto, NodeProto

from maskfuse.graph.builder import END, Builder
from maskfuse.graph.protos import FLOATS, NATIVE_OPS, names_read
from maskfuse.graph.view import SMALL, Node, Scope, Tensor

# One pass over a graph answers for all its nodes.
_sharing_by_scope = weakref.WeakKeyDictionary[Scope, set[tuple[str, ...]]]()


def give_inputs_of_their_own(builder: Builder, natives: Iterable[NodeProto]) -> None:
    """OpenVINO puts a Transpose before a one-way op, merges it with any that is equal, and then rearranges it in place.

    Every other reader of that Transpose gets wrong numbers. Padding by another amount for each op prevents the merge.
    """
    for count, node in enumerate(natives, 1):
        builder.names.layer = node.name.rpartition("/")[0]
        node.input[0] = builder.slice(builder.with_zeros(node.input[0], 3, before=count), [count], [END], [0])


def shares_its_input(native: Node) -> bool:
    if native.scope not in _sharing_by_scope:
        _sharing_by_scope[native.scope] = {tuple(node.output) for node in sharing_their_input(native.scope.graph)}
    return tuple(native.proto.output) in _sharing_by_scope[native.scope]


def sharing_their_input(graph: GraphProto) -> list[NodeProto]:
    """The one-way native nodes whose sequence something else reads too, in either layout."""
    # Each tensor as the first that is computed in the same way, and whether its first two axes are swapped.
    roots: dict[str, tuple[object, bool]] = {
        tensor.name: ((tensor.data_type, *tensor.dims, tensor.raw_data), False)
        for tensor in graph.initializer
        if 0 < len(tensor.raw_data) <= 8 * SMALL
    }
    readers = collections.Counter[object]()
    computed: dict[object, NodeProto] = {}

    def root(name: str) -> tuple[object, bool]:
        return roots.get(name, (name, False))

    for node in graph.node:
        if node.op_type == "Identity" or _swaps_axes(node):
            origin, is_swapped = root(node.input[0])
            roots[node.output[0]] = origin, is_swapped != _swaps_axes(node)
            continue
        recipe = (node.op_type, *map(root, node.input), *(entry.SerializeToString() for entry in node.attribute))
        first = computed.setdefault(recipe, node)
        roots |= {name: (earlier, False) for name, earlier in zip(node.output, first.output, strict=False) if earlier}
        if node.op_type != "Shape":
            readers.update({root(name)[0] for name in names_read(node)})
    readers.update(root(value.name)[0] for value in graph.output)
    # Before a batch-major input of the model, the two Transposes cancel.
    safe = {(value.name, True) for value in graph.input}
    one_way = (node for node in graph.node if node.op_type in NATIVE_OPS and not _is_bidirectional(node))
    return [node for node in one_way if readers[root(node.input[0])[0]] > 1 and root(node.input[0]) not in safe]


def _swaps_axes(node: NodeProto) -> bool:
    return node.op_type == "Transpose" and any(entry.ints == [1, 0, 2] for entry in node.attribute)


def _is_bidirectional(node: NodeProto) -> bool:
    return any(entry.s == b"bidirectional" for entry in node.attribute)


def take_negative_zero_for_zero(builder: Builder, graph: GraphProto, masks: Iterable[Tensor]) -> None:
    """MNN compares floats bit by bit. Padding that was made as `x * valid` is half -0.0, which it would not mask."""
    compared = dict(_zero_tests(masks))
    for node in graph.node:
        if node.op_type == "Equal" and node.output[0] in compared:
            side = compared[node.output[0]]
            node.input[side] = builder.op("Abs", node.input[side])


def _zero_tests(masks: Iterable[Tensor]) -> Iterator[tuple[str, int]]:
    """The nearest comparisons of floats with zero, by their outputs, and the side that the floats are on."""
    seen, pending = set(), list(masks)
    while pending:
        if (node := pending.pop().node) is None or node in seen:
            continue
        seen.add(node)
        if node.op != "Equal":
            pending += node.reads
            continue
        for side, (data, other) in enumerate((node.reads, node.reads[::-1])):
            if data.dtype in FLOATS and data.varies and data.op != "Abs" and other.uniform == 0:
                yield node.outputs[0].name, side
