"""Small questions about ONNX protobuf messages."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from maskfuse.errors import MaskfuseError

Array = NDArray[Any]
_M = TypeVar("_M", bound=Message)

STANDARD_DOMAINS = ("", "ai.onnx")
FLOATS: frozenset[int] = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16})
INDEX_TYPES: frozenset[int] = frozenset({TensorProto.INT32, TensorProto.INT64})
QUANTISED_LSTM = "com.microsoft.DynamicQuantizeLSTM"


def numpy_type(dtype: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(dtype))


def type_name(dtype: int) -> str:
    return "float32" if dtype == TensorProto.FLOAT else TensorProto.DataType.Name(dtype).lower()  # type: ignore[arg-type,unused-ignore]


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def set_opset(model: ModelProto, version: int) -> None:
    for entry in model.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.version = version


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    pending = [graph]
    while pending:
        current = pending.pop()
        yield current
        pending.extend(inner for node in current.node for inner in subgraphs(node))


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def count_nodes(model: ModelProto) -> int:
    return sum(len(graph.node) for graph in all_graphs(model.graph))


def given_names(graph: GraphProto) -> list[str]:
    """The tensors that exist before any node of the graph has run."""
    sparse = (tensor.values.name for tensor in graph.sparse_initializer)
    return [*(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer), *sparse]


def all_names(graph: GraphProto) -> set[str]:
    names: set[str] = set()
    for inner in all_graphs(graph):
        names.update(given_names(inner))
        for node in inner.node:
            names.update(node.output, [node.name])
    return names


def names_read(node: NodeProto) -> list[str]:
    """A node's inputs, and whatever its subgraphs capture from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node) if node.attribute else ():
        local = {*given_names(graph), *(name for inner in graph.node for name in inner.output)}
        used = [*(name for inner in graph.node for name in names_read(inner)), *(value.name for value in graph.output)]
        names.extend(name for name in used if name not in local)
    return names


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes with every producer before its users, moved as little as possible."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{producer[name] for name in names_read(node) if name in producer} for node in nodes]
    users: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(needs):
        for source in sources:
            users[source].append(index)
    ready = [index for index, sources in enumerate(needs) if not sources]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for user in users[index]:
            needs[user].discard(index)
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(ordered) != len(nodes):
        raise MaskfuseError("the model is not valid ONNX: its nodes form a cycle")
    return ordered


def reachable(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> set[str]:
    """The names that the outputs depend on, themselves included. The nodes must be in order."""
    live = set(outputs)
    for node in reversed(nodes):
        if not live.isdisjoint(node.output):
            live.update(names_read(node))
    return live


def with_nodes(graph: GraphProto, nodes: Iterable[NodeProto], wanted: set[str]) -> GraphProto:
    """A copy of a graph with those of the nodes, and of its own initializers and declarations, that are wanted."""
    result = copy_without(graph, ["node", "initializer", "value_info"])
    result.node.extend(node for node in nodes if not wanted.isdisjoint(node.output))
    wanted = wanted | {value.name for value in graph.input} | {name for node in result.node for name in node.output}
    result.initializer.extend(tensor for tensor in graph.initializer if tensor.name in wanted)
    result.value_info.extend(value for value in graph.value_info if value.name in wanted)
    return result


def rename(nodes: Iterable[NodeProto], new_names: Mapping[str, str]) -> None:
    """Wherever the nodes, or those in their subgraphs, read or write one of the names."""
    for node in nodes:
        for names in (node.input, node.output):
            if not new_names.keys().isdisjoint(names):
                names[:] = [new_names.get(name, name) for name in names]
        for graph in subgraphs(node) if node.attribute else ():
            rename(graph.node, new_names)


def copy_without(message: _M, skipped: Collection[str] = ()) -> _M:
    """A copy that never touches the skipped fields, which may be huge."""
    copy = type(message)()
    for field, value in message.ListFields():
        if field.name in skipped:
            continue
        if isinstance(value, Message):
            getattr(copy, field.name).CopyFrom(value)
        elif isinstance(value, (str, bytes, int, float)):
            setattr(copy, field.name, value)
        else:
            getattr(copy, field.name).extend(value)
    return copy


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None] | None:
    """The sizes that a value declares, with None for a dynamic axis."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]


def required_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]
