"""TensorFlow's own recurrent ops, which tf2onnx copies into a model that it cannot convert. They are only listed."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.recurrence import Kept
from maskfuse.ir.refusal import Refusal
from maskfuse.match.search import Search, is_loop_body

_RECURRENT_OPS = re.compile(
    r"BlockLSTM(V2)?|(LSTM|GRU)BlockCell|TFL_\w*(LSTM|RNN)|(Uni|Bi)directionalSequence(LSTM|RNN)", re.IGNORECASE
)


def is_recurrent_op(op_type: str) -> bool:
    return _RECURRENT_OPS.fullmatch(op_type) is not None


def refusal_for(op_type: str) -> Refusal:
    return Refusal(
        "operator",
        f"{op_type} is a TensorFlow op that no ONNX runtime loads; rebuild the layer from a plain cell, "
        "such as LSTMCell, and export it again",
    )


def searches(scope: Scope) -> Iterator[Search]:
    """A search for each layer that is made of such ops. Skips the ops inside a loop, since the loop is reported."""
    if is_loop_body(scope):
        return
    # The steps of an unrolled layer share their weights, so only the first op with each matrix is listed.
    layers: dict[Tensor | Node, Node] = {}
    for node in scope.live_nodes():
        if is_recurrent_op(node.proto.op_type):
            matrices = [tensor.origin for tensor in node.reads if tensor.is_constant and tensor.rank == 2]
            layers.setdefault(matrices[-1] if matrices else node, node)
    for node in layers.values():
        yield Search("tensorflow", node, functools.partial(_keep, node))


def _keep(node: Node) -> list[Kept]:
    return [Kept("tensorflow", node, refusal_for(node.proto.op_type))]
