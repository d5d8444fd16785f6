"""A Keras model or a SavedModel as one TensorFlow function of flat, named tensors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from maskfuse import advice
from maskfuse._text import one_line
from maskfuse.errors import MaskfuseError, SetupError, UsageError
from maskfuse.graph.model import STATE_SUFFIX
from maskfuse.keras import layers, states
from maskfuse.keras.frameworks import failing_as, tensorflow
from maskfuse.keras.signature import distinct, output_names, signature_of
from maskfuse.keras.text import from_ids_on
from maskfuse.keras.tf_graph import operations_behind
from maskfuse.report import Fault

Arrays = Mapping[str, Any]

_NOTHING_TO_EXPOSE = "expose_states (--expose-states) found nothing to expose, as no layer has stateful=True"
_USE_STREAM = ". To run any model in chunks, use stream=True (--stream)"
_FROZEN = "the model is stateful, but its states are not exposed: every run starts from the state that it has now"


@dataclass(frozen=True)
class Traced:
    """`function` is what gets exported. `run(feeds, eagerly)` computes its outputs on the CPU, and changes no state."""

    name: str
    owner: Any  # keeps the variables and lookup tables alive
    function: Any
    inputs: list[str]
    outputs: list[str]
    run: Callable[[Arrays, bool], list[Any]]
    warnings: tuple[str, ...] = ()
    # Each of these is among the warnings too.
    faults: tuple[Fault, ...] = ()
    # Like an eager `run`, but without holding the inputs to the sizes that they declare. A SavedModel has none.
    run_at_any_size: Callable[[Arrays], list[Any]] | None = None
    # What the ONNX model's metadata is to hold.
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The names of the inputs and outputs that stand for the states of stateful layers.
    states: Sequence[str] = ()


def trace_model(model: Any, input_signature: Any, expose_states: bool | None, stream: bool = False) -> Traced:
    """By default, states are exposed unless the export is to be streamed, which exposes them later."""
    tf = tensorflow()
    exposing = expose_states
    if exposing is None:
        exposing = not stream
    _require_tensorflow_keras(model)
    with failing_as("input_signature does not fit the model", UsageError):
        signature = signature_of(model, input_signature)

    def call(*inputs: Any) -> Any:
        with layers.without_cudnn(model), layers.with_steps_as_rows(model):
            return model(*signature.nested(inputs), training=False)

    with failing_as(f"Keras cannot trace the model {model.name}", MaskfuseError), tf.device("/cpu:0"):
        if not model.built:
            tf.function(call).get_concrete_function(*signature.specs.values())  # creates the weights and the states
        cut = from_ids_on(model, call, signature.specs)
        specs = list(cut.specs.values())
        stateful = layers.stateful_layers(model)
        variables = [variable for layer in stateful for variable in layers.state_variables(layer)]
        current_states = [tf.constant(variable.numpy()) for variable in variables]
        # Only a call shows how the outputs are nested, so `forward` fills this in.
        names_of_outputs: list[str] = []

        def forward(*inputs: Any) -> list[Any]:
            """Takes the model's inputs and then any exposed states, and gives its outputs and then those states."""
            starts = list(inputs[len(specs) :])
            if not exposing:
                # New constants become part of the graph, where the tensors outside would be captured as inputs.
                starts = [tf.constant(value.numpy()) for value in current_states]
            with layers.starting_from(stateful, starts) as carried:
                outputs = cut.call(*inputs[: len(specs)])
            names_of_outputs[:] = output_names(model, outputs)
            results = list(tf.nest.flatten(outputs))
            if exposing:
                results += [state.value for state in carried]
            return results

        state_specs = []
        if exposing:
            state_specs = [tf.TensorSpec(value.shape, value.dtype) for value in current_states]

        def trace() -> Any:
            return tf.function(forward).get_concrete_function(*specs, *state_specs)

        function = trace()
        droppers = _losing_masks(model, function, trace)

    # The states of recurrent layers are plain tensors by now, so what is still assigned is some other variable.
    lost = states.assignments(function)
    if expose_states is not False:
        states.require_none_lost(lost)
    state_names = states.state_names(stateful) if exposing else []
    inputs = distinct([*cut.specs, *state_names])
    state_outputs = [name + STATE_SUFFIX for name in state_names]
    outputs = distinct([*names_of_outputs, *state_outputs], taken=inputs)

    def run(feeds: Arrays, eagerly: bool) -> list[Any]:
        compute = forward if eagerly else function
        with tf.device("/cpu:0"), _restoring(function.variables if lost else ()):
            tensors = [tf.constant(feeds[name]) for name in inputs]
            results = compute(*tensors)
        return [value.numpy() for value in results]

    def run_at_any_size(feeds: Arrays) -> list[Any]:
        with _without_declared_sizes(model):
            return run(feeds, eagerly=True)

    warnings = list(cut.warnings)
    if lost or (stateful and not exposing and not stream):
        warnings.append(_FROZEN)
    if expose_states and not stateful:
        warnings.append(_NOTHING_TO_EXPOSE + advice.unless_given("stream", _USE_STREAM))
    faults = []
    if droppers:
        faults.append(Fault("lost-mask", one_line(_lost_mask_warning(droppers))))
    warnings += [fault.warning for fault in faults]
    return Traced(
        model.name,
        model,
        function,
        inputs,
        outputs,
        run,
        tuple(warnings),
        tuple(faults),
        run_at_any_size,
        cut.metadata,
        states=[*inputs[len(cut.specs) :], *outputs[len(names_of_outputs) :]],
    )


@contextlib.contextmanager
def _without_declared_sizes(model: Any) -> Iterator[None]:
    """Lets a functional model, and each one inside it, take other sizes than those of its `Input` layers."""
    with contextlib.ExitStack() as undo:
        for part in model._flatten_layers():
            if hasattr(part, "layers") and "_manual_input_spec" not in vars(part):
                # Keras 2 and 3 both read this attribute before they derive a specification from the inputs.
                vars(part)["_manual_input_spec"] = None
                undo.callback(vars(part).pop, "_manual_input_spec")
        yield


@contextlib.contextmanager
def _restoring(variables: Sequence[Any]) -> Iterator[None]:
    """Afterwards, gives the variables back the values that they have now."""
    with contextlib.ExitStack() as undo:
        for variable in variables:
            undo.callback(variable.assign, variable.numpy())
        yield


def _losing_masks(model: Any, function: Any, trace_again: Callable[[], Any]) -> list[str]:
    """The names of the layers that drop a mask which a later layer would use.

    That shows when the model is traced again with the masks passed on: more operations then lead to its outputs.
    """
    droppers = layers.mask_droppers(model)
    if not droppers:
        return []
    try:
        with layers.passing_masks_on(droppers):
            with_masks = trace_again()
    except Exception:  # a layer rejects the mask, so the model cannot have been meant to keep it
        return []
    if len(operations_behind(with_masks)) == len(operations_behind(function)):
        return []
    # A Bidirectional is named, and its two halves are not.
    halves = [getattr(layer, side, None) for layer in droppers for side in ("forward_layer", "backward_layer")]
    return [layer.name for layer in droppers if layer not in halves]


def _lost_mask_warning(droppers: list[str]) -> str:
    return (
        f"Keras 3.16 does not pass the mask on from {', '.join(droppers)}, so a later layer reads the padding, and the "
        "result does the same. If the weights were trained with another Keras, convert the file that it saved, or set "
        "supports_masking = True on each such layer and call from_keras"
    )


def _require_tensorflow_keras(model: Any) -> None:
    """Raises unless the object is a Keras model on the TensorFlow backend."""
    if not (hasattr(model, "_flatten_layers") and callable(model) and not isinstance(model, type)):
        message = f"from_keras takes a Keras model, not {type(model).__name__}"
        if isinstance(model, (str, os.PathLike)):
            message += "; maskfuse.fuse takes the path of a Keras file"
        raise UsageError(message)
    if not isinstance(model, tensorflow().__internal__.tracking.AutoTrackable):
        raise SetupError("tf2onnx needs Keras on its TensorFlow backend: set KERAS_BACKEND=tensorflow")


def trace_saved_model(name: str, loaded: Any, expose_states: bool | None, stream: bool) -> Traced:
    """Describes the serving function of a loaded SavedModel for the export.

    Raises if the function updates variables that the export would freeze, unless `expose_states` is False.
    """
    tf = tensorflow()
    function = _serving_function(loaded)
    specs = function.structured_input_signature[1]
    inputs = sorted(specs)  # the order in which TensorFlow flattens keyword arguments and results
    keys = sorted(function.structured_outputs)
    assignments = states.assignments(function)
    lost = assignments
    if stream:
        # Streaming gives the recurrent layers states of their own.
        lost = [node for node in assignments if not states.is_in_recurrent_layer(node)]
    if expose_states is not False:
        states.require_none_lost(lost)

    def run(feeds: Arrays, eagerly: bool) -> list[Any]:
        with tf.device("/cpu:0"), _restoring(function.variables if assignments else ()):
            results = function(**{key: tf.constant(feeds[key]) for key in inputs})
        return [results[key].numpy() for key in keys]

    outputs = distinct(keys, taken=inputs)
    warnings = (_FROZEN,) if lost else ()
    return Traced(name, loaded, function, inputs, outputs, run, warnings)


def _serving_function(loaded: Any) -> Any:
    """A SavedModel's signature `serving_default`, or else its only one. Raises if it has neither."""
    offered = sorted(key for key in loaded.signatures if not key.startswith("_"))
    if "serving_default" in offered:
        return loaded.signatures["serving_default"]
    if len(offered) == 1:
        return loaded.signatures[offered[0]]
    found = f"several ({', '.join(offered)})" if offered else "none"
    raise MaskfuseError(f"the SavedModel needs a signature named serving_default, or only one, but it has {found}")
