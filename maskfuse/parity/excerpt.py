"""Cuts one block out of the source graph and out of the rewritten one, as two models with the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto, helper

from maskfuse.graph.dims import Shape, symbols_in
from maskfuse.graph.model import Model
from maskfuse.graph.names import Names
from maskfuse.graph.protos import (
    STANDARD_DOMAINS,
    all_graphs,
    all_names,
    all_nodes,
    copy_without,
    in_order,
    names_read,
    subgraphs,
)
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import LengthMask


class _Cut(NamedTuple):
    nodes: list[NodeProto]
    stored: list[TensorProto]
    reached: set[str]


class Excerpt:
    """`source` and `shipped` run from the block's inputs to its outputs. Nothing is assumed about the new nodes."""

    def __init__(self, block: Block, source: Model, rewritten: Model, opset: int) -> None:
        self.block, self.scope = block, next(iter(block.outputs)).scope
        self.names = Names(lambda: all_names(source.graph) | all_names(rewritten.graph))
        lookup: tuple[Tensor | None, Tensor | None] = block.lookup or (None, None)
        self.table, self.ids = lookup
        # A table stays the model's own, since the new nodes may rely on its size and its values.
        has_table = self.table is not None and isinstance((self.table.shape or [None])[0], int)
        self.data = dict.fromkeys(
            t for t in block.data_inputs if _is_fed(t, block) and not (has_table and t is self.table)
        )
        # Inputs that stand for what the rest of the model contributes, which is sizes and zeros.
        self.known: dict[Tensor, None] = {}
        # Inputs that stand for the shapes of tensors outside the cut.
        self.shapes: dict[str, Shape] = {}

        before = self._cut([scope.graph for scope in _enclosing(self.scope)], self._comes_from_outside)
        inside = before.reached | {tensor.name for tensor in self._derived()}
        after = self._cut(
            _rewritten_graphs(self.scope, rewritten),
            lambda tensor: tensor in self.known or (tensor.varies and tensor.name not in inside),
        )
        self.source, self.shipped = (self._model(cut, rewritten, opset) for cut in (before, after))

    def is_new(self, node: Node) -> bool:
        """For a node at the top of `shipped`."""
        tensors = (self.scope.find(name) for name in node.proto.output if name)
        return all(tensor is None or tensor in self.block.outputs for tensor in tensors)

    def dtype(self, tensor: Tensor) -> int:
        is_index = tensor is self.ids or (isinstance(self.block.mask, LengthMask) and tensor is self.block.mask.tensor)
        return tensor.dtype or (TensorProto.INT64 if is_index else self.block.dtype)

    def _model(self, cut: _Cut, whole: Model, opset: int) -> Model:
        inputs = [helper.make_tensor_value_info(t.name, self.dtype(t), _fixed_sizes(t)) for t in self.data]
        inputs += [helper.make_tensor_value_info(tensor.name, self.dtype(tensor), None) for tensor in self.known]
        inputs += [helper.make_tensor_value_info(name, TensorProto.INT64, None) for name in self.shapes]
        outputs = [helper.make_tensor_value_info(t.name, self.dtype(t), None) for t in self.block.outputs]
        graph = helper.make_graph(in_order(cut.nodes), "layer", inputs, outputs, cut.stored)
        domains = {node.domain for node in all_nodes(graph)} - set(STANDARD_DOMAINS)
        opsets = [
            helper.make_opsetid("", opset),
            *(entry for entry in whole.skeleton.opset_import if entry.domain in domains),
        ]
        return Model(helper.make_model(graph, ir_version=8, opset_imports=opsets), whole.large_weights)

    def _cut(self, graphs: list[GraphProto], is_outside: Callable[[Tensor], bool]) -> _Cut:
        """Walks back from the block's outputs. The graphs go from the outermost in."""
        producers = {name: node for graph in graphs for node in graph.node for name in node.output}
        initializers = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        nodes: dict[int, NodeProto] = {}
        links, stored, reached = [], [], {tensor.name for tensor in self.data}
        pending = [tensor.name for tensor in self.block.outputs]
        while pending:
            if (name := pending.pop()) in reached or name in self.shapes:
                continue
            reached.add(name)
            tensor = self.scope.find(name)
            tensor = None if tensor in self.block.outputs else tensor
            if name in initializers:
                stored.append(initializers[name])
            elif tensor and is_outside(tensor):
                self.known[tensor] = None
            elif tensor and tensor.alias and (not tensor.node or tensor.node.bodies or tensor.op == "Mul"):
                links.append(helper.make_node("Identity", [tensor.alias.name], [name]))
                pending.append(tensor.alias.name)
            elif name in producers and id(producers[name]) not in nodes:
                node = nodes[id(producers[name])] = copy_without(producers[name])
                self._feed_shapes(node, is_outside)
                pending += names_read(node)
        taken = {tensor.name for tensor in (*self.data, *self.known)} | {link.output[0] for link in links}
        for node in nodes.values():
            node.output[:] = [self.names.tensor() if name in taken else name for name in node.output]
        return _Cut([*nodes.values(), *links], stored, reached)

    def _feed_shapes(self, top: NodeProto, is_outside: Callable[[Tensor], bool]) -> None:
        """A tensor outside the cut may be huge, or of any type, and a Shape node needs none of it."""
        inner = (node for body in subgraphs(top) for graph in all_graphs(body) for node in graph.node)
        for node in (top, *inner):
            tensor = self.scope.find(node.input[0]) if node.op_type == "Shape" and node.input else None
            if tensor is None or tensor.shape is None or tensor in self.data or tensor in self.block.outputs:
                continue
            if is_outside(tensor):
                window = {attribute.name: attribute.i for attribute in node.attribute}
                node.op_type, node.input[0] = "Identity", self.names.tensor()
                self.shapes[node.input[0]] = tensor.shape[window.get("start") : window.get("end")]
                del node.attribute[:]

    def _comes_from_outside(self, tensor: Tensor) -> bool:
        node = tensor.node
        if node is None:
            return tensor.varies and not tensor.alias
        if node.op == "Shape":
            return tensor.elements is not None and node.reads[0] not in self.data
        is_own_symbol = any(symbol.tensor is tensor for symbol in symbols_in(tensor.symbolic or ()))
        # A product of sizes has a symbol of its own, and yet follows from the others.
        if is_own_symbol and tensor not in self.block.inputs and all(read.symbolic is not None for read in node.reads):
            return False
        return is_own_symbol or (node.op == "Mul" and tensor.fill == 0 and tensor.shape is not None and tensor.varies)

    def _derived(self) -> set[Tensor]:
        """What the source computes from the block's inputs and constants alone."""
        derived = set(self.data)
        for scope in _enclosing(self.scope):
            for node in scope.nodes:
                if all(not tensor.varies or tensor in derived or tensor.origin in derived for tensor in node.reads):
                    derived.update(node.outputs)
        return derived


def _is_fed(tensor: Tensor, block: Block) -> bool:
    """A custom cell's weights stay the model's own, even where a caller could override them."""
    return not tensor.is_constant and (
        tensor.varies or all(tensor not in each.cell.reads for each in block.recurrences)
    )


def _fixed_sizes(tensor: Tensor) -> list[int | None] | None:
    """As in the whole model. Without them, ONNX Runtime's optimiser crashes on plain steps in float16."""
    return None if tensor.shape is None else [size if isinstance(size, int) else None for size in tensor.shape]


def _enclosing(scope: Scope) -> list[Scope]:
    """From the main graph in, to the scope itself."""
    return [*(_enclosing(scope.parent) if scope.parent else ()), scope]


def _rewritten_graphs(scope: Scope, rewritten: Model) -> list[GraphProto]:
    """The graphs that the enclosing scopes became. Two subgraphs may use one name, so this goes by their owners."""
    graphs = [rewritten.graph]
    for inner in _enclosing(scope)[1:]:
        assert inner.parent
        owners: Iterable[tuple[NodeProto, str]] = (
            (node.proto, name) for node in inner.parent.nodes for name, body in node.bodies.items() if body is inner
        )
        ((owner, attribute),) = owners
        node = next(node for node in graphs[-1].node if node.output == owner.output)
        graphs.append(next(entry.g for entry in node.attribute if entry.name == attribute))
    return graphs
