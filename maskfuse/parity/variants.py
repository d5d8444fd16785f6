"""Changes to the new nodes that must not change their result: any branch of an If, and no `sequence_lens`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from maskfuse.graph.builder import Names
from maskfuse.graph.protos import NATIVE_OPS, Array, all_names, all_nodes, copy_without, subgraphs

IsNew = Callable[[NodeProto], bool]
# Where each outcome stands in `[False, True, condition]`.
_CHOICES, _AS_COMPUTED = {"else_branch": 0, "then_branch": 1}, 2


@dataclass(frozen=True)
class Branch:
    title: str
    # Inputs that lead to the If and make it take this branch.
    forcing: Mapping[str, Array]
    # Inputs that lead to the If and make it raise, which shows that it is reached: a Loop around it may not run.
    tripwire: Mapping[str, Array]


def without_lengths(model: ModelProto, is_new: IsNew) -> ModelProto | None:
    """As a runtime that ignores `sequence_lens` reads the model. None if no new node has them."""
    changed = copy_without(model)
    tops = [node for node in changed.graph.node if is_new(node)]
    nodes = [*tops, *(node for top in tops for body in subgraphs(top) for node in all_nodes(body))]
    hinted = [node for node in nodes if node.op_type in NATIVE_OPS and any(node.input[4:5])]
    for node in hinted:
        node.input[4] = ""
    return changed if hinted else None


def with_switches(model: ModelProto, is_new: IsNew) -> tuple[ModelProto, list[Branch]]:
    """The model with optional inputs that overrule the condition of each new If, and how to run each branch."""
    changed = copy_without(model)
    names, top = Names(all_names(changed.graph)), changed.graph

    def optional_input(default: int) -> str:
        tensor = numpy_helper.from_array(np.array([default], np.int64), names.tensor())
        top.initializer.append(tensor)
        top.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, [1]))
        return str(tensor.name)

    def visit(graph: GraphProto, path: dict[str, Array]) -> Iterator[Branch]:
        for position in reversed(range(len(graph.node))):
            node = graph.node[position]
            if graph is top and not is_new(node):
                continue
            if node.op_type != "If":
                yield from (branch for body in subgraphs(node) for branch in visit(body, path))
                continue
            choice, size = optional_input(_AS_COMPUTED), optional_input(1)
            for attribute in node.attribute:
                forcing = path | {choice: np.array([_CHOICES[attribute.name]], np.int64)}
                title = f"the {attribute.name.replace('_', ' ')} of {node.name or node.output[0]!r}"
                yield Branch(title, forcing, forcing | {size: np.array([2], np.int64)})
                yield from visit(attribute.g, forcing)
            switch = _switch(node.input[0], choice, size, names)
            node.input[0] = switch[-1].output[0]
            for added in reversed(switch):
                graph.node.insert(position, added)

    return changed, list(visit(top, {}))


def _switch(condition: str, choice: str, size: str, names: Names) -> list[NodeProto]:
    both, computed, outcomes, chosen = (names.tensor() for _ in range(4))
    return [
        helper.make_node("Constant", [], [both], value=numpy_helper.from_array(np.array([False, True]))),
        helper.make_node("Reshape", [condition, size], [computed]),
        helper.make_node("Concat", [both, computed], [outcomes], axis=0),
        helper.make_node("Gather", [outcomes, choice], [chosen]),
    ]
