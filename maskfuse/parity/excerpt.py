"""Cuts one block out of the source graph and out of the rewritten one, as two models with the same inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto, helper

from maskfuse.graph.dims import Shape, symbols_in
from maskfuse.graph.model import Model
from maskfuse.graph.names import Names
from maskfuse.graph.protos import (
    STANDARD_DOMAINS,
    all_names,
    all_nodes,
    copy_without,
    in_order,
    names_read,
    subgraphs,
)
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.graph.walk import walk
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import LengthMask

# Says whether a tensor is to be fed to the excerpt, and not computed in it.
_IsOutside = Callable[[Tensor], bool]


class _Cut(NamedTuple):
    """The part of a model that computes a block's outputs."""

    nodes: list[NodeProto]
    initializers: list[TensorProto]
    # The names of all the tensors in that part.
    reached: set[str]


class _Definitions(NamedTuple):
    """By the name of a tensor: the node that computes it, and the initializer that holds it."""

    producers: dict[str, NodeProto]
    initializers: dict[str, TensorProto]


class ModelPair:
    """A source and its rewrite, indexed once for the excerpts of all their blocks."""

    def __init__(self, source: Model, rewritten: Model) -> None:
        self.rewritten = rewritten
        self.names = Names(lambda: all_names(source.graph) | all_names(rewritten.graph))
        self._definitions: dict[Scope, tuple[_Definitions, _Definitions]] = {}

    def definitions(self, scope: Scope) -> tuple[_Definitions, _Definitions]:
        """What a graph of the source can see, and what the matching graph of the rewrite can."""
        if scope not in self._definitions:
            in_source = _definitions_in([each.graph for each in _enclosing(scope)])
            in_rewrite = _definitions_in(_rewritten_graphs(scope, self.rewritten))
            self._definitions[scope] = (in_source, in_rewrite)
        return self._definitions[scope]


class Excerpt:
    """One block as two small models: `source` has its old nodes, and `shipped` has the nodes that replace them.

    Both run from the block's inputs to its outputs. Nothing is assumed about the new nodes.
    """

    def __init__(self, block: Block, models: ModelPair, opset: int) -> None:
        self.block = block
        self._scope = next(iter(block.outputs)).scope
        self._names = models.names
        # The embedding table and the token ids, if the block includes their lookup.
        self.table: Tensor | None = None
        self.ids: Tensor | None = None
        if block.lookup:
            self.table, self.ids = block.lookup
        # The inputs of the two models are of three kinds. The first two are dicts that serve as ordered sets.
        # The block's data, mask and initial states:
        self.data = dict.fromkeys(tensor for tensor in block.data_inputs if self._is_fed(tensor))
        # What the rest of the model contributes, which is sizes and zeros:
        self.known: dict[Tensor, None] = {}
        # The shapes of tensors outside the cut, by the name of the input that holds each:
        self.shapes: dict[str, Shape] = {}

        in_source, in_rewrite = models.definitions(self._scope)
        source_cut = self._cut(in_source, self._comes_from_outside)
        inside = source_cut.reached | {tensor.name for tensor in self._derived_from_data()}

        def is_outside_rewrite(tensor: Tensor) -> bool:
            return tensor in self.known or (tensor.varies and tensor.name not in inside)

        rewritten_cut = self._cut(in_rewrite, is_outside_rewrite)
        self.source = self._model(source_cut, models.rewritten, opset)
        self.shipped = self._model(rewritten_cut, models.rewritten, opset)

    def is_new(self, node: Node) -> bool:
        """Whether a node in the main graph of `shipped` was written by the rewrite, and not copied from the source."""
        in_source = [self._scope.find(name) for name in node.proto.output if name]
        return all(tensor is None or tensor in self.block.outputs for tensor in in_source)

    def dtype(self, tensor: Tensor) -> int:
        """The element type of an input or output. If it is unknown: int64 for ids and lengths, else the block's."""
        if tensor.dtype:
            return tensor.dtype
        is_lengths = isinstance(self.block.mask, LengthMask) and tensor is self.block.mask.tensor
        return TensorProto.INT64 if is_lengths or tensor is self.ids else self.block.dtype

    @property
    def table_rows(self) -> int | None:
        """The number of rows of the embedding table, if there is a table and that number is fixed."""
        if self.table is None or not self.table.shape:
            return None
        rows = self.table.shape[0]
        return rows if isinstance(rows, int) else None

    def _is_fed(self, tensor: Tensor) -> bool:
        """Whether an input of the block gets generated values. Otherwise it keeps the values it has in the model."""
        if tensor.is_constant:
            return False
        # The new nodes may rely on the size and the values of a table.
        if tensor is self.table and self.table_rows is not None:
            return False
        if tensor.varies:
            return True
        # A custom cell keeps its weights, even where a caller could override them.
        return all(tensor not in recurrence.cell.reads for recurrence in self.block.recurrences)

    def _model(self, cut: _Cut, whole: Model, opset: int) -> Model:
        """Makes a model of the cut's nodes, with the inputs that both cuts share."""
        value_info = helper.make_tensor_value_info
        inputs = [value_info(tensor.name, self.dtype(tensor), _fixed_sizes(tensor)) for tensor in self.data]
        inputs += [value_info(tensor.name, self.dtype(tensor), None) for tensor in self.known]
        inputs += [value_info(name, TensorProto.INT64, None) for name in self.shapes]
        outputs = [value_info(tensor.name, self.dtype(tensor), None) for tensor in self.block.outputs]
        graph = helper.make_graph(in_order(cut.nodes), "layer", inputs, outputs, cut.initializers)
        other_domains = {node.domain for node in all_nodes(graph)} - set(STANDARD_DOMAINS)
        opsets = [helper.make_opsetid("", opset)]
        opsets += [entry for entry in whole.skeleton.opset_import if entry.domain in other_domains]
        return Model(helper.make_model(graph, ir_version=8, opset_imports=opsets), whole.large_weights)

    def _cut(self, definitions: _Definitions, is_outside: _IsOutside) -> _Cut:
        """Walks back from the block's outputs to its inputs, and copies the nodes on the way.

        The walk also stops at each tensor that `is_outside`, and adds it to the inputs in `self.known`.
        """
        producers, initializers = definitions
        # By the `id` of the node that was copied.
        copies: dict[int, NodeProto] = {}
        shortcuts = []
        used_initializers = []
        data_names = {tensor.name for tensor in self.data}

        def visit(name: str) -> list[str]:
            """Adds what gives this name to the cut, and returns the names that are needed for that."""
            if name in data_names or name in self.shapes:
                return []
            tensor = self._upstream_tensor(name)
            if name in initializers:
                used_initializers.append(initializers[name])
            elif tensor and is_outside(tensor):
                self.known[tensor] = None
            elif tensor and tensor.alias and _is_better_taken_from_alias(tensor):
                shortcuts.append(helper.make_node("Identity", [tensor.alias.name], [name]))
                return [tensor.alias.name]
            elif name in producers and id(producers[name]) not in copies:
                node = copy_without(producers[name])
                copies[id(producers[name])] = node
                self._replace_outside_shapes(node, is_outside)
                return names_read(node)
            return []

        reached = data_names.union(walk([tensor.name for tensor in self.block.outputs], visit))
        nodes = list(copies.values())
        self._rename_doubled_outputs(nodes, shortcuts)
        return _Cut(nodes + shortcuts, used_initializers, reached)

    def _upstream_tensor(self, name: str) -> Tensor | None:
        """The source's tensor of this name. None for an output of the block, or a name that the rewrite made."""
        tensor = self._scope.find(name)
        return None if tensor in self.block.outputs else tensor

    def _rename_doubled_outputs(self, nodes: list[NodeProto], shortcuts: list[NodeProto]) -> None:
        """Gives a fresh name to each output of the nodes that is also an input of the excerpt or a shortcut's."""
        taken = {tensor.name for tensor in (*self.data, *self.known)}
        taken.update(shortcut.output[0] for shortcut in shortcuts)
        for node in nodes:
            node.output[:] = [self._names.tensor() if name in taken else name for name in node.output]

    def _replace_outside_shapes(self, top: NodeProto, is_outside: _IsOutside) -> None:
        """Turns each Shape of a tensor outside the cut, in `top` or its subgraphs, into an Identity of a new input.

        The tensor itself may be huge, or of any type, and a Shape node needs none of its values.
        """
        nodes = [top]
        for body in subgraphs(top):
            nodes += all_nodes(body)
        for node in nodes:
            if node.op_type != "Shape" or not node.input:
                continue
            tensor = self._upstream_tensor(node.input[0])
            if tensor is None or tensor.shape is None or tensor in self.data or not is_outside(tensor):
                continue
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            new_input = self._names.tensor()
            self.shapes[new_input] = tensor.shape[bounds.get("start") : bounds.get("end")]
            node.op_type = "Identity"
            node.input[0] = new_input
            del node.attribute[:]

    def _comes_from_outside(self, tensor: Tensor) -> bool:
        """Whether a tensor of the source is fed to the excerpt: a graph's input, a size, or zeros of a known shape."""
        node = tensor.node
        if node is None:
            return tensor.varies and not tensor.alias
        if node.op == "Shape":
            return tensor.elements is not None and node.reads[0] not in self.data
        if _has_own_symbol(tensor):
            # A product of sizes has a symbol of its own, and yet can be computed from the other sizes.
            reads_only_sizes = all(read.symbolic is not None for read in node.reads)
            return tensor in self.block.inputs or not reads_only_sizes
        is_multiplied_by_zero = node.op == "Mul" and tensor.fill == 0
        return is_multiplied_by_zero and tensor.shape is not None and tensor.varies

    def _derived_from_data(self) -> set[Tensor]:
        """The tensors that the source computes from the block's inputs and constants alone."""
        derived = set(self.data)
        for scope in _enclosing(self._scope):
            for node in scope.nodes:
                varying = [tensor for tensor in node.reads if tensor.varies]
                if all(tensor in derived or tensor.origin in derived for tensor in varying):
                    derived.update(node.outputs)
        return derived


def _definitions_in(graphs: list[GraphProto]) -> _Definitions:
    """What the graphs define. They go from the outermost in, and an inner graph's definition wins."""
    producers = {}
    initializers = {}
    for graph in graphs:
        for node in graph.node:
            for name in node.output:
                producers[name] = node
        for tensor in graph.initializer:
            initializers[tensor.name] = tensor
    return _Definitions(producers, initializers)


def _is_better_taken_from_alias(tensor: Tensor) -> bool:
    """For a tensor known to equal another: whether it has no node, or one that would pull in unrelated inputs."""
    return not tensor.node or bool(tensor.node.bodies) or tensor.op == "Mul"


def _has_own_symbol(tensor: Tensor) -> bool:
    """Whether the tensor holds an integer that is not known in terms of any other tensor."""
    if tensor.symbolic is None:
        return False
    return any(symbol.tensor is tensor for symbol in symbols_in(tensor.symbolic))


def _fixed_sizes(tensor: Tensor) -> list[int | None] | None:
    """The shape to declare for an input, with None for each dynamic size.

    Without the fixed sizes, ONNX Runtime's optimiser crashes on plain steps in float16.
    """
    if tensor.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in tensor.shape]


def _enclosing(scope: Scope) -> list[Scope]:
    """The main graph, each subgraph on the way in, and last the scope itself."""
    if scope.parent is None:
        return [scope]
    return [*_enclosing(scope.parent), scope]


def _rewritten_graphs(scope: Scope, rewritten: Model) -> list[GraphProto]:
    """The graphs of the rewritten model that match the scope and the scopes around it, from the outermost in.

    Two subgraphs may have one name, so each is found by the outputs of the node that owns it.
    """
    graphs = [rewritten.graph]
    for inner in _enclosing(scope)[1:]:
        old_owner, attribute_name = _owner_of(inner)
        new_owner = next(node for node in graphs[-1].node if node.output == old_owner.output)
        graphs.append(next(attribute.g for attribute in new_owner.attribute if attribute.name == attribute_name))
    return graphs


def _owner_of(subgraph: Scope) -> tuple[NodeProto, str]:
    """The node that has this subgraph, and the name of the attribute that holds it."""
    assert subgraph.parent
    for node in subgraph.parent.nodes:
        for attribute_name, body in node.bodies.items():
            if body is subgraph:
                return node.proto, attribute_name
    raise AssertionError("a subgraph belongs to a node of its parent")
