"""Groups recurrences into the units that are lowered, and checked, as one rewrite.

A stage is one layer: a recurrence, or a forward and a backward one over the same input. A block is a stack of stages
under one mask, which stays compact from the first to the last. Within a block, time runs as it does in the block's
input tensor, and a stage's directions are relative to that.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import Literal

from maskfuse.graph.contents import UNKNOWABLE
from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.view import Node, Scope, Tensor
from maskfuse.match import reads
from maskfuse.recurrence import Emit, Mask, Recurrence, Sequence, StepMask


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


@dataclass(eq=False)
class Block:
    stages: list[Stage]
    input: Sequence
    mask: Mask | None
    # The directions read the mask from opposite ends, which is one window only if it is as long as the input.
    needs_whole_mask: bool = False
    # The tensors that the block is to produce.
    taps: dict[Tensor, Tap] = field(default_factory=dict)

    @property
    def recurrences(self) -> list[Recurrence]:
        return [recurrence for stage in self.stages for recurrence in stage.recurrences]

    @property
    def steps(self) -> Dim:
        return self.stages[0].recurrences[0].steps

    @property
    def batch(self) -> Dim:
        return self.stages[0].recurrences[0].batch

    @property
    def dtype(self) -> int:
        return self.stages[0].recurrences[0].dtype

    @property
    def lookup(self) -> tuple[Tensor, Tensor] | None:
        """The table and the ids, if the input is an embedding. Compacting the ids moves the features only once."""
        node = self.input.tensor.node
        if not self.mask or not node or node.op != "Gather" or node.attributes.get("axis") or len(node.reads) != 2:
            return None
        table, ids = node.reads
        return (table, ids) if table.rank == 2 and ids.rank == 2 and not table.varies else None

    @property
    def data_inputs(self) -> list[Tensor]:
        states = (state.tensor for recurrence in self.recurrences for state in recurrence.states)
        return [*(self.lookup or [self.input.tensor]), *([self.mask.tensor] if self.mask else []), *states]

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor that the lowering may read, for its data or for its size."""
        dims = [self.steps, self.batch, self.input.first]
        if self.mask:
            dims.append(self.mask.sequence.first if isinstance(self.mask, StepMask) else self.mask.first)
        return [*self.data_inputs, *(symbol.tensor for symbol in symbols_in(dims) if symbol.tensor)]


def group(scope: Scope, recurrences: list[Recurrence]) -> tuple[list[Block], dict[Tensor, Tap]]:
    """The blocks, and every tensor of the graph that one of them could produce."""
    order = {recurrence: index for index, recurrence in enumerate(recurrences)}
    latest = _latest_dependencies(scope, order)

    def can_start_with(recurrence: Recurrence, first: Recurrence) -> bool:
        """A block runs as a whole, so nothing in it may wait for something that waits for the block."""
        return all(latest.get(state.tensor, -1) < order[first] for state in recurrence.states)

    stages: list[Stage] = []
    unpaired: dict[object, list[Stage]] = {}
    for recurrence in recurrences:
        candidates = unpaired.setdefault(_signature(recurrence), [])
        for stage in candidates:
            (other,) = stage.recurrences
            opposite = other.input.reverse != recurrence.input.reverse
            if (
                opposite
                and _same_mask(_mask(other), _mask(recurrence), other.steps)
                and can_start_with(recurrence, other)
            ):
                stage.recurrences.insert(recurrence.input.reverse, recurrence)
                candidates.remove(stage)
                break
        else:
            stages.append(Stage([recurrence]))
            candidates.append(stages[-1])

    taps = _taps(scope, stages)
    blocks: dict[Stage, Block] = {}
    for stage in stages:
        lead = stage.recurrences[0]
        source, tap = _input(lead), taps.get(lead.input.tensor)
        below = blocks.get(tap.stage) if tap and tap.part == "sequence" and not tap.flipped else None
        if (
            tap
            and below
            and tap.batch_major == source.batch_major
            and source.is_whole(lead.steps)
            and (below.steps, below.batch) == (lead.steps, lead.batch)
            and all(_same_mask(below.mask, _mask(member), lead.steps) for member in stage.recurrences)
            and all(
                can_start_with(member, min(below.stages[0].recurrences, key=order.__getitem__))
                for member in stage.recurrences
            )
        ):
            stage.source = tap
            below.stages.append(stage)
        block = blocks[stage] = below if below and stage.source else Block([stage], _before_masking(lead), _mask(lead))
        block.needs_whole_mask |= any(_mask(member) != block.mask for member in stage.recurrences)
    return list(dict.fromkeys(blocks.values())), taps


def _input(recurrence: Recurrence) -> Sequence:
    return recurrence.input.mirrored(recurrence.steps) if recurrence.input.reverse else recurrence.input


def _before_masking(recurrence: Recurrence) -> Sequence:
    """Keras' Masking layer zeroes the masked steps of its output. They are never read, so that work can go."""
    source, mask, steps = _input(recurrence), _mask(recurrence), recurrence.steps
    if not isinstance(mask, StepMask) or not source.is_whole(steps) or source.first != mask.sequence.first:
        return source
    own = reads.Read("mask", mask.tensor, 0, mask.sequence.batch_major)
    node = source.tensor.node
    if node and node.op == "Add" and len(nonzero := [t.origin for t in node.reads if t.fill != 0]) == 1:
        node = nonzero[0].node
    if not node or mask != StepMask(mask.sequence) or mask.sequence.reverse or not mask.sequence.is_whole(steps):
        return source
    pairs = {"Mul": [node.reads, node.reads[::-1]], "Where": [node.reads[:2]]}.get(node.op, [])
    with contextlib.suppress(*UNKNOWABLE):
        for flag, data in pairs:
            is_own = flag.rank == 3 and reads.read_of(reads.Pick(flag, int(source.batch_major), 0)) == own
            if is_own and data.shape == source.tensor.shape:
                return replace(source, tensor=data.origin)
    return source


def _mask(recurrence: Recurrence) -> Mask | None:
    mask = recurrence.mask
    return mask.mirrored(recurrence.steps) if mask and recurrence.input.reverse else mask


def _signature(recurrence: Recurrence) -> object:
    """What the two directions of one native node have in common."""
    cell = recurrence.cell
    kind = (cell.kind, cell.hidden_size, cell.reset_bias is None, cell.has_peepholes, cell.activations)
    return _input(recurrence), recurrence.steps, recurrence.batch, kind


def _same_mask(a: Mask | None, b: Mask | None, steps: Dim) -> bool:
    if a == b or not isinstance(a, StepMask) or not isinstance(b, StepMask):
        return a == b
    surplus = a.sequence.length - steps
    starts = {a.sequence.start(steps), b.sequence.start(steps)}
    moved = replace(b, sequence=replace(b.sequence, first=a.sequence.first))
    return moved == a and not isinstance(surplus, int) and starts <= {0, surplus}


def _latest_dependencies(scope: Scope, order: dict[Recurrence, int]) -> dict[Tensor, int]:
    """For each tensor, the place of the last recurrence that it depends on."""
    latest = {output.tensor: index for recurrence, index in order.items() for output in recurrence.outputs}
    for node in scope.nodes:
        inherited = max((latest.get(tensor, -1) for tensor in node.reads), default=-1)
        for tensor in node.outputs:
            latest[tensor] = max(inherited, latest.get(tensor, -1))
    return latest


def _taps(scope: Scope, stages: list[Stage]) -> dict[Tensor, Tap]:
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
