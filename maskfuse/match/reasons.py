"""The refusals that several forms share."""

from __future__ import annotations

from onnx import TensorProto

from maskfuse.graph.operators import FOREIGN_ACTIVATIONS, NORMALISATION_PARTS
from maskfuse.graph.protos import FLOATS, type_name
from maskfuse.graph.view import Node
from maskfuse.ir.refusal import Refusal

# Operators that give away which activation an exporter has written out in parts.
_ACTIVATION_WITH_PART = {"Erf": "gelu", "Erfc": "gelu", "Exp": "exponential"}


def require_kernel(dtype: int) -> None:
    """Raises unless ONNX Runtime has native recurrent ops for this element type."""
    if dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        what = type_name(dtype) if dtype in FLOATS else "non-float"
        raise Refusal("dtype", f"ONNX Runtime has no {what} recurrent kernel; export the layer as float32")


def unproved_mask() -> Refusal:
    """The refusal for a number per row that may be a mask, and is not proved to be only 0 or 1."""
    return Refusal(
        "masking", "the cell is gated by a number per row; if that is a mask, pass it as a boolean instead of a float"
    )


def unsupported(node: Node) -> Refusal:
    """The refusal for a node of a step that no native op computes, in the words of what the node is likely for."""
    op = node.op
    if op in FOREIGN_ACTIVATIONS or op in _ACTIVATION_WITH_PART:
        activation = _ACTIVATION_WITH_PART.get(op, op.lower())
        return Refusal("activation", f"activation {activation} has no native form")
    if op.endswith("Normalization") or op in NORMALISATION_PARTS:
        return Refusal("operator", f"the cell normalises its values ({op}), which no native operator does")
    if op.startswith("Random"):
        return Refusal("operator", "the cell draws random numbers; export it with training=False")
    return Refusal("operator", f"the cell uses {op}, which no native recurrent operator does")
