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
        self.scope = scope
        self.names = names or Names(lambda: all_names(scope.graph))
        self.builder = Builder(scope.opset, self.names, scope)
        # For each name that is defined anew: the name of its new value, and the name that its old value gets.
        self._values: dict[str, str] = {}
        self._old_names: dict[str, str] = {}
        self._edited: dict[Node, NodeProto] = {}
        self._bodies: dict[Scope, Patch] = {}

    def inside(self, scope: Scope) -> Patch:
        """The patch of this graph, or of a subgraph at any depth."""
        if scope is self.scope or scope.parent is None:
            return self
        bodies = self.inside(scope.parent)._bodies
        if scope not in bodies:
            bodies[scope] = Patch(scope, self.names)
        return bodies[scope]

    def define(self, tensor: Tensor | str, value: Operand) -> None:
        """Gives a tensor, or a new name, this value. Every node that reads the name gets that value, new nodes too."""
        name = tensor if isinstance(tensor, str) else tensor.name
        if name:  # an optional output that is left out has no name
            self._values[name] = self.builder.name(value)

    def defines(self, name: str) -> bool:
        return name in self._values

    def former(self, tensor: Tensor) -> str:
        """A name for the value that a node's output had before it was defined anew."""
        if tensor.name not in self._old_names:
            self._old_names[tensor.name] = self.names.tensor()
        return self._old_names[tensor.name]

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
        """The model with the changed graph. If nothing was changed, that is the same object."""
        return model if self.is_empty else model.with_graph(self.graph())

    def graph(
        self, inputs: Sequence[ValueInfoProto] | None = None, outputs: Sequence[ValueInfoProto] | None = None
    ) -> GraphProto:
        """The changed graph, with other inputs or outputs if those are given.

        Nodes that the changes leave unused are dropped. Nodes that were unused before stay, unless the inputs or the
        outputs are new.
        """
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
            wanted = self._with_unused(wanted)
        return with_nodes(graph, nodes, wanted)

    def _old_node(self, node: Node) -> NodeProto:
        """A node of the source as it goes into the changed graph: with its edits, and with its subgraphs patched.

        An output that was defined anew is renamed, so that the new value can have its name.
        """
        patches = {name: self._bodies[body] for name, body in node.bodies.items() if body in self._bodies}
        if not patches and self._is_untouched(node):
            return node.proto
        proto = copy_without(self._edited.get(node, node.proto))
        for attribute in proto.attribute:
            if attribute.name in patches and not patches[attribute.name].is_empty:
                attribute.g.CopyFrom(patches[attribute.name].graph())
        if self._has_new_output(node):
            pairs = zip(proto.output, node.outputs, strict=False)
            proto.output[:] = [self.former(tensor) if name in self._values else name for name, tensor in pairs]
        return proto

    def _has_new_output(self, node: Node) -> bool:
        """Whether one of the node's outputs was defined anew."""
        return not self._values.keys().isdisjoint(node.proto.output)

    def _is_untouched(self, node: Node) -> bool:
        return node not in self._edited and not self._has_new_output(node)

    def _with_definitions(self, graph: GraphProto, nodes: list[NodeProto]) -> list[NodeProto]:
        """Gives each new value the name that it was defined for, and returns the nodes.

        A new node's output is renamed. A new initializer is added to `graph` again, under that name. Any other value is
        copied to the name by an Identity node.
        """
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

    def _with_unused(self, needed: set[str]) -> set[str]:
        """The needed names, and those that nothing needed before the changes either, so that they stay.

        An unused node does not stay if it was changed, or if it reads something that the changes have left unused.
        """
        scope = self.scope
        kept = needed | {value.name for value in scope.graph.input}
        kept |= {tensor.name for tensor in scope.tensors.values() if tensor.node is None and not tensor.users}

        def is_available(tensor: Tensor) -> bool:
            was_unused_constant = tensor.node is None and tensor not in scope.live
            return tensor.scope is not scope or tensor.name in kept or was_unused_constant

        for node in scope.nodes:
            was_unused = scope.live.isdisjoint(node.outputs)
            if was_unused and self._is_untouched(node) and all(map(is_available, node.reads)):
                kept.update(name for name in node.proto.output if name)
                kept.update(names_read(node.proto))
        return kept
