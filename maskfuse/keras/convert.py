"""trace -> export -> fuse -> compare with Keras."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from maskfuse._text import one_line
from maskfuse.errors import ParityError
from maskfuse.keras.agreement import compare_with_keras
from maskfuse.keras.export import export, has_cudnn, require_no_cudnn, require_usable_opset
from maskfuse.keras.frameworks import silence
from maskfuse.keras.gate_order import with_build_of
from maskfuse.keras.load import require_saved, trace_saved
from maskfuse.keras.trace import Arrays, Traced, trace_model
from maskfuse.options import Inputs, MaskedSteps, Options, Progress, Shapes
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.report import Parity, Result

Surroundings = Callable[[], contextlib.AbstractContextManager[None]]


def from_keras(
    model: Any,
    input_signature: Any = None,
    opset: int | None = None,
    *,
    expose_states: bool | None = None,
    check: bool = True,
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
    """Export a Keras model, fuse its recurrent layers, and compare the result with Keras on padded inputs.

    `input_signature` holds a `tf.TensorSpec` for each input, and defaults to the inputs that the model declares.
    `opset` defaults to tf2onnx's, and is never raised. Each state of a stateful layer becomes an input and an output,
    unless `expose_states` is False. The other options are those of `fuse`. The model and its states are not changed.

    Raises `ParityError` if a check fails, saying whether the export or the rewrite is at fault, and
    `MaskfuseError` if the model cannot be exported.
    """
    options = Options.among(locals())

    def trace() -> Traced:
        traced = trace_model(model, input_signature, expose_states, stream)
        for warning in traced.warnings:
            warnings.warn(one_line(warning), stacklevel=5)
        return traced

    return _convert(trace, opset, options, contextlib.nullcontext)


def convert_saved(path: Path, opset: int | None, expose_states: bool | None, options: Options) -> Result:
    """The command line's `from_keras`, for a .keras file, an .h5 file or a SavedModel folder. It prints nothing."""
    require_saved(path, expose_states)
    return _convert(lambda: trace_saved(path, expose_states, options.stream), opset, options, silence)


def export_saved(path: Path, options: Options) -> tuple[ModelProto, Options]:
    """The plain export, and the options with what tracing it has shown."""
    require_saved(path, None)
    return _export(lambda: trace_saved(path, None), None, options, silence)[1:]


def _export(
    trace: Callable[[], Traced], opset: int | None, options: Options, around_tf: Surroundings
) -> tuple[Traced, ModelProto, Options]:
    options.announce("exporting with tf2onnx")
    with around_tf():
        require_usable_opset(opset)
        traced = trace()
        exported = export(traced, opset)
    if has_cudnn(exported):
        options = with_build_of(traced.function, options)
    options = options.for_inputs([value.name for value in exported.graph.input])
    return traced, exported, dataclasses.replace(options, may_raise_opset=False)


def _convert(trace: Callable[[], Traced], opset: int | None, options: Options, around_tf: Surroundings) -> Result:
    traced, exported, options = _export(trace, opset, options, around_tf)
    result = fuse_model(exported, options)
    require_no_cudnn(result)

    def run_keras(feeds: Arrays, eagerly: bool) -> list[Any]:
        with around_tf():
            return traced.run(feeds, eagerly)

    parity = Parity("not_run", detail="the check was turned off")
    if options.check:
        options.announce("comparing with Keras")
        # These change the model on purpose, and it was compared with the export.
        differs = options.stream or bool(options.masks) or options.int8
        parity = compare_with_keras(run_keras, exported, None if differs else result.model, options)
    notes = (*result.report.warnings, *map(one_line, traced.warnings))
    faults = (*result.report.faults, *traced.faults)
    report = dataclasses.replace(result.report, keras=parity, warnings=notes, faults=faults)
    if parity.status == "failed":
        raise ParityError(str(parity.detail), report)
    return Result(result.model, report)
