"""The words that a model knows for an input of strings. Random strings would all be looked up as the same unknown."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Tensor

# The attributes in which an operator lists its words, and those with the ids that it gives them.
_WORD_LISTS = ("keys_strings", "keys_tensor", "cats_strings", "pool_strings")
_ID_LISTS = ("values_int64s", "values_floats", "values_tensor", "cats_int64s")
# The words for a model that lists none. Such a model may well cast its strings to numbers.
_DIGITS = tuple("1234567890")
_UNKNOWN_WORD = "maskfuse-unknown"
_MOST_WORDS_IN_A_TEXT = 6
_MAYBE_STRINGS = (TensorProto.STRING, TensorProto.UNDEFINED)


@dataclass(frozen=True)
class Words:
    """The words that generated strings are made of."""

    # The words for valid steps.
    known: tuple[str, ...]
    # The word for padded steps.
    blank: str
    # What stands between words, if the model splits each string.
    separator: str | None

    def drawn(self, shape: list[int], rng: np.random.Generator, with_unknown: bool) -> Array:
        """An array of random words, or of short texts if the model splits them. `with_unknown` adds one unknown."""
        strings = np.empty(shape, object)
        for index in range(strings.size):
            count = 1 if self.separator is None else rng.integers(1, _MOST_WORDS_IN_A_TEXT + 1)
            words = [self.known[choice] for choice in rng.integers(len(self.known), size=count)]
            strings.flat[index] = (self.separator or "").join(words)
        if with_unknown:
            strings.flat[0] = _UNKNOWN_WORD
        return strings


def words_for(strings: Tensor, padding_id: float) -> Words:
    """Collects the words that a model looks an input of strings up among, or compares it with.

    `padding_id` is the id that the model takes for padding, after it has looked the strings up.
    """
    known: list[str] = []
    blanks: list[str] = []
    separator = None
    is_sequence = strings.rank is not None and strings.rank > 1
    for node in _readers(strings):
        listed = _first_list(node, _WORD_LISTS)
        ids = _first_list(node, _ID_LISTS)
        known += _texts(listed)
        blanks += _texts([word for word, word_id in zip(listed, ids, strict=False) if word_id == padding_id])
        if node.op == "Equal":
            for constant in _constant_inputs(node):
                compared_words = _texts(list(constant.flat))
                known += compared_words
                # Comparing a sequence with a single word makes a mask.
                if constant.size == 1 and is_sequence:
                    blanks += compared_words
        elif node.op == "StringSplit":
            separator = node.attributes.get("delimiter", b"").decode(errors="replace") or " "
    blank = blanks[0] if blanks else ""
    valid = tuple(word for word in dict.fromkeys(known) if word != blank)
    return Words(valid or _DIGITS, blank, separator)


def _readers(strings: Tensor) -> Iterator[Node]:
    """The nodes that read the strings, or strings that are made of them."""
    reached = {strings}
    for node in strings.scope.all_nodes():
        if any(tensor in reached or tensor.origin in reached for tensor in node.reads):
            reached.update(output for output in node.outputs if output.dtype in _MAYBE_STRINGS)
            yield node


def _constant_inputs(node: Node) -> list[Array]:
    return [tensor.value for tensor in node.reads if tensor.value is not None]


def _first_list(node: Node, names: tuple[str, ...]) -> list[Any]:
    """The elements of the first of these attributes that the node has."""
    for name in names:
        found = node.attributes.get(name)
        if isinstance(found, list):
            return found
        if isinstance(found, TensorProto):
            if found.data_type == TensorProto.STRING:
                return list(found.string_data)
            return list(numpy_helper.to_array(found).flat)
    return []


def _texts(elements: list[Any]) -> list[str]:
    """The elements that are text, as strings. Bytes that are not UTF-8 are left out, as ONNX Runtime refuses them."""
    texts = []
    for element in elements:
        if isinstance(element, str):
            texts.append(element)
        elif isinstance(element, bytes):
            with contextlib.suppress(UnicodeDecodeError):
                texts.append(element.decode())
    return texts
