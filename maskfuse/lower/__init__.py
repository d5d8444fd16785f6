"""Turns a block of recurrences into nodes, for one target."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from onnx import GraphProto, helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.lower import runners, stretches
from maskfuse.lower.blocks import Block
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernel, Wanted
from maskfuse.lower.packing import Packing, Stream, Unmasked
from maskfuse.lower.runners import Ran
from maskfuse.lower.taps import Stage, Tap
from maskfuse.recurrence import Recurrence

# Runs one stage on its input, and gives a result for each of its directions.
Runner = Callable[[Stage, Stream, Wanted], list[Ran]]


def lower(builder: Builder, block: Block, target: str) -> dict[Tensor, str]:
    """Builds the block, and names the new tensor for each of its taps."""
    mask = block.mask
    packing = Compaction(builder, block, mask, trim=target != "portable") if mask else Unmasked(builder, block)
    stream = packing.input()

    @functools.cache
    def kernel(stage: Stage) -> Kernel:
        members = stage.recurrences
        return Kernel.create(builder, [member.cell for member in members], block.dtype, members[0].input.reverse)

    if isinstance(packing, Compaction) and target == "portable":
        values = _run(packing, stream, functools.partial(runners.run_without_lengths, packing))
    elif isinstance(packing, Compaction) and target == "cpu" and _may_stretch(block, builder.opset):
        values = _choose_by_batch(packing, stream, kernel)
    else:
        values = _run(packing, stream, functools.partial(runners.run_as_one_node, packing, kernel))
    return {
        tensor: _finished(packing, tap, value) for (tensor, tap), value in zip(block.taps.items(), values, strict=True)
    }


def _wanted(block: Block, stage: Stage) -> Wanted:
    asked = [*block.taps.values(), *(later.source for later in block.stages if later.source)]
    parts = {"sequence" if tap.step >= 0 else tap.part for tap in asked if tap.stage is stage}
    return Wanted("sequence" in parts, "step" in parts, "cell" in parts)


def _may_stretch(block: Block, opset: int) -> bool:
    has_rows = not isinstance(block.batch, int) or block.batch > stretches.FREE_ROWS
    return has_rows and any(
        stretches.can_stretch(s.recurrences[0].cell, _wanted(block, s), opset) for s in block.stages
    )


def _choose_by_batch(packing: Compaction, stream: Stream, kernel: Callable[[Stage], Kernel]) -> list[str]:
    """Large batches run in stretches, and small ones exactly as on the generic target, with the same weights."""
    builder, small, large = packing.builder, packing.nested(), packing.nested()

    def in_stretches(stage: Stage, source: Stream, wanted: Wanted) -> list[Ran]:
        if not stretches.can_stretch(stage.recurrences[0].cell, wanted, builder.opset):
            return runners.run_as_one_node(large, kernel, stage, source, wanted)
        kernels = kernel(stage).forwards(builder)
        return runners.run_each_forwards(large, kernels, stage, source, wanted, stretches.forward_in_stretches)

    def branch(inner: Compaction, runner: Runner) -> GraphProto:
        values = _run(inner, inner.indexed(stream.table, stream.index), runner)
        return inner.builder.graph([], [helper.make_tensor_value_info(v, packing.block.dtype, None) for v in values])

    return builder.node(
        "If",
        [stretches.is_large(packing)],
        [True] * len(packing.block.taps),
        then_branch=branch(large, in_stretches),
        else_branch=branch(small, functools.partial(runners.run_as_one_node, small, kernel)),
    )


def _run(packing: Packing, stream: Stream, runner: Runner) -> list[str]:
    """A value for each tap, short of the last touches that need no choice of runner."""
    block = packing.block
    results: dict[Recurrence, Ran] = {}
    for stage in block.stages:
        if any(wanted := _wanted(block, stage)):
            source = _merged(packing, stage.source, results) if stage.source else stream
            results.update(zip(stage.recurrences, runner(stage, source, wanted), strict=True))
    return [_gathered(packing, tap, results) for tap in block.taps.values()]


def _merged(packing: Packing, tap: Tap, results: dict[Recurrence, Ran]) -> Stream:
    builder, streams = packing.builder, [results[member].stream for member in tap.members]
    if len(streams) == 1:
        return streams[0]
    parts = [stream.dense for stream in streams]
    dense = builder.concat(parts, 2) if tap.merge == "Concat" else builder.op(tap.merge, *parts)
    if tap.scale:
        dense = builder.op(tap.scale[0], dense, np.array(tap.scale[1], packing.zero.dtype))
    return packing.stream(dense)


def _gathered(packing: Packing, tap: Tap, results: dict[Recurrence, Ran]) -> str:
    if tap.is_final:
        values = [_final(packing, tap, member, results[member]) for member in tap.members]
        if (axis := tap.stack_axis) is None:
            return values[0]
        return packing.builder.concat([packing.builder.unsqueeze(value, axis) for value in values], axis)
    streams = [results[m].stream for m in tap.members] if tap.is_side_by_side else [_merged(packing, tap, results)]
    return packing.sequence(tap, streams)


def _final(packing: Packing, tap: Tap, member: Recurrence, ran: Ran) -> str:
    if tap.part == "cell":
        return packing.last(tap, member, ran.final.cell, member.initial_cell, ran.ran_filler)
    initial = member.initial_hidden if tap.emit == "state" else None
    return packing.last(tap, member, ran.final.hidden, initial, ran.ran_filler)


def _finished(packing: Packing, tap: Tap, value: str) -> str:
    """A Reshape is free here, but would be a copy as the last node of a branch."""
    builder, member, time_axis = packing.builder, tap.members[0], int(tap.batch_major)
    if tap.is_final:
        return value
    if tap.is_side_by_side and packing.block.mask:
        value = builder.op("Reshape", value, [0, 0, 2 * member.cell.hidden_size])
    if tap.part == "step":
        place = member.steps - 1 - tap.step if member.input.reverse else tap.step
        assert isinstance(place, int)  # only unrolled layers, which have a fixed length, ask for one step
        return builder.op("Gather", value, place, axis=time_axis)
    return builder.flip(value, time_axis) if tap.flipped else value
