"""Writes the Dense layer that reads a rewritten sequence or last step as one product.

    y --> Reshape to [batch * steps, width] --> MatMul --> Reshape back        becomes        y --> MatMul
    h --> MatMul --> Add                                                       becomes        h --> Gemm

Keras 2 exports the first form. With dynamic sizes, its two shapes take some sixteen nodes to compute.
"""

from __future__ import annotations

from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node, Tensor


def multiply_without_reshapes(patch: Patch, sequence: Tensor) -> None:
    """Replaces each product that flattens the sequence by computed sizes, and then restores its batch and steps."""
    if sequence.rank != 3 or sequence.size is not None:
        return
    for flattening in _readers(sequence, "Reshape"):
        for product in _readers(flattening.outputs[0], "MatMul"):
            matrix = product.input(1)
            if not matrix.is_constant or matrix.rank != 2 or matrix.dim(0) != sequence.dim(2):
                continue
            for restoring in _readers(product.outputs[0], "Reshape"):
                result = restoring.outputs[0]
                is_restored = result.shape == (*sequence.dims[:2], matrix.dim(1))
                if is_restored and not patch.defines(result.name):
                    patch.define(result, patch.builder.op("MatMul", sequence, matrix))


def multiply_by_gemm(patch: Patch, last_step: Tensor) -> None:
    """Joins each product of a matrix and constant weights with the Add of a constant bias, if only that reads it."""
    if last_step.rank != 2:
        return
    for product in _readers(last_step, "MatMul"):
        matrix = product.input(1)
        unbiased = product.outputs[0]
        if not matrix.is_constant or matrix.rank != 2 or len(unbiased.users) != 1 or unbiased in patch.scope.outputs:
            continue
        for addition in _readers(unbiased, "Add"):
            bias = addition.input(1)
            if bias.is_constant and bias.shape == (matrix.dim(1),) and addition.scope is patch.scope:
                patch.define(addition.outputs[0], patch.builder.op("Gemm", last_step, matrix, bias))


def _readers(tensor: Tensor, op: str) -> list[Node]:
    """The nodes of this operator whose first input is the tensor."""
    return [node for node in tensor.users if node.op == op and node.input(0) is tensor]
