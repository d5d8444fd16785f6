"""Shortens the arithmetic with which Keras 3 makes negative token ids count from the end of an embedding.

    Cast(c) * a + Cast(Not(c)) * b        becomes        Where(c, a, b)

tf2onnx writes every choice in the first way, which takes six nodes. For integers the two are the same.
"""

from __future__ import annotations

from itertools import permutations, product
from typing import NamedTuple

from onnx import TensorProto

from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block


class _Term(NamedTuple):
    """`Cast(flags) * values`, for boolean flags."""

    flags: Tensor
    values: Tensor


def choose_ids_by_where(patch: Patch, blocks: list[Block]) -> None:
    """Writes a Where for the ids that these blocks look up, if a sum of two products chooses them."""
    inputs = [block.input.tensor for block in blocks]
    all_ids = dict.fromkeys(x.node.input(1) for x in inputs if x.node and x.op == "Gather")
    for ids in all_ids:
        is_sum_of_integers = ids.op == "Add" and ids.dtype in INDEX_TYPES
        if is_sum_of_integers and ids.scope is patch.scope:
            _choose_by_where(patch, ids)


def _choose_by_where(patch: Patch, total: Tensor) -> None:
    assert total.node
    for first, second in permutations(total.node.reads):
        for if_true, if_false in product(_terms_of(first, total), _terms_of(second, total)):
            negation = if_false.flags.node
            if negation and negation.op == "Not" and negation.input(0) is if_true.flags:
                patch.define(total, patch.builder.op("Where", if_true.flags, if_true.values, if_false.values))
                return


def _terms_of(tensor: Tensor, total: Tensor) -> list[_Term]:
    """The ways to read a tensor as a term whose parts have the total's shape. MNN broadcasts a Where wrongly."""
    if tensor.node is None or tensor.op != "Mul" or total.shape is None:
        return []
    terms = []
    for factor, values in permutations(tensor.node.reads):
        flags = factor.node.input(0) if factor.node and factor.op == "Cast" else None
        if flags is None or flags.dtype != TensorProto.BOOL:
            continue
        if all(part.shape == total.shape and part.scope is total.scope for part in (flags, values)):
            terms.append(_Term(flags, values))
    return terms
