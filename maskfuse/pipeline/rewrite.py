"""Matches, plans and lowers every graph of a model, and splices the results into a copy of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from onnx import GraphProto, ModelProto, NodeProto

from maskfuse.graph.analyse import analyse
from maskfuse.graph.builder import Builder
from maskfuse.graph.names import Names
from maskfuse.graph.protos import all_names, copy_without, names_read
from maskfuse.graph.skeleton import LargeWeights
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import NATIVE_FORM, Recurrence
from maskfuse.ir.refusal import Kept, internal_fault
from maskfuse.match import match
from maskfuse.match.forms.cudnn import as_traced_on
from maskfuse.pipeline.selection import is_choice_by_batch, is_compacted, without_parts_of_others
from maskfuse.pipeline.splice import add_nodes, list_initializers_as_inputs, splice
from maskfuse.plan import Plan, make_plan
from maskfuse.targets.base import Target


@dataclass
class Rewrite:
    """`source` and `model` are skeletons, and are the same object if nothing was fused."""

    source: ModelProto
    model: ModelProto
    scope: Scope
    target: Target
    traced_on: str | None
    blocks: list[Block] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    # Native nodes that could not be rewritten.
    unchanged: list[Kept] = field(default_factory=list)
    # Understood, and already as the target wants them.
    left: list[Recurrence] = field(default_factory=list)


def rewrite(source: ModelProto, large_weights: LargeWeights, target: Target, traced_on: str | None) -> Rewrite:
    result = Rewrite(source, source, analyse(source, large_weights), target, traced_on)
    graph = _rewrite_graph(result.scope, result, target, Names(all_names(source.graph)))
    if graph is not None:
        result.model = copy_without(source, ["graph"])
        result.model.graph.CopyFrom(graph)
        if source.ir_version < 4:
            list_initializers_as_inputs(result.model.graph, source.graph)
    return result


def _rewrite_graph(scope: Scope, result: Rewrite, target: Target, names: Names) -> GraphProto | None:
    """Subgraphs go first, since what they capture afterwards decides what stays alive out here."""
    changed: dict[Node, NodeProto] = {}
    for node in scope.live_nodes():
        for attribute, body in () if is_choice_by_batch(node) else node.bodies.items():
            if (graph := _rewrite_graph(body, result, target, names)) is not None:
                proto = changed.setdefault(node, copy_without(node.proto))
                next(entry for entry in proto.attribute if entry.name == attribute).g.CopyFrom(graph)
    reads = {node: [t for name in names_read(proto) if (t := scope.find(name))] for node, proto in changed.items()}

    findings = without_parts_of_others(scope, [as_traced_on(finding, result.traced_on) for finding in match(scope)])
    understood = [finding for finding in findings if isinstance(finding, Recurrence)]
    natives = (each for each in understood if each.form == NATIVE_FORM)
    done = [each for each in natives if not target.rewrites_native_ops or is_compacted(each.node)]
    recurrences = [recurrence for recurrence in understood if recurrence not in done]
    plan, builder, produced = _plan_and_lower(scope, recurrences, reads, target, names)
    result.blocks += plan.blocks
    result.left += [*done, *plan.left]
    for kept in (*(finding for finding in findings if isinstance(finding, Kept)), *plan.kept):
        # A native node that stays is a recurrent op all the same, which only some targets cannot have.
        is_harmless = kept.form == NATIVE_FORM and kept.node.op in target.operators and kept.refusal.code != "opset"
        (result.unchanged if is_harmless else result.kept).append(kept)
    if not plan.blocks and not changed:
        return None
    for node in plan.measured:
        sizes = node.outputs[0].elements
        produced[node.outputs[0]] = builder.name(builder.sizes(*(() if sizes is None else sizes.tolist())))
    nodes, weights = builder.adopt({tensor.name: name for tensor, name in produced.items()})
    graph, amender = splice(scope, plan, changed, nodes, weights), Builder(scope.opset, names, target.operators)
    target.safeguard(amender, graph, plan.blocks, {node.name for node in nodes})
    add_nodes(graph, *amender.needed_for(name for node in graph.node for name in node.input))
    return graph


def _plan_and_lower(
    scope: Scope, recurrences: list[Recurrence], reads: dict[Node, list[Tensor]], target: Target, names: Names
) -> tuple[Plan, Builder, dict[Tensor, str]]:
    """A fault in lowering one block keeps its layers, and the others are planned again without them."""
    plan, builder = make_plan(scope, recurrences, reads, target), Builder(scope.opset, names, target.operators)
    produced: dict[Tensor, str] = {}
    for block in plan.blocks:
        names.layer = block.recurrences[0].name
        try:
            produced |= target.lower(builder, block)
        except Exception as error:
            kept = [Kept.despite(recurrence, internal_fault(error)) for recurrence in block.recurrences]
            nodes = {recurrence.node for recurrence in block.recurrences}
            others = [recurrence for recurrence in recurrences if recurrence.node not in nodes]
            plan, builder, produced = _plan_and_lower(scope, others, reads, target, names)
            return replace(plan, kept=[*kept, *plan.kept]), builder, produced
    return plan, builder, produced
