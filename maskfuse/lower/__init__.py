"""Turns a block of recurrences into nodes."""

from __future__ import annotations

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.lower import targets
from maskfuse.lower.blocks import Block, Tap
from maskfuse.lower.native import Wanted
from maskfuse.lower.packing import Packing, Stream
from maskfuse.lower.runners import Ran
from maskfuse.recurrence import Recurrence


def lower(builder: Builder, block: Block, target: str) -> dict[Tensor, str]:
    """Builds the block, and names the new tensor for each of its taps."""
    packing = targets.pack(target, builder, block)
    asked = [*block.taps.values(), *(stage.source for stage in block.stages if stage.source)]
    results: dict[Recurrence, Ran] = {}
    for stage in block.stages:
        parts = {"sequence" if tap.step >= 0 else tap.part for tap in asked if tap.stage is stage}
        if parts:
            wanted = Wanted("sequence" in parts, "step" in parts, "cell" in parts)
            stream = _merged(packing, stage.source, results) if stage.source else packing.input()
            results.update(zip(stage.recurrences, targets.run(target, packing, stage, stream, wanted), strict=True))
    return {tensor: _produce(packing, tap, results) for tensor, tap in block.taps.items()}


def _merged(packing: Packing, tap: Tap, results: dict[Recurrence, Ran]) -> Stream:
    builder, streams = packing.builder, [results[member].stream for member in tap.members]
    if len(streams) == 1:
        return streams[0]
    parts = [stream.dense for stream in streams]
    dense = builder.concat(parts, 2) if tap.merge == "Concat" else builder.op(tap.merge, *parts)
    if tap.scale:
        dense = builder.op(tap.scale[0], dense, np.array(tap.scale[1], packing.zero.dtype))
    return packing.stream(dense)


def _produce(packing: Packing, tap: Tap, results: dict[Recurrence, Ran]) -> str:
    builder = packing.builder
    if tap.part != "sequence" and tap.step < 0:
        values = [_final(packing, tap, member, results[member]) for member in tap.members]
        if (axis := tap.stack_axis) is None:
            return values[0]
        return builder.concat([builder.unsqueeze(value, axis) for value in values], axis)
    side_by_side = tap.merge == "Concat" and not tap.scale
    streams = [results[member].stream for member in tap.members] if side_by_side else [_merged(packing, tap, results)]
    sequence, time_axis = packing.sequence(tap, streams), int(tap.batch_major)
    if tap.part == "step":
        return builder.op("Gather", sequence, _place(tap, packing.block), axis=time_axis)
    return builder.flip(sequence, time_axis) if tap.flipped else sequence


def _place(tap: Tap, block: Block) -> int:
    """Where a step stands in the block's order of time. Only unrolled layers, of fixed length, ask for one."""
    assert isinstance(block.steps, int)
    return block.steps - 1 - tap.step if tap.members[0].input.reverse else tap.step


def _final(packing: Packing, tap: Tap, member: Recurrence, ran: Ran) -> str:
    if tap.part == "cell":
        return packing.last(tap, member, ran.final.cell, member.initial_cell)
    return packing.last(tap, member, ran.final.hidden, member.initial_hidden if tap.emit == "state" else None)
