"""Refuses a model that protobuf has parsed, but whose damage no later step could put into words."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto

from maskfuse.errors import BadFileError, MaskfuseError

_SHOWN_BYTES = 40


def require_undamaged(model: ModelProto) -> None:
    """Raises if the model has text that is not UTF-8, or a graph with an input or output that has no name."""
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, GraphProto) and not all(value.name for value in (*message.input, *message.output)):
            raise _damaged("an input or an output of a graph has no name")
        for field in _fields_with_text(message.DESCRIPTOR):
            for value in _values(message, field):
                if isinstance(value, Message):
                    pending.append(value)
                # protobuf hands out text that is not UTF-8 as bytes, and refuses to copy it.
                elif isinstance(value, bytes):
                    owner = message.DESCRIPTOR.name
                    raise _damaged(f"{owner}.{field.name} is not UTF-8 text ({value[:_SHOWN_BYTES]!r})")


def _damaged(problem: str) -> MaskfuseError:
    return BadFileError(f"the model is not valid ONNX: {problem}; the file seems to be damaged")


@functools.cache
def _fields_with_text(descriptor: Descriptor) -> list[FieldDescriptor]:
    """The others are not read, since reading a tensor's data copies it."""
    kinds = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
    return [field for field in descriptor.fields if field.type in kinds]


def _values(message: Message, field: FieldDescriptor) -> Iterator[object]:
    value = getattr(message, field.name)
    if not isinstance(value, (Message, str, bytes)):
        yield from value
    elif message.HasField(field.name):
        yield value
