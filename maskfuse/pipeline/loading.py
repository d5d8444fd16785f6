"""The last resort where no check has run a changed model: it must at least load wherever its source does."""

from __future__ import annotations

from dataclasses import replace

from maskfuse.errors import ParityError, UsageError
from maskfuse.graph.model import Model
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
