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

# Runs a chain of stages, each of which reads the one before, on the first one's input.
RunChain = Callable[[Sequence[Stage], PackedSequence], Results]
# Whether a stage may be run together with the chain below it.
MayJoin = Callable[[Sequence[Stage], Stage], bool]


def lower_with(packing: Packing, run: RunChain, may_join: MayJoin | None = None) -> dict[Tensor, str]:
    """Writes the packing's whole block, and names the new tensor for each of the block's outputs."""
    return finish(packing, run_stages(packing, run, may_join))


def run_stages(packing: Packing, run: RunChain, may_join: MayJoin | None = None) -> list[str]:
    """Writes all stages of the packing's block. Returns a value for each output, which `finish` completes."""
    block = packing.block
    block_input = packing.input()
    results: Results = {}
    for chain in chains_of(block, may_join):
        source = chain[0].source
        chain_input = _merged(packing, source, results) if source else block_input
        results |= run(chain, chain_input)
    return [_unpacked(packing, output, results) for output in block.outputs.values()]


def finish(
    packing: Packing, values: list[str], swallows_nan: bool = True, takes_nan_out: bool = False
) -> dict[Tensor, str]:
    """Completes the values that `run_stages` gave, and names the new tensor for each of the block's outputs.

    `swallows_nan` says that a native op may have run, so that NaNs have to be put back, unless the source's own op
    swallowed them too. `takes_nan_out` says that an op gets zeros in place of NaNs, so that they are always put back.
    """
    builder = packing.builder
    needs_marks = takes_nan_out or (swallows_nan and not packing.block.was_native)
    nans = NanMarks(builder, packing.block, packing.is_valid) if needs_marks else None
    produced = {}
    for (tensor, output), value in zip(packing.block.outputs.items(), values, strict=True):
        if output.is_final:
            marks = nans.of_final(output) if nans else []
            produced[tensor] = _final_with_nans(packing, output, value, marks)
        else:
            marks = nans.of_sequence(output) if nans else []
            produced[tensor] = in_final_form(builder, output, packing.finished(output, value, marks))
    return produced


def _final_with_nans(packing: Packing, output: BlockOutput, value: str, marks: list[str]) -> str:
    """Adds each direction's NaN marks, if there are any, to an output that holds the last step or a final state."""
    if not marks:
        return value
    if output.emit == "zero":
        # A masked last step shows zeros, even after a NaN.
        marks = [packing.last(output, member, mark, None) for member, mark in zip(output.members, marks, strict=True)]
    return packing.builder.op("Add", value, stack_finals(packing.builder, output, marks))


def in_final_form(builder: Builder, output: BlockOutput, sequence: str) -> str:
    """Makes an output of a whole sequence: picks its one step, gives the directions an axis, or flips the steps.

    `sequence` is in the output's layout, and in the block's order of time.
    """
    member = output.members[0]
    steps_axis = 1 if output.batch_major else 0
    if output.part == "step":
        position = member.steps - 1 - output.step if member.input.reverse else output.step
        # Only unrolled layers, which have a fixed length, ask for one step.
        assert isinstance(position, int)
        return builder.op("Gather", sequence, position, axis=steps_axis)
    if output.stack_axis is not None:
        by_direction = builder.op("Reshape", sequence, [0, 0, len(output.members), member.cell.hidden_size])
        return builder.op("Transpose", by_direction, perm=[0, 2, 1, 3])
    if output.flipped:
        return builder.flip(sequence, steps_axis, member.steps)
    return sequence


def merge(builder: Builder, output: BlockOutput, parts: list[str]) -> str:
    """Joins the directions' sequences as Keras's Bidirectional does: side by side, added, multiplied or averaged."""
    joined = builder.concat(parts, 2) if output.merge == "Concat" else builder.op(output.merge, *parts)
    if not output.scale:
        return joined
    op, factor = output.scale
    return builder.op(op, joined, np.array(factor, numpy_type(output.members[0].dtype)))


def stack_finals(builder: Builder, output: BlockOutput, finals: list[str]) -> str:
    """Stacks the directions' final states along the output's `stack_axis`. Without that axis there is only one."""
    axis = output.stack_axis
    if axis is None:
        return finals[0]
    return builder.concat([builder.unsqueeze(final, axis) for final in finals], axis)


def chains_of(block: Block, may_join: MayJoin | None) -> list[list[Stage]]:
    """Groups the block's stages into chains that are run together. Without `may_join`, each is a chain of its own."""
    chains: list[list[Stage]] = []
    for stage in block.stages:
        if may_join and chains and _continues(stage, chains[-1][-1]) and may_join(chains[-1], stage):
            chains[-1].append(stage)
        else:
            chains.append([stage])
    return chains


def _continues(stage: Stage, below: Stage) -> bool:
    """Whether `stage` reads the sequence of `below`, and both run in one direction only, which is the same."""
    if stage.source is None or stage.source.stage is not below:
        return False
    if len(stage.recurrences) != 1 or len(below.recurrences) != 1:
        return False
    return stage.recurrences[0].input.reverse == below.recurrences[0].input.reverse


def _merged(packing: Packing, output: BlockOutput, results: Results) -> PackedSequence:
    """A stage's sequence with its directions joined, and still packed."""
    parts = [results[member].sequence for member in output.members]
    if len(parts) == 1:
        return parts[0]
    joined = merge(packing.builder, output, [part.dense for part in parts])
    return packing.packed(joined, output.width)


def _unpacked(packing: Packing, output: BlockOutput, results: Results) -> str:
    """The value for one output, brought back from the packed layout."""
    if output.is_final:
        finals = [_final(packing, output, member, results[member]) for member in output.members]
        return stack_finals(packing.builder, output, finals)
    if output.is_side_by_side:
        return packing.sequence(output, [results[member].sequence for member in output.members])
    return packing.sequence(output, [_merged(packing, output, results)])


def _final(packing: Packing, output: BlockOutput, member: Recurrence, result: DirectionResult) -> str:
    """One direction's part of an output that holds the last step or a final state."""
    initial = member.initial[output.state] if output.emit == "state" else None
    return packing.last(output, member, result.final[output.state], initial)
