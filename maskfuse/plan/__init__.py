"""Decides what each block must produce, and which nodes of the graph that leaves alive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Kept, Recurrence
from maskfuse.ir.refusal import Refusal, mention
from maskfuse.plan.grouping import stack_into_blocks
from maskfuse.plan.liveness import find_liveness
from maskfuse.plan.outputs import find_outputs
from maskfuse.plan.pairs import pair_into_stages
from maskfuse.plan.per_step import per_step_outputs
from maskfuse.plan.run_order import RunOrder


@dataclass(frozen=True)
class Plan:
    """What is to become of the recurrent layers of one graph."""

    blocks: list[Block]
    # Shape nodes that are answered from known sizes, so that they keep no result alive.
    measured: list[Node]
    # The tensors that are still needed once the blocks are rewritten.
    live: set[Tensor]
    # The layers that cannot be rewritten, each with its reason.
    kept: list[Kept]
    # The layers that are already as the target wants them.
    as_wanted: list[Recurrence]


class Policy(Protocol):
    """What the planner asks of a target."""

    @property
    def takes_per_step_layers(self) -> bool:
        """Whether a block may take in the layers after it that treat each step alone, such as Dense."""

    def leaves(self, block: Block) -> bool:
        """Whether the block is already as the target wants it."""

    def veto(self, opset: int, block: Block, recurrence: Recurrence) -> Refusal | None:
        """Why the target cannot write this layer of the block, or None if it can."""


def make_plan(scope: Scope, recurrences: list[Recurrence], reads: Mapping[Node, list[Tensor]], policy: Policy) -> Plan:
    """Plans the rewrite of as many of the recurrences as possible.

    A layer that stays keeps its inputs alive, which may stop other layers. So the rest are planned again, until every
    layer that is left can be rewritten.

    For a node whose subgraphs are rewritten too, `reads` gives the tensors that the node will read afterwards.
    """
    kept: list[Kept] = []
    as_wanted: list[Recurrence] = []
    while True:
        plan = _plan_for_all(scope, recurrences, reads, policy)
        left_alone = [block for block in plan.blocks if policy.leaves(block)]
        if left_alone:
            dropped = [recurrence for block in left_alone for recurrence in block.recurrences]
            as_wanted += dropped
        else:
            refusals = _refusals(scope, plan, policy)
            dropped = list(refusals)
            kept += [Kept.despite(recurrence, refusal) for recurrence, refusal in refusals.items()]
        if not dropped:
            return replace(plan, kept=kept, as_wanted=as_wanted)
        dropped_set = set(dropped)
        recurrences = [recurrence for recurrence in recurrences if recurrence not in dropped_set]


def _plan_for_all(
    scope: Scope, recurrences: list[Recurrence], reads: Mapping[Node, list[Tensor]], policy: Policy
) -> Plan:
    """The plan on the assumption that every one of the recurrences is rewritten."""
    order = RunOrder(scope, recurrences)
    stages = pair_into_stages(recurrences, order)
    possible_outputs = find_outputs(scope, stages)
    blocks = stack_into_blocks(stages, possible_outputs, order)
    if policy.takes_per_step_layers:
        possible_outputs = possible_outputs | per_step_outputs(scope, possible_outputs)
    liveness = find_liveness(scope, blocks, possible_outputs, reads)
    blocks = [replace(block, outputs=liveness.needed_outputs[block]) for block in blocks]
    return Plan(blocks, liveness.measured, liveness.live, kept=[], as_wanted=[])


def _refusals(scope: Scope, plan: Plan, policy: Policy) -> dict[Recurrence, Refusal]:
    """The layers of a plan that cannot be rewritten after all, each with its reason."""
    produced: dict[Tensor, BlockOutput] = {}
    for block in plan.blocks:
        produced |= block.outputs
    needed_from_source = plan.live - produced.keys()
    refusals = {}
    for block in plan.blocks:
        for recurrence in block.recurrences:
            refusal = (
                _inner_value_in_use(recurrence, needed_from_source)
                or _obstacle_in_block(scope, block, recurrence)
                or policy.veto(scope.opset, block, recurrence)
            )
            if refusal:
                refusals[recurrence] = refusal
    return refusals


def _inner_value_in_use(recurrence: Recurrence, needed_from_source: set[Tensor]) -> Refusal | None:
    """Refuses a layer if the graph still needs a tensor from inside the layer, which no block produces."""
    in_use = [tensor for tensor in recurrence.interior if tensor in needed_from_source]
    if not in_use:
        return None
    # The last of these is the one that is really read. The others are alive because they lead up to it.
    last = max(in_use, key=_place_in_graph)
    return Refusal("inner-value", f"{mention(last)} is used elsewhere, and no native operator gives that value")


def _place_in_graph(tensor: Tensor) -> tuple[int, str]:
    position = tensor.node.position if tensor.node else 0
    return position, tensor.name


def _obstacle_in_block(scope: Scope, block: Block, recurrence: Recurrence) -> Refusal | None:
    """Why `recurrence` cannot be rewritten as a layer of `block` on any target, or None if it can.

    Either the block lacks a layer that shares its node, or no value of the block is used, or an input of the block is
    shadowed.
    """
    first_stage = block.stages[0].recurrences
    # An input without a name exists only inside the loop that the layer shares with the cell below it.
    if not recurrence.input.tensor.name and recurrence in first_stage:
        return Refusal("inner-value", "it reads the steps of the cell below it, and could not be rewritten with that")
    from_same_node = [other for other in block.recurrences if other.node is recurrence.node]
    # A bidirectional node is two layers, and can be replaced only if the block has both.
    if recurrence.bidirectional_node and len(from_same_node) == 1:
        return Refusal("inner-value", "its other direction could not be rewritten with it")
    if not block.outputs:
        return Refusal("inner-value", "nothing but the shape of its result is used")
    # The inputs belong to the whole block, so only its first layer is refused for them.
    if recurrence is first_stage[0]:
        return _shadowed_input(scope, block)
    return None


def _shadowed_input(scope: Scope, block: Block) -> Refusal | None:
    """Refuses a block in a subgraph if it must read a tensor of an outer graph that it cannot refer to by name.

    This happens when the subgraph defines another tensor of the same name, which shadows the outer one.
    """
    for tensor in block.inputs:
        if tensor.name and scope.find(tensor.name) is not tensor:
            return Refusal("malformed", f"the name {tensor.name!r} means another tensor inside this subgraph")
    return None
