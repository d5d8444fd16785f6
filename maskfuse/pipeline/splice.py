"""Puts new nodes into a copy of a graph, and takes out what they leave dead."""

from __future__ import annotations

import onnx
from onnx import GraphProto, NodeProto, helper

from maskfuse.graph.declarations import correct_ranks, forget_unproved_sizes
from maskfuse.graph.protos import all_graphs, copy_without, in_order, names_read
from maskfuse.graph.view import Node, Scope
from maskfuse.plan import Plan


def splice(
    scope: Scope, plan: Plan, changed: dict[Node, NodeProto], new: list[NodeProto], weights: list[onnx.TensorProto]
) -> GraphProto:
    """Only what the rewrite leaves dead is removed. A node that was dead before stays, unless its inputs are gone."""
    replaced, gone = plan.replaced, scope.live - plan.live
    staying = []
    for node in scope.nodes:
        was_live = not scope.live.isdisjoint(node.outputs)
        is_live = any(tensor in plan.live and tensor not in replaced for tensor in node.outputs)
        if is_live or (not was_live and not any(tensor in gone and tensor.scope is scope for tensor in node.reads)):
            staying.append(changed.get(node, node.proto))
        else:
            gone.update(tensor for tensor in node.outputs if tensor not in replaced)
    nodes = in_order([*staying, *new])

    source = scope.graph
    used = {*(name for node in nodes for name in names_read(node)), *(value.name for value in source.output)}
    inputs = {value.name for value in source.input if not scope.tensors[value.name].compute or scope.parent}
    unused = {t.name for t in source.initializer if scope.tensors[t.name].users and t.name not in used} - inputs
    defined = {name for node in nodes for name in node.output}
    removed = unused | {name for node in scope.nodes for name in node.proto.output if name not in defined}

    graph = copy_without(source, ["node", "initializer", "value_info"])
    graph.node.extend(nodes)
    graph.initializer.extend([*(tensor for tensor in source.initializer if tensor.name not in unused), *weights])
    graph.value_info.extend(value for value in source.value_info if value.name not in removed)
    measured = [*(tensor for block in plan.blocks for tensor in block.inputs), *(t for n in changed for t in n.reads)]
    correct_ranks(graph, scope)
    forget_unproved_sizes(graph, scope, measured)
    return graph


def add_nodes(graph: GraphProto, new: list[NodeProto], weights: list[onnx.TensorProto]) -> None:
    if new:
        nodes = in_order([*map(copy_without, graph.node), *new])
        del graph.node[:]
        graph.node.extend(nodes)
        graph.initializer.extend(weights)


def list_initializers_as_inputs(graph: GraphProto, source: GraphProto) -> None:
    """Before IR version 4, the inputs had to include every initializer."""
    for inner in list(all_graphs(graph))[:0:-1]:  # a subgraph's inputs are not ours to add to
        listed = {value.name for value in inner.input}
        for tensor in [tensor for tensor in inner.initializer if tensor.name not in listed]:
            inner.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            inner.initializer.remove(tensor)
    before = {tensor.name for tensor in source.initializer}
    inputs = [value for value in source.input if value.name not in before]
    del graph.input[:]
    graph.input.extend(
        [*inputs, *(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer)]
    )
