"""What each command does with its arguments. Each returns its exit code."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from maskfuse import api, render
from maskfuse.cli import terminal
from maskfuse.cli.arguments import given_options
from maskfuse.cli.batch import convert_all, for_each_model, output_folder
from maskfuse.cli.convert import convert_one, default_output
from maskfuse.cli.exits import BAD_INPUT, DONE, PARITY_FAILED, Problem, error_keys, fail
from maskfuse.cli.outcome import Outcome
from maskfuse.errors import ParityError, UncheckedError, UsageError
from maskfuse.files.save import require_writable, write_bytes
from maskfuse.keras import custom
from maskfuse.keras.load import is_saved
from maskfuse.opened import opened, require_no_export_options, require_onnx_candidate
from maskfuse.options import Options
from maskfuse.parity.inputs.given import npz_bytes
from maskfuse.report import Parity


def run(args: Namespace) -> int:
    commands = {"convert": _convert, "inspect": _inspect, "check": _check, "bench": _bench}
    if args.imports and not _has_keras_model(args):
        raise UsageError("--import is for Keras models; an ONNX file has no custom layers")
    with custom.imported(args.imports), terminal.logging_passes(args.verbose):
        return commands[args.command](args)


def _has_keras_model(args: Namespace) -> bool:
    """Whether the command was given a Keras file or a SavedModel, in a place where it takes one."""
    models = args.models if "models" in args else [args.a]
    return any(is_saved(model) for model in models)


def _convert(args: Namespace) -> int:
    """Converts one model or several, writes the results, and prints their reports."""
    options = Options(**given_options(args), is_shared=len(args.models) > 1)
    if not _has_keras_model(args):
        require_no_export_options(args.opset, args.expose_states, options)
    if len(args.models) > 1:
        return convert_all(args, options)
    model = args.models[0]
    return _report_one(args, convert_one(args, options, model, _output_path(model, args.output)))


def _report_one(args: Namespace, outcome: Outcome) -> int:
    """Prints what has become of a command's only model, and returns the exit code."""
    if args.json:
        terminal.print_json(outcome.document())
    elif not args.quiet:
        terminal.show(outcome.text())
    return fail(outcome.problem) if outcome.problem else DONE


def _output_path(model: Path, requested: str | None) -> Path:
    """The file to write for a single model. `requested` is the value of `-o`, which may name a folder."""
    if requested is None:
        return default_output(model)
    if requested.endswith(("/", os.sep)) or Path(requested).is_dir():
        return output_folder(requested) / default_output(model).name
    return Path(requested)


def _inspect(args: Namespace) -> int:
    """Prints the recurrent layers of one model or several, and whether they would fuse."""
    options = Options(**given_options(args), is_shared=len(args.models) > 1)

    def inspect_one(path: Path) -> Outcome:
        inspection, inputs = opened(path).inspected(options)
        return Outcome(path, inspection, inputs=inputs)

    if len(args.models) > 1:
        return for_each_model(args, options, inspect_one, "inspected")
    return _report_one(args, inspect_one(args.models[0]))


def _check(args: Namespace) -> int:
    """Compares model B with model A, prints the verdict, and saves the failing inputs if asked to."""
    require_onnx_candidate(args.b)
    reference = opened(args.a)
    candidate = opened(args.b)
    if args.save_inputs:
        require_writable(args.save_inputs, [*reference.files, *candidate.files])
    with terminal.progress(args.quiet) as progress:
        result = api.check(reference.content, candidate.content, progress=progress, **given_options(args))

    saved = None
    if args.save_inputs and result.failure:
        write_bytes(args.save_inputs, npz_bytes(result.failure.inputs))
        saved = str(args.save_inputs)
    problem = _problem_of_check(result.parity)
    if args.json:
        terminal.print_json({**result.to_dict(), "saved_inputs": saved, **error_keys(problem)})
    elif not args.quiet:
        terminal.show(render.comparison(result, saved))
    if problem is None:
        return DONE
    # A disagreement is the answer of this command, and only needs an error's line where no report has shown it.
    if problem.exit_code == PARITY_FAILED and not args.quiet:
        return PARITY_FAILED
    return fail(problem)


def _problem_of_check(parity: Parity) -> Problem | None:
    if parity.status == "not_run":
        return Problem(UncheckedError.code, f"the check could not run: {parity.detail}", BAD_INPUT)
    if parity.status == "failed":
        return Problem(ParityError.code, f"parity failed: {parity.detail}", PARITY_FAILED)
    return None


def _bench(args: Namespace) -> int:
    """Times two models, or one under each target, and prints the timings."""
    with terminal.progress(args.quiet) as progress:
        result = api.bench(args.a, args.b, progress=progress, **given_options(args))
    if args.json:
        terminal.print_json(result.to_dict())
    else:
        terminal.show(render.benchmark(result))
    return DONE
