"""Finds the tensors of a model that are computed with fewer digits than float32 has."""

from __future__ import annotations

from onnx import GraphProto, TensorProto

from maskfuse.graph.model import Model
from maskfuse.graph.operators import COPIES, MOVES, SHAPE_READERS, Trait, has_trait
from maskfuse.graph.protos import FLOATS, all_graphs
from maskfuse.graph.view import Node, Tensor
from maskfuse.parity.nesting import with_inner_nodes


def squashed_tensors(model: Model) -> frozenset[str]:
    """The names of the results of operators such as Sigmoid, and of the tensors that those are copied into."""
    names: set[str] = set()
    for node in model.graph.node:
        copies_values = node.op_type in COPIES
        copies_squashed_values = copies_values and not names.isdisjoint(node.input)
        if has_trait(node.op_type, Trait.SQUASHES) or copies_squashed_values:
            names.update(node.output)
    return frozenset(names)


def float16_tensors(model: Model) -> set[str]:
    """The names of the tensors that depend on a result rounded to float16.

    Inputs, weights and masks of that type are exact, and do not count.
    """
    if not any(TensorProto.FLOAT16 in _types_named_in(graph) for graph in all_graphs(model.graph)):
        return set()
    rounded: set[Tensor] = set()
    for node in model.scope.nodes:
        reads_rounded_values = node.op not in SHAPE_READERS and not rounded.isdisjoint(node.reads)
        if reads_rounded_values or any(_rounds_to_float16(each) for each in with_inner_nodes(node)):
            rounded.update(node.outputs)
    return {tensor.name for tensor in rounded}


def _rounds_to_float16(node: Node) -> bool:
    """Whether the node computes a float16 result at run time, and may lose digits in doing so."""
    if not any(tensor.dtype == TensorProto.FLOAT16 and tensor.varies for tensor in node.outputs):
        return False
    if node.op == "Cast":
        source_type = node.input(0).dtype
        return source_type in FLOATS or source_type == TensorProto.UNDEFINED
    return node.op not in MOVES


def _types_named_in(graph: GraphProto) -> set[int]:
    """The element types of a graph's inputs, outputs and weights, and those that its Casts give."""
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types.update(tensor.data_type for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Cast":
            types.update(attribute.i for attribute in node.attribute if attribute.name == "to")
    return types
