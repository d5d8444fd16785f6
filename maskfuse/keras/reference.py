"""A saved Keras model as the reference of `check`, for those who have no right ONNX file to compare with."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from maskfuse._text import one_line
from maskfuse.errors import UsageError
from maskfuse.graph.model import Model
from maskfuse.keras.agreement import against_keras
from maskfuse.keras.frameworks import silence, tensorflow
from maskfuse.keras.load import require_saved, trace_saved
from maskfuse.keras.states import are_exposed
from maskfuse.keras.trace import Arrays, Traced
from maskfuse.options import Options
from maskfuse.parity.elsewhere import with_advice
from maskfuse.parity.inputs.generator import Generator
from maskfuse.parity.inputs.usage import InputUsage
from maskfuse.parity.runners import counterparts
from maskfuse.pipeline.compare import is_coarse
from maskfuse.report import Comparison


def check_saved(path: Path, proto: ModelProto, options: Options) -> Comparison:
    """Compares a model with a .keras file, an .h5 file or a SavedModel. Inputs and outputs go by the ONNX names."""
    require_saved(path, expose_states=False)
    model = Model.of(proto)
    inputs = list(model.inputs)
    generator = Generator(model, options)
    options.announce("loading the Keras model")
    # Keras' states become inputs only if the ONNX model's are.
    expose_states = None if are_exposed(inputs, model.outputs) else False
    with silence():
        traced = trace_saved(path, expose_states)
    _require_as_many("inputs", traced.inputs, inputs)
    _require_as_many("outputs", traced.outputs, model.outputs)
    # These two lists are in the order of Keras' inputs.
    onnx_inputs = _onnx_names(traced.inputs, inputs)
    specs = _input_specs(traced)
    usages = {usage.name: usage for usage in generator.usages}
    for name, spec in zip(onnx_inputs, specs, strict=True):
        sizes = None if spec.shape.rank is None else spec.shape.as_list()
        usages[name].narrow(sizes, "the ONNX model", "Keras")
    _borrow_padding([usages[name] for name in onnx_inputs], traced)
    onnx_outputs = _onnx_names(traced.outputs, model.outputs)
    order = [onnx_outputs.index(name) for name in model.outputs]

    def run_keras(feeds: Arrays, eagerly: bool) -> list[Any]:
        """Runs the Keras model on feeds that have the ONNX model's names, and returns the outputs in its order."""
        with silence():
            keras_feeds = {
                keras_name: np.asarray(feeds[onnx_name], spec.dtype.as_numpy_dtype)
                for keras_name, onnx_name, spec in zip(traced.inputs, onnx_inputs, specs, strict=True)
            }
            outputs = traced.run(keras_feeds, eagerly)
        return [outputs[position] for position in order]

    options.announce("comparing with Keras")
    result = against_keras(run_keras, model, generator, options, is_coarse(model, options))
    warnings = (*map(one_line, traced.warnings), *result.warnings)
    return with_advice(dataclasses.replace(result, warnings=warnings), model, options)


def _require_as_many(what: str, keras_names: list[str], onnx_names: list[str]) -> None:
    if len(keras_names) != len(onnx_names):
        raise UsageError(
            f"the models have different {what}: Keras has {keras_names}, and the ONNX model has {onnx_names}"
        )


def _onnx_names(keras_names: list[str], onnx_names: list[str]) -> list[str]:
    """For each of Keras' names, the ONNX model's. Exporters may add TensorFlow's `:0` to a name."""
    plain = {name.removesuffix(":0"): name for name in onnx_names}
    return counterparts([plain.get(name, name) for name in keras_names], onnx_names)


def _input_specs(traced: Traced) -> list[Any]:
    return list(tensorflow().nest.flatten(traced.function.structured_input_signature))


def _borrow_padding(usages: list[InputUsage], traced: Traced) -> None:
    """An export that lost its mask does not show the padding value. Where Keras has only one, it must be that."""
    layers = traced.owner._flatten_layers() if hasattr(traced.owner, "_flatten_layers") else ()
    values = {float(layer.mask_value) for layer in layers if np.size(getattr(layer, "mask_value", ())) == 1}
    if len(values) != 1:
        return
    (mask_value,) = values
    for usage in usages:
        if usage.is_sequence and usage.padding is None and usage.vocabulary is None:
            usage.padding = mask_value
