"""A Loop over a shrinking batch, with nothing in a step but the cell's own arithmetic.

    rows, longest first     step   0  1  2  3  4
    a a a a a               alive  4  3  2  2  1
    b b b b
    c c                     each step:  h = h[:alive];  gate = Gemm(h, R, Gemm(x, W, b))  for each gate
    d

A Gemm for each gate needs no Split, and the activations then run in ONNX Runtime's vectorised kernels, which its GRU,
RNN and hard sigmoid do not use. A small vocabulary is multiplied by W once, when the model is loaded.
A custom cell keeps its own nodes, and what they make of the input alone can be computed for all steps before the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from maskfuse.graph.builder import END, Builder
from maskfuse.graph.loop_writer import NewLoop
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import CustomCell, Recurrence
from maskfuse.lower import custom
from maskfuse.lower.equations import advance
from maskfuse.lower.native import Kernel, Kernels, States
from maskfuse.lower.packing import DirectionResult, PackedSequence, Reversible
from maskfuse.lower.stages import Results, either_way

# What the projected vocabularies of one block may add to the loaded model, as float32.
MAX_PROJECTED_BYTES = 16 * 2**20


def can_project(block: Block) -> bool:
    """Whether the input is an embedding that is small enough to be multiplied by W beforehand."""
    table = block.lookup[0] if block.lookup else None
    if not table or not table.is_constant or not table.size or not block.recurrences[0].cell.gates:
        return False
    cells = [member.cell for member in block.stages[0].recurrences]
    columns = sum(len(cell.gates) * cell.hidden_size for cell in cells)
    return 4 * (table.size // cells[0].input_size) * columns <= MAX_PROJECTED_BYTES


@dataclass(frozen=True)
class LeanLoops:
    """Runs a chain of stages in one Loop, or a pair in two."""

    packing: Reversible
    kernels: Kernels
    # Whether rows are dropped as they end. That costs a few nodes in each step, which a single row does not earn back.
    shrinks: bool = True
    # Whether a custom cell's work on its input is done before the loop, which takes memory for all steps.
    hoists: bool = True

    def __call__(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        results: Results = {}
        for members in zip(*(stage.recurrences for stage in stages), strict=True):
            forwards = functools.partial(self._forwards, stages, members)
            results |= either_way(self.packing, members[0].input.reverse, source, forwards)
        return results

    def _forwards(self, stages: Sequence[Stage], members: Sequence[Recurrence], source: PackedSequence) -> Results:
        packing, block, results = self.packing, self.packing.block, {}
        loop = NewLoop(packing.builder, block.dtype)
        batch = (_Shrinking if self.shrinks and packing.lengths else _Whole)(packing, loop, source)
        below = ""
        for stage, member in zip(stages, members, strict=True):
            initial = zip(packing.initial(member), member.cell.state_sizes, strict=True)
            carried = [loop.carry(batch.seated(state) if state else packing.zero_state(n)) for state, n in initial]
            new = self._advance(batch, member, below, tuple(map(batch.running, carried)), stage is block.stages[0])
            for before, after in zip(carried, new, strict=True):
                loop.update(before, after)
            is_read = block.reads_sequence_of(stage, ignoring=stages)
            sequence = self._stack(batch, stage, member, new[0]) if is_read else PackedSequence("")
            wanted = {output.state for output in block.outputs.values() if output.is_final and member in output.members}
            each = enumerate(zip(carried, new, member.cell.state_sizes, strict=True))
            finals = tuple(batch.final(*state) if index in wanted else "" for index, state in each)
            results[member] = DirectionResult(sequence, finals)
            below = new[0]
        loop.close(packing.builder.squeeze(packing.steps, 0), members[0].name)
        return results

    def _advance(self, batch: _Whole, member: Recurrence, below: str, states: States, is_first: bool) -> States:
        """`below` is the output of the layer below, if that runs in the same loop."""
        outer, body, block, cell = self.packing.builder, batch.loop.builder, self.packing.block, member.cell
        if isinstance(cell, CustomCell):
            return self._advance_custom(batch, cell, below, states)
        gates = _Gates(outer, self.kernels.of(outer, [member]))
        of_input = [
            body.op("Gather", gates.times(outer, batch.source.table, index), batch.numbers)
            if is_first and can_project(block)
            else gates.times(body, below or batch.x, index)
            for index in range(len(cell.gates))
        ]
        return advance(body, cell, block.dtype, _Products(body, gates, of_input), states)

    def _advance_custom(self, batch: _Whole, cell: CustomCell, below: str, states: States) -> States:
        outer, body = self.packing.builder, batch.loop.builder
        # A single row is multiplied faster by a matrix that is not packed.
        given = custom.store_constants(outer, cell, self.kernels.shared and self.shrinks)
        given |= {tensor: batch.running(batch.seated(self.packing.context(tensor))) for tensor in cell.contexts}
        may_raise = custom.may_raise(cell)
        if self.hoists and not below and not may_raise:
            work = functools.partial(custom.prepared, outer, cell, uses_gemm=True)
            prepared = batch.for_all_steps(work, cell.input_size)
            given |= dict(zip(custom.input_work(cell), prepared, strict=True))
        else:
            given[cell.x] = below or batch.x
        is_valid = batch.is_valid() if may_raise else ""
        return custom.advance(body, cell, given, states, batch.count, uses_gemm=True, is_valid=is_valid)

    def _stack(self, batch: _Whole, stage: Stage, member: Recurrence, hidden: str) -> PackedSequence:
        """Stacking copies each step several times, so a narrow Dense layer is cheaper before it than after."""
        builder = self.packing.builder
        output = self.packing.block.only_sequence_of(stage)
        if not output or not (narrowing := output.narrowing) or member not in output.members:
            return batch.stack(hidden, member.cell.hidden_size)
        matrix = builder.split(builder.name(narrowing.matrix), len(output.members), 0)[output.members.index(member)]
        return replace(
            batch.stack(batch.loop.builder.op("MatMul", hidden, matrix), narrowing.columns), is_narrowed=True
        )


class _Whole:
    """Every row runs every step. One that has ended runs on filler, and nothing is taken from that."""

    def __init__(self, packing: Reversible, loop: NewLoop, source: PackedSequence) -> None:
        self.packing, self.loop, self.source = packing, loop, source
        # How many rows are running, the rows of the source's table that they read, and those features.
        self.count = packing.rows
        self.numbers = source.index and loop.builder.op("Gather", source.index, loop.step)
        self.x = loop.builder.op("Gather", source.dense, loop.step)

    def seated(self, state: str) -> str:
        """With its rows in the order that the loop has them."""
        return state

    def running(self, state: str) -> str:
        return state

    def is_valid(self) -> str:
        """For each running row, whether this step is one of its own, and not filler."""
        lengths = self.running(self.seated(self.packing.true_lengths()))
        return self.loop.builder.op("Greater", lengths, self.loop.step)

    def for_all_steps(self, work: Callable[[str], list[str]], width: int) -> list[str]:
        """This step's rows of what `work` makes of a matrix with the features of all steps."""
        outer, packing = self.packing.builder, self.packing
        firsts = outer.op("Mul", outer.unsqueeze(outer.count(packing.steps), 1), packing.rows)
        rows = self.loop.builder.op("Gather", outer.op("Add", firsts, outer.count(packing.rows)), self.loop.step)
        return [self.loop.builder.op("Gather", each, rows) for each in work(outer.rows_of(self.source.dense, width))]

    def stack(self, output: str, units: int) -> PackedSequence:
        stacked = self.loop.stack(output)
        packing = self.packing
        # ONNX Runtime's symbolic shape inference fails where a Loop's count of steps meets a fixed one.
        if not packing.block.mask and isinstance(steps := packing.block.steps, int) and packing.has_steps:
            stacked = packing.builder.op("Reshape", stacked, [steps, -1, units])
        return packing.packed(stacked, units)

    def final(self, before: str, after: str, units: int) -> str:
        return self.packing.last_step(self.stack(after, units)) if self.packing.lengths else self.loop.final(before)


class _Shrinking(_Whole):
    """Rows are sorted by length, so those that are still running are the first."""

    def __init__(self, packing: Reversible, loop: NewLoop, source: PackedSequence) -> None:
        self.packing, self.loop, self.source = packing, loop, source
        outer, body = packing.builder, loop.builder
        longest_first, self._by_length = outer.ops("TopK", 2, packing.lengths, packing.rows)
        self._columns = outer.op("ScatterElements", self._by_length, self._by_length, outer.count(packing.rows))
        self._is_running = outer.op("Greater", longest_first, outer.unsqueeze(outer.count(packing.steps), 1))
        self._counts = outer.row_sums(outer.cast(self._is_running, TensorProto.INT64))
        self.count = body.op("Gather", self._counts, loop.step)
        # Moving whole rows between two Transposes is several times faster than a Gather along the last axis.
        self._index = outer.swap(self.seated(outer.swap(source.index, 2)), 2)
        self.numbers = self.running(body.op("Gather", self._index, loop.step))
        self.x = body.op("Gather", source.table, self.numbers)

    def seated(self, state: str) -> str:
        return self.packing.builder.op("Gather", state, self._by_length)

    def running(self, state: str) -> str:
        return self.loop.builder.slice(state, [0], self.count, [0])

    def for_all_steps(self, work: Callable[[str], list[str]], width: int) -> list[str]:
        """The valid steps alone are worked on, and each step's rows lie together among them."""
        outer, body = self.packing.builder, self.loop.builder
        valid = outer.op("Gather", self.source.table, outer.op("Compress", self._index, outer.flat(self._is_running)))
        ends = outer.op("CumSum", self._counts, 0)
        start, end = (body.op("Gather", each, self.loop.step) for each in (outer.op("Sub", ends, self._counts), ends))
        return [body.slice(each, start, end, [0]) for each in work(valid)]

    def stack(self, output: str, units: int) -> PackedSequence:
        """A Loop stacks only values of one shape, so the rows that have ended are made up with zeros."""
        outer, body = self.packing.builder, self.loop.builder
        pads = outer.op("Mul", outer.op("Sub", self.packing.rows, self._counts), [0, 0, 1, 0])
        stacked = self.loop.stack(body.op("Pad", output, pads=body.op("Gather", pads, self.loop.step)))
        return self.packing.packed(stacked, units, self._columns)

    def final(self, before: str, after: str, units: int) -> str:
        """The rows that end are put aside as the batch shrinks."""
        outer, body, loop = self.packing.builder, self.loop.builder, self.loop
        # The row that this starts with stays at the end, where no row's column is.
        ended = loop.carry(outer.name(np.zeros((1, units), self.packing.zero.dtype)))
        loop.update(ended, body.concat([body.slice(before, self.count, [END], [0]), ended], 0))
        return outer.op("Gather", outer.concat([loop.final(before), loop.final(ended)], 0), self._columns)


class _Gates:
    """Each gate's part of a native op's weights."""

    def __init__(self, builder: Builder, kernel: Kernel) -> None:
        count = len(kernel.cells[0].gates)
        kernels, recurrents, biases = (builder.squeeze(name, 0) for name in kernel.weights[:3])
        self.kernels = builder.split(kernels, count, 0)
        self.recurrents = builder.split(recurrents, count, 0)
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
