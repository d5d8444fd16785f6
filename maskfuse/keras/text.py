"""Cuts a model behind its TextVectorization layers, which ONNX has no operators for.

    text -> TextVectorization -> ids -> the rest        becomes        ids -> the rest

The vocabulary and the settings go into the ONNX model's metadata, so that its user can make the same ids.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskfuse.errors import MaskfuseError
from maskfuse.graph.operators import TENSORFLOW_INPUT_FITTERS
from maskfuse.keras.frameworks import tensorflow
from maskfuse.keras.layers import all_layers, set_for_now
from maskfuse.keras.signature import distinct
from maskfuse.keras.stored import Stored, records
from maskfuse.keras.tf_graph import operations_behind

METADATA_KEY = "text_vectorization"

_KERAS_PACKAGES = ("keras.", "tf_keras.")
_REMEDY = "turn the text into token ids outside the model, and export the layers after that"

# Calls a model on its flat inputs.
Call = Callable[..., Any]


@dataclass(frozen=True)
class Cut:
    """A model as it is exported: how to call it, and the specs of its inputs by name."""

    call: Call
    specs: dict[str, Any]
    metadata: dict[str, str]
    warnings: list[str]


class _Use(NamedTuple):
    """One call of a TextVectorization layer in a traced model."""

    layer: Any
    text: Any
    ids: Any


class _Input(NamedTuple):
    """An input of the cut model. It stands for the model's input at `position`, or for the ids that `layer` makes."""

    name: str
    spec: Any
    position: int
    layer: Any = None


def from_ids_on(model: Any, call: Call, specs: dict[str, Any]) -> Cut:
    """The model with token ids in place of each input of text. A model without such an input stays as it is."""
    layers = [layer for layer in all_layers(model) if _tokenises(layer)]
    if not layers:
        return Cut(call, specs, metadata={}, warnings=[])
    function, uses = _traced_with_uses(call, specs, layers)
    placeholders = function.inputs[: len(specs)]
    for use in uses:
        _require_ids(use)
        _require_sole_reader(use, uses, function, placeholders)
    inputs = _new_inputs(specs, placeholders, uses)
    id_inputs = [each for each in inputs if each.layer is not None]
    settings = {each.name: _settings(each.layer) for each in id_inputs}
    return Cut(
        call=partial(_call_on_ids, call, list(specs.values()), inputs),
        specs={each.name: each.spec for each in inputs},
        metadata={METADATA_KEY: json.dumps(settings)} if settings else {},
        warnings=[_warning(each) for each in id_inputs],
    )


def require_vocabularies_as_saved(stored: Stored, model: Any) -> None:
    """Raises if loading has changed the size of a vocabulary, which shifts the ids away from the trained embedding.

    Keras writes one word on each line. Some releases then end a line at any Unicode line break, even inside a word.
    """
    configs = [record["config"] for record in records(stored.config) if record.get("class_name") == "TextVectorization"]
    for layer in filter(_tokenises, all_layers(model)):
        saved_sizes = [config.get("vocabulary_size") for config in configs if config.get("name") == layer.name]
        if any(saved_sizes) and layer.vocabulary_size() not in saved_sizes:
            raise MaskfuseError(
                f"Keras loads {layer.vocabulary_size()} words for layer {layer.name}, but {stored.path} was saved with "
                f"{saved_sizes[0]}, so the ids would be wrong. A word may hold a line break: "
                "call maskfuse.from_keras on the model that was trained"
            )


def _tokenises(layer: Any) -> bool:
    """Whether it is Keras' own TextVectorization, and does more than look up whole strings, which tf2onnx exports."""
    kind = type(layer)
    if kind.__name__ != "TextVectorization" or not kind.__module__.startswith(_KERAS_PACKAGES):
        return False
    return any(setting is not None for setting in (layer._standardize, layer._split, layer._ngrams))


@contextlib.contextmanager
def _calling(layers: Sequence[Any], replacement: Callable[[Any, Call, Any], Any]) -> Iterator[None]:
    """Meanwhile, each layer's result is `replacement(the layer, its own call, its input)`."""
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.enter_context(set_for_now(layer, "call", partial(replacement, layer, layer.call)))
        yield


def _traced_with_uses(call: Call, specs: dict[str, Any], layers: Sequence[Any]) -> tuple[Any, list[_Use]]:
    """Traces the model on text. Returns the function, and the calls of these layers in it."""
    tf = tensorflow()
    uses = []

    def record(layer: Any, own_call: Call, text: Any) -> Any:
        ids = own_call(text)
        uses.append(_Use(layer, text, ids))
        return ids

    with _calling(layers, record):
        function = tf.function(call).get_concrete_function(*specs.values())
    return function, uses


def _require_ids(use: _Use) -> None:
    """Raises unless the layer has a vocabulary, and gives a padded array of token ids."""
    layer = use.layer
    if layer._output_mode != "int":
        raise MaskfuseError(
            f"layer {layer.name} (TextVectorization) gives no token ids, as its output_mode is {layer._output_mode!r}: "
            "compute its output outside the model, and export the layers after it"
        )
    if not tensorflow().is_symbolic_tensor(use.ids):
        raise MaskfuseError(
            f"layer {layer.name} (TextVectorization) gives ragged ids, which ONNX lacks: "
            "build the model with ragged=False and an Embedding with mask_zero=True, and copy the weights over"
        )
    if not layer.get_vocabulary(include_special_tokens=False):
        raise MaskfuseError(f"layer {layer.name} (TextVectorization) has no vocabulary: call its adapt method first")


def _require_sole_reader(use: _Use, uses: Sequence[_Use], function: Any, placeholders: Sequence[Any]) -> None:
    """Raises unless the layer reads an input of the model as it is, and only such layers read that input."""
    name = use.layer.name
    text = _before_fitting(use.text)
    if not any(text is placeholder for placeholder in placeholders):
        raise MaskfuseError(f"the model works on the text before layer {name} (TextVectorization): {_REMEDY}")
    if text.op in operations_behind(function, ends=[each.ids.op for each in uses]):
        raise MaskfuseError(f"the model works on the text beside layer {name} (TextVectorization): {_REMEDY}")


def _before_fitting(text: Any) -> Any:
    """The tensor that Keras has made this one from, by adding or dropping an axis of size 1."""
    while tensorflow().is_symbolic_tensor(text) and text.op.type in TENSORFLOW_INPUT_FITTERS:
        text = text.op.inputs[0]
    return text


def _new_inputs(specs: dict[str, Any], placeholders: Sequence[Any], uses: Sequence[_Use]) -> list[_Input]:
    """The inputs of the cut model. A text that several layers read becomes one input for each, named after both."""
    tf = tensorflow()
    inputs = []
    for position, (name, spec) in enumerate(specs.items()):
        readers = {id(use.layer): use for use in uses if _before_fitting(use.text) is placeholders[position]}
        if not readers:
            inputs.append(_Input(name, spec, position))
        for use in readers.values():
            ids_name = name
            if len(readers) > 1:
                (ids_name,) = distinct([f"{name}_{use.layer.name}"], taken=[*specs, *(each.name for each in inputs)])
            inputs.append(_Input(ids_name, tf.TensorSpec(use.ids.shape, use.ids.dtype), position, use.layer))
    return inputs


def _call_on_ids(call: Call, model_specs: Sequence[Any], inputs: Sequence[_Input], *values: Any) -> Any:
    """Calls the model on values for the new `inputs`.

    In place of each text, the model gets a string that spells the position of that input. By that, a layer that reads
    several texts knows which ids to give.
    """
    tf = tensorflow()
    arguments = {}
    ids = {}
    for each, value in zip(inputs, values, strict=True):
        if each.layer is None:
            arguments[each.position] = value
        else:
            shape = [size or 1 for size in model_specs[each.position].shape]
            arguments[each.position] = tf.constant(str(each.position), shape=shape)
            ids[id(each.layer), each.position] = value

    def give_ids(layer: Any, own_call: Call, text: Any) -> Any:
        strings = tf.get_static_value(_before_fitting(text))
        position = int(np.ravel(strings)[0])
        return ids[id(layer), position]

    layers = {id(each.layer): each.layer for each in inputs if each.layer is not None}
    with _calling(list(layers.values()), give_ids):
        return call(*arguments.values())


def _settings(layer: Any) -> dict[str, Any]:
    """What the metadata holds for one layer. A function of the user's own is written as "custom"."""
    return {
        "standardize": _setting_as_text(layer._standardize),
        "split": _setting_as_text(layer._split),
        "ngrams": list(layer._ngrams or ()),
        "output_sequence_length": layer._output_sequence_length,
        "fits_recipe": not _beyond_recipe(layer),
        "vocabulary": _vocabulary(layer),
    }


def _setting_as_text(setting: Any) -> str:
    if callable(setting):
        return "custom"
    return str(setting or "none")


def _vocabulary(layer: Any) -> list[str]:
    """The word for each id. This reads the table, since `get_vocabulary` drops NUL characters at the end of a word."""
    lookup = layer._lookup_layer
    words, ids = lookup.lookup_table.export()
    by_id = {0: lookup.mask_token, 1: lookup.oov_token}
    for word, number in zip(words.numpy(), ids.numpy().tolist(), strict=True):
        by_id[number] = word.decode(errors="surrogateescape")
    return [by_id[number] for number in range(len(by_id))]


def _beyond_recipe(layer: Any) -> list[str]:
    """The layer's settings that the manual's recipe cannot follow, in words."""
    found = []
    if callable(layer._standardize):
        found.append("a custom standardize function")
    if callable(layer._split):
        found.append("a custom split function")
    if layer._split is None:
        found.append("split=None")
    if layer._ngrams is not None and tuple(layer._ngrams) != (1,):
        found.append("n-grams")
    if layer._encoding.lower().replace("-", "") != "utf8":
        found.append(f"the encoding {layer._encoding}")
    return found


def _warning(ids: _Input) -> str:
    """Tells the user that an input has changed, and how to make its values."""
    warning = (
        f"input {ids.name!r} now takes token ids, not text: layer {ids.layer.name} (TextVectorization) is left out, "
        f"and its vocabulary and settings are in the model's metadata, under {METADATA_KEY!r}"
    )
    beyond = _beyond_recipe(ids.layer)
    if beyond:
        return f"{warning}. The manual's recipe cannot follow {' or '.join(beyond)}, so make the ids as that layer does"
    return f"{warning}. The recipe under 'Text models' in the manual makes the ids"
