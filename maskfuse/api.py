"""The functions that users call. docs/api.md describes their arguments, and options.py declares the options."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto

from maskfuse import advice
from maskfuse.errors import UsageError, contained
from maskfuse.files.load import Source, load
from maskfuse.keras.reference import check_saved
from maskfuse.opened import is_keras_file, opened, require_no_export_options, require_onnx_candidate
from maskfuse.options import BenchOptions, CheckOptions, ConvertOptions, InspectOptions, Options
from maskfuse.pipeline.bench import bench_models, bench_targets
from maskfuse.pipeline.compare import check_models
from maskfuse.report import Benchmark, Comparison, Inspection, Result
from maskfuse.runtime.child import kept_ready
from maskfuse.signatures import takes_fields_of


@dataclass(frozen=True)
class _ModelArgument:
    model: Source


@dataclass(frozen=True)
class _FuseArguments(ConvertOptions, _ModelArgument):
    # Named again since, unlike the other options, it may be given by position.
    check: bool = True
    opset: int | None = field(default=None, kw_only=True, metadata={"doc": "the opset to export a Keras file at"})
    expose_states: bool | None = field(
        default=None, kw_only=True, metadata={"doc": "for a Keras file: False freezes the states of stateful layers"}
    )


@takes_fields_of(_FuseArguments)
def fuse(arguments: _FuseArguments) -> Result:
    """Rewrites the recurrent layers of a model as native operators, and confirms the result.

    `model` is an `onnx.ModelProto`, which is not changed, or the path of an ONNX file, a Keras file or a SavedModel.
    `check=False` skips the confirmation. Nothing is written: call `save(path)` on the result.

    Raises ParityError if the result disagrees with the model, and MaskfuseError on bad input.
    """
    if isinstance(arguments.check, (str, os.PathLike)):
        path = os.fspath(arguments.check)
        raise UsageError(
            f"fuse writes no file, and its second argument is `check`; use Result.save(path), as in "
            f"fuse(model).save({path!r})"
        )
    options = Options.of(arguments)
    if not is_keras_file(arguments.model):
        require_no_export_options(arguments.opset, arguments.expose_states, options)
    with contained(), kept_ready(options.check):
        return opened(arguments.model).converted(options, arguments.opset, arguments.expose_states)


@dataclass(frozen=True)
class _InspectArguments(InspectOptions, _ModelArgument):
    pass


@takes_fields_of(_InspectArguments)
def inspect(arguments: _InspectArguments) -> Inspection:
    """Lists each recurrent layer, and whether it would fuse. Nothing is run or written.

    `model` is an `onnx.ModelProto`, or the path of an ONNX file, a Keras file or a SavedModel.
    """
    with contained():
        inspection, _ = opened(arguments.model).inspected(Options.of(arguments))
    return inspection


@dataclass(frozen=True)
class _CheckArguments(CheckOptions):
    a: Source
    b: Source


@takes_fields_of(_CheckArguments)
def check(arguments: _CheckArguments) -> Comparison:
    """Compares model `b` with the reference `a` on padded inputs. A disagreement is returned, not raised.

    Each is an `onnx.ModelProto` or the path of an ONNX file. `a` may also be the path of a Keras file or a SavedModel.
    """
    options = Options.of(arguments)
    with contained(), advice.given_in(options), kept_ready():
        require_onnx_candidate(arguments.b)
        reference = opened(arguments.a).content
        if isinstance(reference, Path):
            return check_saved(reference, load(arguments.b).model, options)
        return check_models(reference, load(arguments.b).model, options)


@dataclass(frozen=True)
class _BenchArguments(BenchOptions):
    a: Source
    b: Source | None = None


@takes_fields_of(_BenchArguments)
def bench(arguments: _BenchArguments) -> Benchmark:
    """Times two models in turns on the same padded inputs. `a` is the baseline.

    Each is an `onnx.ModelProto` or the path of an ONNX file. Without `b`, it times `a`, which may then be a Keras file,
    beside what each target makes of it. `fix`, `assume_binary` and `traced_on` are for that.
    """
    options = Options.of(arguments)
    with contained(), advice.given_in(options), kept_ready():
        if arguments.b is None:
            name = "model.onnx" if isinstance(arguments.a, ModelProto) else str(arguments.a)
            model, options = opened(arguments.a).as_onnx(options)
            return bench_targets(model, options, name, workload=arguments)
        if options.fix or options.assume_binary or options.traced_on:
            raise UsageError("fix, assume_binary and traced_on are for timing one model under each target")
        return bench_models(load(arguments.a).model, load(arguments.b).model, options, workload=arguments)
