"""Settings of a model's recurrent layers that are changed for one call, and then put back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from maskfuse.keras.frameworks import tensorflow


def _all_layers(model: Any) -> list[Any]:
    """Unlike `model.layers`, this reaches into wrappers, nested models and custom layers."""
    return list(model._flatten_layers())


@contextlib.contextmanager
def _set_for_now(layer: Any, name: str, value: Any) -> Iterator[None]:
    # Keras' own __setattr__ would track the values, and so change the layer's list of weights.
    original = getattr(layer, name)
    object.__setattr__(layer, name, value)
    try:
        yield
    finally:
        object.__setattr__(layer, name, original)


@contextlib.contextmanager
def without_cudnn(model: Any) -> Iterator[None]:
    """Where there is a GPU, Keras 3 traces cuDNN nodes even under tf.device("/cpu:0")."""
    with contextlib.ExitStack() as undo:
        for layer in _all_layers(model):
            if hasattr(layer, "use_cudnn"):
                undo.enter_context(_set_for_now(layer, "use_cudnn", False))
        yield


class State:
    """Stands in for a state variable: a layer reads and assigns it, but what it holds is a plain tensor."""

    def __init__(self, value: Any) -> None:
        self.value, self.dtype, self.shape = value, value.dtype, value.shape

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return self.value if dtype is None else tensorflow().cast(self.value, dtype)

    def assign(self, value: Any, name: str | None = None) -> Any:
        self.value = tensorflow().cast(value, self.dtype)
        return self.value


def stateful_layers(model: Any) -> list[Any]:
    """A Bidirectional counts as its two halves."""
    return [layer for layer in _all_layers(model) if hasattr(layer, "cell") and getattr(layer, "stateful", False)]


def state_variables(layer: Any) -> list[Any]:
    return list(tensorflow().nest.flatten(layer.states))


@contextlib.contextmanager
def starting_from(layers: Sequence[Any], values: Sequence[Any]) -> Iterator[list[State]]:
    """Give the layers these states in place of their variables, which are neither read nor moved on."""
    states = [State(value) for value in values]
    unused = iter(states)
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.enter_context(_set_for_now(layer, "states", _like(layer.states, unused)))
        yield states


def _like(structure: Any, leaves: Iterator[State]) -> Any:
    return [_like(part, leaves) for part in structure] if isinstance(structure, list | tuple) else next(leaves)
