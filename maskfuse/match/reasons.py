"""The refusals that several forms share."""

from __future__ import annotations

from onnx import TensorProto

from maskfuse.graph.protos import FLOATS, type_name
from maskfuse.graph.view import Node
from maskfuse.ir.refusal import Refusal

_FOREIGN_ACTIVATIONS = {"Selu", "Celu", "Gelu", "Mish", "Swish", "HardSwish", "Softmax", "LogSoftmax", "PRelu"}
_KNOWN_BY_OPERATOR = {"Erf": "gelu", "Erfc": "gelu", "Exp": "exponential"}


def require_kernel(dtype: int) -> None:
    if dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        what = type_name(dtype) if dtype in FLOATS else "non-float"
        raise Refusal("dtype", f"ONNX Runtime has no {what} recurrent kernel; export the layer as float32")


def unproved_mask() -> Refusal:
    return Refusal(
        "masking", "the cell is gated by a number per row; if that is a mask, pass it as a boolean instead of a float"
    )


def unsupported(node: Node) -> Refusal:
    op = node.op
    if op in _FOREIGN_ACTIVATIONS or op in _KNOWN_BY_OPERATOR:
        return Refusal("activation", f"activation {_KNOWN_BY_OPERATOR.get(op, op.lower())} has no native form")
    if op.endswith("Normalization") or op in ("ReduceMean", "GlobalAveragePool", "Sqrt", "Reciprocal"):
        return Refusal("operator", f"the cell normalises its values ({op}), which no native operator does")
    if op.startswith("Random"):
        return Refusal("operator", "the cell draws random numbers; export it with training=False")
    return Refusal("operator", f"the cell uses {op}, which no native recurrent operator does")
