"""Builds the view of a model, proving what it can about every tensor in one pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

import onnx
from onnx import TensorProto

from maskfuse.errors import MaskfuseError
from maskfuse.graph import contents
from maskfuse.graph.defects import axis_defect, constant_defect, is_data_type, node_defect
from maskfuse.graph.dims import symbols_in
from maskfuse.graph.fold import REDUCTIONS
from maskfuse.graph.loops import analyse_loop, seen_from_outside, stack_list, with_symbols
from maskfuse.graph.operators import ELEMENTWISE, Trait, has_trait
from maskfuse.graph.protos import declared_shape, in_order, names_read, opset_of
from maskfuse.graph.shapes import ShapeInference, Type, as_far_as_known
from maskfuse.graph.view import SMALL, Node, NotKnown, Scope, Tensor

MAX_NESTING = 16


def analyse(model: onnx.ModelProto, large_weights: Mapping[str, TensorProto] | None = None) -> Scope:
    """The view of the main graph. `large_weights` holds the data of initializers that are only stubs in the model."""
    scope = Scope(model.graph, opset_of(model))
    _Analysis(scope, ShapeInference(), large_weights or {}).run(lambda *_: None)
    return scope


class _Analysis:
    def __init__(self, scope: Scope, shapes: ShapeInference, large_weights: Mapping[str, TensorProto]) -> None:
        self.scope, self.shapes, self.large_weights = scope, shapes, large_weights
        self.declared = {value.name: value for value in (*scope.graph.output, *scope.graph.value_info)}

    def run(self, describe_inputs: Callable[[Scope, list[Tensor]], None]) -> None:
        scope, graph = self.scope, self.scope.graph
        if scope.depth > MAX_NESTING:
            raise MaskfuseError(f"the model nests subgraphs more than {MAX_NESTING} deep")
        inputs = [self._define(value.name) for value in graph.input]
        for tensor, value in zip(inputs, graph.input, strict=True):
            sizes = declared_shape(value)
            # ONNX Runtime holds a model's inputs to their declared sizes, but not a body's.
            self._set_type(
                tensor, (value.type.tensor_type.elem_type, [None] * len(sizes) if scope.parent and sizes else sizes)
            )
        describe_inputs(scope, inputs)
        for proto in graph.initializer:
            if defect := constant_defect(proto):
                raise MaskfuseError(f"the model is not valid ONNX: its initializer {proto.name!r} {defect}")
            if proto.name not in scope.tensors:
                contents.set_constant(self._define(proto.name), self.large_weights.get(proto.name, proto))
            elif not scope.parent:
                scope.tensors[proto.name].varies = False
        for sparse in graph.sparse_initializer:
            self._set_type(self._define(sparse.values.name), (sparse.values.data_type, list(sparse.dims)))
        for tensor in inputs:
            contents.name_unknown_integer(tensor)
        for node in self.ordered:
            self._add(node)
        scope.outputs = [self._find(value.name) for value in graph.output]

    @cached_property
    def ordered(self) -> list[onnx.NodeProto]:
        return in_order(list(self.scope.graph.node))

    def _define(self, name: str) -> Tensor:
        return self._register(Tensor(name, self.scope))

    def _register(self, tensor: Tensor) -> Tensor:
        if tensor.name and self.scope.tensors.setdefault(tensor.name, tensor) is not tensor:
            raise MaskfuseError(f"the model is not valid ONNX: it defines {tensor.name!r} twice")
        return tensor

    def _find(self, name: str) -> Tensor:
        tensor = self.scope.find(name)
        if tensor is None:
            raise MaskfuseError(f"the model is not valid ONNX: it uses {name!r}, which nothing defines")
        return tensor

    def _enter(self, graph: onnx.GraphProto, describe_inputs: Callable[[Scope, list[Tensor]], None]) -> Scope:
        body = Scope(graph, self.scope.opset, self.scope)
        _Analysis(body, self.shapes, {}).run(describe_inputs)
        return body

    def _add(self, proto: onnx.NodeProto) -> None:
        inputs = [self._find(name) if name else None for name in proto.input]
        node = Node(proto, self.scope, len(self.scope.nodes), inputs, [self._find(n) for n in names_read(proto)])
        node.defect = node_defect(proto, self.scope.opset) or axis_defect(node)
        node.outputs = [Tensor(name, self.scope, node) for name in proto.output]
        types: list[Type] = []
        with as_far_as_known(node):
            types = [] if node.defect else self._types(node)
        self.scope.nodes.append(node)
        for tensor in dict.fromkeys(node.reads):
            if tensor.scope is self.scope:
                tensor.users.append(node)
        varies = any(tensor.varies for tensor in node.reads) or has_trait(node.op, Trait.RANDOM)
        for index, tensor in enumerate(node.outputs):
            self._register(tensor)
            tensor.varies = varies
            self._set_type(tensor, types[index] if index < len(types) else (0, None))
        with as_far_as_known(node):
            self._contents(node)
        for tensor in node.outputs:
            contents.name_unknown_integer(tensor)

    def _types(self, node: Node) -> list[Type]:
        if node.op == "Loop" or (node.op == "Scan" and self.scope.opset >= 9):
            node.loop, types = analyse_loop(node, self._enter)
            node.bodies["body"] = node.loop.body
            return types
        if node.op == "If":
            for name in ("then_branch", "else_branch"):
                node.bodies[name] = self._enter(node.attributes[name], lambda *_: None)
            then, otherwise = [node.branch_taken] * 2 if node.branch_taken else node.bodies.values()
            if len(then.outputs) != len(otherwise.outputs):
                raise NotKnown("the branches differ in their number of outputs")
            return [_either(*pair, then) for pair in zip(then.outputs, otherwise.outputs, strict=True)]
        return [] if node.op == "Constant" else self.shapes.infer(node)

    def _contents(self, node: Node) -> None:
        if node.defect:
            return
        if node.op == "Constant":
            if (proto := contents.constant_of(node)) is not None:
                contents.set_constant(node.outputs[0], proto)
        elif node.op == "If":
            _follow_decided_branch(node)
        elif node.op == "ConcatFromSequence":
            stack_list(node)
        elif node.loop:
            for slot in node.loop.slots:
                if slot.kind == "invariant" and slot.final:
                    contents.make_alias(slot.final, slot.initial)
        else:
            contents.infer_contents(node)

    def _set_type(self, tensor: Tensor, inferred: Type) -> None:
        """What inference could not tell, as after a custom operator, comes from declarations or from later use."""
        dtype, sizes = inferred
        dtype = dtype if is_data_type(dtype) else 0
        if (not dtype or sizes is None) and tensor.op != "Constant":
            if (value := self.declared.get(tensor.name)) is not None:
                dtype = dtype or value.type.tensor_type.elem_type
                if sizes is None and (stated := declared_shape(value)) is not None:
                    # Batch and time are often stale, in a model that was made dynamic by hand.
                    sizes = [size if axis > 1 else None for axis, size in enumerate(stated)]
            if sizes is None and 0 <= self.implied_ranks.get(tensor.name, -1) <= SMALL:
                sizes = [None] * self.implied_ranks[tensor.name]
        tensor.dtype, tensor.shape = dtype, None if sizes is None else with_symbols(tensor, sizes)

    @cached_property
    def implied_ranks(self) -> dict[str, int]:
        """Ranks that tensors must have for a later Transpose to run."""
        ranks: dict[str, int] = {}
        stored = {tensor.name: list(tensor.dims) for tensor in self.scope.graph.initializer}
        for node in reversed(self.ordered):
            attributes = {attribute.name: attribute for attribute in node.attribute}
            free = [name for name in node.input if name and stored.get(name) != []]
            rank = ranks.get(node.output[0]) if node.output and node.input and not node.domain else None
            if node.op_type == "Transpose" and "perm" in attributes and free:
                ranks[free[0]] = len(attributes["perm"].ints)
            elif rank is None:
                continue
            elif node.op_type in ELEMENTWISE and len(free) == 1:
                ranks[free[0]] = rank
            elif node.op_type in REDUCTIONS and ("keepdims" not in attributes or attributes["keepdims"].i):
                ranks[node.input[0]] = rank
            elif node.op_type == "Unsqueeze" and "axes" in attributes:
                ranks[node.input[0]] = rank - len(attributes["axes"].ints)
            elif node.op_type == "Unsqueeze" and len(stored.get(node.input[-1], ())) == 1:
                ranks[node.input[0]] = rank - stored[node.input[-1]][0]
            elif node.op_type == "Gather" and len(stored.get(node.input[0], ())) == 2 and rank:
                ranks[node.input[-1]] = rank - 1
        return ranks


def _either(a: Tensor, b: Tensor, branch: Scope) -> Type:
    sizes = seen_from_outside(a.shape, branch)
    if sizes is None or b.shape is None or len(sizes) != len(b.shape):
        return a.dtype, None
    return a.dtype, [dim if dim == other else None for dim, other in zip(sizes, b.shape, strict=True)]


def _follow_decided_branch(node: Node) -> None:
    """PyTorch guards shape arithmetic with Ifs whose conditions depend only on ranks."""
    if (branch := node.branch_taken) is None:
        return
    for output, result in zip(node.outputs, branch.outputs, strict=True):
        dims = [*(result.shape or ()), *(result.symbolic or ())]
        if result.origin.scope is not branch:
            contents.make_alias(output, result)
        elif result.elements is not None and not any(symbol.scope is branch for symbol in symbols_in(dims)):
            contents.copy_facts(output, result)
