"""The last resort where no check has run a changed model: it must load, and have no known trap in it."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.errors import ParityError, UncheckedError, UsageError
from maskfuse.graph.model import Model
from maskfuse.graph.operators import SHAPE_READERS
from maskfuse.graph.shapes import has_disputed_size
from maskfuse.options import Options
from maskfuse.report import Parity, Report
from maskfuse.runtime import REFERENCE
from maskfuse.runtime.child import Crashed
from maskfuse.runtime.session import Rejected, Runtime


def require_loading(result: Model, original: Model, pinned: Model, report: Report, options: Options) -> None:
    """Raises if ONNX Runtime loads the original but not the result. `pinned` is the source with `--fix` applied."""
    if not options.check or result is original or _has_run_in_onnx_runtime(report):
        return
    reason = _why_not_loaded(result, options)
    if reason is None or _why_not_loaded(original, options) is not None:
        return
    if options.fix and _why_not_loaded(pinned, options) is not None:
        raise UsageError(
            f"with the sizes given to --fix, ONNX Runtime cannot load the model, though it does without them: {reason}"
        )
    detail = f"ONNX Runtime loads the source, but not the result: {reason}"
    raise ParityError(detail, replace(report, parity=Parity("failed", detail=detail)))


def require_agreed_sizes(result: Model, unpinned: Model, pinned: Model, report: Report) -> None:
    """Raises if `--fix` has put a size in dispute that the result may read, and no check has vouched for it.

    ONNX Runtime folds a Shape to the size that onnx infers, even where its own kernel computes another.
    """
    if pinned is unpinned or report.parity.status in ("passed", "failed"):
        return
    if not any(node.op in SHAPE_READERS for node in result.scope.all_nodes()):
        return
    disputed_before = {node.outputs[0].name for node in unpinned.scope.all_nodes() if has_disputed_size(node)}
    for node in pinned.scope.all_nodes():
        if has_disputed_size(node) and node.outputs[0].name not in disputed_before:
            raise UncheckedError(
                f"with the sizes given to --fix, onnx and the runtimes may disagree on the size that {node.mention} "
                "gives, and no check has shown the result to be right. Leave that axis dynamic, with -1, or let the "
                "check run"
            )


def _has_run_in_onnx_runtime(report: Report) -> bool:
    last_check = report.int8 or report.parity
    return report.runtime == REFERENCE and last_check.status == "passed"


def _why_not_loaded(model: Model, options: Options) -> str | None:
    """ONNX Runtime's error, or None if the model loads. Each model gets a `Runtime`, since loading may crash one."""
    with Runtime(options.provider) as runtime:
        try:
            with runtime.load(model):
                return None
        except (Rejected, Crashed) as error:
            return str(error)
