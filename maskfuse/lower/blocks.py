"""Groups recurrences into the units that are lowered, and checked, as one rewrite.

A stage is one layer: a recurrence, or a forward and a backward one over the same input. A block is a stack of stages
under one mask, which stays compact from the first to the last. Within a block, time runs as it does in the block's
input tensor, and a stage's directions are relative to that.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace

from maskfuse.graph.contents import UNKNOWABLE
from maskfuse.graph.dims import Dim, symbols_in
from maskfuse.graph.view import Scope, Tensor
from maskfuse.lower.taps import Stage, Tap, find_taps
from maskfuse.match import reads
from maskfuse.recurrence import Mask, Recurrence, Sequence, StepMask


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

    taps = find_taps(scope, stages)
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
