"""The ways to run one stage on a packed sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx import TensorProto

from maskfuse.lower.compaction import Compaction
from maskfuse.lower.native import Kernel, States, Wanted
from maskfuse.lower.packing import Packing, Stream
from maskfuse.lower.taps import Stage
from maskfuse.recurrence import Recurrence


@dataclass(frozen=True)
class Ran:
    """One direction's outputs in the block's order of time, and its final states as [rows, hidden]."""

    stream: Stream
    final: States
    # Whether rows without a valid step ran one all the same, so that their final states are not theirs.
    ran_filler: bool = True


# Runs one cell forwards. The states are [rows, hidden].
Forward = Callable[[Compaction, Kernel, Stream, States, Wanted], Ran]


def initial_states(packing: Packing, recurrence: Recurrence) -> States:
    return States(packing.initial(recurrence.initial_hidden), packing.initial(recurrence.initial_cell))


def run_as_one_node(
    packing: Packing, kernel: Callable[[Stage], Kernel], stage: Stage, stream: Stream, wanted: Wanted
) -> list[Ran]:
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
    outputs, final = kernel(stage).call(builder, stream.dense, lengths, initial, wanted)
    streams = packing.directions(outputs, len(members)) if outputs else [Stream("")] * len(members)
    return [
        Ran(own, States(*(picked(state, index) for state in final)), needs_filler) for index, own in enumerate(streams)
    ]


def run_each_forwards(
    packing: Compaction, kernels: list[Kernel], stage: Stage, stream: Stream, wanted: Wanted, forward: Forward
) -> list[Ran]:
    """A backward layer is a forward one over mirrored indices."""
    results = []
    for member, kernel in zip(stage.recurrences, kernels, strict=True):
        backward = member.input.reverse
        source = packing.mirrored(stream) if backward else stream
        ran = forward(packing, kernel, source, initial_states(packing, member), wanted)
        results.append(Ran(packing.mirrored(ran.stream), ran.final) if backward and wanted.sequence else ran)
    return results


def run_without_lengths(packing: Compaction, stage: Stage, stream: Stream, wanted: Wanted) -> list[Ran]:
    kernels = [Kernel.create(packing.builder, [member.cell], packing.block.dtype) for member in stage.recurrences]
    return run_each_forwards(packing, kernels, stage, stream, wanted, _forward_without_lengths)


def _forward_without_lengths(
    packing: Compaction, kernel: Kernel, stream: Stream, initial: States, wanted: Wanted
) -> Ran:
    """Rows run on past their ends, and their final hidden states are read from the outputs."""
    builder = packing.builder
    initial = States(*(state and builder.unsqueeze(state, 0) for state in initial))
    outputs, _ = kernel.call(builder, stream.dense, "", initial, Wanted(True, False, False))
    (result,) = packing.directions(outputs, 1)
    assert result.locate is not None
    ends = builder.squeeze(result.locate(builder.unsqueeze(packing.lengths, 1)), 1)
    return Ran(result, States(builder.op("Gather", result.table, ends)))
