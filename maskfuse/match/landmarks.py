"""Sorts the tensors of a graph with unrolled steps, so that a step can tell a state from other earlier tensors.

A step meets several tensors that do not depend on its input: its states, its step of the mask, and the products that
it has begun on a state.
"""

from __future__ import annotations

from onnx import TensorProto

from maskfuse.graph import layout
from maskfuse.graph.native import Native, is_native_step
from maskfuse.graph.operators import (
    AFFINE_IN_ONE_OPERAND,
    BASIC_ARITHMETIC,
    PLAIN_PRODUCTS,
    SIGMOIDS,
    STEP_FLAG_CARRIERS,
)
from maskfuse.graph.view import Node, Scope, Tensor


class Landmarks:
    """The tensors of one graph that are masks, products of a state, or constant initial states."""

    def __init__(self, scope: Scope) -> None:
        # Booleans, and what is computed from booleans and constants alone.
        self.flags: set[Tensor] = set()
        # `h @ R` and affine functions of it, each with its h.
        self.projections: dict[Tensor, Tensor] = {}
        # Initial states that are constants, and what the first step makes of them. They must not be folded away.
        self.starts = _constant_states(scope)
        for node in scope.nodes:
            self._follow(node)

    def _follow(self, node: Node) -> None:
        """Sorts a node's outputs by what its operands are."""
        if node.op != "Shape" and any(tensor.origin in self.starts for tensor in node.reads):
            self.starts.update(filter(_is_constant, node.outputs))
        data = self._data_operands(node)
        self.flags.update(tensor for tensor in data if tensor.dtype == TensorProto.BOOL)
        carries_flags = node.op in STEP_FLAG_CARRIERS and bool(data) and self.flags.issuperset(data)
        state = self._projected_state(node, data)
        for output in node.outputs:
            if carries_flags or output.dtype == TensorProto.BOOL:
                self.flags.add(output)
            elif state:
                self.projections[output] = state

    def _data_operands(self, node: Node) -> list[Tensor]:
        """A node's operands, without its weights and without the indices and sizes that only steer it."""
        has_one_data_input = node.op in STEP_FLAG_CARRIERS and node.op not in BASIC_ARITHMETIC
        operands = node.reads[:1] if has_one_data_input else node.reads
        return [tensor.origin for tensor in operands if not tensor.is_constant or tensor.origin in self.starts]

    def _projected_state(self, node: Node, data: list[Tensor]) -> Tensor | None:
        """The h for which a node with these data operands gives `h @ R`, or an affine function of that."""
        if len(data) != 1:
            return None
        if node.op in PLAIN_PRODUCTS:
            return data[0]
        if node.op in AFFINE_IN_ONE_OPERAND:
            return self.projections.get(data[0])
        return None


def _constant_states(scope: Scope) -> set[Tensor]:
    """The constant matrices, other than zeros, that stand in a first step where the later steps have a state."""
    weights = {node.input(1).origin for node in scope.nodes if node.op in PLAIN_PRODUCTS and node.input(0).varies}
    states = set()
    for node in scope.nodes:
        for tensor in _in_place_of_states(node, weights):
            if _is_constant(tensor) and tensor.rank == 2 and tensor.uniform != 0:
                states.add(tensor.origin)
    return states


def _in_place_of_states(node: Node, weights: set[Tensor]) -> list[Tensor]:
    """What a node reads where a cell has a state: before the weights, in `f * c + i * g`, or in a native step."""
    if node.op in PLAIN_PRODUCTS and node.input(1).origin in weights:
        return layout.joined_parts(node.input(0).origin)
    if node.op == "Add" and all(_is_gated(term) for term in node.reads):
        factors = [factor for term in node.reads for factor in _factors(term)]
        return [factor for factor in factors if factor.size != 1]
    if is_native_step(node):
        matrices = [layout.matrix_behind(state, 0) for state in Native(node).initial if state]
        return [matrix for matrix in matrices if matrix]
    return []


def _is_constant(tensor: Tensor) -> bool:
    """Whether a tensor is a constant, or is filled with one number, in which case its batch may be dynamic."""
    return tensor.is_constant or isinstance(tensor.fill, (int, float))


def _factors(tensor: Tensor) -> list[Tensor]:
    """The operands of the Mul that makes a tensor. Empty if no Mul does."""
    return tensor.node.reads if tensor.node and tensor.op == "Mul" else []


def _is_gated(tensor: Tensor) -> bool:
    """Whether a tensor is something times a sigmoid."""
    return any(factor.op in SIGMOIDS for factor in _factors(tensor))
