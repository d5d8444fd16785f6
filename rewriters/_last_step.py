"""Runs a function on tf2onnx's main graph at the moment it has become all ONNX.

tf2onnx calls rewriters before it turns While into Loop, which is too early for an engine that reads ONNX. So a
rewriter only leaves a marker node, and the work is done by the marker's op handler, which tf2onnx calls last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from tf2onnx.graph import Graph, Node
from tf2onnx.handler import tf_op

_MARKER_TYPE = "MaskfuseLastStep"
# Handlers run in topological order. The marker follows the outputs because it reads them. It also follows nodes that
# later rewriters add, because tf2onnx puts last the unread node whose name sorts first.
_MARKER_NAME = "!maskfuse"

_steps: WeakKeyDictionary[Graph, Callable[[Graph], None]] = WeakKeyDictionary()


def is_main(graph: Graph) -> bool:
    """Rewriters are also called on the body of every loop and branch."""
    return graph.parent_graph is None and not graph._is_subgraph


def is_scheduled(graph: Graph) -> bool:
    return graph in _steps


def schedule(graph: Graph, step: Callable[[Graph], None]) -> None:
    """Make `step` the graph's last step, in place of any earlier one."""
    if not is_scheduled(graph):
        marker = graph.make_node(
            _MARKER_TYPE, list(graph.outputs), name=_MARKER_NAME, skip_conversion=False, infer_shape_dtype=False
        )
        # tf2onnx prunes unread nodes unless they are listed here. No edge that other rewriters look at changes.
        graph.inputs.append(marker)
    _steps[graph] = step


class _MarkerHandler:
    @classmethod
    def version_1(cls, graph: Graph, marker: Node, **_: Any) -> None:
        graph.remove_node(marker.name)
        step = _steps.pop(graph)
        step(graph)


tf_op(_MARKER_TYPE)(_MarkerHandler)
