"""`maskfuse convert` for several models, of which a bad one stops no other."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from maskfuse._text import one_line
from maskfuse.cli import render
from maskfuse.cli.convert import Outcome, convert_one, default_output
from maskfuse.cli.exits import BAD_INPUT, fail, words_for
from maskfuse.errors import MaskfuseError
from maskfuse.files.load import data_files_of
from maskfuse.keras.load import files_of, is_saved
from maskfuse.report import envelope


def convert_all(args: Namespace) -> int:
    outcomes = []
    for outcome in _outcomes(args):
        outcomes.append(outcome)
        if outcome.report and not args.json:
            render.report(outcome.report, outcome.written)
        if outcome.error:
            fail(f"{outcome.model}: {outcome.error}", outcome.status)
    worst = max(outcome.status for outcome in outcomes)
    named = {*dict(args.fix), *dict(args.shape), *args.assume_binary}
    if not worst and (unknown := named.difference(*(outcome.inputs for outcome in outcomes))):
        worst = fail(f"none of the models has an input {min(unknown)!r}", BAD_INPUT)
    if args.json:
        render.document({**envelope("batch"), "exit_code": worst, "models": [_entry(outcome) for outcome in outcomes]})
    else:
        render.summary([(str(outcome.model), outcome.report, outcome.written, outcome.error) for outcome in outcomes])
    return worst


def _entry(outcome: Outcome) -> dict[str, object]:
    return {
        "input": str(outcome.model),
        "output": outcome.written,
        "exit_code": outcome.status,
        "error": one_line(outcome.error) if outcome.error else None,
        "report": outcome.document(),
    }


def _outcomes(args: Namespace) -> Iterator[Outcome]:
    models: list[Path] = list(dict.fromkeys(args.models))
    folder = output_folder(args.output) if args.output else None
    inputs = [file for model in models for file in _files_of(model)]
    claimed: dict[Path, Path] = {}
    for model in models:
        if not args.json:
            render.heading(str(model))
        try:
            output = folder / default_output(model).name if folder else default_output(model)
            _require_free(output, models, claimed)
            claimed[output] = model
            outcome = convert_one(args, model, output, inputs)
        except Exception as error:
            outcome = Outcome(model, BAD_INPUT, error=words_for(error))
        yield outcome


def output_folder(name: str) -> Path:
    folder = Path(name)
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() == ".onnx"):
        raise MaskfuseError(f"-o names a folder here, not the file {folder}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MaskfuseError(f"cannot make the folder {folder}: {error.strerror}") from error
    return folder


def _files_of(model: Path) -> list[Path]:
    with contextlib.suppress(MaskfuseError, OSError):  # it gets its error when its turn comes
        return files_of(model) if is_saved(model) else [model, *filter(os.path.exists, data_files_of(model))]
    return [model] if os.path.lexists(model) else []


def _require_free(output: Path, models: list[Path], claimed: dict[Path, Path]) -> None:
    for other_output, other_model in claimed.items():
        if _is_same(output, other_output):
            raise MaskfuseError(f"its output {output} is also that of {other_model}; convert it on its own, with -o")
    if any(_is_same(output, model) for model in models):
        raise MaskfuseError(f"the output {output} is an input, which is never overwritten; name another folder with -o")


def _is_same(a: Path, b: Path) -> bool:
    """Whether or not they exist yet. Names that differ in case are one file on Windows and macOS."""
    with contextlib.suppress(OSError):
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)
