"""What each command does with its arguments."""

from __future__ import annotations

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from maskfuse import api
from maskfuse.cli import render
from maskfuse.cli.exits import BAD_INPUT, DONE, KEPT, PARITY_FAILED, fail
from maskfuse.errors import MaskfuseError, ParityError
from maskfuse.files.load import load
from maskfuse.files.save import require_writable, save_model, write_bytes
from maskfuse.keras import convert_saved
from maskfuse.options import Options, Progress
from maskfuse.parity.user_inputs import npz_bytes
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.report import Report, Result

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")


def run(args: Namespace) -> int:
    return {"convert": _convert, "inspect": _inspect, "check": _check, "bench": _bench}[args.command](args)


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def _running(args: Namespace) -> dict[str, Any]:
    return {"provider": args.provider, "inputs": args.inputs, "shapes": dict(args.shape), "runtime": args.runtime}


def _options(args: Namespace, progress: Progress) -> Options:
    plain = ("check", "target", "atol", "rtol", "assume_binary", "repair", "stream", "tune", "batch", "threads")
    return Options(
        **{name: getattr(args, name) for name in plain}, **_running(args), fix=dict(args.fix), progress=progress
    )


def _default_output(model: Path) -> Path:
    model = model if model.name not in ("", "..") else model.resolve()
    stem = model.stem if model.suffix.lower() in (".onnx", *_KERAS_SUFFIXES) else model.name
    return model.with_name(f"{stem}.fused.onnx")


def _fuse(args: Namespace, output: Path) -> tuple[Result, bool]:
    """The result, and whether the source kept its data in files of their own."""
    inputs = [args.model, *([args.inputs] if args.inputs else [])]
    with render.progress() as progress:
        options = _options(args, progress)
        if args.model.is_dir() or args.model.suffix.lower() in _KERAS_SUFFIXES:
            require_writable(output, [*inputs, *args.model.glob("*.pb"), *args.model.glob("variables/*")])
            return convert_saved(args.model, args.opset, args.expose_states, options), False
        if args.opset is not None or args.expose_states:
            raise MaskfuseError("--opset and --expose-states are for Keras models; an ONNX file is already exported")
        loaded = load(args.model)
        require_writable(output, [*inputs, *loaded.data_files])
        return fuse_model(loaded.model, options), bool(loaded.data_files)


def _convert(args: Namespace) -> int:
    output: Path = args.output or _default_output(args.model)

    def show(report: Report, written: str | None) -> None:
        if args.json:
            _print_json({**report.to_dict(), "input": str(args.model), "output": written})
        else:
            render.report(report, written)

    try:
        result, external = _fuse(args, output)
    except ParityError as error:
        show(error.report, None)
        return fail(f"{error}; nothing was written", PARITY_FAILED)
    kept = sum(layer.status == "kept" for layer in result.report.layers)
    if args.strict and kept:
        show(result.report, None)
        return fail(f"{kept} of {len(result.report.layers)} loops kept under --strict; nothing was written", KEPT)
    save_model(result.model, output, external)
    show(result.report, str(output))
    return DONE


def _inspect(args: Namespace) -> int:
    result = api.inspect(
        args.model, target=args.target or "generic", fix=dict(args.fix), assume_binary=args.assume_binary
    )
    if args.json:
        _print_json(result.to_dict())
    else:
        render.inspection(result)
    return DONE


def _check(args: Namespace) -> int:
    a, b = load(args.a), load(args.b)
    if args.save_inputs:
        require_writable(args.save_inputs, [args.a, args.b, *a.data_files, *b.data_files])
    with render.progress() as progress:
        result = api.check(a.model, b.model, atol=args.atol, rtol=args.rtol, progress=progress, **_running(args))
    saved = None
    if args.save_inputs and result.failure:
        write_bytes(args.save_inputs, npz_bytes(result.failure.inputs))
        saved = str(args.save_inputs)
    if args.json:
        _print_json({**result.to_dict(), "saved_inputs": saved})
    else:
        render.comparison(result, saved)
    if result.parity.status == "not_run":
        return fail(f"the check could not run: {result.parity.detail}", BAD_INPUT)
    return DONE if result.passed else PARITY_FAILED


def _bench(args: Namespace) -> int:
    batches = [batch for group in args.batch for batch in group]
    timing = {name: getattr(args, name) for name in ("steps", "padding", "threads", "seconds")}
    with render.progress() as progress:
        result = api.bench(args.a, args.b, batches=batches, progress=progress, **timing, **_running(args))
    if args.json:
        _print_json(result.to_dict())
    else:
        render.benchmark(result)
    return DONE
