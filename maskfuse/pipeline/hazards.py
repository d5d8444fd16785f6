"""Faults that a model has before any rewrite. No parity check can see them, since the source has them too."""

from __future__ import annotations

import collections

from maskfuse.graph.fold import RESHAPES
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.protos import NATIVE_OPS, QUANTISED_LSTM
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import PER_STEP_OPERATORS
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.lengths import summed_mask
from maskfuse.pipeline.rewrite import Rewrite

# Keras passes a mask through the layers that these come from.
KEEPS_STEPS = PER_STEP_OPERATORS | RESHAPES | {"Transpose", "Concat", "Cast", "ReverseSequence", "Gemm", "Sum"}


def hazards_of(rewrite: Rewrite) -> dict[Node, list[str]]:
    found: dict[Node, list[str]] = collections.defaultdict(list)
    for node in rewrite.scope.all_nodes():
        summed = summed_mask(node) if node.op in (*NATIVE_OPS, QUANTISED_LSTM) else None
        if summed and not summed.is_compacted:
            model = "the model before it is quantised" if node.op == QUANTISED_LSTM else "it"
            found[node].append(
                "sequence_lens is the sum of a mask, which is wrong unless all padding is at the end; "
                f"--repair rewrites {model} to what Keras computes"
            )

    recurrences = [recurrence for block in rewrite.blocks for recurrence in block.recurrences] + rewrite.left
    recurrences += [kept.recurrence for kept in (*rewrite.kept, *rewrite.unchanged) if kept.recurrence]
    masked = {o.tensor: each for each in recurrences if each.mask for o in each.outputs if o.part == "sequence"}
    for recurrence in recurrences:
        below = None if recurrence.mask or not masked else _masked_source(recurrence.input.tensor, masked)
        if below and not found[recurrence.node]:
            found[recurrence.node].append(
                f"the mask is lost: it reads the sequence of the masked layer {below.name}, and runs on its padding "
                "too. Keras 3.16 does this to stacked layers; pass the mask to each layer, or export with another Keras"
            )
    return found


def _masked_source(sequence: Tensor, masked: dict[Tensor, Recurrence]) -> Recurrence | None:
    seen, pending = set(), [sequence]
    while pending:
        tensor = pending.pop().origin
        if tensor in masked:
            return masked[tensor]
        if tensor.node and tensor not in seen and (tensor.op in KEEPS_STEPS or layout_change_of(tensor)):
            seen.add(tensor)
            pending += tensor.node.reads
    return None
