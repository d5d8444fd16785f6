"""`maskfuse convert` for one model."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from maskfuse.cli import terminal
from maskfuse.cli.exits import DONE, KEPT, PARITY_FAILED
from maskfuse.errors import ParityError
from maskfuse.files.load import load
from maskfuse.files.save import require_writable, save_model
from maskfuse.keras import convert_saved
from maskfuse.keras.load import SUFFIXES, files_of, is_saved
from maskfuse.options import Options
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.report import NOTHING_REWRITTEN, Report, Result


@dataclass(frozen=True)
class Outcome:
    """What became of one model. `status` is its exit code, and `written` the path of its output."""

    model: Path
    status: int
    report: Report | None = None
    written: str | None = None
    error: str | None = None
    # The names of the inputs of the written model.
    inputs: Sequence[str] = ()

    def document(self) -> dict[str, Any] | None:
        """What `--json` prints for this model."""
        if self.report is None:
            return None
        return {**self.report.to_dict(), "input": str(self.model), "output": self.written}


class _Fused(NamedTuple):
    result: Result
    source_has_data_files: bool


def default_output(model: Path) -> Path:
    """`a.fused.onnx` beside `a.onnx`, `a.keras` or the folder `a`."""
    if model.name in ("", ".."):
        model = model.resolve()
    has_known_suffix = model.suffix.lower() in (".onnx", *SUFFIXES)
    stem = model.stem if has_known_suffix else model.name
    return model.with_name(f"{stem}.fused.onnx")


def convert_one(
    args: Namespace, options: Options, model: Path, output: Path, other_inputs: Sequence[Path] = ()
) -> Outcome:
    """Converts a model, and writes it unless a check or `--strict` forbids that. `other_inputs` are not overwritten."""
    protected = list(other_inputs)
    if isinstance(options.inputs, Path):
        protected.append(options.inputs)
    try:
        with terminal.progress() as progress:
            fused = _fuse(args, replace(options, progress=progress), model, output, protected)
    except ParityError as error:
        return Outcome(model, PARITY_FAILED, error.report, error=f"{error}; nothing was written")
    result = fused.result
    if args.strict:
        objection = _strict_objection(result.report, options.check)
        if objection:
            return Outcome(model, KEPT, result.report, error=f"under --strict, {objection}; nothing was written")
    save_model(result.model, output, external=fused.source_has_data_files)
    input_names = [value.name for value in result.model.graph.input]
    return Outcome(model, DONE, result.report, str(output), inputs=input_names)


def _fuse(args: Namespace, options: Options, model: Path, output: Path, protected: list[Path]) -> _Fused:
    """Fuses an ONNX or Keras file, once it is sure that the output can be written and is none of the inputs."""
    if is_saved(model):
        require_writable(output, [*protected, *files_of(model)])
        result = convert_saved(model, args.opset, args.expose_states, options)
        return _Fused(result, source_has_data_files=False)
    loaded = load(model)
    require_writable(output, [*protected, model, *loaded.data_files])
    options = options.for_inputs([value.name for value in loaded.model.graph.input])
    return _Fused(fuse_model(loaded.model, options), source_has_data_files=bool(loaded.data_files))


def _strict_objection(report: Report, was_checked: bool) -> str | None:
    """Why `--strict` does not accept the result, or None if it does."""
    kept = [layer for layer in report.layers if layer.status == "kept"]
    if kept:
        return f"{len(kept)} of {len(report.layers)} layers were kept"
    if was_checked:
        layer_checks = [layer.parity for layer in report.layers]
        for check in (report.trial_run, report.parity, *layer_checks, report.keras, report.int8):
            if check and check.status != "passed" and check != NOTHING_REWRITTEN:
                return f"the model was not confirmed: {check.detail}"
    if report.faults:
        return f"the source has a fault: {report.faults[0].warning}"
    return None
