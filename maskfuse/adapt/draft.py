"""A model whose main graph is being written anew."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import GraphProto, ModelProto, NodeProto, helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.names import Names
from maskfuse.graph.protos import all_names, copy_without, names_read, opset_of
from maskfuse.graph.view import Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower.equations import ACTIVATION_OPERATORS
from maskfuse.normalise.edit import with_nodes
from maskfuse.targets.base import LAYOUT_OPERATORS

_IN_A_STEP = LAYOUT_OPERATORS | ACTIVATION_OPERATORS | {"MatMul"}


class Draft:
    def __init__(self, source: ModelProto) -> None:
        self.source = source
        self.builder = Builder(opset_of(source), Names(all_names(source.graph)), _IN_A_STEP)
        # What each new Loop stands for, by its node's name.
        self.loops: dict[str, Recurrence] = {}

    def keep(self, node: NodeProto) -> None:
        self.builder.nodes.append(node)

    def define(self, tensor: Tensor | str, value: str) -> None:
        if name := tensor if isinstance(tensor, str) else tensor.name:
            self.keep(helper.make_node("Identity", [value], [name], self.builder.names.node("Identity")))

    def model(self, interface: GraphProto | None = None, also: Iterable[str] = ()) -> ModelProto:
        """With the inputs and outputs of `interface`, or the source's, and `also` as further outputs."""
        graph = copy_without(self.source.graph, ["node", "input", "output", *(["value_info"] if interface else [])])
        graph.input.extend((interface or self.source.graph).input)
        graph.output.extend((interface or self.source.graph).output)
        for name in dict.fromkeys(also):
            if all(name != value.name for value in graph.output):
                graph.output.add(name=name)
        graph.initializer.extend(self.builder.initializers)
        if self.source.ir_version < 4:  # where an initializer is a constant, and must be listed as an input
            stored = {tensor.name for tensor in graph.initializer}
            required = [value for value in graph.input if value.name not in stored]
            del graph.input[:]
            graph.input.extend(required)
        model = copy_without(self.source, ["graph"])
        model.ir_version = max(model.ir_version, 4)
        model.graph.CopyFrom(with_nodes(graph, _without_copies(self.builder.nodes, graph)))
        return model


def _without_copies(nodes: list[NodeProto], graph: GraphProto) -> list[NodeProto]:
    """A new tensor that is only copied to an old name takes that name."""
    nodes = [copy_without(node) for node in nodes]
    readers: dict[str, int] = {value.name: 1 for value in graph.output}
    for name in (name for node in nodes for name in names_read(node)):
        readers[name] = readers.get(name, 0) + 1
    producers, staying = {name: node for node in nodes for name in node.output}, []
    for node in nodes:
        source = node.input[0] if node.op_type == "Identity" else ""
        producer = producers.get(source) if readers.get(source) == 1 else None
        if producer is None or producer.op_type == "Identity":
            staying.append(node)
        else:
            producer.output[list(producer.output).index(source)] = node.output[0]
    return staying
