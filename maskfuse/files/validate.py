"""Refuses a model that protobuf has parsed, but whose damage no later step could put into words."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, TensorProto

from maskfuse.errors import BadFileError, MaskfuseError

_SHOWN_BYTES = 40
_TEXT = FieldDescriptor.TYPE_STRING
_MESSAGE = FieldDescriptor.TYPE_MESSAGE
_TENSOR_FIELDS_WITH_TEXT = [field for field in TensorProto.DESCRIPTOR.fields if field.type in (_TEXT, _MESSAGE)]


def require_undamaged(model: ModelProto) -> None:
    """Raises if the model has text that is not UTF-8, or a graph with an input or output that has no name."""
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, GraphProto) and not all(value.name for value in (*message.input, *message.output)):
            raise _damaged("an input or an output of a graph has no name")
        for field, value in _fields_of(message):
            if field.type == _MESSAGE:
                pending += [value] if isinstance(value, Message) else value
            elif field.type == _TEXT and not isinstance(value, str):
                _require_text(message, field.name, [value] if isinstance(value, bytes) else value)


def _require_text(message: Message, field_name: str, values: Iterable[str | bytes]) -> None:
    for value in values:
        # protobuf hands out text that is not UTF-8 as bytes, and refuses to copy it.
        if isinstance(value, bytes):
            owner = message.DESCRIPTOR.name
            raise _damaged(f"{owner}.{field_name} is not UTF-8 text ({value[:_SHOWN_BYTES]!r})")


def _damaged(problem: str) -> MaskfuseError:
    return BadFileError(f"the model is not valid ONNX: {problem}; the file seems to be damaged")


def _fields_of(message: Message) -> Iterable[tuple[Any, Any]]:
    """The fields that are set, with their values. A tensor's data is left out, since reading it copies it."""
    if isinstance(message, TensorProto):
        return [(field, getattr(message, field.name)) for field in _TENSOR_FIELDS_WITH_TEXT]
    return message.ListFields()
