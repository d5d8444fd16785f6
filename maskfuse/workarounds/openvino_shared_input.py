"""OpenVINO 2026.5 gives wrong numbers if something else reads the input of a one-way native op.

    x --> LSTM        becomes        x --> Pad --> Slice --> LSTM

It puts a Transpose before the op, merges that with any equal Transpose, and then rearranges it in place, under its
other readers. Padding by another amount for each op prevents the merge.
"""

from __future__ import annotations

import collections

from maskfuse.graph.builder import END
from maskfuse.graph.native import Native, X, natives_in
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import SMALL, Node, Scope, Tensor

# What a tensor holds: the first tensor that is computed in the same way, and whether the first two axes are swapped.
_Value = tuple[object, bool]


def give_inputs_of_their_own(patch: Patch) -> None:
    builder = patch.builder
    for count, native in enumerate(sharing_their_input(patch.scope), 1):
        patch.names.follow(native.node.proto.name)
        padded = builder.with_zeros(native.x.name, 3, before=count)
        patch.edit(native.node).input[X] = builder.slice(padded, [count], [END], [0])


def sharing_their_input(scope: Scope) -> list[Native]:
    """The one-way native nodes whose sequence something else reads too, in either layout."""
    one_way = [native for native in natives_in(scope) if native.direction != "bidirectional"]
    if not one_way:
        return []
    readers = _Readers(scope)
    # Before a batch-major input of the model, OpenVINO's Transpose and the model's cancel.
    safe = {(scope.tensors[value.name], True) for value in scope.graph.input}
    return [native for native in one_way if readers.count(native.x) > 1 and readers.value_of(native.x) not in safe]


class _Readers:
    """Counts the readers of each tensor as they are once OpenVINO has merged equal nodes."""

    def __init__(self, scope: Scope) -> None:
        self._values: dict[Tensor, _Value] = {}
        self._first_nodes: dict[object, Node] = {}
        self._counts = collections.Counter[object]()
        for node in scope.live_nodes():
            self._add(node)
        self._counts.update(self.value_of(tensor)[0] for tensor in scope.outputs)

    def count(self, tensor: Tensor) -> int:
        return self._counts[self.value_of(tensor)[0]]

    def value_of(self, tensor: Tensor) -> _Value:
        is_small = tensor.size is not None and tensor.size <= SMALL
        if tensor.is_constant and is_small and tensor.value is not None:
            return (tensor.dtype, tensor.shape, tensor.value.tobytes()), False
        return self._values.get(tensor, (tensor, False))

    def _add(self, node: Node) -> None:
        swaps = node.op == "Transpose" and node.attributes.get("perm") == [1, 0, 2]
        if node.op == "Identity" or swaps:
            origin, is_swapped = self.value_of(node.input(0))
            self._values[node.outputs[0]] = (origin, is_swapped != swaps)
            return
        reads = [self.value_of(tensor) for tensor in node.reads]
        attributes = [entry.SerializeToString() for entry in node.proto.attribute]
        first = self._first_nodes.setdefault((node.op, *reads, *attributes), node)
        for tensor, earlier in zip(node.outputs, first.outputs, strict=False):
            self._values[tensor] = (earlier, False)
        if node.op != "Shape":
            self._counts.update({origin for origin, _ in reads})
