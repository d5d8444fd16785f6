"""`maskfuse convert` for one model."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from maskfuse.cli import terminal
from maskfuse.cli.exits import KEPT, PARITY_FAILED, Problem
from maskfuse.cli.outcome import Outcome
from maskfuse.errors import ParityError
from maskfuse.files.save import require_writable
from maskfuse.keras.load import SUFFIXES
from maskfuse.opened import opened
from maskfuse.options import Options
from maskfuse.report import Result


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
    try:
        with terminal.progress(args.quiet) as progress:
            result = _converted(args, replace(options, progress=progress), model, output, other_inputs)
    except ParityError as error:
        return Outcome(model, error.report, Problem(error.code, f"{error}; nothing was written", PARITY_FAILED))
    report = result.report
    input_names = [value.name for value in result.model.graph.input]
    if args.strict and not report.ok:
        problem = Problem("strict", f"under --strict, {report.objection}; nothing was written", KEPT)
        return Outcome(model, report, problem, inputs=input_names)
    result.save(output)
    return Outcome(model, report, written=str(output), inputs=input_names)


def _converted(args: Namespace, options: Options, model: Path, output: Path, other_inputs: Sequence[Path]) -> Result:
    """Converts an ONNX or Keras file, once it is sure that the output can be written and is none of the inputs."""
    source = opened(model)
    require_writable(output, [*other_inputs, *source.files_read(options)])
    return source.converted(options, args.opset, args.expose_states)
