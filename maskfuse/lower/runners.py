"""The ways to run one stage on a packed sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse.lower.blocks import Stage
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernel, States, Wanted
from maskfuse.lower.packing import Packing, Stream
from maskfuse.recurrence import Cell, Recurrence


@dataclass(frozen=True)
class Ran:
    """One direction's outputs in the block's order of time, and its final states as [rows, hidden]."""

    stream: Stream
    final: States


# Runs one cell forwards. The states are [rows, hidden].
Forward = Callable[[Compaction, Cell, Stream, States, Wanted], Ran]


def initial_states(packing: Packing, recurrence: Recurrence) -> States:
    return States(packing.initial(recurrence.initial_hidden), packing.initial(recurrence.initial_cell))


def run_as_one_node(packing: Packing, stage: Stage, stream: Stream, wanted: Wanted) -> list[Ran]:
    builder, members = packing.builder, stage.recurrences
    kernel = Kernel.create(builder, [m.cell for m in members], packing.block.dtype, members[0].input.reverse)

    def stacked(states: tuple[str, ...]) -> str:
        given = max(states)
        zeros = given and builder.full(builder.op("Shape", given), 0, packing.block.dtype)
        return given and builder.concat([builder.unsqueeze(state or zeros, 0) for state in states], 0)

    def picked(state: str, index: int) -> str:
        return state and (builder.squeeze(state, 0) if len(members) == 1 else builder.op("Gather", state, index))

    initial = States(*map(stacked, zip(*(initial_states(packing, member) for member in members), strict=True)))
    lengths = packing.lengths and builder.cast(packing.lengths, TensorProto.INT32)
    outputs, final = kernel.call(builder, stream.dense, lengths, initial, wanted)
    streams = packing.directions(outputs, len(members)) if outputs else [Stream("")] * len(members)
    return [Ran(own, States(*(picked(state, index) for state in final))) for index, own in enumerate(streams)]


def run_each_forwards(packing: Compaction, stage: Stage, stream: Stream, wanted: Wanted, forward: Forward) -> list[Ran]:
    """A backward layer is a forward one over mirrored indices."""
    results = []
    for member in stage.recurrences:
        backward = member.input.reverse
        source = packing.mirrored(stream) if backward else stream
        ran = forward(packing, member.cell, source, initial_states(packing, member), wanted)
        results.append(Ran(packing.mirrored(ran.stream), ran.final) if backward and wanted.sequence else ran)
    return results


def forward_without_lengths(packing: Compaction, cell: Cell, stream: Stream, initial: States, wanted: Wanted) -> Ran:
    """Rows run on past their ends, and their final hidden states are read from the outputs."""
    builder = packing.builder
    kernel = Kernel.create(builder, [cell], packing.block.dtype)
    initial = States(*(state and builder.unsqueeze(state, 0) for state in initial))
    outputs, _ = kernel.call(builder, stream.dense, "", initial, Wanted(True, False, False))
    (result,) = packing.directions(outputs, 1)
    ends = builder.op(
        "Add", builder.op("Mul", builder.op("Sub", packing.lengths, 1), packing.rows), builder.count(packing.rows)
    )
    return Ran(result, States(builder.op("Gather", result.table, ends)))
