"""Groups recurrences into pairs and stacks."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from maskfuse.graph import layout
from maskfuse.graph.dims import Dim, is_size, symbols_in
from maskfuse.graph.view import NotKnown, Scope, Tensor
from maskfuse.ir.block import Block, BlockOutput, Stage
from maskfuse.ir.recurrence import Cell, Mask, Recurrence, Sequence, StepMask
from maskfuse.match import reads
from maskfuse.plan.outputs import find_outputs


def group(scope: Scope, recurrences: list[Recurrence]) -> tuple[list[Block], dict[Tensor, BlockOutput]]:
    """The blocks, and every tensor of the graph that one of them could produce."""
    order = {recurrence: index for index, recurrence in enumerate(recurrences)}
    latest = _latest_dependencies(scope, order)

    def can_start_with(recurrence: Recurrence, first: Recurrence) -> bool:
        """A block runs as a whole, so nothing in it may wait for something that waits for the block."""
        return all(latest.get(tensor, -1) < order[first] for tensor in _side_inputs(recurrence))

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

    def continues(below: Block, output: BlockOutput, stage: Stage) -> bool:
        """Whether the stage reads a sequence of the block step for step, under the same mask."""
        lead, source = stage.recurrences[0], _input(stage.recurrences[0])
        in_step = output.part == "sequence" and not output.flipped and output.batch_major == source.batch_major
        same_sizes = source.is_whole(lead.steps) and (below.steps, below.batch) == (lead.steps, lead.batch)
        masks = [_mask(member) for member in stage.recurrences]
        # A stack is not worth ruling out a longer mask for, unless a pair in it does so anyway.
        is_bound = below.needs_whole_mask or len(set(masks)) > 1
        same_mask = all(_same_mask(below.mask, mask, lead.steps) if is_bound else below.mask == mask for mask in masks)
        earliest = min(below.stages[0].recurrences, key=order.__getitem__)
        has_ops = (lead.cell.why_not_native is None) == below.has_native_ops
        return (
            has_ops
            and in_step
            and same_sizes
            and same_mask
            and all(can_start_with(m, earliest) for m in stage.recurrences)
        )

    outputs = find_outputs(scope, stages)
    blocks: dict[Stage, Block] = {}
    for stage in stages:
        lead = stage.recurrences[0]
        output = outputs.get(lead.input.tensor)
        if output and (block := blocks.get(output.stage)) and continues(block, output, stage):
            stage.source = output
            block.stages.append(stage)
        else:
            block = Block([stage], _before_masking(lead), _mask(lead))
        block.needs_whole_mask |= any(_mask(member) != block.mask for member in stage.recurrences)
        blocks[stage] = block
    return list(dict.fromkeys(blocks.values())), outputs


def _side_inputs(recurrence: Recurrence) -> list[Tensor]:
    return [*(state.tensor for state in recurrence.given_states), *recurrence.cell.reads]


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
    with contextlib.suppress(NotKnown):
        for flag, data in pairs:
            is_own = flag.rank == 3 and reads.read_of(layout.StepSlice(flag, int(source.batch_major), 0)) == own
            if is_own and data.shape == source.tensor.shape:
                return replace(source, tensor=data.origin)
    return source


def _mask(recurrence: Recurrence) -> Mask | None:
    mask = recurrence.mask
    return mask.mirrored(recurrence.steps) if mask and recurrence.input.reverse else mask


def _signature(recurrence: Recurrence) -> object:
    """What the two directions of one native node have in common."""
    cell = recurrence.cell
    kind: tuple[object, ...] = (cell.kind, cell.state_sizes)
    if isinstance(cell, Cell):
        kind += (cell.reset_bias is None, cell.has_peepholes, cell.activations)
    return _input(recurrence), recurrence.steps, recurrence.batch, kind, recurrence.bidirectional_node


def _same_mask(a: Mask | None, b: Mask | None, steps: Dim) -> bool:
    if a == b or not isinstance(a, StepMask) or not isinstance(b, StepMask):
        return a == b
    surplus = a.sequence.length - steps
    starts = {a.sequence.start(steps), b.sequence.start(steps)}
    moved = replace(b, sequence=replace(b.sequence, first=a.sequence.first))
    # Only the caller can make two inputs differ in length. Any other mask may well be longer, as after a trip limit.
    of_inputs = all(symbol.tensor and not symbol.tensor.node for symbol in symbols_in([surplus]))
    is_sizes = is_size(steps) and is_size(a.sequence.length) and not isinstance(surplus, int)
    return moved == a and is_sizes and of_inputs and starts <= {0, surplus}


def _latest_dependencies(scope: Scope, order: dict[Recurrence, int]) -> dict[Tensor, int]:
    """For each tensor, the place of the last recurrence that it depends on."""
    latest = {output.tensor: index for recurrence, index in order.items() for output in recurrence.outputs}
    for node in scope.nodes:
        inherited = max((latest.get(tensor, -1) for tensor in node.reads), default=-1)
        for tensor in node.outputs:
            latest[tensor] = max(inherited, latest.get(tensor, -1))
    return latest
