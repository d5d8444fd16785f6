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

from maskfuse.errors import BadFileError
from maskfuse.graph.walk import walk

Array = NDArray[Any]
_M = TypeVar("_M", bound=Message)

STANDARD_DOMAINS = ("", "ai.onnx")
FLOATS: frozenset[int] = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16})
INDEX_TYPES: frozenset[int] = frozenset({TensorProto.INT32, TensorProto.INT64})
QUANTISED_LSTM = "com.microsoft.DynamicQuantizeLSTM"


def numpy_type(dtype: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(dtype))


def type_name(dtype: int) -> str:
    """The name of an ONNX data type for a message, such as "float32" or "int64"."""
    if dtype == TensorProto.FLOAT:
        return "float32"
    return TensorProto.DataType.Name(dtype).lower()  # type: ignore[arg-type,unused-ignore]


def opset_of(model: ModelProto) -> int:
    """The version of the standard operators that the model imports, or 0 if it imports none."""
    for entry in model.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            return entry.version
    return 0


def set_opset(model: ModelProto, version: int) -> None:
    for entry in model.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.version = version


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """The graphs in the node's attributes: a loop's body, or the branches of an If."""
    if not node.attribute:  # most nodes have none, and this test is quicker than an empty loop
        return []
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and then its subgraphs at any depth. Each comes before the graphs inside it."""
    pending = [graph]
    while pending:
        current = pending.pop()
        yield current
        for node in current.node:
            pending.extend(subgraphs(node))


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """The nodes of the graph, and of its subgraphs at any depth."""
    for inner in all_graphs(graph):
        yield from inner.node


def count_nodes(model: ModelProto) -> int:
    return sum(len(graph.node) for graph in all_graphs(model.graph))


def given_names(graph: GraphProto) -> list[str]:
    """The names of the tensors that exist before any node of the graph has run."""
    names = [value.name for value in graph.input]
    names += [tensor.name for tensor in graph.initializer]
    names += [tensor.values.name for tensor in graph.sparse_initializer]
    return names


def all_names(graph: GraphProto) -> set[str]:
    """The names of all tensors and nodes in the graph and in its subgraphs."""
    names: set[str] = set()
    for inner in all_graphs(graph):
        names.update(given_names(inner))
        for node in inner.node:
            names.update(node.output, [node.name])
    return names


def names_read(node: NodeProto) -> list[str]:
    """A node's inputs, and whatever its subgraphs capture from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        names += _captured_names(graph)
    return names


def _captured_names(graph: GraphProto) -> list[str]:
    """The names that a subgraph uses and does not define."""
    defined = set(given_names(graph))
    used = []
    for node in graph.node:
        defined.update(node.output)
        used += names_read(node)
    used += [value.name for value in graph.output]
    return [name for name in used if name not in defined]


def _producers(nodes: Sequence[NodeProto]) -> dict[str, int]:
    """For the name of each output, the index of the node that makes it."""
    return {name: index for index, node in enumerate(nodes) for name in node.output if name}


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes with every producer before its users, moved as little as possible."""
    producers = _producers(nodes)
    # By the index of each node: the nodes that it still waits for, and the nodes that read its outputs.
    waits_for: list[set[int]] = []
    users: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        sources = {producers[name] for name in names_read(node) if name in producers}
        waits_for.append(sources)
        for source in sources:
            users[source].append(index)

    ready = [index for index, sources in enumerate(waits_for) if not sources]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for user in users[index]:
            waits_for[user].discard(index)
            if not waits_for[user]:
                heapq.heappush(ready, user)
    if len(ordered) != len(nodes):
        raise BadFileError("the model is not valid ONNX: its nodes form a cycle")
    return ordered


def reachable(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> set[str]:
    """The names of the outputs, and of all tensors that the nodes read to compute them."""
    producers = _producers(nodes)

    def operands(name: str) -> list[str]:
        """The names that the producer of `name` reads. Empty if there is no producer, or it was visited before."""
        if name not in producers:
            return []
        node = nodes[producers[name]]
        # A node is read once, however many of its outputs are needed.
        for output in node.output:
            producers.pop(output, None)
        return names_read(node)

    return set(walk(outputs, operands))


def with_nodes(graph: GraphProto, nodes: Iterable[NodeProto], wanted: set[str]) -> GraphProto:
    """A copy of the graph whose nodes are those of `nodes` that make a wanted name.

    The graph's initializers and declarations are kept if they are wanted, or belong to an input or a kept node.
    """
    result = copy_without(graph, ["node", "initializer", "value_info"])
    result.node.extend(node for node in nodes if not wanted.isdisjoint(node.output))
    kept = wanted | {value.name for value in graph.input}
    for node in result.node:
        kept.update(node.output)
    result.initializer.extend(tensor for tensor in graph.initializer if tensor.name in kept)
    result.value_info.extend(value for value in graph.value_info if value.name in kept)
    return result


def rename(nodes: Iterable[NodeProto], new_names: Mapping[str, str]) -> None:
    """Renames tensors in place, in the inputs and outputs of the nodes and of the nodes in their subgraphs."""
    for node in nodes:
        for names in (node.input, node.output):
            if not new_names.keys().isdisjoint(names):
                names[:] = [new_names.get(name, name) for name in names]
        for graph in subgraphs(node):
            rename(graph.node, new_names)


def copy_without(message: _M, skipped: Collection[str] = ()) -> _M:
    """A copy of a protobuf message without the skipped fields. Those may be huge, and are never copied."""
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
    """The sizes that a value declares, with None for a dynamic axis. None if it declares no shape."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]


def required_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """The graph's inputs that have no initializer as their default."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]
