"""What becomes of a mask where a layer casts its input, as under mixed precision.

before 3.5    the cast drops it, but the model's graph has recorded it as an argument of each layer that takes one
before 3.14   the cast drops it
from 3.14     the cast keeps it
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from maskfuse.keras.frameworks import tensorflow
from maskfuse.keras.layers import set_for_now
from maskfuse.keras.stored import Release, Stored

# A class, the name of one of its attributes, and what takes the place of that.
Replacement = tuple[type, str, Any]


def replacements(keras: Any, saved: Release, installed: Release) -> Iterator[Replacement]:
    """What makes the installed Keras cast as the one that saved a file did.

    The caller must apply each replacement before it asks for the next, which may wrap the same method again.
    """
    if saved < (3, 14) <= installed:
        yield keras.Layer, "__call__", _dropping_masks(keras.Layer.__call__)
    if installed < (3, 14) <= saved:
        yield keras.DTypePolicy, "convert_input", _keeping_masks(keras.DTypePolicy.convert_input)
    if saved < (3, 5) <= installed:
        yield keras.Layer, "__call__", _building_graphs_without_casts(keras, keras.Layer.__call__)


def _to_be_cast(layer: Any, arguments: Any) -> list[Any]:
    """The tensors among a call's arguments that the layer will cast to its own type."""
    if not layer._convert_input_args:
        return []
    leaves = tensorflow().nest.flatten(arguments)
    tensors = (x for x in leaves if hasattr(x, "__tf_tensor__"))
    return [x for x in tensors if layer.dtype_policy._should_cast(x, layer.autocast, layer.input_dtype)]


def _dropping_masks(call: Any) -> Any:
    """Wraps a layer's call so that the inputs which it casts have no mask for the time of the call."""

    @functools.wraps(call)
    def call_without_masks(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            for x in _to_be_cast(layer, (args, kwargs)):
                if hasattr(x, "_keras_mask"):
                    undo.enter_context(set_for_now(x, "_keras_mask", None))
            return call(layer, *args, **kwargs)

    return call_without_masks


def _keeping_masks(convert: Any) -> Any:
    """Wraps a dtype policy's conversion of an input so that the converted tensor keeps the mask."""

    def convert_with_mask(policy: Any, x: Any, autocast: bool, dtype: str) -> Any:
        converted = convert(policy, x, autocast, dtype)
        if (mask := getattr(x, "_keras_mask", None)) is not None:
            converted._keras_mask = mask
        return converted

    return convert_with_mask


def _building_graphs_without_casts(keras: Any, call: Any) -> Any:
    """Before 3.5, a symbolic tensor took the type of the layer that read it.

    So the input of a nested model was cast before that model made its mask, and the mask survived.
    """

    @functools.wraps(call)
    def retype_and_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a layer with its symbolic inputs declared in its own dtype, so that no cast drops their masks."""
        for x in _to_be_cast(layer, (args, kwargs)):
            if isinstance(x, keras.KerasTensor):
                x._dtype = layer.input_dtype
        # A file holds the recorded masks of a functional model. A Sequential makes its graph anew, by bare calls.
        is_bare_call = len(args) == 1 and not kwargs and isinstance(args[0], keras.KerasTensor)
        if is_bare_call and layer._call_has_mask_arg:
            kwargs = {"mask": getattr(args[0], "_keras_mask", None)}
        return call(layer, *args, **kwargs)

    return retype_and_call


def restore_input_types(stored: Stored, model: Any) -> None:
    """Gives the model's own inputs their declared types back, which `_building_graphs_without_casts` has changed."""
    if (3, 0) <= stored.release < (3, 5):
        for x in model.inputs:
            x._dtype = x._keras_history.operation.dtype
