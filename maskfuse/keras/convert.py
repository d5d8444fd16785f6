"""Converts a Keras model: traces it, exports it, fuses the export, and compares the result with Keras."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from maskfuse import advice
from maskfuse._text import one_line
from maskfuse.errors import ParityError
from maskfuse.graph.model import Model
from maskfuse.keras.agreement import compare_at_other_sizes, compare_with_keras
from maskfuse.keras.export import export, has_cudnn, require_no_cudnn, require_usable_opset
from maskfuse.keras.frameworks import silence
from maskfuse.keras.gate_order import with_build_of
from maskfuse.keras.load import require_saved, trace_saved
from maskfuse.keras.trace import Arrays, Traced, trace_model
from maskfuse.options import ConvertOptions, Options
from maskfuse.parity.compare import worst
from maskfuse.pipeline.fuse import fuse_model
from maskfuse.pipeline.interface import interface_changes
from maskfuse.pipeline.resize import frees_sizes, options_for
from maskfuse.report import Parity, Result
from maskfuse.runtime.child import kept_ready
from maskfuse.signatures import takes_fields_of

# Makes the context that TensorFlow's code runs in. The command line uses one that silences TensorFlow.
TensorFlowContext = Callable[[], contextlib.AbstractContextManager[None]]

# A warning points at the caller of `from_keras`, above `trace`, `_export`, `from_keras` and its decorator.
_LEVEL_OF_CALLER = 5


class _Export(NamedTuple):
    traced: Traced
    model: ModelProto
    # The user's options, with what tracing has shown.
    options: Options


@dataclass(frozen=True)
class _FromKerasArguments(ConvertOptions):
    model: Any
    input_signature: Any = None
    opset: int | None = None
    expose_states: bool | None = field(default=None, kw_only=True)


@takes_fields_of(_FromKerasArguments)
def from_keras(arguments: _FromKerasArguments) -> Result:
    """Export a Keras model, fuse its recurrent layers, and compare the result with Keras on padded inputs.

    `model` is a Keras model in memory; `fuse` takes files.
    `input_signature` holds a `tf.TensorSpec` for each input, and defaults to the inputs that the model declares.
    `opset` defaults to tf2onnx's, and is never raised. Each state of a stateful layer becomes an input and an output,
    unless `expose_states` is False. The model and its states are not changed.

    Raises `ParityError` if a check fails, saying whether the export or the rewrite is at fault, and
    `MaskfuseError` if the model cannot be exported.
    """
    options = Options.of(arguments)

    def trace() -> Traced:
        traced = trace_model(arguments.model, arguments.input_signature, arguments.expose_states, options.stream)
        for warning in traced.warnings:
            warnings.warn(one_line(warning), stacklevel=_LEVEL_OF_CALLER)
        return traced

    with advice.given_in(options), advice.given(advice.KERAS_MODEL), kept_ready(options.check):
        exported = _export(trace, arguments.opset, options, contextlib.nullcontext)
        return _fuse_and_compare(exported, contextlib.nullcontext)


def convert_saved(path: Path, opset: int | None, expose_states: bool | None, options: Options) -> Result:
    """The command line's `from_keras`, for a .keras file, an .h5 file or a SavedModel folder. It prints nothing."""
    require_saved(path, expose_states)
    exported = _export(lambda: trace_saved(path, expose_states, options.stream), opset, options, silence)
    return _fuse_and_compare(exported, silence)


def export_saved(path: Path, options: Options) -> tuple[ModelProto, Options]:
    """The plain export of a saved Keras model, and the options with what tracing the model has shown."""
    require_saved(path, None)
    exported = _export(lambda: trace_saved(path, None, options.stream), None, options, silence)
    return exported.model, exported.options


def _export(trace: Callable[[], Traced], opset: int | None, options: Options, around_tf: TensorFlowContext) -> _Export:
    """Traces a Keras model and exports it with tf2onnx. The result also has the options for fusing that export."""
    options.announce("exporting with tf2onnx")
    with around_tf():
        require_usable_opset(opset)
        traced = trace()
        model = export(traced, opset)
    if has_cudnn(model):
        options = with_build_of(traced.function, options)
    options = options.for_inputs([value.name for value in model.graph.input])
    return _Export(traced, model, replace(options, may_raise_opset=False))


def _fuse_and_compare(exported: _Export, around_tf: TensorFlowContext) -> Result:
    """Fuses the export, and adds the comparison with Keras and the warnings of tracing to the report."""
    result = fuse_model(exported.model, exported.options)
    require_no_cudnn(result)
    parity = _parity_with_keras(exported, result.model, around_tf)
    report = replace(
        result.report,
        interface=interface_changes(exported.model.graph, result.model.graph, added=exported.traced.states),
        keras=parity,
        warnings=(*result.report.warnings, *map(one_line, exported.traced.warnings)),
        faults=(*result.report.faults, *exported.traced.faults),
    )
    if parity.status == "failed":
        raise ParityError(str(parity.detail), report)
    for key, value in exported.traced.metadata.items():
        result.model.metadata_props.add(key=key, value=value)
    return Result(result.model, report)


def _parity_with_keras(exported: _Export, fused: ModelProto, around_tf: TensorFlowContext) -> Parity:
    """Compares the converted model with Keras, or only its export if the options change the results on purpose.

    If sizes were freed, the export is compared at the old sizes, and the converted model at other ones.
    """
    options = exported.options
    if not options.check:
        return Parity("not_run", detail="the check was turned off")

    def run_keras(feeds: Arrays, eagerly: bool) -> list[Any]:
        with around_tf():
            return exported.traced.run(feeds, eagerly)

    options.announce("comparing with Keras")
    # A model that was changed on purpose has been compared with the export, so only the export is compared with Keras.
    differs_on_purpose = options.stream or bool(options.masks) or options.int8
    source = Model.of(exported.model)
    if not frees_sizes(source, options):
        return compare_with_keras(run_keras, exported.model, None if differs_on_purpose else fused, options)
    at_old_sizes = compare_with_keras(run_keras, exported.model, None, options_for(source, options))
    run_at_any_size = exported.traced.run_at_any_size
    if at_old_sizes.status != "passed" or differs_on_purpose or run_at_any_size is None:
        return at_old_sizes

    def run_resized(feeds: Arrays) -> list[Any]:
        with around_tf():
            return run_at_any_size(feeds)

    at_new_sizes = compare_at_other_sizes(run_resized, fused, options_for(Model.of(fused), options))
    # A layer may hold the old sizes itself, as a Reshape does, and then Keras cannot be asked.
    return at_old_sizes if at_new_sizes.status == "not_run" else worst([at_old_sizes, at_new_sizes])
