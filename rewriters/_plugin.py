"""The rewriters that tf2onnx is given."""

from __future__ import annotations

from dataclasses import replace

from tf2onnx.graph import Graph, Node

from maskfuse.options import Options, PluginOptions
from maskfuse.report import Report

from . import _last_step
from ._fuse import fuse_graph


class Rewriter(PluginOptions):
    """A tf2onnx `custom_rewriter` with options, which are those of `maskfuse.fuse`.

    `report` describes the latest export that used this object. It is None before the first, and after one in which
    the engine raised an error before it had anything to report.
    """

    report: Report | None = None
    __name__ = "maskfuse"  # tf2onnx's debug mode takes a rewriter for a function

    def __call__(self, graph: Graph, ops: list[Node]) -> list[Node]:
        if _last_step.is_main(graph):
            self.report = None
            _last_step.schedule(graph, self._fuse)
        return list(graph.get_nodes())

    def _fuse(self, graph: Graph) -> None:
        options = replace(Options.of(self), may_raise_opset=False, names_all_outputs=True)
        self.report = fuse_graph(graph, options)


def _with_defaults(graph: Graph, ops: list[Node]) -> list[Node]:
    """Gives way to a Rewriter of the caller's, wherever that is in the list."""
    if _last_step.is_scheduled(graph):
        return ops
    rewriter = Rewriter()
    return rewriter(graph, ops)


REWRITERS = [_with_defaults]
