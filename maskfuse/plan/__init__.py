"""Decides what each block must produce, and which nodes of the graph that leaves alive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from maskfuse.graph.dims import symbols_in
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Kept, Recurrence
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.plan.grouping import group
from maskfuse.plan.per_step import add_per_step_outputs


@dataclass(frozen=True)
class Plan:
    blocks: list[Block]
    # Shape nodes that are answered from known sizes, so that they keep no result alive.
    measured: list[Node]
    live: set[Tensor]
    kept: list[Kept]
    # Already as the target wants them.
    as_wanted: list[Recurrence]


class Policy(Protocol):
    """What the planner asks of a target."""

    @property
    def takes_per_step_layers(self) -> bool: ...

    def leaves(self, block: Block) -> bool: ...

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None: ...


def make_plan(scope: Scope, recurrences: list[Recurrence], reads: Mapping[Node, list[Tensor]], policy: Policy) -> Plan:
    """`reads` overrides what a node reads, where its subgraphs are rewritten too."""
    kept: list[Kept] = []
    as_wanted: list[Recurrence] = []
    while True:
        blocks, outputs = group(scope, recurrences)
        if policy.takes_per_step_layers:
            add_per_step_outputs(scope, outputs)
        live, measured = _trace(scope, blocks, outputs, reads)
        fine = [recurrence for block in blocks if policy.leaves(block) for recurrence in block.recurrences]
        refused = [
            Kept.despite(recurrence, refusal)
            for block in ([] if fine else blocks)
            for recurrence in block.recurrences
            if (
                refusal := _obstacle(scope, block, recurrence, live, outputs)
                or policy.veto(scope.opset, block, recurrence)
            )
        ]
        if not fine and not refused:
            return Plan(blocks, measured, live, kept, as_wanted)
        # Keeping one layer brings its inputs back to life, so the others are planned again.
        kept, as_wanted = kept + refused, as_wanted + fine
        dropped = {*fine, *(entry.recurrence for entry in refused)}
        recurrences = [recurrence for recurrence in recurrences if recurrence not in dropped]


def _trace(
    scope: Scope, blocks: list[Block], outputs: dict[Tensor, BlockOutput], reads: Mapping[Node, list[Tensor]]
) -> tuple[set[Tensor], list[Node]]:
    owner = {stage: block for block in blocks for stage in block.stages}
    dying = {tensor for block in blocks for recurrence in block.recurrences for tensor in recurrence.interior}
    live: set[Tensor] = set()
    measured: list[Node] = []
    pending = list(scope.outputs)
    while pending:
        tensor = pending.pop()
        if tensor in live:
            continue
        live.add(tensor)
        node = tensor.node
        if output := outputs.get(tensor):
            block = owner[output.stage]
            pending += [] if block.outputs else block.inputs
            pending += output.constants
            block.outputs[tensor] = output
        elif node is None or tensor.scope is not scope:
            continue
        elif (
            node.op == "Shape" and tensor.elements is not None and (node.reads[0] in outputs or node.reads[0] in dying)
        ):
            measured.append(node)
            pending += [symbol.tensor for symbol in symbols_in(tensor.elements.tolist()) if symbol.tensor]
        else:
            pending += reads.get(node, node.reads)
    return live, measured


def _obstacle(
    scope: Scope, block: Block, recurrence: Recurrence, live: set[Tensor], outputs: dict[Tensor, BlockOutput]
) -> Refusal | None:
    if escaped := [tensor for tensor in recurrence.interior if tensor in live and tensor not in outputs]:
        # All that leads up to the one that is used stays alive with it.
        used = max(escaped, key=lambda tensor: (tensor.node.position if tensor.node else 0, tensor.name))
        return Refusal("inner-value", f"{mention(used)} is used elsewhere, and no native operator gives that value")
    if not recurrence.input.tensor.name and recurrence in block.stages[0].recurrences:
        return Refusal("inner-value", "it reads the steps of the cell below it, and could not be rewritten with that")
    is_alone = sum(other.node is recurrence.node for other in block.recurrences) == 1
    if recurrence.bidirectional_node and is_alone:
        return Refusal("inner-value", "its other direction could not be rewritten with it")
    if not block.outputs:
        return Refusal("inner-value", "nothing but the shape of its result is used")
    if recurrence is block.stages[0].recurrences[0]:
        for tensor in block.inputs:
            if tensor.name and scope.find(tensor.name) is not tensor:
                return Refusal("malformed", f"the name {tensor.name!r} means another tensor inside this subgraph")
    return None
