"""Runs the stages of a block in turn, and puts their results into the form that the source graph has them in.

input --> stage --> merge --> stage --> ... --> each output: gathered, per-step layers, flipped, one step picked
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.graph.protos import numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, BlockOutput, Stage
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower.nans import NanMarks
from maskfuse.lower.packing import DirectionResult, PackedSequence, Packing
from maskfuse.lower.stages import Results

# Runs a chain of stages on the first one's input.
RunChain = Callable[[Sequence[Stage], PackedSequence], Results]
# Whether a stage may be run together with the chain below it.
MayJoin = Callable[[Sequence[Stage], Stage], bool]


def lower_with(packing: Packing, run: RunChain, may_join: MayJoin | None = None) -> dict[Tensor, str]:
    return finish(packing, run_stages(packing, run, may_join))


def run_stages(packing: Packing, run: RunChain, may_join: MayJoin | None = None) -> list[str]:
    """A value for each output, short of the last touches that are the same however the stages were run."""
    block, block_input = packing.block, packing.input()
    results: Results = {}
    for chain in chains_of(block, may_join):
        source = chain[0].source
        results |= run(chain, _merged(packing, source, results) if source else block_input)
    return [_gathered(packing, output, results) for output in block.outputs.values()]


def finish(packing: Packing, values: list[str], swallows_nan: bool = True) -> dict[Tensor, str]:
    """Names the new tensor for each of the block's outputs. `swallows_nan` says that a native op may have run."""
    builder, produced = packing.builder, {}
    nans = NanMarks(builder, packing.block, packing.is_valid) if swallows_nan else None
    for (tensor, output), value in zip(packing.block.outputs.items(), values, strict=True):
        if not output.is_final:
            value = in_final_form(
                builder, output, packing.finished(output, value, nans.of_sequence(output) if nans else [])
            )
        elif nans and (marks := nans.of_final(output)):
            if output.emit == "zero":
                marks = [packing.last(output, *each, None) for each in zip(output.members, marks, strict=True)]
            value = builder.op("Add", value, stack_finals(builder, output, marks))
        produced[tensor] = value
    return produced


def in_final_form(builder: Builder, output: BlockOutput, sequence: str) -> str:
    """From the whole sequence, in the output's layout and the block's order of time."""
    member, time_axis = output.members[0], int(output.batch_major)
    if output.part == "step":
        place = member.steps - 1 - output.step if member.input.reverse else output.step
        assert isinstance(place, int)  # only unrolled layers, which have a fixed length, ask for one step
        return builder.op("Gather", sequence, place, axis=time_axis)
    if output.stack_axis is not None:
        by_direction = builder.op("Reshape", sequence, [0, 0, len(output.members), member.cell.hidden_size])
        return builder.op("Transpose", by_direction, perm=[0, 2, 1, 3])
    return builder.flip(sequence, time_axis, member.steps) if output.flipped else sequence


def merge(builder: Builder, output: BlockOutput, parts: list[str]) -> str:
    """The directions' sequences as Bidirectional joins them."""
    joined = builder.concat(parts, 2) if output.merge == "Concat" else builder.op(output.merge, *parts)
    if output.scale:
        op, factor = output.scale
        return builder.op(op, joined, np.array(factor, numpy_type(output.members[0].dtype)))
    return joined


def stack_finals(builder: Builder, output: BlockOutput, finals: list[str]) -> str:
    if (axis := output.stack_axis) is None:
        return finals[0]
    return builder.concat([builder.unsqueeze(final, axis) for final in finals], axis)


def chains_of(block: Block, may_join: MayJoin | None) -> list[list[Stage]]:
    """Only a one-way stage that reads the one before it, in the same direction, can join that one's chain."""
    chains: list[list[Stage]] = []
    for stage in block.stages:
        below = chains[-1][-1] if chains else None
        follows = below and stage.source and stage.source.stage is below
        ways = [member.input.reverse for member in (*stage.recurrences, *(below.recurrences if below else ()))]
        if may_join and follows and ways in ([False] * 2, [True] * 2) and may_join(chains[-1], stage):
            chains[-1].append(stage)
        else:
            chains.append([stage])
    return chains


def _merged(packing: Packing, output: BlockOutput, results: Results) -> PackedSequence:
    parts = [results[member].sequence for member in output.members]
    if len(parts) == 1:
        return parts[0]
    return packing.packed(merge(packing.builder, output, [part.dense for part in parts]), output.width)


def _gathered(packing: Packing, output: BlockOutput, results: Results) -> str:
    if output.is_final:
        finals = [_final(packing, output, member, results[member]) for member in output.members]
        return stack_finals(packing.builder, output, finals)
    if output.is_side_by_side:
        return packing.sequence(output, [results[member].sequence for member in output.members])
    return packing.sequence(output, [_merged(packing, output, results)])


def _final(packing: Packing, output: BlockOutput, member: Recurrence, result: DirectionResult) -> str:
    initial = member.initial[output.state] if output.emit == "state" else None
    return packing.last(output, member, result.final[output.state], initial)
