"""Changes to the new nodes that must not change their result: any branch of an If, and no `sequence_lens`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from maskfuse.graph.model import Model
from maskfuse.graph.native import LENGTHS
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Scope

IsNew = Callable[[Node], bool]
# Where each outcome stands in `[False, True, condition]`.
_CHOICES, _AS_COMPUTED = {"else_branch": 0, "then_branch": 1}, 2


@dataclass(frozen=True)
class Branch:
    title: str
    # Inputs that lead to the If and make it take this branch.
    forcing: Mapping[str, Array]
    # Inputs that lead to the If and make it raise, which shows that it is reached: a Loop around it may not run.
    tripwire: Mapping[str, Array]


def without_lengths(model: Model, is_new: IsNew) -> Model:
    """As a runtime that ignores `sequence_lens` reads the model."""
    root = Patch(model.scope)
    for top in filter(is_new, model.scope.nodes):
        for node in (top, *(inner for body in top.bodies.values() for inner in body.all_nodes())):
            if node.op in NATIVE_OPS and node.optional(LENGTHS):
                root.inside(node.scope).edit(node).input[LENGTHS] = ""
    return root.applied_to(model)


def with_switches(model: Model, is_new: IsNew) -> tuple[Model, list[Branch]]:
    """The model with optional inputs that overrule the condition of each new If, and how to run each branch."""
    root, defaults = Patch(model.scope), dict[str, int]()

    def visit(scope: Scope, path: dict[str, Array]) -> Iterator[Branch]:
        for node in (node for node in scope.nodes if scope.parent or is_new(node)):
            if node.op != "If":
                yield from (branch for body in node.bodies.values() for branch in visit(body, path))
                continue
            patch, choice, size = root.inside(scope), root.names.tensor(), root.names.tensor()
            defaults.update({choice: _AS_COMPUTED, size: 1})
            outcomes = patch.builder.concat(
                [np.array([False, True]), patch.builder.op("Reshape", node.input(0), size)], 0
            )
            patch.edit(node).input[0] = patch.builder.op("Gather", outcomes, choice)
            for name, body in node.bodies.items():
                forcing = path | {choice: np.array([_CHOICES[name]], np.int64)}
                title = f"the {name.replace('_', ' ')} of {node.proto.name or node.outputs[0].name!r}"
                yield Branch(title, forcing, forcing | {size: np.array([2], np.int64)})
                yield from visit(body, forcing)

    if not (branches := list(visit(model.scope, {}))):
        return model, []
    graph = root.graph()
    graph.initializer.extend(numpy_helper.from_array(np.array([n], np.int64), name) for name, n in defaults.items())
    graph.input.extend(helper.make_tensor_value_info(name, TensorProto.INT64, [1]) for name in defaults)
    return model.with_graph(graph), branches
