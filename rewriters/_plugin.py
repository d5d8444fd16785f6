"""The rewriters that tf2onnx is given."""

from __future__ import annotations

import inspect
from dataclasses import fields, replace

from tf2onnx.graph import Graph, Node

from maskfuse import advice
from maskfuse.options import ConvertOptions, Options, PluginOptions
from maskfuse.report import Report
from maskfuse.signatures import explained

from . import _last_step
from ._fuse import fuse_graph


class Rewriter(PluginOptions):
    """A tf2onnx `custom_rewriter` with each option of `maskfuse.fuse` that keeps the inputs and outputs.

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
        with advice.lacking(*_options_not_taken()):
            self.report = fuse_graph(graph, options)


Rewriter.__doc__ = f"{inspect.getdoc(Rewriter)}\n\n{explained(Rewriter)}"


def _options_not_taken() -> set[str]:
    return {field.name for field in fields(ConvertOptions)} - {field.name for field in fields(Rewriter)}


def _with_defaults(graph: Graph, ops: list[Node]) -> list[Node]:
    """Gives way to a Rewriter of the caller's, wherever that is in the list."""
    if _last_step.is_scheduled(graph):
        return ops
    rewriter = Rewriter()
    return rewriter(graph, ops)


REWRITERS = [_with_defaults]
