"""Where Keras releases differ in what becomes of a mask, which no file records. The installed Keras is made to follow
the rules of the one that saved a file, for as long as that model is loaded, traced or run.

    before 3.4    a layer with a list of inputs passes no mask on, and Add and its like ignore their inputs' masks
    before 3.8    MultiHeadAttention goes by `query_mask=`, and leaves the masks on its inputs for other layers
    before 3.10   Softmax, and so MultiHeadAttention, spreads a row that is all masked evenly, where it now gives zeros
    before 3.11   a mask that is given as `mask=` is used by that layer, but not passed on
    before 3.16   Attention does with such a row what Softmax once did
    3.16          RNN, Bidirectional and TimeDistributed pass no mask on

casts.py has the rules for a layer that casts its input.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from maskfuse.errors import MaskfuseError
from maskfuse.keras import casts
from maskfuse.keras.frameworks import tensorflow
from maskfuse.keras.layers import MASK_DROPPERS, all_layers, set_for_now
from maskfuse.keras.stored import Release, Stored, records, release_of

_NEWEST_KNOWN = (3, 16)
# A Keras from before one of these cannot be made to follow its change.
_ONE_WAY_CHANGES = ((3, 4), (3, 5), (3, 8), (3, 10), (3, 11))


@contextlib.contextmanager
def masking_as_saved(keras: Any, stored: Stored) -> Iterator[None]:
    """The classes are changed, not the layers, because loading a model already works out its masks."""
    with contextlib.ExitStack() as undo:
        if stored.release >= (3, 0) and stored.version != keras.__version__:
            for owner, name, value in _replacements(keras, stored.release, release_of(keras.__version__)):
                undo.enter_context(set_for_now(owner, name, value))
        yield


def _replacements(keras: Any, saved: Release, installed: Release) -> Iterator[casts.Replacement]:
    """One replacement for each change in the table above that lies between the two releases."""
    layers = keras.layers
    if saved <= _NEWEST_KNOWN:
        passes_masks_on = saved != (3, 16)
        # The setter does nothing, so that a layer's __init__ cannot change the answer.
        supports_masking = property(lambda layer: passes_masks_on, lambda layer, value: None)
        for name in MASK_DROPPERS:
            yield getattr(layers, name), "supports_masking", supports_masking
    if saved < (3, 16) <= installed:
        yield layers.Attention, "_apply_scores", _lowering_masked_scores(layers.Attention._apply_scores)
    if saved < (3, 10) <= installed:
        yield layers.Softmax, "call", _lowering_masked_inputs(layers.Softmax.call)
    if saved < (3, 8) <= installed:
        yield layers.MultiHeadAttention, "call", _attending_to_copies(layers.MultiHeadAttention.call)
    if saved < min((3, 11), installed):
        set_masks = _passing_on_attached_masks(keras.Layer._set_mask_metadata, of_lists=saved >= (3, 4))
        yield keras.Layer, "_set_mask_metadata", set_masks
    if saved < (3, 4) <= installed:
        merge = layers.Add.__base__
        yield merge, "call", _ignoring_masks(merge.call)
    yield from casts.replacements(keras, saved, installed)


def _passing_on_attached_masks(set_masks: Any, of_lists: bool) -> Any:
    """Has a layer pass on the masks that are attached to its inputs, and not one that it is given as `mask=`."""
    nest = tensorflow().nest

    def set_attached_masks(layer: Any, inputs: Any, outputs: Any, mask: Any) -> None:
        if nest.is_nested(inputs) and not of_lists:
            mask = None
        elif layer._call_has_mask_arg:
            mask = nest.map_structure(lambda tensor: getattr(tensor, "_keras_mask", None), inputs)
        set_masks(layer, inputs, outputs, mask)

    return set_attached_masks


def _ignoring_masks(call: Any) -> Any:
    """A mask is an attribute of a tensor, so a copy of the tensor has none."""

    @functools.wraps(call)
    def call_on_copies(layer: Any, inputs: Any) -> Any:
        return call(layer, [tensorflow().identity(tensor) for tensor in inputs])

    return call_on_copies


def _attending_to_copies(call: Any) -> Any:
    """MultiHeadAttention takes the masks off its inputs, so it gets copies, with `query_mask` on the query."""
    tf = tensorflow()

    def copies(tensors: Any) -> Any:
        return tf.nest.map_structure(lambda tensor: None if tensor is None else tf.identity(tensor), tensors)

    @functools.wraps(call)
    def attend(layer: Any, query: Any, value: Any, key: Any = None, query_mask: Any = None, **kwargs: Any) -> Any:
        query, value, key = copies((query, value, key))
        query._keras_mask = query_mask
        return copies(call(layer, query, value, key, **kwargs))

    return attend


def _lowered(scores: Any, mask: Any) -> Any:
    """The scores, with the masked ones so low that a softmax all but ignores them."""
    tf = tensorflow()
    drop = 3e4 if scores.dtype == tf.float16 else 1e9
    return scores - drop * (1 - tf.cast(mask, scores.dtype))


def _lowering_masked_inputs(call: Any) -> Any:
    """Wraps a Softmax layer's call so that a mask only lowers the masked inputs, as before Keras 3.10.

    A row that is all masked then gets even weights, and not zeros.
    """

    @functools.wraps(call)
    def softmax(layer: Any, inputs: Any, mask: Any = None) -> Any:
        if mask is not None:
            inputs = _lowered(inputs, mask)
        return call(layer, inputs)

    return softmax


def _lowering_masked_scores(apply_scores: Any) -> Any:
    """Wraps Attention's `apply_scores` so that a mask only lowers the masked scores, as before Keras 3.16.

    A row that is all masked then gets even weights, and not zeros.
    """

    def attend(layer: Any, scores: Any, value: Any, scores_mask: Any = None, training: bool = False) -> Any:
        if scores_mask is not None:
            for_each_query = scores_mask[:, None] if len(scores_mask.shape) == 2 else scores_mask
            scores = _lowered(scores, for_each_query)
        return apply_scores(layer, scores, value, None, training)

    return attend


def restore_padded_outputs(keras: Any, stored: Stored, model: Any) -> None:
    """In standalone Keras, which ended with 2.3, a Bidirectional repeated its output at a masked step.

    tf.keras, whose versions overlap with those, has it emit zeros. Only tf.keras writes `time_major`.
    """
    if stored.release > (2, 3) or any("time_major" in record for record in records(stored.config)):
        return
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Bidirectional):
            layer.forward_layer.zero_output_for_mask = False
            layer.backward_layer.zero_output_for_mask = False


def require_followable(keras: Any, stored: Stored, model: Any) -> None:
    """A file from a later Keras than the installed one is taken only if every change between them can be followed."""
    if stored.release < (3, 0):
        return
    changes = [*_ONE_WAY_CHANGES]
    if any(isinstance(layer, keras.layers.Attention) for layer in all_layers(model)):
        changes.append((3, 16))
    if stored.release > _NEWEST_KNOWN:
        changes.append(stored.release)
    if any(release_of(keras.__version__) < change <= stored.release for change in changes):
        raise MaskfuseError(
            f"Keras {stored.version} saved {stored.path}, and the older Keras {keras.__version__} may compute other "
            f"results from it: run pip install keras=={stored.version}"
        )
