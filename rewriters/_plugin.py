"""The rewriters that tf2onnx is given."""

from __future__ import annotations

from collections.abc import Sequence

from tf2onnx.graph import Graph, Node

from maskfuse.options import Inputs, Options, Shapes
from maskfuse.report import Report

from . import _last_step
from ._fuse import fuse_graph


class Rewriter:
    """A tf2onnx `custom_rewriter` with options, which are those of `maskfuse.fuse`.

    `report` describes the latest export that used this object. It is None before the first, and after one in which
    the engine raised an error before it had anything to report.
    """

    def __init__(
        self,
        *,
        check: bool = True,
        target: str | None = None,
        provider: str = "cpu",
        inputs: Inputs | None = None,
        shapes: Shapes | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        runtime: str = "onnxruntime",
        assume_binary: Sequence[str] = (),
        traced_on: str | None = None,
    ) -> None:
        self._options = Options.among({**locals(), "may_raise_opset": False, "names_all_outputs": True})
        self.report: Report | None = None
        self.__name__ = "maskfuse"  # tf2onnx's debug mode takes a rewriter for a function

    def __call__(self, graph: Graph, ops: list[Node]) -> list[Node]:
        if _last_step.is_main(graph):
            self.report = None
            _last_step.schedule(graph, self._fuse)
        return list(graph.get_nodes())

    def _fuse(self, graph: Graph) -> None:
        self.report = fuse_graph(graph, self._options)


def _with_defaults(graph: Graph, ops: list[Node]) -> list[Node]:
    """Gives way to a Rewriter of the caller's, wherever that is in the list."""
    if _last_step.is_scheduled(graph):
        return ops
    rewriter = Rewriter()
    return rewriter(graph, ops)


REWRITERS = [_with_defaults]
