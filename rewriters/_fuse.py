"""Runs the engine on a graph of tf2onnx's, and changes that graph only once the result is confirmed."""

from __future__ import annotations

import dataclasses
import logging

from tf2onnx.graph import Graph

from maskfuse._text import one_line, summary
from maskfuse.errors import MaskfuseError, ParityError
from maskfuse.keras.export import finished, has_cudnn
from maskfuse.keras.gate_order import with_build_of
from maskfuse.options import Options
from maskfuse.pipeline.compare import check_models
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.report import Layer, Parity, Report, Result

from . import _bridge
from ._source import function_being_converted

logger = logging.getLogger("maskfuse")


def fuse_graph(graph: Graph, options: Options) -> Report | None:
    """A failure is a warning in the log, never an exception: the export is to go on without the rewrite."""
    report = None
    try:
        source = finished(graph, "before the rewrite")
        if has_cudnn(source) and (function := function_being_converted()) is not None:
            options = with_build_of(function, options)
        result = fuse_model(source, options)
        report = result.report
        has_fused_layers = any(layer.status == "fused" for layer in report.layers)
        is_changed = has_fused_layers or bool(report.repaired) or options.int8
        if is_changed:
            _require_confirmation(report, options)
            _rehearse(graph, result, options)
    except Exception as error:
        warning = f"maskfuse left the export as it was: {_reason(error)}"
        logger.warning("%s", warning)
        if isinstance(error, ParityError):
            report = error.report
        if report is None:
            return None
        return _withdrawn(report, warning)
    if is_changed:
        _bridge.replace_contents(graph, result.model)
    _log(report, options)
    return report


def _reason(error: Exception) -> str:
    if isinstance(error, MaskfuseError):
        return str(error)
    return f"{type(error).__name__}: {summary(error)}"


def _unconfirmed(report: Report, options: Options) -> list[Layer]:
    """The rewritten layers that no check covered, alone or as part of the whole model."""
    if not options.check or report.parity.status == "passed":
        return []
    fused = [layer for layer in report.layers if layer.status == "fused"]
    return [layer for layer in fused if not (layer.parity and layer.parity.status == "passed")]


def _why_unconfirmed(layer: Layer) -> str:
    detail = layer.parity.detail if layer.parity else None
    return one_line(f"the rewrite of {layer.name} could not be confirmed: {detail}")


def _require_confirmation(report: Report, options: Options) -> None:
    # A cuDNN node runs in no ONNX runtime: it cannot be checked, and keeping it would help nobody.
    for layer in _unconfirmed(report, options):
        if layer.form != "cudnn":
            raise MaskfuseError(f"{_why_unconfirmed(layer)} (Rewriter(check=False) applies it anyway)")


def _rehearse(graph: Graph, result: Result, options: Options) -> None:
    """Do to a copy what is about to happen to the graph, tf2onnx's optimisers included, and check what comes out."""
    final = finished(_bridge.with_contents(graph, result.model), "after the rewrite")
    if options.check:
        parity = check_models(result.model, final, options).parity
        if parity.status == "failed":
            raise MaskfuseError(f"the rewrite did not survive tf2onnx's optimisers: {parity.detail}")


def _withdrawn(report: Report, warning: str) -> Report:
    """The report of a rewrite that was not applied."""
    layers = []
    for layer in report.layers:
        if layer.status == "fused":
            layer = dataclasses.replace(layer, status="fusable")
        layers.append(layer)
    parity = report.parity
    if parity.status != "failed":
        parity = Parity("not_run", detail=warning)
    if report.int8 and report.int8.status != "failed":
        report = dataclasses.replace(report, int8=None, quantised=())
    return dataclasses.replace(
        report,
        layers=tuple(layers),
        repaired=(),
        nodes_after=report.nodes_before,
        parity=parity,
        warnings=(*report.warnings, warning),
    )


def _log(report: Report, options: Options) -> None:
    """Logs what became of each layer, and then each distinct warning of the report."""
    for layer in report.layers:
        if layer.status == "fused":
            logger.info("%s", one_line(f"maskfuse rewrote {layer.name} as {', '.join(layer.lowerings)}"))
        else:
            logger.warning("%s", one_line(f"maskfuse kept {layer.name}: {layer.reason}"))
    notes = [*map(_why_unconfirmed, _unconfirmed(report, options)), *report.warnings]
    notes += [
        f"repaired {name}: its results now differ from the plain export's, on purpose" for name in report.repaired
    ]
    notes += [f"{layer.name}: {warning}" for layer in report.layers for warning in layer.warnings]
    for note in dict.fromkeys(notes):
        logger.warning("%s", one_line(f"maskfuse: {note}"))
