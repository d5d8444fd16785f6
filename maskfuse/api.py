"""The functions that users call. docs/api.md describes their arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto

from maskfuse.errors import MaskfuseError, contained
from maskfuse.files.load import Source, load
from maskfuse.keras import export_saved
from maskfuse.keras.load import is_saved
from maskfuse.keras.reference import check_saved
from maskfuse.options import Inputs, MaskedSteps, Options, Progress, Shapes
from maskfuse.pipeline.bench import Workload, bench_models, bench_targets
from maskfuse.pipeline.compare import check_models
from maskfuse.pipeline.fuse import fuse_model, inspect_model
from maskfuse.report import Benchmark, Comparison, Inspection, Result


def fuse(
    model: Source,
    check: bool = True,
    *,
    target: str | None = None,
    provider: str = "cpu",
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    progress: Progress | None = None,
    runtime: str = "onnxruntime",
    fix: Shapes | None = None,
    assume_binary: Sequence[str] = (),
    repair: bool = False,
    stream: bool = False,
    tune: bool = False,
    batch: int | None = None,
    threads: int | None = None,
    traced_on: str | None = None,
    add_mask: str | Sequence[str] | None = None,
    int8: bool = False,
    time_axis: Mapping[str, int] | None = None,
    masked_steps: MaskedSteps | None = None,
) -> Result:
    """Rewrites the recurrent layers of a model, or of the file at a path, as native operators.

    The argument is not changed. Raises ParityError if the result disagrees with it, and MaskfuseError on bad input.
    """
    options = Options.among(locals())
    return fuse_model(load(model).model, options)


def inspect(
    model: Source,
    *,
    target: str = "generic",
    fix: Shapes | None = None,
    assume_binary: Sequence[str] = (),
    traced_on: str | None = None,
) -> Inspection:
    """Lists each recurrent layer, and whether it would fuse. Nothing is run or written.

    `model` may also be the path of a Keras file or of a SavedModel.
    """
    options = Options.among(locals())
    return inspect_model(*_as_onnx(model, options))


def check(
    a: Source,
    b: Source,
    *,
    provider: str = "cpu",
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    progress: Progress | None = None,
    runtime: str = "onnxruntime",
) -> Comparison:
    """Compares model `b` with the reference `a` on padded inputs. A disagreement is returned, not raised.

    `a` may also be the path of a Keras file or of a SavedModel.
    """
    options = Options.among(locals())
    with contained():
        if isinstance(a, (str, os.PathLike)) and is_saved(Path(a)):
            return check_saved(Path(a), load(b).model, options)
        return check_models(load(a).model, load(b).model, options)


def bench(
    a: Source,
    b: Source | None = None,
    *,
    batches: Sequence[int] = (1, 32, 256),
    steps: int | None = None,
    padding: str = "end",
    threads: int = 1,
    seconds: float = 1.0,
    provider: str = "cpu",
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    progress: Progress | None = None,
    runtime: str = "onnxruntime",
    fix: Shapes | None = None,
    assume_binary: Sequence[str] = (),
    traced_on: str | None = None,
) -> Benchmark:
    """Times two models in turns on the same padded inputs, for at least `seconds` at each batch size.

    Without `b`, it times `a` beside what each target makes of it. The last three arguments are for that.
    """
    workload = Workload(batches, steps, padding, threads, seconds)
    options = Options.among(locals())
    with contained():
        if b is None:
            name = "model.onnx" if isinstance(a, ModelProto) else str(a)
            return bench_targets(*_as_onnx(a, options), name, workload)
        if fix or assume_binary or traced_on:
            raise MaskfuseError("fix, assume_binary and traced_on are for timing one model under each target")
        return bench_models(load(a).model, load(b).model, options, workload)


def _as_onnx(model: Source, options: Options) -> tuple[ModelProto, Options]:
    if isinstance(model, (str, os.PathLike)) and is_saved(Path(model)):
        return export_saved(Path(model), options)
    return load(model).model, options
