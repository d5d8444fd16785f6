"""Which weight matrices each tensor comes from. A set of matrices is an int with one bit for each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from maskfuse.graph.layout import joined_parts
from maskfuse.graph.operators import MOVES
from maskfuse.graph.products import data_operand, is_product, weights_operand
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Scope, Tensor

AFFINE = MOVES | {"Add", "Sum", "Sub", "Gemm"}

Weights = int


class Multiplied(NamedTuple):
    """What a product multiplies, or one of the tensors that lie side by side in that."""

    tensor: Tensor
    product: Node
    # The same for the same operand of every step.
    place: tuple[Weights, int]


class Lineage:
    def __init__(self, scope: Scope, products: list[Node]) -> None:
        bits: dict[Tensor, Weights] = {}
        self.products = {node: bits.setdefault(_matrix_of(node), 1 << len(bits)) for node in products}
        self._upstream: dict[Tensor, Weights] = {}
        self._nearest: dict[Tensor, Weights] = {}
        # For each matrix, those that come before any of its products.
        self._before = dict.fromkeys(bits.values(), 0)
        self._follow(scope)

    def _follow(self, scope: Scope) -> None:
        for node in scope.nodes:
            reads = list(node.reads)
            if node.op == "If":
                for branch in node.bodies.values():
                    self._follow(branch)
                    reads += branch.outputs
            own = self.products.get(node, 0)
            if own:
                self._before[own] |= self.upstream(data_operand(node))
            unmultiplied = reads[2:] if is_product(node) else reads
            upstream = self.upstream(*reads)
            nearest = self.nearest(*unmultiplied)
            for output in node.outputs:
                if output.alias and not node.bodies:  # a part that is cut out of a Concat owes nothing to the others
                    upstream = self.upstream(output.alias)
                    nearest = self.nearest(output.alias)
                self._upstream[output] = upstream | own
                self._nearest[output] = nearest | own if output.dtype in FLOATS and not node.loop else 0

    def upstream(self, *tensors: Tensor) -> Weights:
        return union(self._upstream.get(tensor, 0) for tensor in tensors)

    def nearest(self, *tensors: Tensor) -> Weights:
        """Those with no other product in between."""
        return union(self._nearest.get(tensor, 0) for tensor in tensors)

    def feeds(self, earlier: Weights, later: Weights) -> bool:
        return any(bit & later and before & earlier for bit, before in self._before.items())

    def fed_back(self) -> list[Weights]:
        """Each matrix that multiplies something that it has itself produced."""
        return [bit for bit, before in self._before.items() if bit & before]

    def products_of(self, weights: Weights) -> list[Node]:
        return [product for product, own in self.products.items() if own & weights]

    def operands(self, weights: Weights) -> Iterator[Multiplied]:
        for product in self.products_of(weights):
            for index, part in enumerate(joined_parts(data_operand(product).origin)):
                yield Multiplied(part.origin, product, (self.products[product], index))


def union(sets: Iterable[Weights]) -> Weights:
    return functools.reduce(operator.or_, sets, 0)


def _matrix_of(product: Node) -> Tensor:
    matrix = weights_operand(product).origin
    return matrix.node.input(0).origin if matrix.node and matrix.op == "Transpose" else matrix


def reader_of(product: Node) -> Node:
    """The node that reads a product's operands: the Concat that joins them, or else the product."""
    operand = data_operand(product).origin
    return operand.node if operand.node and joined_parts(operand) != [operand] else product


def multiplies(node: Node, tensors: Collection[Tensor]) -> bool:
    """Whether the node is a product whose data is one of the tensors."""
    return is_product(node) and data_operand(node) in tensors


def affine_nodes(product: Node) -> list[Node]:
    """A product, and the nodes between it and the activations."""
    found = [product]
    seen = {product}
    for node in found:
        for user in users_of(node):
            if user.op in AFFINE and not multiplies(user, node.outputs) and user not in seen:
                found.append(user)
                seen.add(user)
    return found


def users_of(node: Node) -> list[Node]:
    return [user for output in node.outputs for user in output.users]
