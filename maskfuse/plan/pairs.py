"""Pairs each recurrence with one that runs over the same input in the opposite direction."""

from __future__ import annotations

from collections.abc import Hashable

from maskfuse.ir.block import Stage
from maskfuse.ir.recurrence import Cell, Recurrence
from maskfuse.plan.masks import can_share_mask, forward_input, forward_mask
from maskfuse.plan.run_order import RunOrder


def pair_into_stages(recurrences: list[Recurrence], order: RunOrder) -> list[Stage]:
    """A stage for each pair of directions, and one for each recurrence that has no partner."""
    stages: list[Stage] = []
    unpaired: dict[Hashable, list[Stage]] = {}
    for recurrence in recurrences:
        candidates = unpaired.setdefault(_signature(recurrence), [])
        partners = (stage for stage in candidates if _can_pair(stage.recurrences[0], recurrence, order))
        stage = next(partners, None)
        if stage is None:
            stage = Stage([recurrence])
            stages.append(stage)
            candidates.append(stage)
            continue
        candidates.remove(stage)
        # A stage has its forward direction first.
        position = 1 if recurrence.input.reverse else 0
        stage.recurrences.insert(position, recurrence)
    return stages


def _signature(recurrence: Recurrence) -> Hashable:
    """What two recurrences must have in common to be the two directions of one native node."""
    cell = recurrence.cell
    cell_type: tuple[Hashable, ...] = (cell.kind, cell.state_sizes)
    if isinstance(cell, Cell):
        cell_type += (cell.reset_bias is None, cell.has_peepholes, cell.activations)
    return forward_input(recurrence), recurrence.steps, recurrence.batch, cell_type, recurrence.bidirectional_node


def _can_pair(earlier: Recurrence, later: Recurrence, order: RunOrder) -> bool:
    """Whether two recurrences of one signature run in opposite directions, under one mask, and can start together."""
    if earlier.input.reverse == later.input.reverse:
        return False
    if not can_share_mask(forward_mask(earlier), forward_mask(later), earlier.steps):
        return False
    return order.can_start_with(later, earlier)
