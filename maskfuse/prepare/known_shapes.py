"""Folds the shape arithmetic that fixed sizes decide into constants."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.operators import SHAPE_READERS, TENSORS_FROM_SIZES
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import INDEX_TYPES, Array, numpy_type
from maskfuse.graph.view import Node, Scope, Tensor

# A larger constant, such as the zero states of a large batch, stays a node. Runtimes fold it when they load the model.
_MAX_STORED_ELEMENTS = 2**14


def fold_shapes(root: Patch) -> None:
    """Turns the constants that are computed from sizes into initializers, in the graph and in its subgraphs."""
    doubtful = with_doubtful_shapes(root.scope)
    from_sizes: set[Tensor] = set()
    for node in root.scope.all_nodes():
        if not _is_shape_arithmetic(node, from_sizes) or not doubtful.isdisjoint(node.outputs):
            continue
        for result in node.outputs:
            value = _value_to_store(node, result)
            if value is not None or result.symbolic:
                from_sizes.add(result)
            if value is not None and result in result.scope.live:
                root.inside(result.scope).define(result, value)


def _is_shape_arithmetic(node: Node, from_sizes: set[Tensor]) -> bool:
    """Whether the node reads a shape, makes a tensor from sizes, or computes with such results and small tensors."""
    if node.op in SHAPE_READERS or node.op in TENSORS_FROM_SIZES:
        return True
    if from_sizes.isdisjoint(node.reads) or node.bodies:
        return False
    # Weights stay as they are stored, as in int8, even where a node reshapes them by a size.
    result = node.outputs[0]
    return result.elements is not None or all(tensor in from_sizes or tensor.listed for tensor in node.reads)


def _value_to_store(node: Node, result: Tensor) -> Array | None:
    """The value of one of the node's outputs, if that is constant and small enough."""
    if result.size is None or result.size > _MAX_STORED_ELEMENTS:
        return None
    if node.op == "Range" and result.dtype in INDEX_TYPES and all(tensor.is_constant for tensor in node.reads):
        start, limit, step = (tensor.integer for tensor in node.reads)
        if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
            return np.arange(start, limit, step, dtype=numpy_type(result.dtype))
    return None if result.value is None else np.asarray(result.value)


def with_doubtful_shapes(main: Scope) -> set[Tensor]:
    """The results of each undecided If whose branches differ in rank, and all tensors that are computed from those.

    The view gives such a result the rank that it declares, which is only that of the branch that the exporter saw.
    """
    doubtful: set[Tensor] = set()
    _add_doubtful(main, doubtful)
    return doubtful


def _add_doubtful(scope: Scope, doubtful: set[Tensor]) -> None:
    """Adds to `doubtful` each tensor of a graph and its subgraphs whose recorded shape may be wrong.

    These are the results of an undecided If whose branches differ in rank, and all that is computed from a doubtful
    tensor.
    """
    for node in scope.nodes:
        reads_doubtful = not doubtful.isdisjoint(node.reads)
        branch_taken = node.branch_taken
        for body in node.bodies.values():
            if reads_doubtful:
                doubtful.update(body.tensors[value.name] for value in body.graph.input)
            _add_doubtful(body, doubtful)
        # Where it is known which branch of an If runs, the other cannot affect the node's outputs.
        body_results = [
            tensor for body in node.bodies.values() if branch_taken in (None, body) for tensor in body.outputs
        ]
        if reads_doubtful or not doubtful.isdisjoint(body_results) or _has_branches_of_other_ranks(node):
            doubtful.update(node.outputs)


def _has_branches_of_other_ranks(node: Node) -> bool:
    """Whether a node is an undecided If whose two branches give some output different ranks."""
    if node.op != "If" or len(node.bodies) != 2 or node.branch_taken:
        return False
    first, second = (branch.outputs for branch in node.bodies.values())
    return any(a.rank != b.rank for a, b in zip(first, second, strict=False))
