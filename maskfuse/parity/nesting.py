"""Looks into the subgraphs of a node."""

from __future__ import annotations

from maskfuse.graph.view import Node


def with_inner_nodes(node: Node) -> list[Node]:
    """The node, and then every node in its subgraphs, at any depth."""
    nodes = [node]
    for body in node.bodies.values():
        nodes += body.all_nodes()
    return nodes
