"""`maskfuse convert` for several models, of which a bad one stops no other."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from maskfuse._text import one_line
from maskfuse.cli import render, terminal
from maskfuse.cli.convert import Outcome, convert_one, default_output
from maskfuse.cli.exits import BAD_INPUT, DONE, fail, words_for
from maskfuse.errors import MaskfuseError, UsageError, WriteError
from maskfuse.files.load import data_files_of
from maskfuse.keras.load import files_of, is_saved
from maskfuse.options import Options
from maskfuse.report import envelope


def convert_all(args: Namespace, options: Options) -> int:
    """Converts and reports each model, prints a summary, and returns the highest exit code."""
    outcomes = []
    for outcome in _convert_each(args, options):
        outcomes.append(outcome)
        if outcome.report and not args.json:
            render.report(outcome.report, outcome.written)
        if outcome.error:
            fail(f"{outcome.model}: {outcome.error}", outcome.status)
    status = max(outcome.status for outcome in outcomes)
    unknown = _unknown_inputs(options, outcomes)
    if status == DONE and unknown:
        status = fail(f"none of the models has an input {min(unknown)!r}", BAD_INPUT)
    if args.json:
        entries = [_json_entry(outcome) for outcome in outcomes]
        terminal.print_json({**envelope("batch"), "exit_code": status, "models": entries})
    else:
        render.summary(outcomes)
    return status


def _unknown_inputs(options: Options, outcomes: list[Outcome]) -> set[str]:
    """The names of inputs that the options mention, and that no written model has."""
    mentioned = set(options.assume_binary)
    for sizes_by_name in (options.fix, options.shapes):
        if sizes_by_name:
            mentioned.update(sizes_by_name)
    existing = {name for outcome in outcomes for name in outcome.inputs}
    return mentioned - existing


def _json_entry(outcome: Outcome) -> dict[str, object]:
    return {
        "input": str(outcome.model),
        "output": outcome.written,
        "exit_code": outcome.status,
        "error": one_line(outcome.error) if outcome.error else None,
        "report": outcome.document(),
    }


def _convert_each(args: Namespace, options: Options) -> Iterator[Outcome]:
    """Converts the models one by one. An error becomes the outcome of its model."""
    models: list[Path] = list(dict.fromkeys(args.models))
    folder = output_folder(args.output) if args.output else None
    input_files = [file for model in models for file in _existing_files_of(model)]
    model_by_output: dict[Path, Path] = {}
    for model in models:
        if not args.json:
            render.heading(str(model))
        try:
            output = default_output(model)
            if folder:
                output = folder / output.name
            _require_free(output, models, model_by_output)
            model_by_output[output] = model
            outcome = convert_one(args, _with_own_dump_folder(options, output), model, output, input_files)
        except Exception as error:
            outcome = Outcome(model, BAD_INPUT, error=words_for(error))
        yield outcome


def _with_own_dump_folder(options: Options, output: Path) -> Options:
    """Each model dumps into a subfolder with the name of its output, as `a.fused` for `a.fused.onnx`."""
    if options.dump is None:
        return options
    return replace(options, dump=Path(options.dump) / output.stem)


def output_folder(name: str) -> Path:
    """The folder that `-o` names. It is made if it does not exist."""
    folder = Path(name)
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() == ".onnx"):
        raise UsageError(f"-o names a folder here, not the file {folder}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"cannot make the folder {folder}: {error.strerror}") from error
    return folder


def _existing_files_of(model: Path) -> list[Path]:
    """The files that make up a model, as far as they can be found. A bad model gets its error when it is converted."""
    with contextlib.suppress(MaskfuseError, OSError):
        if is_saved(model):
            return files_of(model)
        return [model, *filter(os.path.exists, data_files_of(model))]
    return [model] if os.path.lexists(model) else []


def _require_free(output: Path, models: list[Path], model_by_output: dict[Path, Path]) -> None:
    """Raises if the output is that of an earlier model, or is one of the models."""
    for other_output, other_model in model_by_output.items():
        if _is_same_file(output, other_output):
            raise UsageError(f"its output {output} is also that of {other_model}; convert it on its own, with -o")
    if any(_is_same_file(output, model) for model in models):
        raise UsageError(f"the output {output} is an input, which is never overwritten; name another folder with -o")


def _is_same_file(a: Path, b: Path) -> bool:
    """Whether two paths name one file, which need not exist. On Windows and macOS, names may differ in case."""
    with contextlib.suppress(OSError):
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)
