"""TensorFlow's own recurrent ops, which tf2onnx copies into a model that it cannot convert. They are only listed."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from maskfuse.graph.view import Node, Scope
from maskfuse.ir.recurrence import Kept
from maskfuse.ir.refusal import Refusal
from maskfuse.match.search import Search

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
    """A loop speaks for the op in its body, and the steps of an unrolled layer share their weights."""
    if scope.parent and any(node.loop and node.loop.body is scope for node in scope.parent.nodes):
        return
    layers: dict[object, Node] = {}
    for node in scope.live_nodes():
        if is_recurrent_op(node.proto.op_type):
            weights = tuple(tensor.origin for tensor in node.reads if tensor.is_constant and tensor.rank == 2)
            layers.setdefault(weights[-1:] or node, node)
    for node in layers.values():
        yield Search("tensorflow", node, functools.partial(_keep, node))


def _keep(node: Node) -> list[Kept]:
    return [Kept("tensorflow", node, refusal_for(node.proto.op_type))]
