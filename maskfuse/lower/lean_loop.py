"""A Loop over a shrinking batch, with nothing in a step but the cell's own arithmetic.

    rows, longest first     step   0  1  2  3  4
    a a a a a               alive  4  3  2  2  1
    b b b b
    c c                     each step:  h = h[:alive];  gate = Gemm(h, R, Gemm(x, W, b))  for each gate
    d

A Gemm for each gate needs no Split, and the activations then run in ONNX Runtime's vectorised kernels, which its GRU,
RNN and hard sigmoid do not use. A small vocabulary is multiplied by W once, when the model is loaded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import END, Builder
from maskfuse.ir.block import Block, NeededOutputs, Stage
from maskfuse.ir.recurrence import Recurrence
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.equations import advance
from maskfuse.lower.loop_body import LoopBody
from maskfuse.lower.native import Kernel, Kernels, States
from maskfuse.lower.packing import DirectionResult, PackedSequence, Reversible
from maskfuse.lower.stages import Results, either_way

# What the projected vocabularies of one block may add to the loaded model, as float32.
MAX_PROJECTED_BYTES = 16 * 2**20


def can_project(block: Block) -> bool:
    """Whether the input is an embedding that is small enough to be multiplied by W beforehand."""
    table = block.lookup[0] if block.lookup else None
    if not table or not table.compute or not table.size:
        return False
    cells = [member.cell for member in block.stages[0].recurrences]
    columns = sum(len(cell.gates) * cell.hidden_size for cell in cells)
    return 4 * (table.size // cells[0].input_size) * columns <= MAX_PROJECTED_BYTES


@dataclass(frozen=True)
class LeanLoops:
    """Runs a chain of stages in one Loop, or a pair in two."""

    packing: Reversible
    kernels: Kernels

    def __call__(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        results: Results = {}
        for members in zip(*(stage.recurrences for stage in stages), strict=True):
            forwards = functools.partial(self._forwards, stages, members)
            results |= either_way(self.packing, members[0].input.reverse, source, forwards)
        return results

    def _forwards(self, stages: Sequence[Stage], members: Sequence[Recurrence], source: PackedSequence) -> Results:
        packing, block = self.packing, self.packing.block
        loop = LoopBody(packing.builder, block.dtype)
        batch = _Shrinking(packing, loop, source) if isinstance(packing, Compaction) else _Whole(packing, loop, source)
        x, ends = batch.x, []
        for stage, member in zip(stages, members, strict=True):
            gates = _Gates(packing.builder, self.kernels.of(packing.builder, [member]))
            is_projected = stage is block.stages[0] and can_project(block)
            of_input = [
                loop.builder.op("Gather", gates.times(packing.builder, source.table, index), batch.numbers)
                if is_projected
                else gates.times(loop.builder, x, index)
                for index in range(len(member.cell.gates))
            ]
            needed = block.needed_of(stage, ignoring=stages)
            x, end = self._step(loop, batch, member, _Products(loop.builder, gates, of_input), needed)
            ends.append(end)
        loop.close(packing.builder.squeeze(packing.steps, 0), members[0].name)
        return {member: end() for member, end in zip(members, ends, strict=True)}

    def _step(
        self, loop: LoopBody, batch: _Whole, member: Recurrence, products: _Products, needed: NeededOutputs
    ) -> tuple[str, Callable[[], DirectionResult]]:
        """The layer's output in the step, and a way to get its results once the loop is closed."""
        packing, cell, units = self.packing, member.cell, member.cell.hidden_size
        given = packing.initial(member)[: 1 + (cell.kind == "LSTM")]
        carried = [loop.carry(batch.seated(state) if state else packing.zero_state(units)) for state in given]
        new = advance(loop.builder, cell, packing.block.dtype, products, States(*map(batch.running, carried)))
        for before, after in zip(carried, new, strict=False):
            loop.update(before, after)
        stacked = self._stack(loop, batch, member, new.hidden) if needed.sequence else lambda: PackedSequence("")
        wanted = (needed.hidden, needed.cell)
        finals = [batch.final(before, units) if want else str for before, want in zip(carried, wanted, strict=False)]
        return new.hidden, lambda: DirectionResult(stacked(), States(*(final() for final in finals)))

    def _stack(self, loop: LoopBody, batch: _Whole, member: Recurrence, hidden: str) -> Callable[[], PackedSequence]:
        """Stacking copies each step several times, so a narrow Dense layer is cheaper before it than after."""
        builder, block = self.packing.builder, self.packing.block
        output = block.only_sequence_of(next(stage for stage in block.stages if member in stage.recurrences))
        if not output or not (narrowing := output.narrowing) or member not in output.members:
            return batch.stack(hidden, member.cell.hidden_size)
        matrix = builder.split(narrowing.matrix, len(output.members), 0)[output.members.index(member)]
        stacked = batch.stack(loop.builder.op("MatMul", hidden, matrix), narrowing.columns)
        return lambda: replace(stacked(), is_narrowed=True)


class _Whole:
    """Without a mask, every row runs every step."""

    numbers = ""

    def __init__(self, packing: Reversible, loop: LoopBody, source: PackedSequence) -> None:
        self.packing, self.loop = packing, loop
        self.x = loop.builder.op("Gather", source.dense, loop.step)

    def seated(self, state: str) -> str:
        return state

    def running(self, state: str) -> str:
        return state

    def stack(self, output: str, units: int) -> Callable[[], PackedSequence]:
        self.loop.stack(output)
        return lambda: PackedSequence(self.loop.stacked[output])

    def final(self, state: str, units: int) -> Callable[[], str]:
        return lambda: self.loop.final[state]


class _Shrinking(_Whole):
    """Rows are sorted by length, so those that are still running are the first."""

    packing: Compaction

    def __init__(self, packing: Compaction, loop: LoopBody, source: PackedSequence) -> None:
        self.packing, self.loop = packing, loop
        outer, body = packing.builder, loop.builder
        longest_first, self._by_length = outer.ops("TopK", 2, packing.lengths, packing.rows)
        self._seats = outer.op("ScatterElements", self._by_length, self._by_length, outer.count(packing.rows))
        reaches = outer.op("Greater", longest_first, outer.unsqueeze(outer.count(packing.steps), 1))
        self._alive_by_step = outer.row_sums(outer.cast(reaches, TensorProto.INT64))
        self._alive = body.op("Gather", self._alive_by_step, loop.step)
        # Moving whole rows between two Transposes is several times faster than a Gather along the last axis.
        index = outer.swap(self.seated(outer.swap(source.index, 2)), 2)
        self.numbers = self.running(body.op("Gather", index, loop.step))
        self.x = body.op("Gather", source.table, self.numbers)

    def seated(self, state: str) -> str:
        return self.packing.builder.op("Gather", state, self._by_length)

    def running(self, state: str) -> str:
        return self.loop.builder.slice(state, [0], self._alive, [0])

    def stack(self, output: str, units: int) -> Callable[[], PackedSequence]:
        """A Loop stacks only values of one shape, so the rows that have ended are made up with zeros."""
        outer, body = self.packing.builder, self.loop.builder
        pads = outer.op("Mul", outer.op("Sub", self.packing.rows, self._alive_by_step), [0, 0, 1, 0])
        self.loop.stack(padded := body.op("Pad", output, body.op("Gather", pads, self.loop.step)))
        return lambda: self.packing.columns_of(outer.rows_of(self.loop.stacked[padded], units), self._seats)

    def final(self, state: str, units: int) -> Callable[[], str]:
        """The rows that end are put aside as the batch shrinks."""
        outer, body, loop = self.packing.builder, self.loop.builder, self.loop
        # The row that it starts with stays at the end, where no seat points.
        ended = loop.carry(outer.name(np.zeros((1, units), self.packing.zero.dtype)))
        loop.update(ended, body.concat([body.slice(state, self._alive, [END], [0]), ended], 0))
        return lambda: outer.op("Gather", outer.concat([loop.final[state], loop.final[ended]], 0), self._seats)


class _Gates:
    """Each gate's part of a native op's weights."""

    def __init__(self, builder: Builder, kernel: Kernel) -> None:
        count = len(kernel.cells[0].gates)
        kernels, recurrents, biases = (builder.squeeze(name, 0) for name in kernel.weights[:3])
        self.kernels, self.recurrents = builder.split(kernels, count, 0), builder.split(recurrents, count, 0)
        # The second half is zero, but for a GRU's reset bias at its end.
        self.biases = builder.split(biases, 2 * count, 0)

    def times(self, builder: Builder, x: str, index: int) -> str:
        return builder.op("Gemm", x, self.kernels[index], self.biases[index], transB=1)


@dataclass(frozen=True)
class _Products:
    builder: Builder
    gates: _Gates
    inputs: list[str]

    def gate(self, index: int, hidden: str) -> str:
        return self.builder.op("Gemm", hidden, self.gates.recurrents[index], self.inputs[index], transB=1)

    def of_input(self, index: int) -> str:
        return self.inputs[index]

    def before_reset(self, hidden: str) -> str:
        return self.builder.op("Gemm", hidden, self.gates.recurrents[-1], self.gates.biases[-1], transB=1)
