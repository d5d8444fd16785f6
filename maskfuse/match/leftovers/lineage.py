"""Which weight matrices each tensor comes from. A set of matrices is an int with one bit for each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from maskfuse.graph.layout import joined_parts
from maskfuse.graph.operators import BEFORE_ACTIVATIONS
from maskfuse.graph.products import data_operand, is_product, weights_operand
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Scope, Tensor

# A set of weight matrices. `a & b` are those in both, `a | b` those in either, and 0 is the empty set.
Weights = int


class Multiplied(NamedTuple):
    """What a product multiplies, or one of the tensors that lie side by side in that."""

    tensor: Tensor
    product: Node
    # The product's matrix, and the tensor's place among those side by side. It is the same in every step.
    role: tuple[Weights, int]


class Lineage:
    """For one graph and the branches of its Ifs: which weight matrices have gone into each tensor."""

    def __init__(self, scope: Scope, products: list[Node]) -> None:
        bits: dict[Tensor, Weights] = {}
        # Each product with its matrix.
        self.products: dict[Node, Weights] = {}
        for product in products:
            self.products[product] = bits.setdefault(_matrix_of(product), 1 << len(bits))
        self._upstream: dict[Tensor, Weights] = {}
        self._nearest: dict[Tensor, Weights] = {}
        # For each matrix, the matrices that have gone into anything that it multiplies.
        self._before = dict.fromkeys(bits.values(), 0)
        self._follow_graph(scope)

    def _follow_graph(self, scope: Scope) -> None:
        """Follows every node of a graph in order. The results of an If also come from the outputs of its branches."""
        for node in scope.nodes:
            sources = list(node.reads)
            if node.op == "If":
                for branch in node.bodies.values():
                    self._follow_graph(branch)
                    sources += branch.outputs
            self._follow_node(node, sources)

    def _follow_node(self, node: Node, sources: list[Tensor]) -> None:
        """Records the matrices in a node's outputs, which are those in its `sources` and the node's own."""
        matrix = self.products.get(node, 0)
        if matrix:
            self._before[matrix] |= self.upstream(data_operand(node))
        # A product multiplies its first two operands, and adds any other.
        unmultiplied = sources[2:] if is_product(node) else sources
        upstream = self.upstream(*sources)
        nearest = self.nearest(*unmultiplied)
        for output in node.outputs:
            if output.alias and not node.bodies:  # a part that is cut out of a Concat owes nothing to the others
                upstream = self.upstream(output.alias)
                nearest = self.nearest(output.alias)
            self._upstream[output] = upstream | matrix
            if output.dtype in FLOATS and not node.loop:
                self._nearest[output] = nearest | matrix

    def upstream(self, *tensors: Tensor) -> Weights:
        """Every matrix that has gone into any of the tensors."""
        return union(self._upstream.get(tensor, 0) for tensor in tensors)

    def nearest(self, *tensors: Tensor) -> Weights:
        """The matrices whose products reach any of the tensors with no other product in between."""
        return union(self._nearest.get(tensor, 0) for tensor in tensors)

    def feeds(self, earlier: Weights, later: Weights) -> bool:
        """Whether one of the `later` matrices multiplies something that one of the `earlier` ones has gone into."""
        return any(matrix & later and before & earlier for matrix, before in self._before.items())

    def fed_back(self) -> list[Weights]:
        """Each matrix that multiplies something that it has itself produced."""
        return [matrix for matrix, before in self._before.items() if matrix & before]

    def products_of(self, weights: Weights) -> list[Node]:
        """The products by any of these matrices, in the order of the graph."""
        return [product for product, matrix in self.products.items() if matrix & weights]

    def operands(self, weights: Weights) -> Iterator[Multiplied]:
        """Every tensor that is multiplied by any of these matrices."""
        for product in self.products_of(weights):
            for index, part in enumerate(joined_parts(data_operand(product).origin)):
                yield Multiplied(part.origin, product, role=(self.products[product], index))


def union(sets: Iterable[Weights]) -> Weights:
    return functools.reduce(operator.or_, sets, 0)


def _matrix_of(product: Node) -> Tensor:
    """A product's weights, before a Transpose that each step may apply anew."""
    matrix = weights_operand(product).origin
    if matrix.node and matrix.op == "Transpose":
        return matrix.node.input(0).origin
    return matrix


def reader_of(product: Node) -> Node:
    """The node that reads a product's operands: the Concat that joins them, or else the product."""
    operand = data_operand(product).origin
    if operand.node and joined_parts(operand) != [operand]:
        return operand.node
    return product


def multiplies(node: Node, tensors: Collection[Tensor]) -> bool:
    """Whether the node is a product whose data is one of the tensors."""
    return is_product(node) and data_operand(node) in tensors


def affine_nodes(product: Node) -> list[Node]:
    """A product, and the nodes between it and the activations."""
    found = [product]
    seen = {product}
    # The list grows while it is walked.
    for node in found:
        for user in users_of(node):
            if user.op in BEFORE_ACTIVATIONS and not multiplies(user, node.outputs) and user not in seen:
                found.append(user)
                seen.add(user)
    return found


def users_of(node: Node) -> list[Node]:
    """The nodes that read any output of a node."""
    return [user for output in node.outputs for user in output.users]
