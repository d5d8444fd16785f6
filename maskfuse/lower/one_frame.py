"""Writes a stream of one fixed frame with few and cheap nodes. At that size, a node costs more than its arithmetic.

    Transpose --> Conv --> Relu --> Transpose        becomes        Reshape --> MatMul --> Add --> Relu

A convolution with a single window is a product. A node that only changes the shape of its input is left out, and a
Reshape is written only where a reader needs a shape that is not there yet.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from maskfuse.graph.axes import window_pads
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.layout import only_moves_unit_axes
from maskfuse.graph.model import Model
from maskfuse.graph.operators import ELEMENTWISE, RESHAPES
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import STANDARD_DOMAINS, Array
from maskfuse.graph.view import Node, NotKnown, Tensor

Sizes = tuple[int, ...]


def for_one_frame(model: Model) -> Model:
    """The model with products for its convolutions of one window, and without needless changes of shape."""
    patch = Patch(model.scope)
    writer = _FrameWriter(patch)
    for node in model.scope.live_nodes():
        writer.write(node)
    for output in model.scope.outputs:
        if writer.is_replaced(output):
            patch.define(output, writer.shaped(output, output.fixed_shape))
    return patch.applied_to(model)


class _FrameWriter:
    """Writes the nodes in turn, and keeps track of the shapes in which the elements of each tensor are at hand."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.builder = patch.builder
        # For each tensor, the names of tensors that hold the same elements in the same order, by their shapes. The
        # first entry is the one that was computed, and the others are Reshapes of it.
        self._forms: dict[Tensor, dict[Sizes, str]] = {}
        self._replaced: set[Tensor] = set()

    def is_replaced(self, tensor: Tensor) -> bool:
        """Whether the node that made the tensor is left out, or written in another way."""
        return tensor in self._replaced

    def shaped(self, tensor: Tensor, shape: Sizes) -> str:
        """The name of the tensor's elements in this shape."""
        forms = self._forms_of(tensor)
        if shape not in forms:
            computed = next(iter(forms.values()))
            forms[shape] = self.builder.op("Reshape", computed, shape)
        return forms[shape]

    def write(self, node: Node) -> None:
        """Replaces the node if it has a cheaper form. Otherwise it stays, and gets its inputs in their own shapes."""
        if not _is_arithmetic_of_fixed_size(node):
            self._keep(node)
        elif _keeps_all_in_order(node):
            self._replace(node, self._forms_of(node.input(0)))
        elif node.op == "Slice" and _takes_last_part(node):
            self._replace(node, self._forms_of(_joined_parts(node.input(0))[-1]))
        elif node.op == "Conv" and _is_one_window(node):
            self._write_convolution(node)
        elif node.op == "MatMul" and _multiplies_rows_by_matrix(node):
            self._write_product(node)
        elif node.op in ELEMENTWISE:
            self._write_elementwise(node)
        else:
            self._keep(node)

    def _forms_of(self, tensor: Tensor) -> dict[Sizes, str]:
        return self._forms.setdefault(tensor, {tensor.fixed_shape: tensor.name})

    def _replace(self, node: Node, forms: dict[Sizes, str]) -> None:
        """Has the readers of the node's result take it from these forms."""
        self._forms[node.outputs[0]] = forms
        self._replaced.add(node.outputs[0])

    def _keep(self, node: Node) -> None:
        for position, tensor in enumerate(node.inputs):
            if tensor and self.is_replaced(tensor):
                self.patch.edit(node).input[position] = self.shaped(tensor, tensor.fixed_shape)

    def _write_product(self, node: Node) -> None:
        """Writes a MatMul of two matrices. ONNX Runtime would put two Reshapes around one of a higher rank."""
        data = node.input(0)
        matrix = node.input(1)
        width, columns = matrix.fixed_shape
        rows = math.prod(data.fixed_shape[:-1])
        (product,) = self.builder.copy(node, [self.shaped(data, (rows, width)), matrix])
        self._replace(node, {(rows, columns): product})

    def _write_convolution(self, node: Node) -> None:
        """Writes a convolution of one window as a product, or as a weighted sum if each channel has its own filter."""
        builder = self.builder
        weights = _stored_value(node.input(1))
        assert weights is not None
        rows, channels = node.input(0).fixed_shape[:2]
        filters = len(weights)
        by_filter = weights.reshape(filters, -1)
        taps = by_filter.shape[1]
        bias = node.optional(2)
        if node.attributes.get("group", 1) == 1:
            window = self._window(node, (rows, taps))
            result = self._with_bias(builder.op("MatMul", window, builder.weight(by_filter.T)), bias)
        elif rows == 1:
            # One Gemm sums the taps and adds the bias, and ONNX Runtime fuses the activation into it.
            weighted = builder.op("Mul", self._window(node, (channels, taps)), builder.weight(by_filter))
            offsets = bias or np.zeros(filters, np.float32)
            result = builder.op("Gemm", np.ones((1, taps), np.float32), weighted, offsets, transB=1)
        else:
            weighted = builder.op("Mul", self._window(node, (rows, channels, taps)), builder.weight(by_filter))
            result = self._with_bias(builder.op("ReduceSum", weighted, axes=[2], keepdims=0), bias)
        self._replace(node, {(rows, filters): result})

    def _with_bias(self, value: str, bias: Tensor | None) -> str:
        return self.builder.op("Add", value, bias) if bias else value

    def _window(self, node: Node, shape: Sizes) -> str:
        """The elements that a convolution of one window reads, in this shape."""
        data = node.input(0)
        kernel = node.input(1).fixed_shape[2:]
        if data.fixed_shape[2:] == kernel:
            return self.shaped(data, shape)
        reaches, _ = window_pads(node)
        window = self.builder.slice(
            self.shaped(data, data.fixed_shape),
            starts=[0] * len(kernel),
            ends=[reach + 1 for reach in reaches],
            axes=range(2, 2 + len(kernel)),
            steps=node.attributes.get("dilations", ()),
        )
        if shape == (*data.fixed_shape[:2], *kernel):
            return window
        return self.builder.op("Reshape", window, shape)

    def _write_elementwise(self, node: Node) -> None:
        """Runs the node in the simplest shape in which an operand was computed, if all operands can have that."""
        result = node.outputs[0]
        computed_shapes = [next(iter(self._forms_of(tensor))) for tensor in node.reads if not tensor.is_constant]
        shape = min(computed_shapes, key=len)
        operand_shapes = {tensor: _operand_shape(tensor, result, shape) for tensor in node.reads}
        if shape == result.fixed_shape or None in operand_shapes.values():
            self._keep(node)
            return
        names = {tensor: self._operand(tensor, sizes) for tensor, sizes in operand_shapes.items() if sizes is not None}
        (value,) = self.builder.copy(node, [names[tensor] if tensor else None for tensor in node.inputs])
        self._replace(node, {shape: value})

    def _operand(self, tensor: Tensor, shape: Sizes) -> str:
        """The tensor in this shape. A stored constant is stored again, which takes no node."""
        value = _stored_value(tensor)
        if value is None or shape == tensor.fixed_shape:
            return self.shaped(tensor, shape)
        return self.builder.name(value.reshape(shape))


def _is_arithmetic_of_fixed_size(node: Node) -> bool:
    """Whether a standard node makes one float32 tensor at run time, and all its tensors have fixed sizes above 0."""
    if len(node.outputs) != 1 or node.proto.domain not in STANDARD_DOMAINS:
        return False
    result = node.outputs[0]
    if result.dtype != TensorProto.FLOAT or all(tensor.is_constant for tensor in node.reads):
        return False
    return all(tensor.size for tensor in (*node.reads, result))


def _keeps_all_in_order(node: Node) -> bool:
    """Whether the node's result is all the elements of its first input, in their order."""
    if node.op in RESHAPES or node.op == "Identity" or only_moves_unit_axes(node.outputs[0]):
        return True
    if node.op != "Gather":
        return False
    indices = node.input(1)
    return node.input(0).dim(node.attributes.get("axis", 0)) == 1 and indices.size == 1 and indices.integer in (0, -1)


def _takes_last_part(cut: Node) -> bool:
    """Whether a Slice gives exactly the last input of a Concat, as it does for a state of one past frame."""
    data = cut.input(0)
    parts = _joined_parts(data)
    if not parts or parts[-1].shape != cut.outputs[0].shape:
        return False
    try:
        ranges = slice_ranges(cut)
    except NotKnown:
        return False
    for axis, (start, _, step) in ranges.items():
        size = parts[-1].fixed_shape[axis]
        if step != 1 or start not in (-size, data.fixed_shape[axis] - size):
            return False
    return True


def _joined_parts(tensor: Tensor) -> list[Tensor]:
    """The inputs of the Concat that makes the tensor. Empty if another node makes it."""
    return tensor.node.reads if tensor.node and tensor.op == "Concat" else []


def _is_one_window(conv: Node) -> bool:
    """Whether a convolution with stored weights has one unpadded window, and one group or one for each channel."""
    weights = _stored_value(conv.input(1))
    if weights is None or math.prod(conv.outputs[0].fixed_shape[2:]) != 1:
        return False
    groups = conv.attributes.get("group", 1)
    is_depthwise = groups == conv.input(0).dim(1) == len(weights)
    if groups != 1 and not is_depthwise:
        return False
    try:
        _, pads = window_pads(conv)
    except NotKnown:
        return False
    return not any(pads)


def _multiplies_rows_by_matrix(product: Node) -> bool:
    """Whether a MatMul multiplies a tensor of more than two axes by a constant matrix."""
    matrix = product.input(1)
    return len(product.input(0).dims) > 2 and matrix.is_constant and matrix.rank == 2


def _operand_shape(operand: Tensor, result: Tensor, shape: Sizes) -> Sizes | None:
    """The shape that an elementwise node's operand must have, if the result is to have `shape`. None if none does."""
    is_scalar = operand.is_constant and operand.size == 1
    if is_scalar and operand.rank == 0:
        return ()
    is_along_last_axis = operand.fixed_shape[-1:] == result.fixed_shape[-1:] == shape[-1:] == (operand.size,)
    if operand.is_constant and is_along_last_axis:
        return shape[-1:]
    if is_scalar:
        return ()
    return shape if operand.size == result.size == math.prod(shape) else None


def _stored_value(tensor: Tensor) -> Array | None:
    """The value of a constant that is stored as it is. One that is computed, as from int8, is left to its nodes."""
    is_stored = tensor.origin.op in ("", "Constant")
    return tensor.value if is_stored else None
