"""What each target cannot do, and what it warns of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from maskfuse.lower.blocks import Block
from maskfuse.lower.native import node_attributes
from maskfuse.recurrence import DEFAULT_ACTIVATIONS, Cell, Recurrence
from maskfuse.refusal import Refusal

# CumSum, Range and ScatterElements came with opset 11; Where and ConstantOfShape with 9.
MASKED_OPSET, UNMASKED_OPSET = 11, 9


def opset_for(recurrence: Recurrence) -> int:
    return MASKED_OPSET if recurrence.mask else UNMASKED_OPSET


def veto(target: str, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
    returns_cell = any(tap.part == "cell" and recurrence in tap.members for tap in block.taps.values())
    if target == "portable" and recurrence.mask and returns_cell:
        reason = "a masked LSTM's final cell state needs sequence_lens, which the portable target does not use"
        return Refusal("target", reason)
    if opset < opset_for(recurrence):
        return Refusal("opset", f"the rewrite needs opset {opset_for(recurrence)}, and the model has opset {opset}")
    return None


def warnings(target: str, cell: Cell) -> tuple[str, ...]:
    found = []
    if any(activation.name == "Softplus" for activation in cell.activations):
        found.append("ONNX Runtime's recurrent kernels overflow in softplus once its argument exceeds 88")
    if target == "cuda":
        found += cuda_fallbacks(cell.kind, node_attributes([cell]), cell.has_peepholes)
    return tuple(found)


def cuda_fallbacks(op: str, attributes: Mapping[str, Any], has_peepholes: bool) -> list[str]:
    """The CUDA provider hands these to the CPU without a word."""
    names = [
        name.decode(errors="replace") if isinstance(name, bytes) else name for name in attributes.get("activations", [])
    ]
    usual = [activation.name for activation in DEFAULT_ACTIVATIONS[op]]
    features = {
        f"activations {', '.join(names[: len(usual)])}": names not in ([], usual, usual * 2),
        "reset_after=False": op == "GRU" and not attributes.get("linear_before_reset"),
        "peepholes": has_peepholes,
        **{
            name: bool(attributes.get(name)) for name in ("clip", "input_forget", "activation_alpha", "activation_beta")
        },
    }
    feature = next((name for name, present in features.items() if present), None)
    return [f"the CUDA provider will run this layer on the CPU: it has no {op} with {feature}"] if feature else []
