"""Finds the inputs and outputs that a conversion has added, changed or removed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from onnx import GraphProto, ValueInfoProto

from maskfuse.graph.protos import declared_shape, required_inputs, type_name
from maskfuse.report import InterfaceChange


def interface_changes(
    source: GraphProto, result: GraphProto, added: Collection[str] = ()
) -> tuple[InterfaceChange, ...]:
    """How the result's inputs and outputs differ from the source's.

    `added` names those that the source has only because maskfuse exported it with them.
    """
    inputs = _changes("input", _types(required_inputs(source), added), _types(required_inputs(result)))
    outputs = _changes("output", _types(source.output, added), _types(result.output))
    return (*inputs, *outputs)


def _changes(
    role: Literal["input", "output"], before: dict[str, str], after: dict[str, str]
) -> Iterator[InterfaceChange]:
    for name in after | before:
        if before.get(name) != after.get(name):
            yield InterfaceChange(role, name, before.get(name), after.get(name))


def _types(values: Iterable[ValueInfoProto], left_out: Collection[str] = ()) -> dict[str, str]:
    return {value.name: _type_in_words(value) for value in values if value.name not in left_out}


def _type_in_words(value: ValueInfoProto) -> str:
    """As in `float32 [?, 16]`, where `?` is a dynamic axis."""
    if not value.type.HasField("tensor_type"):
        return "not a tensor"
    element = type_name(value.type.tensor_type.elem_type)
    sizes = declared_shape(value)
    if sizes is None:
        return element
    return f"{element} [{', '.join(str(size or '?') for size in sizes)}]"
