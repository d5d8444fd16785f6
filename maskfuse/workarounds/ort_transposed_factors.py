"""Keeps ONNX Runtime from fusing a Transpose into a MatMul, where that goes wrong.

    Transpose --> Cast --> MatMul     can crash the optimiser. In float16, the runtime adds such a Cast itself
    Transpose --> MatMul              fails in release 1.18 if the first axis is empty

The optimiser also moves a Transpose past elementwise nodes to get there. A Reshape between the two stops it, and
costs no copy.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from maskfuse.graph.dims import is_at_least
from maskfuse.graph.operators import PASSED_BY_TRANSPOSES
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node, Tensor, upstream


def keep_transposes_from_products(patch: Patch, is_written: Callable[[Node], bool]) -> None:
    """Puts a Reshape before each factor of a MatMul that follows a Transpose, where fusing the two can go wrong.

    `is_written` says whether maskfuse wrote a node.
    """
    for node in patch.scope.live_nodes():
        if node.op != "MatMul":
            continue
        for position, factor in enumerate(node.reads):
            if not factor.rank or factor.is_constant:
                continue
            # The crash can strike a product of the source too, since a rewrite has changed what comes before it.
            may_crash = factor.dtype == TensorProto.FLOAT16 or factor.origin.op == "Cast"
            may_fail = is_written(node) and _may_have_no_matrices(factor)
            if (may_crash or may_fail) and _follows_transpose(factor):
                _reshape_factor(patch, node, position)


def _reshape_factor(patch: Patch, node: Node, position: int) -> None:
    """Makes a MatMul read its input at `position` through a Reshape that the optimiser keeps."""
    builder = patch.builder
    factor = node.input(position)
    result = node.outputs[0]
    if position == 0 and factor.size and result.size and node.input(1).rank == 2:
        # With fixed sizes the optimiser drops a Reshape to the same shape, so the product is taken of one matrix.
        patch.edit(node).input[0] = builder.op("Reshape", factor, [-1, factor.fixed_shape[-1]])
        patch.define(result, builder.op("Reshape", patch.former(result), list(result.fixed_shape)))
    else:
        patch.edit(node).input[position] = builder.op("Reshape", factor, [0] * len(factor.dims))


def _may_have_no_matrices(factor: Tensor) -> bool:
    """Whether the factor is a stack of matrices whose first axis may be empty."""
    return len(factor.dims) > 2 and not is_at_least(factor.dim(0), 1)


def _follows_transpose(factor: Tensor) -> bool:
    """Whether the factor comes of a Transpose, through nodes that the optimiser can move a Transpose past."""
    sources = upstream([factor], lambda node: node.op in PASSED_BY_TRANSPOSES)
    return any(tensor.op == "Transpose" for tensor in sources)
