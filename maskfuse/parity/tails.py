"""Finds the values before an output that shows too little, such as a label or a saturated sigmoid."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maskfuse.graph.model import Model
from maskfuse.graph.operators import MOVES, NATIVE_OPS, SHAPE_READERS
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.view import Node, Tensor
from maskfuse.parity.runners import counterparts


class TensorPair(NamedTuple):
    """The names of two tensors that should hold the same values."""

    in_reference: str
    in_candidate: str


def values_before(reference: Model, candidate: Model, outputs: list[str]) -> dict[str, TensorPair]:
    """For each output that both models compute by the same last nodes: the tensors that go into those nodes."""
    candidate_name = dict(zip(reference.outputs, counterparts(reference.outputs, candidate.outputs), strict=True))
    pairs = {}
    for name in outputs:
        pair = _start_of_shared_tail(reference.scope.tensors[name], candidate.scope.tensors[candidate_name[name]])
        if pair:
            pairs[name] = pair
    return pairs


def _start_of_shared_tail(first: Tensor, second: Tensor) -> TensorPair | None:
    """Walks back from two tensors while the same operation makes both, and gives the earliest floats on the way."""
    start = None
    while _come_of_same_operation(first.origin, second.origin):
        op = first.origin.op
        first = _varying_operand(first.origin)
        second = _varying_operand(second.origin)
        # Two models may slice the same values out of tensors that differ elsewhere.
        if op not in MOVES and first.dtype == second.dtype and first.dtype in FLOATS:
            start = TensorPair(first.name, second.name)
    return start


def _varying_operand(result: Tensor) -> Tensor:
    """The input of the result's node that depends on the model's inputs."""
    assert result.node
    return next(tensor for tensor in result.node.reads if tensor.varies)


def _come_of_same_operation(first: Tensor, second: Tensor) -> bool:
    """Whether the nodes of both tensors apply the same operator, with equal constants, to one varying input each."""
    first_node = first.node
    second_node = second.node
    if not first_node or not second_node:
        return False
    if first_node.bodies or first_node.op in NATIVE_OPS or first_node.op in SHAPE_READERS:
        return False
    if first_node.op != second_node.op or first_node.attributes != second_node.attributes:
        return False
    if first_node.outputs.index(first) != second_node.outputs.index(second):
        return False
    return _differ_in_one_varying_input(first_node, second_node)


def _differ_in_one_varying_input(first: Node, second: Node) -> bool:
    """Whether each node has one varying input, at the same position, and all other inputs are equal constants."""
    varying = [tensor.varies for tensor in first.reads]
    if varying.count(True) != 1 or varying != [tensor.varies for tensor in second.reads]:
        return False
    for in_first, in_second in zip(first.reads, second.reads, strict=True):
        if in_first.varies:
            continue
        if in_first.value is None or in_second.value is None or not np.array_equal(in_first.value, in_second.value):
            return False
    return True
