"""Spots the unrolled steps of a decoder, whose inputs come from the steps before and not from a sequence.

Layers that share their weights feed themselves too. What they lack is a cell's gate: an activation of two operands that
are each multiplied by weights, `sigmoid(x W + h R)` or `sigmoid([x, h] W)`, with a new x and a new h at every step.
"""

from __future__ import annotations

from maskfuse.graph.layout import joined_parts
from maskfuse.graph.operators import GATE_ACTIVATIONS, MOVES, PLAIN_SUMS
from maskfuse.graph.products import data_operand
from maskfuse.graph.view import Node, Tensor
from maskfuse.match.leftovers.lineage import Lineage, Weights, affine_nodes, union, users_of


def decoder_weights(lineage: Lineage, matrix: Weights) -> Weights:
    """The matrices of the cell that a fed-back matrix belongs to. There are none if it belongs to no cell."""
    steps = [_gate_products(lineage, product) for product in lineage.products_of(matrix)]
    steps = [products for products in steps if len(_operands(products)) > 1]
    if len(steps) < 2:
        return 0
    # A cell gets a new input and a new state at every step.
    new_operands = _operands(steps[-1]) - _operands(steps[-2])
    if len(new_operands) < 2:
        return 0
    return union(lineage.products[product] for product in steps[-1])


def _gate_products(lineage: Lineage, product: Node) -> set[Node]:
    """A product and the others that are summed with it into a gate. Empty if the product feeds no gate."""
    if data_operand(product).rank != 2:
        return set()
    affine = affine_nodes(product)
    if not any(user.op in GATE_ACTIVATIONS for node in affine for user in users_of(node)):
        return set()
    makers = [_maker_of(term) for node in affine for term in _terms(node)]
    return {product, *(maker for maker in makers if maker and maker in lineage.products)}


def _terms(node: Node) -> list[Tensor]:
    """What a node adds up."""
    if node.op == "Gemm":
        return node.reads[2:]
    return node.reads if node.op in PLAIN_SUMS else []


def _maker_of(term: Tensor) -> Node | None:
    """The node that computes a term, before it was reshaped or cut, and before a bias was added."""
    node = term.origin.node
    while node and (node.op in MOVES or node.op == "Add"):
        sources = [tensor for tensor in node.reads if tensor.varies]
        if len(sources) != 1:
            break
        node = sources[0].origin.node
    return node


def _operands(products: set[Node]) -> set[Tensor]:
    """The varying tensors that the products multiply, with concatenated ones taken apart."""
    operands: set[Tensor] = set()
    for product in products:
        parts = joined_parts(data_operand(product).origin)
        operands.update(part.origin for part in parts if part.varies)
    return operands
