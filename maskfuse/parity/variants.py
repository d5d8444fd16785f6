"""Changes to the new nodes that must not change their result: any branch of an If, and no `sequence_lens`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from maskfuse.graph.model import Model
from maskfuse.graph.native import LENGTHS
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Scope
from maskfuse.lower.one_row import FOR_ONE_ROW
from maskfuse.parity.nesting import with_inner_nodes

# Says whether a node of the main graph was written by the rewrite.
IsNew = Callable[[Node], bool]
# A switch is an index into `[False, True, condition]`.
_SWITCH_FOR_BRANCH = {"else_branch": 0, "then_branch": 1}
_SWITCH_AS_COMPUTED = 2


@dataclass(frozen=True)
class Branch:
    """One branch of an If, and how to make a model with switches take it."""

    # What messages call the branch.
    title: str
    # Inputs that lead to the If and make it take this branch.
    forcing: Mapping[str, Array]
    # Inputs that lead to the If and make it raise, which shows that it is reached: a Loop around it may not run.
    tripwire: Mapping[str, Array]
    # Whether the branch takes no other batch than one row.
    is_for_one_row: bool


def without_lengths(model: Model, is_new: IsNew) -> Model:
    """The model with `sequence_lens` taken off each new native op, as a runtime that ignores that input reads it."""
    root = Patch(model.scope)
    for top in filter(is_new, model.scope.nodes):
        for node in with_inner_nodes(top):
            if node.op in NATIVE_OPS and node.optional(LENGTHS):
                root.inside(node.scope).edit(node).input[LENGTHS] = ""
    return root.applied_to(model)


def with_switches(model: Model, is_new: IsNew) -> tuple[Model, list[Branch]]:
    """The model with optional inputs that overrule the condition of each new If, and how to run each branch."""
    switches = _Switches(model.scope)
    for node in filter(is_new, model.scope.nodes):
        switches.add_within(node, forcing={})
    if not switches.branches:
        return model, []
    graph = switches.root.graph()
    for name, default in switches.defaults.items():
        graph.initializer.append(numpy_helper.from_array(_vector_of(default), name))
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, [1]))
    return model.with_graph(graph), switches.branches


class _Switches:
    """Puts switches on Ifs, and collects the branches that those can force."""

    def __init__(self, scope: Scope) -> None:
        self.root = Patch(scope)
        # For each new input, the value that leaves the model as it was.
        self.defaults: dict[str, int] = {}
        self.branches: list[Branch] = []

    def add_within(self, node: Node, forcing: dict[str, Array]) -> None:
        """Puts a switch on the node if it is an If, and on each If inside it. `forcing` leads a run to the node."""
        if node.op != "If":
            for body in node.bodies.values():
                self._add_in_body(body, forcing)
            return
        switch, condition_size = self._overrule_condition(node)
        for name, body in node.bodies.items():
            title = f"the {name.replace('_', ' ')} of {node.proto.name or node.outputs[0].name!r}"
            forcing_branch = forcing | {switch: _vector_of(_SWITCH_FOR_BRANCH[name])}
            # A condition has one element, so reshaping it to two raises.
            tripwire = forcing_branch | {condition_size: _vector_of(2)}
            self.branches.append(Branch(title, forcing_branch, tripwire, body.graph.doc_string == FOR_ONE_ROW))
            self._add_in_body(body, forcing_branch)

    def _add_in_body(self, body: Scope, forcing: dict[str, Array]) -> None:
        for node in body.nodes:
            self.add_within(node, forcing)

    def _overrule_condition(self, node: Node) -> tuple[str, str]:
        """Makes an If's condition `[False, True, Reshape(condition, size)][switch]`. Returns the two new inputs."""
        patch = self.root.inside(node.scope)
        switch = self.root.names.tensor()
        size = self.root.names.tensor()
        self.defaults[switch] = _SWITCH_AS_COMPUTED
        self.defaults[size] = 1
        condition = patch.builder.op("Reshape", node.input(0), size)
        outcomes = patch.builder.concat([np.array([False, True]), condition], 0)
        patch.edit(node).input[0] = patch.builder.op("Gather", outcomes, switch)
        return switch, size


def _vector_of(number: int) -> Array:
    return np.array([number], np.int64)
