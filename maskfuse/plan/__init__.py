"""Decides what each block must produce, and which nodes of the graph that leaves alive."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from maskfuse.graph.dims import symbols_in
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Recurrence
from maskfuse.ir.refusal import Kept, Refusal
from maskfuse.plan.grouping import group


@dataclass(frozen=True)
class Plan:
    blocks: list[Block]
    # Shape nodes that are answered from known sizes, so that they keep no result alive.
    measured: list[Node]
    live: set[Tensor]
    kept: list[Kept]

    @property
    def replaced(self) -> set[Tensor]:
        return {*(tensor for block in self.blocks for tensor in block.outputs), *(n.outputs[0] for n in self.measured)}


def make_plan(
    scope: Scope,
    recurrences: list[Recurrence],
    reads: Mapping[Node, list[Tensor]],
    veto: Callable[[Block, Recurrence], Refusal | None],
) -> Plan:
    """`reads` overrides what a node reads, where its subgraphs were rewritten. `veto` speaks for the target."""
    kept: list[Kept] = []
    while True:
        blocks, outputs = group(scope, recurrences)
        live, measured = _trace(scope, blocks, outputs, reads)
        refused = [
            Kept.despite(recurrence, refusal)
            for block in blocks
            for recurrence in block.recurrences
            if (refusal := _obstacle(scope, block, recurrence, live, outputs) or veto(block, recurrence))
        ]
        if not refused:
            return Plan(blocks, measured, live, kept)
        # Keeping one layer brings its inputs back to life, so the others are planned again.
        kept += refused
        dropped = {entry.recurrence for entry in refused}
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
    if escaped := sorted(tensor.name for tensor in recurrence.interior if tensor in live and tensor not in outputs):
        return Refusal("inner-value", f"{escaped[0]!r} is used elsewhere, and is not an output of a native operator")
    if not recurrence.input.tensor.name and recurrence in block.stages[0].recurrences:
        return Refusal("inner-value", "it reads the steps of the cell below it, and could not be rewritten with that")
    if not block.outputs:
        return Refusal("inner-value", "nothing but the shape of its result is used")
    if recurrence is block.stages[0].recurrences[0]:
        for tensor in block.inputs:
            if tensor.name and scope.find(tensor.name) is not tensor:
                return Refusal("malformed", f"the name {tensor.name!r} means another tensor inside this subgraph")
    return None
