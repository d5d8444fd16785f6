"""`maskfuse convert` and `maskfuse inspect` for several models, of which a bad one stops no other."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from maskfuse.cli import terminal
from maskfuse.cli.convert import convert_one, default_output
from maskfuse.cli.exits import DONE, KEPT, Problem, error_keys, fail, problem_of, worst
from maskfuse.cli.outcome import Outcome
from maskfuse.errors import MaskfuseError, UsageError, WriteError
from maskfuse.files.load import data_files_of, input_names_of
from maskfuse.keras.load import files_of, is_saved
from maskfuse.options import Options
from maskfuse.report import envelope
from maskfuse.text_blocks import Blocks, Line, line, styled

# What two names of one file have in common: its real path, or the numbers of its device and inode.
_Identity = str | tuple[int, int]


def convert_all(args: Namespace, options: Options) -> int:
    """Converts and reports each model, and returns the worst exit code."""
    models: list[Path] = list(dict.fromkeys(args.models))
    folder = output_folder(args.output) if args.output else None
    model_identities = {identity for model in models for identity in _identities(model)}
    model_by_output: dict[_Identity, Path] = {}

    @functools.cache
    def input_files() -> list[Path]:
        return [file for model in models for file in _existing_files_of(model)]

    def convert(model: Path) -> Outcome:
        """Converts one of the models, unless its output would overwrite a model or the output of another."""
        output = default_output(model)
        if folder:
            output = folder / output.name
        _require_free(output, model_identities, model_by_output)
        # Listing these takes reading every model, and a new file cannot be one of them.
        protected = input_files() if os.path.lexists(output) else []
        try:
            return convert_one(args, _with_own_dump_folder(options, output), model, output, protected)
        finally:
            model_by_output.update(dict.fromkeys(_identities(output), model))

    return for_each_model(args, options, convert, "written")


def for_each_model(args: Namespace, options: Options, work: Callable[[Path], Outcome], participle: str) -> int:
    """Works on each model and reports it, prints a summary, and returns the worst exit code.

    `participle` says what becomes of a good model, as in "2 of 3 models written".
    """
    prints_text = not args.json and not args.quiet
    models: list[Path] = list(dict.fromkeys(args.models))
    if problem := _mistyped_input(options, models):
        return _finish(args, [], problem)
    outcomes = []
    for model in models:
        if prints_text:
            terminal.show([_heading(str(model))])
        try:
            outcome = work(model)
        except Exception as error:
            outcome = Outcome(model, problem=problem_of(error))
        outcomes.append(outcome)
        # A model's views are cyclic, and hold its weights. The oldest generation is mostly modules, and slow to visit.
        gc.collect(generation=1)
        if prints_text:
            terminal.show(outcome.text())
        if outcome.problem:
            fail(outcome.problem._replace(message=f"{model}: {outcome.problem.message}"))

    exit_code = _finish(args, outcomes, _unknown_input(options, outcomes))
    if prints_text:
        terminal.show(_summary(outcomes, participle))
    return exit_code


def _finish(args: Namespace, outcomes: list[Outcome], problem: Problem | None) -> int:
    """Reports a problem of the whole command, prints the JSON document if asked, and returns the exit code."""
    exit_code = fail(problem) if problem else worst([outcome.exit_code for outcome in outcomes])
    if args.json:
        entries = [_json_entry(outcome) for outcome in outcomes]
        terminal.print_json({**envelope("batch"), "exit_code": exit_code, **error_keys(problem), "models": entries})
    return exit_code


def _heading(title: str) -> Line:
    return line(styled(f"== {title}", "bold"))


def _summary(outcomes: list[Outcome], participle: str) -> Blocks:
    yield _heading("summary")
    for outcome in outcomes:
        yield outcome.summary()
    good = [outcome for outcome in outcomes if not outcome.problem]
    yield line(f"{len(good)} of {len(outcomes)} models {participle}")


def _unknown_input(options: Options, outcomes: list[Outcome]) -> Problem | None:
    """The error for an input that the options mention, and that no model has."""
    # A model that failed early may be the one that has the input.
    if any(outcome.exit_code not in (DONE, KEPT) for outcome in outcomes):
        return None
    return _problem_for_unknown(options, {name for outcome in outcomes for name in outcome.inputs})


def _mistyped_input(options: Options, models: list[Path]) -> Problem | None:
    """The same error before any output is replaced. Keras models show their inputs only once they are exported."""
    if not _named_inputs(options) or any(map(is_saved, models)):
        return None
    try:
        inputs = {name for model in models for name in input_names_of(model)}
    except MaskfuseError:
        return None  # a bad model gets its own error, and may be the one that has the input
    return _problem_for_unknown(options, inputs)


def _named_inputs(options: Options) -> set[str]:
    """The inputs that the options mention."""
    return {*options.assume_binary, *(options.fix or {}), *(options.shapes or {}), *(options.time_axis or {})}


def _problem_for_unknown(options: Options, inputs: set[str]) -> Problem | None:
    unknown = _named_inputs(options) - inputs
    if not unknown:
        return None
    return problem_of(UsageError(f"none of the models has an input {min(unknown)!r}"))


def _json_entry(outcome: Outcome) -> dict[str, object]:
    """One model's entry in the JSON output of a command that was given several."""
    return {
        "input": str(outcome.model),
        "output": outcome.written,
        "exit_code": outcome.exit_code,
        **error_keys(outcome.problem),
        "report": outcome.document(),
    }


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


def _require_free(output: Path, models: set[_Identity], model_by_output: dict[_Identity, Path]) -> None:
    """Raises if the output is that of an earlier model, or is one of the models."""
    identities = _identities(output)
    for identity in identities:
        if other_model := model_by_output.get(identity):
            raise UsageError(f"its output {output} is also that of {other_model}; convert it on its own, with -o")
    if not models.isdisjoint(identities):
        raise UsageError(f"the output {output} is an input, which is never overwritten; name another folder with -o")


def _identities(path: Path) -> list[_Identity]:
    """The file need not exist. Its path is not enough, since on Windows and macOS names may differ in case."""
    identities: list[_Identity] = [os.path.realpath(path)]
    with contextlib.suppress(OSError):
        status = path.stat()
        identities.append((status.st_dev, status.st_ino))
    return identities
