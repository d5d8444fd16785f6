"""The ways to run one stage on a packed sequence."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block, NeededOutputs, Stage
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernel, States
from maskfuse.lower.packing import PackedSequence, Packing


@dataclass(frozen=True)
class DirectionResult:
    """One direction's outputs in the block's order of time, and its final states as [rows, hidden]."""

    stream: PackedSequence
    final: States
    # Whether rows without a valid step ran one all the same, so that their final states are not theirs.
    ran_filler: bool = True


# Runs one cell forwards. The states are [rows, hidden].
Forward = Callable[[Compaction, Kernel, PackedSequence, States, NeededOutputs], DirectionResult]


def shared_kernels(builder: Builder, block: Block) -> Callable[[Stage], Kernel]:
    """Each stage's weights are stored once, however many branches use them."""

    @functools.cache
    def kernel(stage: Stage) -> Kernel:
        members = stage.recurrences
        return Kernel.create(builder, [member.cell for member in members], block.dtype, members[0].input.reverse)

    return kernel


def initial_states(packing: Packing, recurrence: Recurrence) -> States:
    return States(packing.initial(recurrence.initial_hidden), packing.initial(recurrence.initial_cell))


def run_as_one_node(
    packing: Packing, kernel: Callable[[Stage], Kernel], stage: Stage, stream: PackedSequence, needed: NeededOutputs
) -> list[DirectionResult]:
    builder, members = packing.builder, stage.recurrences

    def stacked(states: tuple[str, ...]) -> str:
        given = max(states)
        zeros = given and builder.full(builder.op("Shape", given), 0, packing.block.dtype)
        return given and builder.concat([builder.unsqueeze(state or zeros, 0) for state in states], 0)

    def picked(state: str, index: int) -> str:
        return state and (builder.squeeze(state, 0) if len(members) == 1 else builder.op("Gather", state, index))

    initial = States(*map(stacked, zip(*(initial_states(packing, member) for member in members), strict=True)))
    # After no steps, some runtimes give zeros and some the initial state, which is no matter if that is zero too.
    # ONNX Runtime's RNN gives garbage.
    needs_filler = any(member.states or member.cell.kind == "RNN" for member in members)
    lengths = packing.lengths if needs_filler else packing.true_lengths
    lengths = lengths and builder.cast(lengths, TensorProto.INT32)
    outputs, final = kernel(stage).call(builder, stream.dense, lengths, initial, needed)
    streams = packing.directions(outputs, len(members)) if outputs else [PackedSequence("")] * len(members)
    return [
        DirectionResult(own, States(*(picked(state, index) for state in final)), needs_filler)
        for index, own in enumerate(streams)
    ]


def run_each_forwards(
    packing: Compaction,
    kernels: list[Kernel],
    stage: Stage,
    stream: PackedSequence,
    needed: NeededOutputs,
    forward: Forward,
) -> list[DirectionResult]:
    """A backward layer is a forward one over mirrored indices."""
    results = []
    for member, kernel in zip(stage.recurrences, kernels, strict=True):
        backward = member.input.reverse
        source = packing.mirrored(stream) if backward else stream
        result = forward(packing, kernel, source, initial_states(packing, member), needed)
        results.append(
            DirectionResult(packing.mirrored(result.stream), result.final) if backward and needed.sequence else result
        )
    return results


def run_without_lengths(
    packing: Compaction, stage: Stage, stream: PackedSequence, needed: NeededOutputs
) -> list[DirectionResult]:
    kernels = [Kernel.create(packing.builder, [member.cell], packing.block.dtype) for member in stage.recurrences]
    return run_each_forwards(packing, kernels, stage, stream, needed, _forward_without_lengths)


def _forward_without_lengths(
    packing: Compaction, kernel: Kernel, stream: PackedSequence, initial: States, needed: NeededOutputs
) -> DirectionResult:
    """Rows run on past their ends, and their final hidden states are read from the outputs."""
    builder = packing.builder
    initial = States(*(state and builder.unsqueeze(state, 0) for state in initial))
    outputs, _ = kernel.call(builder, stream.dense, "", initial, NeededOutputs(True, False, False))
    (result,) = packing.directions(outputs, 1)
    assert result.locate is not None
    ends = builder.squeeze(result.locate(builder.unsqueeze(packing.lengths, 1)), 1)
    return DirectionResult(result, States(builder.op("Gather", result.table, ends)))
