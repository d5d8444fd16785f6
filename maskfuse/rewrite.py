"""Matches, plans and lowers every graph of a model, and splices the results into a copy of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from maskfuse.graph.analyse import analyse
from maskfuse.graph.builder import Builder, fresh_names
from maskfuse.graph.bulk import Bulk
from maskfuse.graph.protos import all_graphs, all_names, copy_without, in_order, names_read, subgraphs
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.lower import lower, targets
from maskfuse.lower.blocks import Block
from maskfuse.lower.plan import Plan, make_plan
from maskfuse.match import match
from maskfuse.recurrence import Recurrence
from maskfuse.refusal import Kept


@dataclass
class Rewrite:
    """`source` and `model` are skeletons, and are the same object if nothing was fused."""

    source: ModelProto
    model: ModelProto
    scope: Scope
    blocks: list[Block] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)


def rewrite(source: ModelProto, bulk: Bulk, target: str) -> Rewrite:
    result = Rewrite(source, source, analyse(source, bulk))
    graph = _rewrite_graph(result.scope, result, target, fresh_names(all_names(source.graph)))
    if graph is not None:
        result.model = copy_without(source, ["graph"])
        result.model.graph.CopyFrom(graph)
        if source.ir_version < 4:
            _list_initializers_as_inputs(result.model.graph, source.graph)
    return result


def _rewrite_graph(scope: Scope, result: Rewrite, target: str, names: Iterator[str]) -> GraphProto | None:
    """Subgraphs go first, since what they capture afterwards decides what stays alive out here."""
    changed: dict[Node, NodeProto] = {}
    for node in scope.nodes:
        for attribute, body in node.bodies.items() if not scope.live.isdisjoint(node.outputs) else ():
            if (graph := _rewrite_graph(body, result, target, names)) is not None:
                proto = changed.setdefault(node, copy_without(node.proto))
                next(entry for entry in proto.attribute if entry.name == attribute).g.CopyFrom(graph)
    reads = {node: [t for name in names_read(proto) if (t := scope.find(name))] for node, proto in changed.items()}

    findings = match(scope)
    recurrences = [finding for finding in findings if isinstance(finding, Recurrence)]
    plan = make_plan(scope, recurrences, reads, functools.partial(targets.veto, target, scope.opset))
    result.blocks += plan.blocks
    result.kept += [*(finding for finding in findings if isinstance(finding, Kept)), *plan.kept]
    if not plan.blocks and not changed:
        return None

    builder = Builder(scope.opset, names)
    produced: dict[Tensor, str] = {}
    for block in plan.blocks:
        produced |= lower(builder, block, target)
    for node in plan.measured:
        sizes = node.outputs[0].elements
        produced[node.outputs[0]] = builder.name(builder.sizes(*(() if sizes is None else sizes.tolist())))
    return _splice(scope, plan, changed, *adopt(builder, {tensor.name: name for tensor, name in produced.items()}))


def adopt(builder: Builder, produced: dict[str, str]) -> tuple[list[NodeProto], list[onnx.TensorProto]]:
    """What was built, with the results under the names of the tensors that they replace."""
    nodes, initializers = builder.needed_for(produced.values())
    made = {name for node in nodes for name in node.output}
    renamed: dict[str, str] = {}
    for name, new in produced.items():
        if new in made and new not in renamed:
            renamed[new] = name
        else:
            nodes.append(helper.make_node("Identity", [new], [name]))
    pending = list(nodes)
    while pending:
        node = pending.pop()
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        pending += [inner for graph in subgraphs(node) for inner in graph.node]
    return nodes, initializers


def _splice(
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
    _forget_unproved_sizes(graph, {tensor.name: tensor for block in plan.blocks for tensor in block.inputs})
    return graph


def _forget_unproved_sizes(graph: GraphProto, measured: dict[str, Tensor]) -> None:
    """ONNX Runtime folds a Shape node to the declared sizes, so stale ones would misdirect the new index arithmetic."""
    for value in graph.value_info:
        if tensor := measured.get(value.name):
            for declared, size in zip(value.type.tensor_type.shape.dim, tensor.shape or (), strict=False):
                if not isinstance(size, int):
                    declared.ClearField("dim_value")


def _list_initializers_as_inputs(graph: GraphProto, source: GraphProto) -> None:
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
