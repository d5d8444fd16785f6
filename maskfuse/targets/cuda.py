"""For ONNX Runtime's CUDA provider: as few native ops as can be, and with fixed sizes no node that runs on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from maskfuse.graph.builder import Builder
from maskfuse.graph.dims import at_least
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Recurrence
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.merged import MergedOps, can_pair, can_stack
from maskfuse.lower.native import Kernels, node_attributes
from maskfuse.lower.outputs import chains_of, lower_with
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import MASKED_OPSET, Target
from maskfuse.targets.generic import Generic

# Up to release 1.24, the provider has no recurrent kernels from this opset on.
_OPSET_WITHOUT_KERNELS = 22


class Cuda(Target):
    operators = Generic.operators | {"Split"}

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        # Trimming and `sequence_lens` both need the lengths on the CPU, which rules out capturing a CUDA graph.
        is_fixed = at_least(block.batch, 1) and at_least(block.steps, 1)
        packing = Compaction(builder, block, block.mask, trim=not is_fixed) if block.mask else Unmasked(builder, block)
        native = NativeOps(packing, Kernels(builder, block.dtype), lengths=False)
        return lower_with(packing, MergedOps(native), functools.partial(_stacks, block, builder.opset))

    def variants(self) -> dict[str, Target]:
        return {"an op for each direction": Generic()}

    def leaves(self, block: Block) -> bool:
        opset = block.recurrences[0].node.scope.opset
        chains = chains_of(block, functools.partial(_stacks, block, opset))
        merges = len(chains) < len(block.stages) or any(map(can_pair, block.stages))
        return block.is_native and not block.mask and not merges

    def warnings(self, block: Block, recurrence: Recurrence) -> list[str]:
        cell, opset = recurrence.cell, recurrence.node.scope.opset
        fallbacks = _fallbacks(cell.kind, node_attributes([cell]), cell.has_peepholes) or _too_new(opset)
        return super().warnings(block, recurrence) + fallbacks

    def native_warnings(self, node: Node) -> list[str]:
        return _fallbacks(node.op, node.attributes, bool(node.optional(7))) or _too_new(node.scope.opset)


def _stacks(block: Block, opset: int, chain: Sequence[Stage], stage: Stage) -> bool:
    return opset >= MASKED_OPSET and can_stack(block, chain, stage)


def _too_new(opset: int) -> list[str]:
    if opset < _OPSET_WITHOUT_KERNELS:
        return []
    return [
        f"ONNX Runtime up to 1.24 runs the recurrent ops of opset {opset} on the CPU; upgrade it, or export at opset 21"
    ]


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
