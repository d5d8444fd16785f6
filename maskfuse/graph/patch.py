"""The one way to change a graph: build new nodes beside it, say what they stand for, and take the changed copy."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.model import Model
from maskfuse.graph.names import Names
from maskfuse.graph.protos import all_names, copy_without, in_order, names_read, reachable, rename, with_nodes
from maskfuse.graph.view import Node, Scope, Tensor


class Patch:
    """The changes to one graph, and through `inside` to its subgraphs. The graph itself is never touched."""

    def __init__(self, scope: Scope, names: Names | None = None) -> None:
        self.scope, self.names = scope, names or Names(lambda: all_names(scope.graph))
        self.builder = Builder(scope.opset, self.names, scope)
        self._values: dict[str, str] = {}
        self._old_names: dict[str, str] = {}
        self._edited: dict[Node, NodeProto] = {}
        self._bodies: dict[Scope, Patch] = {}

    def inside(self, scope: Scope) -> Patch:
        """The patch of this graph, or of a subgraph at any depth."""
        if scope is self.scope or scope.parent is None:
            return self
        bodies = self.inside(scope.parent)._bodies
        return bodies.get(scope) or bodies.setdefault(scope, Patch(scope, self.names))

    def define(self, tensor: Tensor | str, value: Operand) -> None:
        """From now on the tensor, or the new name, has this value. So has it for new nodes that read it."""
        if name := tensor if isinstance(tensor, str) else tensor.name:
            self._values[name] = self.builder.name(value)

    def defines(self, name: str) -> bool:
        return name in self._values

    def former(self, tensor: Tensor) -> str:
        """A name for the value that a node's output had before it was defined anew."""
        return self._old_names.get(tensor.name) or self._old_names.setdefault(tensor.name, self.names.tensor())

    def edit(self, node: Node) -> NodeProto:
        """The copy of a node that will take its place, for the caller to change."""
        if node not in self._edited:
            self._edited[node] = copy_without(node.proto)
        return self._edited[node]

    def redirect(self, node: Node, tensor: Tensor, value: str) -> None:
        """Has one node read another value in place of a tensor."""
        for position, read in enumerate(node.inputs):
            if read and read.origin is tensor.origin:
                self.edit(node).input[position] = value

    @property
    def is_empty(self) -> bool:
        return not self._values and not self._edited and all(body.is_empty for body in self._bodies.values())

    def applied_to(self, model: Model) -> Model:
        """The model itself, if nothing was changed."""
        return model if self.is_empty else model.with_graph(self.graph())

    def graph(
        self, inputs: Sequence[ValueInfoProto] | None = None, outputs: Sequence[ValueInfoProto] | None = None
    ) -> GraphProto:
        """Without what the changes leave dead. Unless the interface is new, a node that was dead before stays."""
        source = self.scope.graph
        graph = copy_without(source, ["node", "input", "output", "initializer", "value_info"])
        graph.value_info.extend(value for value in source.value_info if value.name not in self._values)
        graph.initializer.extend(tensor for tensor in source.initializer if tensor.name not in self._values)
        graph.input.extend(source.input if inputs is None else inputs)
        graph.output.extend(source.output if outputs is None else outputs)
        graph.initializer.extend(self.builder.initializers)
        nodes = [*map(self._old_node, self.scope.nodes), *map(copy_without, self.builder.nodes)]
        nodes = in_order(self._with_definitions(graph, nodes))
        wanted = reachable(nodes, (value.name for value in graph.output))
        if inputs is None and outputs is None:
            self._keep_unused(wanted)
        return with_nodes(graph, nodes, wanted)

    def _old_node(self, node: Node) -> NodeProto:
        bodies = {name: self._bodies[body] for name, body in node.bodies.items() if body in self._bodies}
        if not bodies and self._values.keys().isdisjoint(node.proto.output):
            return copy_without(self._edited[node]) if node in self._edited else node.proto
        proto = copy_without(self._edited.get(node, node.proto))
        for attribute in proto.attribute:
            if attribute.name in bodies and not bodies[attribute.name].is_empty:
                attribute.g.CopyFrom(bodies[attribute.name].graph())
        pairs = zip(proto.output, node.outputs, strict=False)
        proto.output[:] = [self.former(tensor) if name in self._values else name for name, tensor in pairs]
        return proto

    def _with_definitions(self, graph: GraphProto, nodes: list[NodeProto]) -> list[NodeProto]:
        """A new value takes the name that it stands for. If it cannot, it is copied to that name."""
        made = {name for node in self.builder.nodes for name in node.output}
        stored = {tensor.name: tensor for tensor in self.builder.initializers}
        interface = {value.name for value in graph.output}
        new_names: dict[str, str] = {}
        for name, value in self._values.items():
            if value in made and value not in new_names and value not in interface:
                new_names[value] = name
            elif value in stored and name not in interface:
                graph.initializer.append(stored[value])
                graph.initializer[-1].name = name
            else:
                nodes.append(helper.make_node("Identity", [value], [name], self.names.node("Identity")))
        rename(nodes, new_names)
        return nodes

    def _keep_unused(self, wanted: set[str]) -> None:
        """Adds what nothing needed before the changes, unless it reads something that they left dead."""
        scope = self.scope
        wanted |= {value.name for value in scope.graph.input}
        wanted |= {tensor.name for tensor in scope.tensors.values() if tensor.node is None and not tensor.users}

        def is_there(tensor: Tensor) -> bool:
            return tensor.scope is not scope or tensor.name in wanted or not (tensor.node or tensor in scope.live)

        for node in scope.nodes:
            is_untouched = self._values.keys().isdisjoint(node.proto.output) and node not in self._edited
            if scope.live.isdisjoint(node.outputs) and is_untouched and all(map(is_there, node.reads)):
                wanted.update(filter(None, node.proto.output), names_read(node.proto))
