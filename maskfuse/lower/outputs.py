"""Runs the stages of a block in turn, and puts their results into the form that the source graph has them in."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from maskfuse.graph.view import Tensor
from maskfuse.ir.block import BlockOutput, NeededOutputs, Stage
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower.packing import PackedSequence, Packing
from maskfuse.lower.stages import DirectionResult

# Runs one stage on its input, and gives a result for each of its directions.
RunStage = Callable[[Stage, PackedSequence, NeededOutputs], list[DirectionResult]]


def finish(packing: Packing, values: list[str]) -> dict[Tensor, str]:
    """Names the new tensor for each of the block's outputs."""
    pairs = zip(packing.block.outputs.items(), values, strict=True)
    return {tensor: _finished(packing, output, value) for (tensor, output), value in pairs}


def run_stages(packing: Packing, stream: PackedSequence, run_stage: RunStage) -> list[str]:
    """A value for each output, short of the last touches that need no choice of how to run."""
    block = packing.block
    results: dict[Recurrence, DirectionResult] = {}
    for stage in block.stages:
        if any(needed := block.needed_of(stage)):
            source = _merged(packing, stage.source, results) if stage.source else stream
            results.update(zip(stage.recurrences, run_stage(stage, source, needed), strict=True))
    return [_gathered(packing, output, results) for output in block.outputs.values()]


def _merged(packing: Packing, output: BlockOutput, results: dict[Recurrence, DirectionResult]) -> PackedSequence:
    builder, streams = packing.builder, [results[member].stream for member in output.members]
    if len(streams) == 1:
        return streams[0]
    parts = [stream.dense for stream in streams]
    dense = builder.concat(parts, 2) if output.merge == "Concat" else builder.op(output.merge, *parts)
    if output.scale:
        dense = builder.op(output.scale[0], dense, np.array(output.scale[1], packing.zero.dtype))
    return packing.stream(dense)


def _gathered(packing: Packing, output: BlockOutput, results: dict[Recurrence, DirectionResult]) -> str:
    if output.is_final:
        values = [_final(packing, output, member, results[member]) for member in output.members]
        if (axis := output.stack_axis) is None:
            return values[0]
        return packing.builder.concat([packing.builder.unsqueeze(value, axis) for value in values], axis)
    streams = (
        [results[m].stream for m in output.members] if output.is_side_by_side else [_merged(packing, output, results)]
    )
    return packing.sequence(output, streams)


def _final(packing: Packing, output: BlockOutput, member: Recurrence, result: DirectionResult) -> str:
    if output.part == "cell":
        return packing.last(output, member, result.final.cell, member.initial_cell, result.ran_filler)
    initial = member.initial_hidden if output.emit == "state" else None
    return packing.last(output, member, result.final.hidden, initial, result.ran_filler)


def _finished(packing: Packing, output: BlockOutput, value: str) -> str:
    """A Reshape is free here, but would be a copy as the last node of a branch."""
    builder, member, time_axis = packing.builder, output.members[0], int(output.batch_major)
    if output.is_final:
        return value
    if output.is_side_by_side and packing.block.mask:
        value = builder.op("Reshape", value, [0, 0, 2 * member.cell.hidden_size])
    if output.part == "step":
        place = member.steps - 1 - output.step if member.input.reverse else output.step
        assert isinstance(place, int)  # only unrolled layers, which have a fixed length, ask for one step
        return builder.op("Gather", value, place, axis=time_axis)
    return builder.flip(value, time_axis) if output.flipped else value
