"""Copies nodes out of a subgraph, together with the subgraphs that those nodes have themselves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import all_graphs, given_names, rename, subgraphs
from maskfuse.graph.view import Node, Tensor


def defined_names(graph: GraphProto) -> Iterator[str]:
    """The name of each tensor that the graph or one of its subgraphs defines, as often as it is defined."""
    for inner in all_graphs(graph):
        yield from given_names(inner)
        for node in inner.node:
            yield from filter(None, node.output)


def rename_throughout(graph: GraphProto, new_names: Mapping[str, str]) -> None:
    """Renames tensors in place, wherever the graph or one of its subgraphs defines, declares or reads them."""
    rename(graph.node, new_names)
    for inner in all_graphs(graph):
        named: list[ValueInfoProto | TensorProto] = [*inner.input, *inner.output, *inner.value_info]
        named += inner.initializer
        named += [sparse.values for sparse in inner.sparse_initializer]
        for entry in named:
            entry.name = new_names.get(entry.name, entry.name)


def copy_node(builder: Builder, node: Node, reads: Mapping[Tensor, str]) -> NodeProto:
    """Writes a copy of a node that reads other tensors. `reads` has a name for its inputs, and for all it captures.

    Every tensor that the copy or its subgraphs define gets a new name.
    """
    builder.copy(node, [reads[tensor] if tensor else None for tensor in node.inputs])
    copy = builder.nodes[-1]
    captured = {tensor.name: name for tensor, name in reads.items()}
    for graph in subgraphs(copy):
        fresh_names = {name: builder.names.tensor() for name in defined_names(graph)}
        rename_throughout(graph, captured | fresh_names)
    return copy
