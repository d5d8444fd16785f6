"""`maskfuse convert` for one model."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskfuse.cli import render
from maskfuse.cli.exits import DONE, KEPT, PARITY_FAILED
from maskfuse.errors import ParityError
from maskfuse.files.load import load
from maskfuse.files.save import require_writable, save_model
from maskfuse.keras import convert_saved
from maskfuse.keras.load import SUFFIXES, files_of, is_saved
from maskfuse.options import Options, Progress
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.report import NOTHING_REWRITTEN, Report, Result


@dataclass(frozen=True)
class Outcome:
    model: Path
    status: int
    report: Report | None = None
    written: str | None = None
    error: str | None = None
    inputs: Sequence[str] = ()

    def document(self) -> dict[str, Any] | None:
        return {**self.report.to_dict(), "input": str(self.model), "output": self.written} if self.report else None


def running(args: Namespace) -> dict[str, Any]:
    return {"provider": args.provider, "inputs": args.inputs, "shapes": dict(args.shape), "runtime": args.runtime}


def options_of(args: Namespace, progress: Progress | None) -> Options:
    own = {
        "fix": dict(args.fix),
        "time_axis": dict(args.time_axis),
        "progress": progress,
        "is_shared": len(args.models) > 1,
    }
    return Options.among({**vars(args), **running(args), **own})


def default_output(model: Path) -> Path:
    model = model if model.name not in ("", "..") else model.resolve()
    stem = model.stem if model.suffix.lower() in (".onnx", *SUFFIXES) else model.name
    return model.with_name(f"{stem}.fused.onnx")


def convert_one(args: Namespace, model: Path, output: Path, other_inputs: Sequence[Path] = ()) -> Outcome:
    try:
        result, external = _fuse(args, model, output, [*other_inputs, *([args.inputs] if args.inputs else [])])
    except ParityError as error:
        return Outcome(model, PARITY_FAILED, error.report, error=f"{error}; nothing was written")
    if args.strict and (shortfall := _shortfall(result.report, args.check)):
        return Outcome(model, KEPT, result.report, error=f"under --strict, {shortfall}; nothing was written")
    save_model(result.model, output, external)
    return Outcome(model, DONE, result.report, str(output), inputs=[value.name for value in result.model.graph.input])


def _shortfall(report: Report, was_checked: bool) -> str | None:
    """Why `--strict` does not accept the result, if it does not."""
    if kept := sum(layer.status == "kept" for layer in report.layers):
        return f"{kept} of {len(report.layers)} layers were kept"
    checks = [report.trial_run, report.parity, *(layer.parity for layer in report.layers), report.keras, report.int8]
    for check in filter(None, checks):
        if was_checked and check.status != "passed" and check != NOTHING_REWRITTEN:
            return f"the model was not confirmed: {check.detail}"
    if report.faults:
        return f"the source has a fault: {report.faults[0].warning}"
    return None


def _fuse(args: Namespace, model: Path, output: Path, protected: list[Path]) -> tuple[Result, bool]:
    """The result, and whether the source kept its data in files of their own."""
    with render.progress() as progress:
        options = options_of(args, progress)
        if is_saved(model):
            require_writable(output, [*protected, *files_of(model)])
            return convert_saved(model, args.opset, args.expose_states, options), False
        loaded = load(model)
        require_writable(output, [*protected, model, *loaded.data_files])
        options = options.for_inputs([value.name for value in loaded.model.graph.input])
        return fuse_model(loaded.model, options), bool(loaded.data_files)
