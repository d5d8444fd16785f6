"""The words that a model knows for an input of strings. Random strings would all be looked up as the same unknown."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from maskfuse.graph.protos import Array
from maskfuse.graph.view import Node, Scope, Tensor

# The attributes in which an operator lists its words, and those with the ids that it gives them.
_WORD_LISTS = ("keys_strings", "keys_tensor", "cats_strings", "pool_strings")
_ID_LISTS = ("values_int64s", "values_floats", "values_tensor", "cats_int64s")
# For a model that lists none. It may well cast them to numbers.
_DIGITS = tuple("1234567890")
_UNKNOWN_WORD = "maskfuse-unknown"
_MOST_WORDS_IN_A_TEXT = 6


@dataclass(frozen=True)
class Words:
    # Those for valid steps.
    known: tuple[str, ...]
    # The one for padded steps.
    blank: str
    # What stands between words, if the model splits each string.
    separator: str | None

    def drawn(self, shape: list[int], rng: np.random.Generator, with_unknown: bool) -> Array:
        strings = np.empty(shape, object)
        for index in range(strings.size):
            count = 1 if self.separator is None else rng.integers(1, _MOST_WORDS_IN_A_TEXT + 1)
            words = [self.known[choice] for choice in rng.integers(len(self.known), size=count)]
            strings.flat[index] = (self.separator or "").join(words)
        if with_unknown:
            strings.flat[0] = _UNKNOWN_WORD
        return strings


def words_for(strings: Tensor, padding_id: float) -> Words:
    """`padding_id` is the id that the model takes for padding, after it has looked the strings up."""
    known: list[str] = []
    blanks: list[str] = []
    separator = None
    for node in _readers(strings.scope, strings):
        listed = _first_list(node, _WORD_LISTS)
        ids = _first_list(node, _ID_LISTS)
        known += _texts(listed)
        blanks += _texts([word for word, own_id in zip(listed, ids, strict=False) if own_id == padding_id])
        if node.op == "Equal":
            for constant in (tensor.value for tensor in node.reads if tensor.value is not None):
                known += _texts(list(constant.flat))
                if constant.size == 1 and strings.rank and strings.rank > 1:
                    blanks += _texts(list(constant.flat))
        elif node.op == "StringSplit":
            separator = node.attributes.get("delimiter", b"").decode(errors="replace") or " "
    blank = blanks[0] if blanks else ""
    valid = tuple(word for word in dict.fromkeys(known) if word != blank)
    return Words(valid or _DIGITS, blank, separator)


def _readers(scope: Scope, strings: Tensor) -> Iterator[Node]:
    """The nodes that read the strings, or strings that are made of them."""
    reached = {strings}
    for node in scope.all_nodes():
        if any(tensor in reached or tensor.origin in reached for tensor in node.reads):
            reached.update(t for t in node.outputs if t.dtype in (TensorProto.STRING, TensorProto.UNDEFINED))
            yield node


def _first_list(node: Node, names: tuple[str, ...]) -> list[Any]:
    """The elements of the first of these attributes that the node has."""
    for name in names:
        found = node.attributes.get(name)
        if isinstance(found, list):
            return found
        if isinstance(found, TensorProto):
            is_text = found.data_type == TensorProto.STRING
            return list(found.string_data if is_text else numpy_helper.to_array(found).flat)
    return []


def _texts(elements: list[Any]) -> list[str]:
    """Those that are text. ONNX Runtime takes no string that is not UTF-8."""
    texts = []
    for element in elements:
        if isinstance(element, str):
            texts.append(element)
        elif isinstance(element, bytes):
            with contextlib.suppress(UnicodeDecodeError):
                texts.append(element.decode())
    return texts
