"""Has ONNX Runtime's own int8 kernels do the large products.

    LSTM(x, W, R)        becomes        DynamicQuantizeLSTM(x, int8(W), int8(R))
    Gemm(x, W, b)                       DynamicQuantizeMatMul(x, int8(W)) + b

These kernels round their whole input by one scale, which its largest value sets. `lstm.py` and `products.py` each see
to it that no row and no padding can make that scale too coarse for another row.
"""

from __future__ import annotations

from collections.abc import Collection

from onnx import TensorProto, helper

from maskfuse.graph.model import Model
from maskfuse.graph.native import KERNEL, RECURRENT, Native
from maskfuse.graph.operators import PLAIN_PRODUCTS
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node
from maskfuse.int8.kernels import DOMAIN
from maskfuse.int8.lstm import write_lstm
from maskfuse.int8.products import write_product
from maskfuse.int8.ranges import Ranges, has_bounded_output
from maskfuse.int8.storage import stored_weights

# Smaller cells and products gain less than quantising their input costs.
MIN_UNITS = 96
_MIN_MATRIX_ELEMENTS = 2**16
# Round came with this opset.
_MIN_OPSET = 11


def with_int8_arithmetic(model: Model, may_branch: bool, spared: Collection[str]) -> Model:
    """The model with int8 kernels for its large LSTMs and matrix products.

    `may_branch` allows an If that chooses between int8 and float32 for each batch. A node whose weights are named in
    `spared` stays in float32.
    """
    if model.opset < _MIN_OPSET:
        return model
    root = Patch(model.scope)
    ranges = Ranges()
    for scope in model.scope.all_scopes():
        for node in scope.live_nodes():
            if any(tensor.name in spared for tensor in stored_weights([node])):
                continue
            if _is_suitable_lstm(node):
                write_lstm(root.inside(scope), Native(node), ranges, may_branch)
            elif _is_suitable_product(node):
                write_product(root.inside(scope), node)
    if root.is_empty:
        return model
    result = root.applied_to(model)
    if all(entry.domain != DOMAIN for entry in result.skeleton.opset_import):
        result.skeleton.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return result


def _is_suitable_lstm(node: Node) -> bool:
    """Whether the node is a large float32 LSTM with constant weights, whose rows stay apart in the int8 kernel."""
    if node.op != "LSTM" or not _is_float32(node):
        return False
    native = Native(node)
    if node.attributes.get("hidden_size", 0) < MIN_UNITS or native.is_batch_major:
        return False
    if node.input(KERNEL).varies or node.input(RECURRENT).varies:
        return False
    # A length of 0 would corrupt the other rows. Only the source's own lengths can be 0.
    if native.lengths and (node.was_native or not _is_inside_ours(node)):
        return False
    # At each step the kernel rounds the hidden states of all rows by one scale.
    return has_bounded_output(node)


def _is_inside_ours(node: Node) -> bool:
    """Whether maskfuse wrote the node, or an If or a Loop that holds the node."""
    if node.is_ours:
        return True
    parent = node.scope.parent
    if parent is None:
        return False
    owners = [outer for outer in parent.nodes if node.scope in outer.bodies.values()]
    return any(_is_inside_ours(owner) for owner in owners)


def _is_suitable_product(node: Node) -> bool:
    """Whether the node multiplies data by a large constant matrix of float32, and scales nothing."""
    if node.op not in PLAIN_PRODUCTS or not _is_float32(node):
        return False
    settings = node.attributes
    if settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1 or settings.get("transA"):
        return False
    matrix = node.input(1)
    is_large = matrix.rank == 2 and (matrix.size or 0) >= _MIN_MATRIX_ELEMENTS
    return is_large and node.input(0).varies and not matrix.varies


def _is_float32(node: Node) -> bool:
    return any(tensor.dtype == TensorProto.FLOAT for tensor in node.outputs)
