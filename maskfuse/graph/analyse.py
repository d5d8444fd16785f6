"""Builds the view of a model, proving what it can about every tensor in one pass."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import onnx
from onnx import TensorProto

from maskfuse.errors import BadFileError, MaskfuseError
from maskfuse.graph import contents
from maskfuse.graph.defects import axis_defect, constant_defect, is_data_type, node_defect
from maskfuse.graph.dims import seen_from_outside, symbols_in, with_symbols
from maskfuse.graph.implied_ranks import implied_ranks
from maskfuse.graph.loops import DescribeInputs, analyse_loop
from maskfuse.graph.operators import Trait, has_trait
from maskfuse.graph.protos import declared_shape, in_order, names_read, opset_of
from maskfuse.graph.shapes import ShapeInference, Sizes, Type, as_far_as_known
from maskfuse.graph.stacking import stack_list
from maskfuse.graph.view import SMALL, Node, NotKnown, Scope, Tensor

MAX_NESTING = 16
_UNKNOWN_TYPE: Type = (0, None)


def analyse(model: onnx.ModelProto, large_weights: Mapping[str, TensorProto] | None = None) -> Scope:
    """The view of the main graph. `large_weights` holds the data of initializers that are only stubs in the model."""
    scope = Scope(model.graph, opset_of(model))
    _Analysis(scope, ShapeInference(), large_weights or {}).run()
    return scope


class _Analysis:
    """Fills the empty scope of one graph with its tensors and nodes."""

    def __init__(self, scope: Scope, shapes: ShapeInference, large_weights: Mapping[str, TensorProto]) -> None:
        self.scope = scope
        self.shapes = shapes
        self.large_weights = large_weights
        self.declared = {value.name: value for value in (*scope.graph.output, *scope.graph.value_info)}

    def run(self, describe_inputs: DescribeInputs | None = None) -> None:
        """Adds the inputs, the initializers and the nodes. `describe_inputs` adds facts to a loop body's inputs."""
        scope = self.scope
        if scope.depth > MAX_NESTING:
            raise MaskfuseError(f"the model nests subgraphs more than {MAX_NESTING} deep")
        inputs = [self._add_input(value) for value in scope.graph.input]
        if describe_inputs:
            describe_inputs(scope, inputs)
        self._add_initializers()
        for tensor in inputs:
            contents.name_unknown_integer(tensor)
        for node in self.ordered:
            self._add_node(node)
        scope.outputs = [self._find(value.name) for value in scope.graph.output]

    @cached_property
    def ordered(self) -> list[onnx.NodeProto]:
        """The graph's nodes, with every producer before its users."""
        return in_order(list(self.scope.graph.node))

    @cached_property
    def implied_ranks(self) -> dict[str, int]:
        return implied_ranks(self.scope.graph, self.ordered)

    def _add_input(self, value: onnx.ValueInfoProto) -> Tensor:
        """Defines the tensor for a graph's input, with its declared type and as much of its shape as can be trusted."""
        tensor = self._define(value.name)
        sizes = declared_shape(value)
        if sizes and self.scope.parent:
            # ONNX Runtime holds a model's inputs to their declared sizes, but not a body's.
            sizes = [None] * len(sizes)
        self._set_type(tensor, (value.type.tensor_type.elem_type, sizes))
        return tensor

    def _add_initializers(self) -> None:
        """Defines the tensors for a graph's dense and sparse initializers. Raises if a dense one is malformed."""
        scope = self.scope
        for proto in scope.graph.initializer:
            if defect := constant_defect(proto):
                raise BadFileError(f"the model is not valid ONNX: its initializer {proto.name!r} {defect}")
            if proto.name not in scope.tensors:
                contents.set_constant(self._define(proto.name), self.large_weights.get(proto.name, proto))
            elif not scope.parent:
                # The initializer is the default of an input, which a caller may replace. So it is no constant.
                scope.tensors[proto.name].varies = False
        for sparse in scope.graph.sparse_initializer:
            self._set_type(self._define(sparse.values.name), (sparse.values.data_type, list(sparse.dims)))

    def _define(self, name: str) -> Tensor:
        """Adds a tensor that no node makes to the scope, and returns it."""
        tensor = Tensor(name, self.scope)
        self._register(tensor)
        return tensor

    def _register(self, tensor: Tensor) -> None:
        """Lists the tensor in the scope under its name. An optional output that is left out has no name."""
        if not tensor.name:
            return
        if tensor.name in self.scope.tensors:
            raise BadFileError(f"the model is not valid ONNX: it defines {tensor.name!r} twice")
        self.scope.tensors[tensor.name] = tensor

    def _find(self, name: str) -> Tensor:
        tensor = self.scope.find(name)
        if tensor is None:
            raise BadFileError(f"the model is not valid ONNX: it uses {name!r}, which nothing defines")
        return tensor

    def _view_subgraph(self, graph: onnx.GraphProto, describe_inputs: DescribeInputs | None = None) -> Scope:
        body = Scope(graph, self.scope.opset, self.scope)
        _Analysis(body, self.shapes, {}).run(describe_inputs)
        return body

    def _add_node(self, proto: onnx.NodeProto) -> None:
        """Adds a node and its outputs to the scope, with all that can be proved about the outputs."""
        node = self._new_node(proto)
        types: list[Type] = []
        if not node.defect:
            with as_far_as_known(node):
                types = self._output_types(node)
        self.scope.nodes.append(node)
        for tensor in dict.fromkeys(node.reads):
            if tensor.scope is self.scope:
                tensor.users.append(node)
        self._add_outputs(node, types)
        if not node.defect:
            with as_far_as_known(node):
                _infer_contents(node)
        for tensor in node.outputs:
            contents.name_unknown_integer(tensor)

    def _new_node(self, proto: onnx.NodeProto) -> Node:
        """The node with its inputs looked up, and with outputs about which nothing is known yet."""
        inputs = [self._find(name) if name else None for name in proto.input]
        reads = [self._find(name) for name in names_read(proto)]
        node = Node(proto, self.scope, len(self.scope.nodes), inputs, reads)
        node.defect = node_defect(proto, self.scope.opset) or axis_defect(node)
        node.outputs = [Tensor(name, self.scope, node) for name in proto.output]
        return node

    def _add_outputs(self, node: Node, types: list[Type]) -> None:
        """Lists the node's outputs in the scope, and gives them their types. `types` may be too short."""
        varies = any(tensor.varies for tensor in node.reads) or has_trait(node.op, Trait.RANDOM)
        for index, tensor in enumerate(node.outputs):
            self._register(tensor)
            tensor.varies = varies
            self._set_type(tensor, types[index] if index < len(types) else _UNKNOWN_TYPE)

    def _output_types(self, node: Node) -> list[Type]:
        """Infers the types of the node's outputs. For control flow, it first gives the node the views of its bodies."""
        if node.op == "Loop" or (node.op == "Scan" and self.scope.opset >= 9):
            node.loop, types = analyse_loop(node, self._view_subgraph)
            node.bodies["body"] = node.loop.body
            return types
        if node.op == "If":
            for name in ("then_branch", "else_branch"):
                node.bodies[name] = self._view_subgraph(node.attributes[name])
            return _types_of_if(node)
        if node.op == "Constant":
            return []
        return self.shapes.infer(node)

    def _set_type(self, tensor: Tensor, inferred: Type) -> None:
        """Sets the type and the shape. What inference could not tell comes from declarations or from later use."""
        dtype, sizes = inferred
        if not is_data_type(dtype):
            dtype = 0
        if tensor.op != "Constant":
            if not dtype and tensor.name in self.declared:
                dtype = self.declared[tensor.name].type.tensor_type.elem_type
            if sizes is None:
                sizes = self._sizes_without_inference(tensor.name)
        tensor.dtype = dtype
        tensor.shape = None if sizes is None else with_symbols(tensor, sizes)

    def _sizes_without_inference(self, name: str) -> Sizes:
        """The sizes that the graph declares for a tensor, or else unknown sizes of the rank that its users imply."""
        declared = declared_shape(self.declared[name]) if name in self.declared else None
        if declared is not None:
            # The first two, batch and time, are often stale in a model that was made dynamic by hand.
            return [size if axis > 1 else None for axis, size in enumerate(declared)]
        rank = self.implied_ranks.get(name)
        if rank is not None and 0 <= rank <= SMALL:
            return [None] * rank
        return None


def _infer_contents(node: Node) -> None:
    """Records what is known about the elements of the outputs of any valid node, control flow included."""
    if node.op == "Constant":
        proto = contents.constant_of(node)
        if proto is not None:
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


def _types_of_if(node: Node) -> list[Type]:
    """The types of an If's outputs: those of the branch that always runs, or else what both branches agree on."""
    first = node.branch_taken or node.bodies["then_branch"]
    second = node.branch_taken or node.bodies["else_branch"]
    if len(first.outputs) != len(second.outputs):
        raise NotKnown("the branches differ in their number of outputs")
    return [_common_type(a, b, first) for a, b in zip(first.outputs, second.outputs, strict=True)]


def _common_type(a: Tensor, b: Tensor, branch_of_a: Scope) -> Type:
    """The type of a result that is either `a` or `b`. It keeps the sizes that they share and that hold outside."""
    sizes = seen_from_outside(a.shape, branch_of_a)
    if sizes is None or b.shape is None or len(sizes) != len(b.shape):
        return a.dtype, None
    return a.dtype, [dim if dim == other else None for dim, other in zip(sizes, b.shape, strict=True)]


def _follow_decided_branch(node: Node) -> None:
    """If an If's condition is a constant, gives its outputs the facts of the branch that runs.

    PyTorch puts shape arithmetic in Ifs whose conditions depend only on ranks.
    """
    branch = node.branch_taken
    if branch is None:
        return
    for output, result in zip(node.outputs, branch.outputs, strict=True):
        if result.origin.scope is not branch:
            contents.make_alias(output, result)
        elif result.elements is not None and not _has_symbols_of(result, branch):
            contents.copy_facts(output, result)


def _has_symbols_of(tensor: Tensor, branch: Scope) -> bool:
    """Whether the tensor's shape or its elements hold a symbol that means nothing outside the branch."""
    dims = list(tensor.dims)
    if tensor.symbolic:
        dims += tensor.symbolic
    return any(symbol.scope is branch for symbol in symbols_in(dims))
