"""Lowers the blocks that were found into a copy of the model, and finishes that for the runtimes it is for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx import GraphProto

from maskfuse.graph.declarations import correct_ranks, correct_sizes, forget_unproved_sizes
from maskfuse.graph.model import Model
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import MARK, Node, Scope
from maskfuse.int8.storage import stored_as_in_source
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import Kept
from maskfuse.ir.refusal import Refusal, internal_fault
from maskfuse.lower.plain_steps import MAX_STEPS
from maskfuse.lower.unrolling import can_unroll, steps_written, unroll
from maskfuse.options import Options
from maskfuse.prepare.findings import Findings, Replaced, find
from maskfuse.prepare.fixed_sizes import fold_shapes
from maskfuse.prepare.loops import origin_of
from maskfuse.targets.base import PLAIN_STEPS
from maskfuse.workarounds.misread_ops import guard_misread_nodes
from maskfuse.workarounds.mnn_negative_zero import take_negative_zero_for_zero
from maskfuse.workarounds.openvino_bfloat16 import with_exact_ids
from maskfuse.workarounds.openvino_shared_input import give_inputs_of_their_own
from maskfuse.workarounds.ort_captured_no_ops import keep_captures_apart
from maskfuse.workarounds.ort_norm_without_bias import give_norms_a_bias
from maskfuse.workarounds.ort_transposed_factors import keep_transposes_from_products
from maskfuse.workarounds.ort_unread_outputs import settle_unread_outputs, slice_what_is_read
from maskfuse.workarounds.softplus_overflow import keep_softplus_finite

_TOO_MANY_STEPS = Refusal("limit", f"with the steps inside it, the loop would be more than {MAX_STEPS} plain steps")


@dataclass(frozen=True)
class Rewrite:
    """`model` is the source itself if nothing was changed."""

    findings: Findings
    model: Model
    # The model before an output was multiplied by a 1 that comes of its inputs, if one was.
    untied: Model | None = None

    @property
    def with_plain_outputs(self) -> Model:
        """The model in which a block's outputs depend on the block's inputs alone."""
        return self.untied or self.model


def rewrite(findings: Findings, options: Options) -> Rewrite:
    findings, model = _lowered(findings, {})
    if not findings.target.has_recurrent_ops:
        findings, model = _without_loops(findings, model)
    if model is findings.model and not findings.replaced:
        return _unchanged(findings)
    model = stored_as_in_source(model, findings.model)
    model = _finished(findings, model, options)
    if findings.target.runs_elsewhere:
        return Rewrite(findings, with_exact_ids(model), untied=model)
    return Rewrite(findings, model)


def _unchanged(findings: Findings) -> Rewrite:
    """Local functions that were inlined only to be looked into stay functions."""
    if findings.before_inlining:
        return Rewrite(replace(findings, notes=()), findings.before_inlining)
    return Rewrite(findings, findings.model)


def _lowered(findings: Findings, faults: dict[Node, Refusal]) -> tuple[Findings, Model]:
    """A fault in lowering one block keeps its layers, and the others are planned again without them."""
    root = Patch(findings.model.scope)
    for scope, plan in findings.plans.items():
        patch = root.inside(scope)
        for block in plan.blocks:
            try:
                _lower(patch, block, findings)
            except Exception as error:
                faults = faults | dict.fromkeys((layer.node for layer in block.recurrences), internal_fault(error))
                again = find(findings.model, findings.target, findings.traced_on, faults)
                return _lowered(replace(findings, plans=again.plans, kept=again.kept), faults)
        for tensor in (node.outputs[0] for node in plan.measured):
            patch.define(tensor, patch.builder.sizes(*tensor.listed or ()))
    if root.is_empty:
        return findings, findings.model
    graph = root.graph()
    _correct_declarations(graph, root.scope, findings)
    return findings, findings.model.with_graph(graph)


def _lower(patch: Patch, block: Block, findings: Findings) -> None:
    builder = patch.builder
    written = len(builder.nodes)
    patch.names.layer = block.recurrences[0].name
    for tensor, value in findings.target.lower(builder, block).items():
        patch.define(tensor, value)
    for node in builder.nodes[written:]:
        if node.op_type in ("If", "Loop") or (node.op_type in NATIVE_OPS and block.mask):
            node.doc_string = MARK


def _correct_declarations(graph: GraphProto, scope: Scope, findings: Findings) -> None:
    """For the rewritten graph of a scope, and for those of its subgraphs."""
    measured = [tensor for block in findings.plans[scope].blocks for tensor in block.inputs]
    owners = {tuple(node.proto.output): node for node in scope.live_nodes() if node.bodies}
    for proto in graph.node:
        node = owners.get(tuple(proto.output))
        if node is None or proto == node.proto:
            continue
        for attribute in proto.attribute:
            body = node.bodies.get(attribute.name)
            if body and body in findings.plans:
                _correct_declarations(attribute.g, body, findings)
                measured += node.reads
    correct_ranks(graph, scope)
    forget_unproved_sizes(graph, scope, measured)


def _without_loops(findings: Findings, model: Model) -> tuple[Findings, Model]:
    """Whatever loop of a fixed count is left is written out, the innermost first."""
    gone: dict[str, Node] = {}
    # Counted before any is written out, since the steps of an inner loop cannot be told apart afterwards.
    too_long = {origin_of(node) for node in findings.model.scope.all_nodes() if steps_written(node) > MAX_STEPS}
    refused: set[str] = set()
    while True:
        root = Patch(model.scope)
        loops = (node for scope in model.scope.all_scopes() for node in scope.live_nodes() if can_unroll(node))
        for node in loops:
            if origin_of(node) in too_long:
                refused.add(origin_of(node))
            elif node.loop and not any(inner.bodies for inner in node.loop.body.nodes):
                unroll(root.inside(node.scope), node.loop)
                gone[origin_of(node)] = node
        if root.is_empty:
            break
        model = root.applied_to(model)
    kept = [_with_limit(entry, refused) for entry in findings.kept if origin_of(entry.node) not in gone]
    replaced = (*findings.replaced, *(Replaced(node, PLAIN_STEPS) for node in gone.values()))
    return replace(findings, kept=kept, replaced=replaced), model


def _with_limit(kept: Kept, too_long: set[str]) -> Kept:
    return replace(kept, refusal=_TOO_MANY_STEPS) if origin_of(kept.node) in too_long else kept


def _finished(findings: Findings, model: Model, options: Options) -> Model:
    """The model with the workarounds for its target's runtimes, and with fixed sizes folded."""
    target = findings.target
    names_all_outputs = options.names_all_outputs or target.names_all_outputs(model)
    masks = _masks(findings, model)
    is_written = _test_for_written_nodes(findings)
    root = Patch(model.scope)
    for scope in model.scope.all_scopes():
        patch = root.inside(scope)
        if target.runs_elsewhere:
            give_inputs_of_their_own(patch)
            guard_misread_nodes(patch, is_written)
            take_negative_zero_for_zero(patch, masks)
            keep_softplus_finite(patch)
        keep_transposes_from_products(patch, is_written)
        keep_captures_apart(patch)
        give_norms_a_bias(patch)
        slice_what_is_read(patch)
        settle_unread_outputs(patch, names_all_outputs)
    if not options.fix and not model.has_fixed_sizes:
        return root.applied_to(model)
    fold_shapes(root)
    graph = root.graph()
    correct_sizes(model.scope, graph.value_info)
    return model.with_graph(graph)


def _masks(findings: Findings, model: Model) -> list[str]:
    """The tensors that are masks, or may be computed from one."""
    masks = [block.mask.tensor.name for block in findings.blocks if block.mask]
    # The mask of a loop that was only copied out is not known, so any comparison may be it.
    if any(each.lowering == PLAIN_STEPS for each in findings.replaced):
        masks += model.outputs
    return masks


def _test_for_written_nodes(findings: Findings) -> Callable[[Node], bool]:
    """Tells the native ops that this conversion has written from those that the source had.

    A new node gets a name that the model does not have yet, whatever the source's names are.
    """
    old_names = {node.proto.name for node in findings.model.scope.all_nodes()}
    replaced = {origin_of(each.node) for each in findings.replaced}

    def is_written(node: Node) -> bool:
        return node.proto.name not in old_names or origin_of(node) in replaced

    return is_written
