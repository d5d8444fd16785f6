"""Says which operand of a product is the data and which the weights, however the product is spelled.

MatMul(x, W)        MatMul(W, x)        Gemm(x, W, b)        Einsum("ab,bc->ac", x, W)        Conv(x, W, b)
"""

from __future__ import annotations

from maskfuse.graph.operators import CONVOLUTIONS, PRODUCTS
from maskfuse.graph.view import Node, Tensor


def is_product(node: Node) -> bool:
    """Whether the node multiplies two tensors as matrices, or convolves one with the other."""
    if node.op == "Einsum":
        return len(node.reads) == 2
    return node.op in PRODUCTS | CONVOLUTIONS and len(node.reads) >= 2


def has_weights(node: Node) -> bool:
    """Whether the node is a product with an operand that no input of the model reaches."""
    return is_product(node) and not weights_operand(node).varies


def data_operand(product: Node) -> Tensor:
    """The operand of a product that is not its weights."""
    return product.reads[1] if _has_weights_first(product) else product.reads[0]


def weights_operand(product: Node) -> Tensor:
    """The weights of a product: its second operand, unless only the first is free of the model's inputs."""
    return product.reads[0] if _has_weights_first(product) else product.reads[1]


def _has_weights_first(product: Node) -> bool:
    first, second = product.reads[:2]
    return product.op in PRODUCTS and second.varies and not first.varies
