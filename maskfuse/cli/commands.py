"""What each command does with its arguments. Each returns its exit code."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from maskfuse import api
from maskfuse.cli import render, terminal
from maskfuse.cli.arguments import given_options
from maskfuse.cli.batch import convert_all, output_folder
from maskfuse.cli.convert import convert_one, default_output
from maskfuse.cli.exits import BAD_INPUT, DONE, PARITY_FAILED, fail
from maskfuse.errors import UsageError
from maskfuse.files.load import Source, load
from maskfuse.files.save import require_writable, write_bytes
from maskfuse.keras import custom
from maskfuse.keras.load import files_of, is_saved
from maskfuse.options import Options
from maskfuse.parity.inputs.given import npz_bytes


def run(args: Namespace) -> int:
    commands = {"convert": _convert, "inspect": _inspect, "check": _check, "bench": _bench}
    if args.imports and not _has_keras_model(args):
        raise UsageError("--import is for Keras models; an ONNX file has no custom layers")
    with custom.imported(args.imports), terminal.logging_passes(args.verbose):
        return commands[args.command](args)


def _has_keras_model(args: Namespace) -> bool:
    """Whether the command was given a Keras file or a SavedModel, in a place where it takes one."""
    if args.command == "convert":
        return any(is_saved(model) for model in args.models)
    return is_saved(args.model if args.command == "inspect" else args.a)


def _convert(args: Namespace) -> int:
    options = Options(**given_options(args), is_shared=len(args.models) > 1)
    if (args.opset is not None or args.expose_states) and not _has_keras_model(args):
        message = "--opset and --expose-states are for Keras models; an ONNX file is already exported"
        if args.expose_states:
            message += ", and --stream makes its states inputs and outputs"
        raise UsageError(message)
    if len(args.models) > 1:
        return convert_all(args, options)
    model = args.models[0]
    outcome = convert_one(args, options, model, _output_path(model, args.output))
    if args.json:
        terminal.print_json(outcome.document())
    elif outcome.report:
        render.report(outcome.report, outcome.written)
    if outcome.error:
        return fail(outcome.error, outcome.status)
    return DONE


def _output_path(model: Path, requested: str | None) -> Path:
    """The file to write for a single model. `requested` is the value of `-o`, which may name a folder."""
    if requested is None:
        return default_output(model)
    if requested.endswith(("/", os.sep)) or Path(requested).is_dir():
        return output_folder(requested) / default_output(model).name
    return Path(requested)


def _inspect(args: Namespace) -> int:
    result = api.inspect(args.model, **given_options(args))
    if args.json:
        terminal.print_json(result.to_dict())
    else:
        render.inspection(result)
    return DONE


def _check(args: Namespace) -> int:
    if is_saved(args.b):
        raise UsageError(f"only the reference may be a Keras model: give {args.b} first, and an ONNX file second")
    loaded_a = None if is_saved(args.a) else load(args.a)
    loaded_b = load(args.b)
    if args.save_inputs:
        files_of_a = loaded_a.data_files if loaded_a else files_of(args.a)
        require_writable(args.save_inputs, [args.a, args.b, *files_of_a, *loaded_b.data_files])
    reference: Source = loaded_a.model if loaded_a else args.a
    with terminal.progress() as progress:
        result = api.check(reference, loaded_b.model, progress=progress, **given_options(args))

    saved = None
    if args.save_inputs and result.failure:
        write_bytes(args.save_inputs, npz_bytes(result.failure.inputs))
        saved = str(args.save_inputs)
    if args.json:
        terminal.print_json({**result.to_dict(), "saved_inputs": saved})
    else:
        render.comparison(result, saved)
    if result.parity.status == "not_run":
        return fail(f"the check could not run: {result.parity.detail}", BAD_INPUT)
    return DONE if result.passed else PARITY_FAILED


def _bench(args: Namespace) -> int:
    with terminal.progress() as progress:
        result = api.bench(args.a, args.b, progress=progress, **given_options(args))
    if args.json:
        terminal.print_json(result.to_dict())
    else:
        render.benchmark(result)
    return DONE
