"""Replaces each If whose condition is a constant by the branch that runs, whatever that branch computes.

If(Shape(x)[1] == 1, Squeeze(x), x)        becomes        Squeeze(x)        once x is fixed to one step
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from onnx import GraphProto

from maskfuse.graph.copying import defined_names, rename_throughout
from maskfuse.graph.model import Model
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import all_nodes, copy_without
from maskfuse.graph.view import Node, Scope
from maskfuse.prepare.known_shapes import with_doubtful_shapes


def without_decided_ifs(model: Model) -> Model:
    """The model without its decided Ifs, at any depth. If it has none, that is the same object."""
    while True:
        inliner = BranchInliner(model)
        for node, branch in _outermost_decided_ifs(model.scope):
            inliner.replace(node, inliner.write(node, branch))
        if inliner.root.is_empty:
            return model
        model = inliner.root.applied_to(model)


def _outermost_decided_ifs(main: Scope) -> Iterator[tuple[Node, Scope]]:
    """Each decided If that lies in no other one, with the branch that it takes."""
    doubtful = with_doubtful_shapes(main)
    pending = [main]
    while pending:
        for node in pending.pop().live_nodes():
            branch = node.branch_taken
            if branch and node.input(0) not in doubtful and can_inline(node, branch):
                yield node, branch
            else:
                pending += node.bodies.values()


def can_inline(node: Node, branch: Scope) -> bool:
    """Whether the branch fits its If, and holds nothing that a patch cannot take over."""
    graph = branch.graph
    return len(graph.output) == len(node.outputs) and not graph.input and not graph.sparse_initializer


class BranchInliner:
    """Moves branches into the graphs around them. Names stay where they can, since reports and errors show them."""

    def __init__(self, model: Model) -> None:
        self.root = Patch(model.scope)
        self._model = model

    def write(self, node: Node, branch: Scope) -> list[str]:
        """Copies a branch of the If into the If's own graph, and returns the names of the branch's results there."""
        graph = copy_without(branch.graph)
        self._make_names_unique(graph)
        builder = self.root.inside(node.scope).builder
        builder.nodes += graph.node
        builder.initializers += graph.initializer
        return [value.name for value in graph.output]

    def replace(self, node: Node, results: list[str]) -> None:
        """Has the named tensors stand for the If's outputs."""
        patch = self.root.inside(node.scope)
        for output, result in zip(node.outputs, results, strict=True):
            patch.define(output, result)

    def _make_names_unique(self, branch: GraphProto) -> None:
        """Renames each tensor and node of a branch whose name is also used elsewhere, as in another branch."""
        names = self.root.names
        shared = [name for name in defined_names(branch) if self._tensor_counts[name] > 1]
        rename_throughout(branch, {name: names.tensor() for name in shared})
        for node in branch.node:
            if node.name and self._node_counts[node.name] > 1:
                names.follow(node.name)
                node.name = names.node(node.op_type)

    @cached_property
    def _tensor_counts(self) -> Counter[str]:
        return Counter(defined_names(self._model.graph))

    @cached_property
    def _node_counts(self) -> Counter[str]:
        return Counter(node.name for node in all_nodes(self._model.graph))
