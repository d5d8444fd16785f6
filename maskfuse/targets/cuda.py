"""For ONNX Runtime's CUDA provider."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from maskfuse.graph.view import Node
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Recurrence
from maskfuse.lower.native import node_attributes
from maskfuse.targets.generic import Generic


class Cuda(Generic):
    def warnings(self, block: Block, recurrence: Recurrence) -> list[str]:
        cell = recurrence.cell
        return super().warnings(block, recurrence) + _fallbacks(cell.kind, node_attributes([cell]), cell.has_peepholes)

    def native_warnings(self, node: Node) -> list[str]:
        return _fallbacks(node.op, node.attributes, has_peepholes=bool(node.optional(7)))


def _fallbacks(op: str, attributes: Mapping[str, Any], has_peepholes: bool) -> list[str]:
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
