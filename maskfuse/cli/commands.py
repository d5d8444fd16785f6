"""What each command does with its arguments."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from maskfuse import api
from maskfuse.cli import render
from maskfuse.cli.batch import convert_all, output_folder
from maskfuse.cli.convert import convert_one, default_output, options_of, running
from maskfuse.cli.exits import BAD_INPUT, DONE, PARITY_FAILED, fail
from maskfuse.errors import MaskfuseError
from maskfuse.files.load import load
from maskfuse.files.save import require_writable, write_bytes
from maskfuse.keras import custom
from maskfuse.keras.load import files_of, is_saved
from maskfuse.parity.inputs.given import npz_bytes


def run(args: Namespace) -> int:
    command = {"convert": _convert, "inspect": _inspect, "check": _check, "bench": _bench}[args.command]
    imports = getattr(args, "imports", [])
    if imports and not any(map(is_saved, getattr(args, "models", None) or [getattr(args, "model", None) or args.a])):
        raise MaskfuseError("--import is for Keras models; an ONNX file has no custom layers")
    with custom.imported(imports):
        return command(args)


def _convert(args: Namespace) -> int:
    options_of(args, None)  # a bad option is one error, not one for each model
    if (args.opset is not None or args.expose_states) and not any(map(is_saved, args.models)):
        advice = ", and --stream makes its states inputs and outputs" if args.expose_states else ""
        raise MaskfuseError(
            f"--opset and --expose-states are for Keras models; an ONNX file is already exported{advice}"
        )
    if len(args.models) > 1:
        return convert_all(args)
    [model] = args.models
    output = Path(args.output or default_output(model))
    if args.output and (args.output.endswith(("/", os.sep)) or output.is_dir()):
        output = output_folder(args.output) / default_output(model).name
    outcome = convert_one(args, model, output)
    if args.json:
        render.document(outcome.document())
    elif outcome.report:
        render.report(outcome.report, outcome.written)
    return fail(outcome.error, outcome.status) if outcome.error else DONE


def _facts(args: Namespace) -> dict[str, Any]:
    return {"fix": dict(args.fix), "assume_binary": args.assume_binary, "traced_on": args.traced_on}


def _inspect(args: Namespace) -> int:
    result = api.inspect(args.model, target=args.target or "generic", **_facts(args))
    if args.json:
        render.document(result.to_dict())
    else:
        render.inspection(result)
    return DONE


def _check(args: Namespace) -> int:
    if is_saved(args.b):
        raise MaskfuseError(f"only the reference may be a Keras model: give {args.b} first, and an ONNX file second")
    a, b = None if is_saved(args.a) else load(args.a), load(args.b)
    if args.save_inputs:
        require_writable(args.save_inputs, [args.a, args.b, *(a.data_files if a else files_of(args.a)), *b.data_files])
    with render.progress() as progress:
        result = api.check(
            a.model if a else args.a, b.model, atol=args.atol, rtol=args.rtol, progress=progress, **running(args)
        )
    saved = None
    if args.save_inputs and result.failure:
        write_bytes(args.save_inputs, npz_bytes(result.failure.inputs))
        saved = str(args.save_inputs)
    if args.json:
        render.document({**result.to_dict(), "saved_inputs": saved})
    else:
        render.comparison(result, saved)
    if result.parity.status == "not_run":
        return fail(f"the check could not run: {result.parity.detail}", BAD_INPUT)
    return DONE if result.passed else PARITY_FAILED


def _bench(args: Namespace) -> int:
    batches = [batch for group in args.batch for batch in group]
    timing = {name: getattr(args, name) for name in ("steps", "padding", "threads", "seconds")}
    with render.progress() as progress:
        result = api.bench(
            args.a, args.b, batches=batches, progress=progress, **timing, **running(args), **_facts(args)
        )
    if args.json:
        render.document(result.to_dict())
    else:
        render.benchmark(result)
    return DONE
