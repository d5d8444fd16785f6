"""Removes the needless nodes that are left where two pieces of newly written graph meet.

    Cast to the type that a tensor has, or Identity      the tensor
    Squeeze after Unsqueeze, or the other way round      the tensor before both
    Transpose after its inverse                          the tensor before both
    Slice that cuts off what a Pad has added             the tensor before both
    Reshape after another reshape                        one Reshape
    a size or an index that is computed twice            the first

The source's own nodes stay, and so does each tensor that the source has a name for, since the check cuts a model at
those. Some workarounds write such nodes on purpose, so tidying comes before them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.model import Model
from maskfuse.graph.operators import INDEX_ARITHMETIC, RESHAPES, SHAPE_READERS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_names
from maskfuse.graph.same_work import operand_key, operation_key
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor


def tidied(model: Model, source: Model, rewritten: Iterable[str] = ()) -> Model:
    """The model without the needless nodes among those that were written since it was `source`.

    `rewritten` names tensors of the source that count as new, so that they may go too.
    """
    tidying = _Tidying(Patch(model.scope), all_names(source.graph).difference(rewritten))
    tidying.find_needless(model.scope)
    tidying.rewire()
    return tidying.root.applied_to(model)


class _Tidying:
    """Finds the tensors that repeat earlier ones, and has their readers read those."""

    def __init__(self, root: Patch, source_names: set[str]) -> None:
        self.root = root
        self._source_names = source_names
        # For each needless tensor, the earlier one that holds the same.
        self._equals: dict[Tensor, Tensor] = {}
        # For a tensor that takes over the name of a needless one, that name.
        self._new_names: dict[Tensor, str] = {}
        # For a Reshape that follows other reshapes, the tensor before them all.
        self._reshaped: dict[Node, Tensor] = {}

    def find_needless(self, scope: Scope) -> None:
        """Goes through the nodes of a graph and of its subgraphs, each after those that it reads."""
        first_results: dict[Hashable, Tensor] = {}
        for node in scope.live_nodes():
            for body in node.bodies.values():
                self.find_needless(body)
            if len(node.outputs) != 1 or not self._is_written(node):
                continue
            result = node.outputs[0]
            equal = self._unchanged_input(node)
            if equal is None and node.op in INDEX_ARITHMETIC | SHAPE_READERS:
                equal = first_results.setdefault(self._work_of(node), result)
            if equal is not None and equal is not result:
                self._replace(result, equal)
            elif node.op == "Reshape":
                self._skip_earlier_reshapes(node)

    def rewire(self) -> None:
        """Writes what was found into the patch, which then drops the nodes that nothing reads any more."""
        for scope in self.root.scope.all_scopes():
            patch = self.root.inside(scope)
            for node in scope.live_nodes():
                self._rewire_node(patch, node)

    def _rewire_node(self, patch: Patch, node: Node) -> None:
        """Has a node read the earliest tensor that equals each input, and renames its outputs to match.

        An output that is replaced by an earlier tensor gets an unused name, so that its old name is free.
        """
        inputs = list(node.inputs)
        if node in self._reshaped:
            inputs[0] = self._reshaped[node]
        for position, tensor in enumerate(inputs):
            name = self._name_of(self._first(tensor)) if tensor else ""
            if name != node.proto.input[position]:
                patch.edit(node).input[position] = name
        for position, tensor in enumerate(node.outputs):
            if tensor in self._new_names:
                patch.edit(node).output[position] = self._new_names[tensor]
            elif tensor in self._equals:
                patch.edit(node).output[position] = patch.names.tensor()

    def _name_of(self, tensor: Tensor) -> str:
        return self._new_names.get(tensor, tensor.name)

    def _first(self, tensor: Tensor) -> Tensor:
        """The earliest tensor that is known to hold the same as this one."""
        return self._equals.get(tensor, tensor)

    def _is_written(self, node: Node) -> bool:
        """Whether the node is new. Its result may have an old name, if it stands for a tensor of the source."""
        return any(name and name not in self._source_names for name in (*node.proto.input, *node.proto.output))

    def _keeps_name(self, tensor: Tensor) -> bool:
        """Whether the tensor's name has to stay in the graph."""
        return tensor.name in self._source_names or tensor in tensor.scope.outputs or tensor in self._new_names

    def _replace(self, needless: Tensor, equal: Tensor) -> None:
        """Drops a tensor for an earlier one. If its name has to stay, the earlier one takes it, where that can be."""
        if self._keeps_name(needless):
            if equal.node is None or equal.scope is not needless.scope or self._keeps_name(equal):
                return
            self._new_names[equal] = needless.name
        self._equals[needless] = equal

    def _node_before(self, node: Node) -> Node | None:
        """The node that makes this node's first input, if that input may be bypassed."""
        between = self._first(node.input(0))
        return None if self._name_of(between) in self._source_names else between.node

    def _unchanged_input(self, node: Node) -> Tensor | None:
        """The tensor that the node gives again, alone or together with the node before it."""
        if node.op == "Identity":
            return self._first(node.input(0))
        if node.op == "Cast" and node.input(0).dtype == node.attributes["to"]:
            return self._first(node.input(0))
        before = self._node_before(node) if node.optional(0) else None
        if before is None or node.op not in _INVERSES.get(before.op, {}):
            return None
        try:
            undoes = _INVERSES[before.op][node.op](before, node)
        except NotKnown:
            return None
        return self._first(before.input(0)) if undoes else None

    def _work_of(self, node: Node) -> Hashable:
        """Equal for nodes that do the same to the same tensors, or to stored constants of the same values."""
        operands: list[Hashable] = []
        for tensor in node.inputs:
            if tensor is None:
                operands.append(None)
            elif tensor.node is None and tensor.is_constant:
                operands.append(operand_key(tensor))
            else:
                operands.append(self._first(tensor))
        return operation_key(node), *operands

    def _skip_earlier_reshapes(self, reshape: Node) -> None:
        """Lets a Reshape read what the reshapes before it read, unless it copies a size from its input."""
        shape = reshape.input(1)
        if not shape.is_constant or shape.listed is None or 0 in shape.listed:
            return
        before = self._node_before(reshape)
        while before is not None and before.op in RESHAPES:
            self._reshaped[reshape] = before.input(0)
            before = self._node_before(before)


def _have_same_axes(first: Node, second: Node) -> bool:
    """Whether a Squeeze and an Unsqueeze name the same axes."""
    axes = first.integers("axes", 1)
    return bool(axes) and axes == second.integers("axes", 1)


def _are_inverse_transposes(first: Node, second: Node) -> bool:
    first_order = first.attributes.get("perm")
    second_order = second.attributes.get("perm")
    if not first_order or not second_order or len(first_order) != len(second_order):
        return False
    return [first_order[axis] for axis in second_order] == list(range(len(first_order)))


def _cuts_off_padding(pad: Node, cut: Node) -> bool:
    """Whether a Slice gives exactly what a Pad was given."""
    original = pad.input(0)
    pads = pad.integers("pads", 1)
    names_axes = pad.optional(3) is not None
    if pads is None or names_axes or original.shape is None or cut.outputs[0].shape != original.shape:
        return False
    if not all(isinstance(amount, int) and amount >= 0 for amount in pads):
        return False
    ranges = slice_ranges(cut)
    for axis, added_before in enumerate(pads[: len(original.shape)]):
        start, _, step = ranges.get(axis, (0, 0, 1))
        if start != added_before or step != 1:
            return False
    return True


# By the operator of one node, and then by that of the next: a test of whether the second undoes the first.
_INVERSES: dict[str, dict[str, Callable[[Node, Node], bool]]] = {
    "Unsqueeze": {"Squeeze": _have_same_axes},
    "Squeeze": {"Unsqueeze": _have_same_axes},
    "Transpose": {"Transpose": _are_inverse_transposes},
    "Pad": {"Slice": _cuts_off_padding},
}
