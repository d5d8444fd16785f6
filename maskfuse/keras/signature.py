"""What a Keras model's inputs and outputs are called, and how its inputs are handed to it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maskfuse.errors import UsageError
from maskfuse.keras.frameworks import tensorflow

_EXAMPLE = 'input_signature=[tf.TensorSpec((None, None), tf.int32, name="tokens")]'


@dataclass(frozen=True)
class Signature:
    """`specs` are the flat inputs by name. `arguments` has the nesting of the model's positional arguments."""

    specs: dict[str, Any]
    arguments: list[Any]

    def nested(self, values: Sequence[Any]) -> Any:
        return tensorflow().nest.pack_sequence_as(self.arguments, list(values))


def signature_of(model: Any, given: Any) -> Signature:
    """From the user's `input_signature`, or if that is None, from the inputs that the model declares."""
    tf = tensorflow()
    declared = declared_inputs(model)
    if given is None and declared is None:
        raise UsageError(f"the model {model.name} does not declare its inputs: pass, for example, {_EXAMPLE}")
    arguments = [declared] if given is None else _arguments(model, given, declared)
    leaves = tf.nest.flatten(arguments)
    if not leaves or not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves):
        raise UsageError(f"input_signature must hold a tf.TensorSpec for each input, as in {_EXAMPLE}")
    if declared is None:
        names = _leaf_names(arguments, "input")
    else:
        names = [_layer_name(tensor) for tensor in tf.nest.flatten(declared)]
        if len(names) != len(leaves):
            raise UsageError(f"the model has {len(names)} input(s), but input_signature has {len(leaves)}")
    if given is not None:
        # A name in the user's signature goes first.
        names = [getattr(leaf, "name", None) or name for leaf, name in zip(leaves, names, strict=True)]
    specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves]
    return Signature(dict(zip(distinct(names), specs, strict=True)), arguments)


def output_names(model: Any, outputs: Any) -> list[str]:
    """A dictionary's keys, else the names of the layers that produce the outputs, else output_1 and so on."""
    names = _leaf_names(outputs, "output")
    symbolic = _attribute(model, "outputs") or []
    if isinstance(outputs, Mapping) or len(symbolic) != len(names):
        return names
    return [_layer_name(tensor) for tensor in symbolic]


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with _1, _2 and so on after those that repeat."""
    used = set(taken)
    result = []
    for name in names:
        candidate = name
        count = 0
        while candidate in used:
            count += 1
            candidate = f"{name}_{count}"
        used.add(candidate)
        result.append(candidate)
    return result


def _attribute(model: Any, name: str) -> Any:
    try:
        return getattr(model, name)
    except (AttributeError, ValueError):  # Keras 3 raises either for a model that was never built
        return None


def declared_inputs(model: Any) -> Any:
    """The symbolic inputs, nested as the model takes them. A subclassed model has none."""
    flat = _attribute(model, "inputs")
    if not flat:
        return None
    nested = _attribute(model, "input")
    if nested is not None:
        return nested
    return flat[0] if len(flat) == 1 else list(flat)


def _arguments(model: Any, given: Any, declared: Any) -> list[Any]:
    """The user's signature as the list of positional arguments that the model is called with."""
    nest = tensorflow().nest
    parts = list(given) if isinstance(given, list | tuple) else [given]
    # A subclassed model may take each input as an argument of its own.
    if declared is None and 1 < _required_arguments(model) <= len(parts):
        return parts
    leaves = nest.flatten(parts)
    symbolic = [] if declared is None else nest.flatten(declared)
    if len(leaves) != len(symbolic) or any(isinstance(part, Mapping) for part in parts):
        # The user's own nesting stands, as one argument.
        return parts if len(parts) == 1 else [parts]
    # The specs get the model's nesting: by name if all names match, and otherwise by position.
    by_name = {getattr(leaf, "name", None): leaf for leaf in leaves}
    if set(by_name) == {_layer_name(tensor) for tensor in symbolic}:
        leaves = [by_name[_layer_name(tensor)] for tensor in symbolic]
    return [nest.pack_sequence_as(declared, leaves)]


def _required_arguments(model: Any) -> int:
    parameters = inspect.signature(model.call).parameters.values()
    return len([p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty])


def _layer_name(symbolic: Any) -> str:
    return str(symbolic._keras_history[0].name)


def _leaf_names(structure: Any, prefix: str) -> list[str]:
    """For each leaf, in the order of tf.nest.flatten, its innermost dictionary key or else its position."""

    def keys(part: Any, key: str | None) -> list[str | None]:
        if isinstance(part, Mapping):
            return [found for name in sorted(part) for found in keys(part[name], str(name))]
        if isinstance(part, list | tuple):
            return [found for item in part for found in keys(item, key)]
        return [key]

    return [key or f"{prefix}_{position}" for position, key in enumerate(keys(structure, None), start=1)]
