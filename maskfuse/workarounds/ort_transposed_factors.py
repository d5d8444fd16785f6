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
from maskfuse.graph.operators import ELEMENTWISE
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node, Tensor, upstream


def keep_transposes_from_products(patch: Patch, is_written: Callable[[Node], bool]) -> None:
    """A product that the source had may crash only now, since a rewrite has changed what comes before it."""
    for node in patch.scope.live_nodes():
        if node.op != "MatMul":
            continue
        for position, factor in enumerate(node.reads):
            if not factor.rank or factor.is_constant:
                continue
            may_crash = factor.dtype == TensorProto.FLOAT16 or factor.origin.op == "Cast"
            may_fail = is_written(node) and _may_have_no_matrices(factor)
            if (may_crash or may_fail) and _follows_transpose(factor):
                _reshape_factor(patch, node, position)


def _reshape_factor(patch: Patch, node: Node, position: int) -> None:
    builder = patch.builder
    factor = node.input(position)
    result = node.outputs[0]
    if position == 0 and factor.size and result.size and node.input(1).rank == 2:
        # With fixed sizes the optimiser drops a Reshape to the same shape, so the product is taken of one matrix.
        patch.edit(node).input[0] = builder.op("Reshape", factor, [-1, factor.fixed_shape[-1]])
        patch.define(result, builder.op("Reshape", patch.former(result), list(result.fixed_shape)))
    else:
        patch.edit(node).input[position] = builder.op("Reshape", factor, [0] * (factor.rank or 0))


def _may_have_no_matrices(factor: Tensor) -> bool:
    shape = factor.shape or ()
    return len(shape) > 2 and not is_at_least(shape[0], 1)


def _follows_transpose(factor: Tensor) -> bool:
    def lets_it_pass(node: Node) -> bool:
        return node.op in ELEMENTWISE or node.op in ("Dropout", "Softmax", "Concat", "Pad", "Slice", "Squeeze")

    sources = upstream([factor], lets_it_pass)
    return any(tensor.op == "Transpose" for tensor in sources)
