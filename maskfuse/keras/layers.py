"""Settings of a model's recurrent layers that are changed for one call, and then put back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from maskfuse.keras.frameworks import tensorflow

# The classes that Keras 3.16 keeps from passing a mask on.
MASK_DROPPERS = ("RNN", "Bidirectional", "TimeDistributed")


def all_layers(model: Any) -> list[Any]:
    """Unlike `model.layers`, this reaches into wrappers, nested models and custom layers."""
    return list(model._flatten_layers())


@contextlib.contextmanager
def set_for_now(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a layer, a tensor or a class, and puts the old value back afterwards."""
    # Keras' own __setattr__ would track the values, and so change the layer's list of weights.
    plain: Any = type if isinstance(owner, type) else object
    original = getattr(owner, name)
    was_own = name in vars(owner)
    plain.__setattr__(owner, name, value)
    try:
        yield
    finally:
        plain.__setattr__(owner, name, original)
        # An inherited attribute is to be inherited again. A property leaves nothing to delete.
        if not was_own and name in vars(owner):
            plain.__delattr__(owner, name)


@contextlib.contextmanager
def without_cudnn(model: Any) -> Iterator[None]:
    """Where there is a GPU, Keras 3 traces cuDNN nodes even under tf.device("/cpu:0")."""
    with contextlib.ExitStack() as undo:
        for layer in all_layers(model):
            if hasattr(layer, "use_cudnn"):
                undo.enter_context(set_for_now(layer, "use_cudnn", False))
        yield


def _is_keras_3(layer: Any, *class_names: str) -> bool:
    """Whether it is one of these layers of Keras 3, or derived from one."""
    is_keras_3 = hasattr(layer, "_call_has_mask_arg")
    return is_keras_3 and any(base.__name__ in class_names for base in type(layer).__mro__)


def mask_droppers(model: Any) -> list[Any]:
    """The layers that return a sequence without its mask, where every Keras but 3.16 passes it on."""
    candidates = (layer for layer in all_layers(model) if _is_keras_3(layer, *MASK_DROPPERS))
    return [layer for layer in candidates if not layer.supports_masking and getattr(layer, "return_sequences", True)]


@contextlib.contextmanager
def passing_masks_on(layers: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.enter_context(set_for_now(layer, "supports_masking", True))
        yield


@contextlib.contextmanager
def with_steps_as_rows(model: Any) -> Iterator[None]:
    """Keras 3 traces a TimeDistributed over dynamic steps as a map, which from 3.14 on runs over the batch size.

    In its place the wrapped layer is called once, with every step as a row, as in Keras 2. Fixed steps are left to
    Keras, so an eager call still tells if the two differ.
    """
    with contextlib.ExitStack() as undo:
        for layer in all_layers(model):
            # A subclass with a `call` of its own keeps that.
            if _is_keras_3(layer, "TimeDistributed") and type(layer).call.__module__.startswith("keras."):
                call = partial(_call_on_rows, layer.layer, layer.call)
                undo.enter_context(set_for_now(layer, "call", call))
        yield


def _call_on_rows(inner: Any, call: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """Stands in for the call of a TimeDistributed, and runs its layer `inner` once on [batch * steps, ...].

    With a fixed number of steps, the original `call` is used.
    """
    tf = tensorflow()
    if inputs.shape[1] is not None:
        return call(inputs, training=training, mask=mask)

    def sizes(tensor: Any) -> list[Any]:
        return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]

    batch, steps = sizes(inputs)[:2]

    def as_rows(tensor: Any) -> Any:
        return tf.reshape(tensor, [batch * steps, *sizes(tensor)[2:]])

    arguments = {"training": training} if inner._call_has_training_arg else {}
    if inner._call_has_mask_arg and mask is not None:
        arguments["mask"] = as_rows(mask)
    rows = inner.call(as_rows(inputs), **arguments)
    return tf.reshape(rows, [batch, steps, *sizes(rows)[1:]])


class State:
    """Stands in for a state variable: a layer reads and assigns it, but what it holds is a plain tensor."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.dtype = value.dtype
        self.shape = value.shape

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return self.value if dtype is None else tensorflow().cast(self.value, dtype)

    def assign(self, value: Any, name: str | None = None) -> Any:
        self.value = tensorflow().cast(value, self.dtype)
        return self.value


def stateful_layers(model: Any) -> list[Any]:
    """A Bidirectional counts as its two halves."""
    return [layer for layer in all_layers(model) if hasattr(layer, "cell") and getattr(layer, "stateful", False)]


def state_variables(layer: Any) -> list[Any]:
    return list(tensorflow().nest.flatten(layer.states))


@contextlib.contextmanager
def starting_from(layers: Sequence[Any], values: Sequence[Any]) -> Iterator[list[State]]:
    """Give the layers these states in place of their variables, which are neither read nor moved on."""
    states = [State(value) for value in values]
    unused = iter(states)
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.enter_context(set_for_now(layer, "states", _nested_like(layer.states, unused)))
        yield states


def _nested_like(structure: Any, leaves: Iterator[State]) -> Any:
    """Lists that are nested as the structure is, filled with the next leaves."""
    if isinstance(structure, list | tuple):
        return [_nested_like(part, leaves) for part in structure]
    return next(leaves)
