"""Keeps token ids out of floating point, where a runtime that computes in bfloat16 would round them.

    ids --> Cast to int --> Gather        becomes        ids --> Cast to int --> Gather
        --> Equal(0.0)  --> mask                                             --> Equal(0) --> mask

OpenVINO does so by default on a processor that has bfloat16, unless a Cast is all that reads the input.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from maskfuse.graph.operators import MOVES
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import INDEX_TYPES, numpy_type
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.prepare.findings import Findings

# These hold every id of any table exactly.
_WIDE_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def with_whole_ids(findings: Findings) -> Findings:
    scope = findings.model.scope
    if not findings.target.runs_elsewhere or not (findings.fused or findings.as_wanted):
        return findings
    patch = Patch(scope)
    for tensor in scope.tensors.values():
        is_input = tensor.node is None and tensor.varies
        was_whole = tensor.node and tensor.op == "Cast" and tensor.node.input(0).dtype in INDEX_TYPES
        if tensor.dtype in _WIDE_FLOATS and (is_input or was_whole) and not tensor.symbolic:
            _bypass(patch, tensor, _uses(scope, tensor))
    changed = findings.of(patch.applied_to(findings.model))
    return changed if len(changed.fused) == len(findings.fused) else findings


def _uses(scope: Scope, ids: Tensor) -> list[Node]:
    """The nodes that move the floats, and those that end a chain of them, in order."""
    floats, uses = {ids}, []
    for node in scope.live_nodes():
        if not floats.isdisjoint(node.reads):
            uses.append(node)
            floats.update(node.outputs if _moves(node, floats) else ())
    return uses if floats.isdisjoint(scope.outputs) else []


def _moves(node: Node, floats: set[Tensor] | dict[Tensor, str]) -> bool:
    is_move = node.op in MOVES or (node.op == "Cast" and node.outputs[0].dtype in _WIDE_FLOATS)
    return is_move and not any(tensor in floats for tensor in node.reads[1:])


def _compared_number(node: Node) -> int | None:
    numbers = [tensor.integer for tensor in node.reads if tensor.is_constant and tensor.rank == 0]
    return (
        numbers[0]
        if node.op == "Equal" and numbers and isinstance(numbers[0], int) and abs(numbers[0]) < 2**24
        else None
    )


def _bypass(patch: Patch, ids: Tensor, uses: list[Node]) -> None:
    casts = [node for node in uses if node.op == "Cast" and node.outputs[0].dtype in INDEX_TYPES]
    ends = [node for node in uses if node.op not in (*MOVES, "Cast", "Shape") and _compared_number(node) is None]
    others = [node for node in uses if node.op == "Cast" and node.outputs[0].dtype not in (*INDEX_TYPES, *_WIDE_FLOATS)]
    is_safe_already = ids.node is None and len(uses) == 1
    if (
        not any(_indexes(node.outputs[0]) for node in casts)
        or is_safe_already
        or (ids.node is None and (ends or others))
    ):
        return
    builder, dtype = patch.builder, (ids.node.input(0) if ids.node else casts[0].outputs[0]).dtype
    whole = {ids: builder.name(ids.node.input(0)) if ids.node else builder.cast(ids, dtype)}
    for node in uses:
        data, number = next(whole[t] for t in node.reads if t in whole), _compared_number(node)
        if number is not None:
            patch.define(node.outputs[0], builder.op("Equal", data, np.array(number, numpy_type(dtype))))
        elif node in casts:
            patch.define(
                node.outputs[0], data if node.outputs[0].dtype == dtype else builder.cast(data, node.outputs[0].dtype)
            )
        elif node.op == "Shape":
            patch.edit(node).input[0] = data
        elif _moves(node, whole):
            copies = [data] if node.op == "Cast" else builder.copy(node, [data, *node.inputs[1:]])
            whole |= dict(zip(node.outputs, copies, strict=True))


def _indexes(ids: Tensor, depth: int = 6) -> bool:
    """Whether whole numbers go on to pick the rows of a table. Keras 3 first wraps the negative ones round."""
    return any(
        (user.op == "Gather" and user.input(1) is ids)
        or (user.op == "OneHot" and user.input(0) is ids)
        or (
            depth > 0
            and user.outputs[0].dtype in INDEX_TYPES
            and user.op != "Shape"
            and _indexes(user.outputs[0], depth - 1)
        )
        for user in ids.users
    )
