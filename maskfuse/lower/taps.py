"""Finds the tensors of the source graph that are results of a layer, in whatever layout or merge they have."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Literal

from maskfuse.graph.contents import UNKNOWABLE
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.match import reads
from maskfuse.recurrence import Emit, Recurrence


@dataclass(eq=False)
class Stage:
    # The forward one first.
    recurrences: list[Recurrence]
    # The earlier stage's sequence that this one reads, unless it reads the block's input.
    source: Tap | None = None


@dataclass(frozen=True)
class Tap:
    """A result of a stage in the form that one tensor of the source graph has it. See `Output`."""

    stage: Stage
    # One of the stage's recurrences, or both, joined by `merge`.
    members: tuple[Recurrence, ...]
    part: Literal["sequence", "step", "cell"]
    emit: Emit
    batch_major: bool
    flipped: bool
    step: int
    stack_axis: int | None
    merge: str = "Concat"
    # An operator and a constant that are applied after the merge, to average it.
    scale: tuple[str, float] | None = None

    @property
    def is_final(self) -> bool:
        return self.part != "sequence" and self.step < 0

    @property
    def is_side_by_side(self) -> bool:
        return len(self.members) == 2 and self.merge == "Concat" and not self.scale


def find_taps(scope: Scope, stages: list[Stage]) -> dict[Tensor, Tap]:
    taps: dict[Tensor, Tap] = {}
    for stage in stages:
        for member in stage.recurrences:
            for output in member.outputs:
                flipped = output.reverse != member.input.reverse
                other = taps.get(output.tensor)
                members = (*other.members, member) if other and other.stage is stage else (member,)
                details = (output.part, output.emit, output.batch_major, flipped, output.step, output.stack_axis)
                taps[output.tensor] = Tap(stage, members, *details)
    for node in scope.nodes:
        with contextlib.suppress(*UNKNOWABLE):
            if len(node.outputs) == 1 and node.outputs[0] not in taps and (tap := _derived(node, taps)):
                taps[node.outputs[0]] = tap
    return taps


def _derived(node: Node, taps: dict[Tensor, Tap]) -> Tap | None:
    """Follows a sequence through what exporters put after it, so that it can be written in its final form at once."""
    tensor = node.outputs[0]
    cut = reads.before_reshapes(tensor) if tensor.rank == 2 else tensor
    operands = [taps.get(read) for read in (cut.node.reads if cut.node else ())]
    sequences = [tap for tap in operands if tap and tap.part == "sequence"]
    if not sequences:
        return None
    tap, lead = sequences[0], sequences[0].members[0]
    time_axis = int(tap.batch_major)
    if tensor.rank == 2:
        last = lead.steps - 1 if tap.flipped == lead.input.reverse else 0
        pick = reads.pick_of(cut)
        is_last = pick and pick[1:] == (time_axis, last) and tensor.shape == (lead.batch, lead.cell.hidden_size)
        return replace(tap, part="step") if is_last and len(tap.members) == 1 and operands[0] is tap else None
    if tensor.rank != 3:
        return None
    if (hop := reads.hop_of(tensor)) and operands[0] is tap:
        if hop.flips not in (None, time_axis):
            return None
        return replace(tap, batch_major=tap.batch_major != hop.swaps, flipped=tap.flipped != (hop.flips is not None))
    return _merged(node, sequences) if len(node.reads) == 2 else None


def _merged(node: Node, sequences: list[Tap]) -> Tap | None:
    """The merge modes of Bidirectional. They commute with expansion only where masked steps emit zero."""
    first, last = sequences[0], sequences[-1]
    if len(sequences) == 1:
        factor = node.reads[1]
        number = factor.uniform if factor.size == 1 and factor.compute else None
        averages = node.op in ("Mul", "Div") and len(first.members) == 2 and not first.scale
        return (
            replace(first, scale=(node.op, number))
            if averages and isinstance(number, float) and 0 < number < 4
            else None
        )
    joins = node.op in ("Add", "Mul") or (node.op == "Concat" and node.attributes.get("axis") in (2, -1))
    members = (*first.members, *last.members)
    pair = len(members) == len(set(members)) == 2 and replace(last, members=first.members) == first
    silent = first.emit == "zero" or not members[0].mask
    return replace(first, members=members, merge=node.op) if joins and pair and silent else None
