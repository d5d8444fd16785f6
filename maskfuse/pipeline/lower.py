"""The pass that has the target write each planned block into a copy of the model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx import GraphProto

from maskfuse.graph.declarations import correct_ranks, forget_unproved_sizes
from maskfuse.graph.model import Model
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import MARK, Node, Scope
from maskfuse.ir.block import Block
from maskfuse.ir.refusal import Refusal, internal_fault
from maskfuse.lower.dense import multiply_by_gemm, multiply_without_reshapes
from maskfuse.lower.ids import choose_ids_by_where
from maskfuse.prepare.find import find_layers
from maskfuse.prepare.findings import Findings
from maskfuse.targets.base import Target


@dataclass(frozen=True)
class Rewrite:
    """A rewritten model, and the findings that it was written from. `model` is the source if nothing was changed."""

    findings: Findings
    model: Model
    # Some passes multiply an output by a 1 that is computed from the model's inputs. This is the model before that.
    untied: Model | None = None

    @property
    def with_plain_outputs(self) -> Model:
        """The model in which a block's outputs depend on the block's inputs alone."""
        return self.untied or self.model


@dataclass(frozen=True)
class _FailedBlock:
    block: Block
    refusal: Refusal


def lowered(findings: Findings) -> Rewrite:
    """Lowers every block. After a fault in one, its layers are kept, and the others are planned again without them."""
    faults: dict[Node, Refusal] = {}
    while True:
        result = _lower_all(findings)
        if isinstance(result, Model):
            return Rewrite(findings, result)
        for layer in result.block.recurrences:
            faults[layer.node] = result.refusal
        replanned = find_layers(findings.model, findings.target, findings.traced_on, faults)
        findings = replace(findings, plans=replanned.plans, kept=replanned.kept)


def _lower_all(findings: Findings) -> Model | _FailedBlock:
    """The model with every block lowered, or else the first block whose lowering raised an exception."""
    root = Patch(findings.model.scope)
    for scope, plan in findings.plans.items():
        patch = root.inside(scope)
        for block in plan.blocks:
            try:
                _lower_block(patch, block, findings.target)
            except Exception as error:
                return _FailedBlock(block, internal_fault(error))
        for block in plan.blocks:
            patch.names.layer = block.recurrences[0].name
            for tensor in block.outputs:
                multiply_without_reshapes(patch, tensor)
                if findings.target.writes_gemms:
                    multiply_by_gemm(patch, tensor)
        choose_ids_by_where(patch, plan.blocks)
        # These nodes measure a tensor that the rewrite removes, so their sizes are written from what is left.
        for node in plan.measured:
            sizes = node.outputs[0]
            patch.define(sizes, patch.builder.sizes(*(sizes.listed or ())))
    if root.is_empty:
        return findings.model
    graph = root.graph()
    _correct_declarations(graph, root.scope, findings)
    return findings.model.with_graph(graph)


def _lower_block(patch: Patch, block: Block, target: Target) -> None:
    """Writes one block, and marks the new nodes that a later conversion would otherwise rewrite again."""
    builder = patch.builder
    first_new_node = len(builder.nodes)
    patch.names.layer = block.recurrences[0].name
    for tensor, value in target.lower(builder, block).items():
        patch.define(tensor, value)
    for node in builder.nodes[first_new_node:]:
        is_control_flow = node.op_type == "If" or node.op_type == "Loop"
        is_masked_native_op = node.op_type in NATIVE_OPS and block.mask is not None
        if is_control_flow or is_masked_native_op:
            node.doc_string = MARK


def _correct_declarations(graph: GraphProto, scope: Scope, findings: Findings) -> None:
    """Corrects the declared ranks, and removes the unproved sizes, in the rewritten graph and its changed subgraphs."""
    measured = [tensor for block in findings.plans[scope].blocks for tensor in block.inputs]
    control_flow = {tuple(node.proto.output): node for node in scope.live_nodes() if node.bodies}
    for rewritten in graph.node:
        original = control_flow.get(tuple(rewritten.output))
        if original is None or rewritten == original.proto:
            continue
        for attribute in rewritten.attribute:
            body = original.bodies.get(attribute.name)
            if body and body in findings.plans:
                _correct_declarations(attribute.g, body, findings)
                measured += original.reads
    correct_ranks(graph, scope)
    forget_unproved_sizes(graph, scope, measured)
