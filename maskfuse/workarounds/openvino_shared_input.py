"""OpenVINO 2026.5 gives wrong numbers if something else reads the input of a one-way native op.

    x --> LSTM        becomes        x --> Pad --> Slice --> LSTM

It puts a Transpose before the op, merges that with any equal Transpose, and then rearranges it in place, under its
other readers. Padding by another amount for each op prevents the merge.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from maskfuse.graph.builder import END
from maskfuse.graph.native import Native, X, natives_in
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import SMALL, Node, Scope, Tensor


class _Value(NamedTuple):
    """What a tensor holds, as OpenVINO sees it once it has merged equal nodes."""

    # The first tensor that is computed in the same way. For a small constant, its type, shape and bytes.
    origin: object
    # Whether the tensor is that one with the first two axes swapped.
    is_swapped: bool = False


def give_inputs_of_their_own(patch: Patch) -> None:
    """Pads the input of each one-way native op that shares it, and cuts the padding off again."""
    builder = patch.builder
    for padding, native in enumerate(sharing_their_input(patch.scope), start=1):
        patch.names.follow(native.node.proto.name)
        padded = builder.with_zeros(native.x.name, 3, before=padding)
        patch.edit(native.node).input[X] = builder.slice(padded, [padding], [END], [0])


def sharing_their_input(scope: Scope) -> list[Native]:
    """The one-way native nodes whose sequence something else reads too, in either layout."""
    one_way = [native for native in natives_in(scope) if native.direction != "bidirectional"]
    if not one_way:
        return []
    readers = _Readers(scope)
    # Before a batch-major input of the model, OpenVINO's Transpose and the model's cancel.
    safe = {_Value(scope.tensors[value.name], is_swapped=True) for value in scope.graph.input}
    return [native for native in one_way if readers.count(native.x) > 1 and readers.value_of(native.x) not in safe]


class _Readers:
    """Counts the readers of each tensor as they are once OpenVINO has merged equal nodes."""

    def __init__(self, scope: Scope) -> None:
        self._values: dict[Tensor, _Value] = {}
        self._first_nodes: dict[object, Node] = {}
        self._counts = collections.Counter[object]()
        for node in scope.live_nodes():
            self._add(node)
        self._counts.update(self.value_of(tensor).origin for tensor in scope.outputs)

    def count(self, tensor: Tensor) -> int:
        """How many nodes and outputs of the graph read the tensor's values, in either layout."""
        return self._counts[self.value_of(tensor).origin]

    def value_of(self, tensor: Tensor) -> _Value:
        """What the tensor holds. Two tensors that OpenVINO would merge give equal values."""
        is_small = tensor.size is not None and tensor.size <= SMALL
        if tensor.is_constant and is_small and tensor.value is not None:
            return _Value((tensor.dtype, tensor.shape, tensor.value.tobytes()))
        return self._values.get(tensor, _Value(tensor))

    def _add(self, node: Node) -> None:
        """Records what the node's outputs hold, and counts the node as a reader unless it only passes a tensor on."""
        swaps = node.op == "Transpose" and node.attributes.get("perm") == [1, 0, 2]
        if node.op == "Identity" or swaps:
            source = self.value_of(node.input(0))
            self._values[node.outputs[0]] = _Value(source.origin, source.is_swapped != swaps)
            return
        reads = [self.value_of(tensor) for tensor in node.reads]
        attributes = [entry.SerializeToString() for entry in node.proto.attribute]
        first = self._first_nodes.setdefault((node.op, *reads, *attributes), node)
        for tensor, earlier in zip(node.outputs, first.outputs, strict=False):
            self._values[tensor] = _Value(earlier)
        if node.op != "Shape":
            self._counts.update({value.origin for value in reads})
