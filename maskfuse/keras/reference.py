"""A saved Keras model as the reference of `check`, for those who have no right ONNX file to compare with."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from maskfuse._text import one_line
from maskfuse.errors import MaskfuseError
from maskfuse.graph.analyse import analyse
from maskfuse.graph.skeleton import detach
from maskfuse.keras.agreement import against_keras
from maskfuse.keras.frameworks import silence, tensorflow
from maskfuse.keras.load import require_saved, trace_saved
from maskfuse.keras.states import are_exposed
from maskfuse.keras.trace import Arrays, Traced
from maskfuse.options import Options
from maskfuse.parity.compare import not_run
from maskfuse.parity.elsewhere import with_advice
from maskfuse.parity.input_usage import InputUsage
from maskfuse.parity.inputs import Generator, NoInputs
from maskfuse.parity.subject import Subject, counterparts
from maskfuse.parity.user_inputs import describe_sizes
from maskfuse.report import Comparison
from maskfuse.runtime.session import Runtime


def check_saved(path: Path, model: ModelProto, options: Options) -> Comparison:
    """Compares a model with a .keras file, an .h5 file or a SavedModel. Inputs and outputs go by the ONNX names."""
    require_saved(path, expose_states=False)
    subject = Subject(*detach(model), "the ONNX model")
    generator = Generator(analyse(subject.model, subject.large_weights), options)
    options.announce("loading the Keras model")
    with silence():
        traced = trace_saved(path, None if are_exposed(subject.inputs, subject.outputs) else False)
    for what, ours, theirs in (("inputs", subject.inputs, traced.inputs), ("outputs", subject.outputs, traced.outputs)):
        if len(ours) != len(theirs):
            raise MaskfuseError(f"the models have different {what}: Keras has {theirs}, and the ONNX model has {ours}")
    sources, specs = _onnx_names(traced.inputs, subject.inputs), _input_specs(traced)
    usages = {usage.name: usage for usage in generator.usages}
    for source, spec in zip(sources, specs, strict=True):
        _narrow(usages[source], spec)
    _borrow_padding([usages[source] for source in sources], traced)
    order = [_onnx_names(traced.outputs, subject.outputs).index(name) for name in subject.outputs]

    def run_keras(feeds: Arrays, eagerly: bool) -> list[Any]:
        arrays = (np.asarray(feeds[s], spec.dtype.as_numpy_dtype) for s, spec in zip(sources, specs, strict=True))
        with silence():
            outputs = traced.run(dict(zip(traced.inputs, arrays, strict=True)), eagerly)
        return [outputs[position] for position in order]

    options.announce("comparing with Keras")
    with Runtime(options.provider, name=options.runtime) as runtime:
        try:
            result = against_keras(runtime, run_keras, subject, generator.cases(), options)
        except NoInputs as error:
            result = not_run(options.provider, str(error))
    warnings = (*map(one_line, traced.warnings), *result.warnings)
    return with_advice(dataclasses.replace(result, warnings=warnings), model, options)


def _onnx_names(keras_names: list[str], onnx_names: list[str]) -> list[str]:
    """Exporters may add TensorFlow's `:0` to a name."""
    plain = {name.removesuffix(":0"): name for name in onnx_names}
    return counterparts([plain.get(name, name) for name in keras_names], onnx_names)


def _input_specs(traced: Traced) -> list[Any]:
    return list(tensorflow().nest.flatten(traced.function.structured_input_signature))


def _narrow(usage: InputUsage, spec: Any) -> None:
    """Inputs must suit both models."""
    if spec.shape.rank is None:
        return
    theirs = spec.shape.as_list()
    ours = theirs if usage.sizes is None else usage.sizes
    if len(ours) != len(theirs) or any(x and y and x != y for x, y in zip(ours, theirs, strict=True)):
        raise MaskfuseError(
            f"input {usage.name!r} is {describe_sizes(theirs)} for Keras, but {describe_sizes(ours)} for the ONNX model"
        )
    usage.sizes = [x or y for x, y in zip(ours, theirs, strict=True)]


def _borrow_padding(usages: list[InputUsage], traced: Traced) -> None:
    """An export that lost its mask does not show the padding value. Where Keras has only one, it must be that."""
    layers = traced.owner._flatten_layers() if hasattr(traced.owner, "_flatten_layers") else ()
    values = {float(layer.mask_value) for layer in layers if np.size(getattr(layer, "mask_value", ())) == 1}
    for usage in usages if len(values) == 1 else ():
        if usage.is_sequence and usage.padding is None and usage.vocabulary is None:
            usage.padding = min(values)
