"""Has ONNX Runtime's own int8 kernels do the large products.

    LSTM(x, W, R)        becomes        DynamicQuantizeLSTM(x, int8(W), int8(R))
    Gemm(x, W, b)                       DynamicQuantizeMatMul(x, int8(W)) + b

Their weights are made from the stored ones by nodes that are folded on loading, so the file holds each matrix once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from maskfuse.graph.builder import Builder, Operand
from maskfuse.graph.model import Model
from maskfuse.graph.native import KERNEL, RECURRENT, Native
from maskfuse.graph.patch import Patch
from maskfuse.graph.view import Node

_DOMAIN = "com.microsoft"
# Without VNNI, x86 adds neighbouring products in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
# A weight that saturates a gate alone, as one that steers lanes may, would leave the others no digits.
_LARGEST_KERNEL_WEIGHT = 12
# Smaller cells and products gain less than quantising their input costs.
MIN_UNITS, _MIN_MATRIX_ELEMENTS = 96, 2**16


def with_int8_arithmetic(model: Model) -> Model:
    root = Patch(model.scope)
    for scope in model.scope.all_scopes() if model.opset >= 11 else ():
        for node in scope.live_nodes():
            if node.outputs and any(tensor.dtype == TensorProto.FLOAT for tensor in node.outputs):
                _REWRITES.get(node.op, lambda *_: None)(root.inside(scope), node)
    if root.is_empty:
        return model
    result = root.applied_to(model)
    if all(entry.domain != _DOMAIN for entry in result.skeleton.opset_import):
        result.skeleton.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return result


def _lstm(patch: Patch, node: Node) -> None:
    builder, native, weights = patch.builder, Native(node), (node.input(KERNEL), node.input(RECURRENT))
    units = node.attributes.get("hidden_size", 0)
    # A length of 0, which maskfuse never passes, would corrupt the other rows.
    has_safe_lengths = not native.lengths or _is_inside_ours(node)
    if units < MIN_UNITS or any(tensor.varies for tensor in weights) or not has_safe_lengths or native.is_batch_major:
        return
    if weights[0].value is None or abs(weights[0].value).max() > _LARGEST_KERNEL_WEIGHT:
        return
    (kernel, *of_kernel), (recurrent, *of_recurrent) = (
        _quantised(builder, builder.op("Transpose", tensor, perm=[0, 2, 1]), axis=1) for tensor in weights
    )
    others = [node.optional(position) or "" for position in range(RECURRENT + 1, 8)]
    inputs = [_without_nan(builder, native.x), kernel, recurrent, *others, *of_kernel, *of_recurrent]
    settings = {name: value for name, value in node.attributes.items() if name != "layout"}
    results = _contributed(builder, "DynamicQuantizeLSTM", inputs, len(node.outputs), **settings)
    builder.nodes[-1].doc_string = node.proto.doc_string
    for position, (tensor, result) in enumerate(zip(node.outputs, results, strict=True)):
        builder.nodes[-1].output[position] = tensor.name and result
        patch.define(tensor, result)


def _is_inside_ours(node: Node) -> bool:
    parent = node.scope.parent
    return node.is_ours or bool(
        parent and any(node.scope in n.bodies.values() and _is_inside_ours(n) for n in parent.nodes)
    )


def _product(patch: Patch, node: Node) -> None:
    builder, x, matrix, settings = patch.builder, node.input(0), node.input(1), node.attributes
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    if not x.varies or matrix.varies or matrix.rank != 2 or (matrix.size or 0) < _MIN_MATRIX_ELEMENTS or not is_plain:
        return
    weights = _quantised(builder, builder.swap(matrix, 2) if settings.get("transB") else matrix, axis=0)
    (result,) = _contributed(builder, "DynamicQuantizeMatMul", [_without_nan(builder, x), *weights], 1)
    # The kernel makes a number of a NaN, so a row that has one gets it back.
    marks = builder.op("Sub", *[builder.op("ReduceSum", builder.op("Tanh", x), axes=[-1])] * 2)
    offset = builder.op("Add", marks, bias) if (bias := node.optional(2)) else marks
    patch.define(node.outputs[0], builder.op("Add", result, offset))


def _without_nan(builder: Builder, x: Operand) -> str:
    """All rows share one scale, which a NaN in any of them would ruin."""
    return builder.op("ThresholdedRelu", x, alpha=-float(np.finfo(np.float32).max))


def _quantised(builder: Builder, matrix: Operand, axis: int) -> tuple[str, str, str]:
    """The weights, and a scale and a zero point for each column. `axis` is that of the rows."""
    op = builder.op
    largest = op("ReduceMax", op("Abs", matrix), axes=[axis])
    scale = op("Div", op("Max", largest, np.array(1e-30, np.float32)), np.array(_LARGEST_WEIGHT, np.float32))
    steps, scales = builder.cast(op("Round", op("Div", matrix, scale)), TensorProto.INT8), builder.squeeze(scale, axis)
    return steps, scales, builder.cast(op("Sub", scales, scales), TensorProto.INT8)


def _contributed(builder: Builder, op: str, inputs: Sequence[Operand], count: int, **settings: Any) -> list[str]:
    results = builder.node(op, inputs, count, **settings)
    builder.nodes[-1].domain = _DOMAIN
    return results


_REWRITES = {"LSTM": _lstm, "MatMul": _product, "Gemm": _product}
