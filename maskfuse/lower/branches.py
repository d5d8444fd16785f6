"""Writes a whole block twice, in the branches of an If."""

from __future__ import annotations

from collections.abc import Callable

from onnx import GraphProto, ValueInfoProto, helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import MARK, Tensor
from maskfuse.ir.block import Block

# Writes a block with the given builder, and names the new tensor for each of the block's outputs.
Lowering = Callable[[Builder], dict[Tensor, str]]


def branch_of(builder: Builder, block: Block, lowering: Lowering) -> GraphProto:
    """A subgraph that gives the block's outputs, in their order."""
    inner = builder.nested()
    values = lowering(inner)
    for node in inner.nodes:
        if node.op_type == "If" or node.op_type == "Loop":
            node.doc_string = MARK  # the workarounds look for it
    outputs = []
    for tensor, output in block.outputs.items():
        # Per-step layers may end in another type, as an ArgMax does.
        dtype = tensor.dtype if output.per_step else block.dtype
        name = values[tensor]
        outputs.append(helper.make_tensor_value_info(name, dtype, None) if dtype else ValueInfoProto(name=name))
    return inner.graph([], outputs)


def either(
    builder: Builder, block: Block, condition: str, then: GraphProto, otherwise: GraphProto
) -> dict[Tensor, str]:
    """Writes the If for two branches from `branch_of`, and names the new tensor for each of the block's outputs."""
    values = builder.node("If", [condition], len(block.outputs), then_branch=then, else_branch=otherwise)
    return dict(zip(block.outputs, values, strict=True))
