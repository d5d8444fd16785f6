"""Runs several layers as one native op. On CUDA the time of a step is that of launching it, almost whatever its size.

    a pair     [x, mirrored x] --> W = | Wf  .  |   R = | Rf  .  | --> [forward, backward]
                                       | .   Wb |       | .   Rb |

    LSTMs      x --> W = | W0  . |   R = | R0  W1 | --> [lower at step t, upper at step t - 1]
                                         | .   R1 |

    GRUs       op      1        2        3       ...   9
               lower   chunk 1  chunk 2  chunk 3       .
               upper   .        chunk 1  chunk 2       chunk 8

An upper LSTM idles until its first step: its candidate's bias comes through an input channel that is 0 until then, so
its state stays zero. A GRU's reset gate would scale W1 too, so stacked GRUs lag by a whole chunk of steps instead. The
upper layer's input is then known before the op starts, and the layers run side by side as a pair does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskfuse.graph.builder import END, Builder
from maskfuse.graph.dims import is_at_least
from maskfuse.graph.protos import Array
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Cell, Gate, Recurrence
from maskfuse.lower.finite import made_finite, states_made_finite
from maskfuse.lower.native import NativeOp, has_int8_weights
from maskfuse.lower.packing import DirectionResult, PackedSequence
from maskfuse.lower.stages import NativeOps, Results, run_in_direction, stacked_states
from maskfuse.lower.states import States

# On an H200, a forward op of 768 units still took less time a step than two of 384.
MAX_UNITS = 768
# On an H100, two GRUs of 64 units over 256 steps ran 1.5 to 1.7 times as fast in 8 chunks, at up to 256 rows.
_CHUNKS = 8
_MAX_CHUNKED_ROWS = 256
# There, 4 and 16 chunks were both slower, so an op costs as much as 2 to 8 steps. Then 64 steps may gain nothing.
_MIN_CHUNKED_STEPS = 128
# At batch 32 on an H200, a step of 256 units took 27 microseconds, and two steps of a small cell took 40.
_MAX_CHUNKED_UNITS = 256


def can_pair(stage: Stage) -> bool:
    """Whether the stage has two directions that can run as one forward op."""
    return len(stage.recurrences) == 2 and _fit_one_op(stage.recurrences)


def can_stack(block: Block, chain: Sequence[Stage], stage: Stage) -> bool:
    """Whether a one-way stage can run in the same op as the chain of one-way stages below it."""
    members = [each.recurrences[0] for each in (*chain, stage)]
    if any(member.given_states or block.returns_cell(member) for member in members):
        return False
    # One row of R would hold the weights of two layers, which int8 cannot store with one scale.
    if has_int8_weights(members[0].node.scope):
        return False
    if not _fit_one_op(members):
        return False
    kinds = {member.cell.kind for member in members}
    if kinds == {"GRU"}:
        return _gain_from_chunks(block, members)
    return kinds == {"LSTM"}


def runs_in_chunks(chain: Sequence[Stage]) -> bool:
    """Whether a chain that `can_stack` allowed is cut into chunks. It then needs all of the block's steps."""
    return len(chain) > 1 and chain[0].recurrences[0].cell.kind == "GRU"


def _gain_from_chunks(block: Block, members: Sequence[Recurrence]) -> bool:
    """Whether stacked GRUs have a fixed number of steps, and sizes at which chunks can be expected to save time."""
    if not isinstance(block.steps, int) or block.steps < _MIN_CHUNKED_STEPS:
        return False
    if is_at_least(block.batch, _MAX_CHUNKED_ROWS + 1):
        return False
    return sum(member.cell.hidden_size for member in members) <= _MAX_CHUNKED_UNITS


def _fit_one_op(members: Sequence[Recurrence]) -> bool:
    """Whether the cells are small enough together, and are all cells that cuDNN has.

    Any other cell runs on the CPU, where multiplying the blocks of zeros would take time.
    """
    cells = [member.cell for member in members]
    return sum(cell.hidden_size for cell in cells) <= MAX_UNITS and all(cell.is_usual for cell in cells)


@dataclass(frozen=True)
class MergedOps:
    """Runs the stages of a chain together, or the two directions of a stage. Other stages go to `native`."""

    native: NativeOps

    def __call__(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        """Runs a stack of stages, or both directions of one stage, as merged ops.

        Any other stage gets plain native ops.
        """
        if len(stages) > 1:
            members = [stage.recurrences[0] for stage in stages]
            run_stack = self._run_gru_stack if runs_in_chunks(stages) else self._run_lstm_stack
            run = functools.partial(run_stack, members)
            return run_in_direction(self.native.packing, members[0].input.reverse, source, run)
        if can_pair(stages[0]):
            return self._run_pair(stages[0].recurrences, source)
        return self.native(stages, source)

    def _run_pair(self, members: list[Recurrence], source: PackedSequence) -> Results:
        """Writes a forward and a backward layer as one forward op of twice the units."""
        packing = self.native.packing
        builder = packing.builder
        forward, backward = members
        both_ways = builder.concat([source.dense, packing.mirrored(source).dense], 2)
        x = made_finite(builder, packing.block, both_ways)
        initial = self._initial_of_pair(members)
        pair = replace(forward, cell=_side_by_side([forward.gated_cell, backward.gated_cell]))
        returns_cell = any(packing.block.returns_cell(member) for member in members)
        outputs, cell_state = self.native.write_forward_op(pair, x, initial, returns_cell)

        cell_halves = builder.split(cell_state, 2, axis=2) if cell_state else ["", ""]
        output_halves = builder.split(outputs, 2, axis=3)
        units = forward.cell.hidden_size
        first_half = self.native.result_of(output_halves[0], units, cell_halves[0])
        second_half = self.native.result_of(output_halves[1], units, cell_halves[1])
        mirrored_back = DirectionResult(packing.mirrored(second_half.sequence), second_half.final)
        return {forward: first_half, backward: mirrored_back}

    def _initial_of_pair(self, members: list[Recurrence]) -> States:
        """The initial states of two directions side by side, or none if all are zero."""
        if not any(member.given_states for member in members):
            return ()
        packing = self.native.packing
        halves = []
        for member in members:
            states = stacked_states(packing, [member], explicit=True)
            # A NaN in one direction's state would reach the other direction through the blocks of zeros.
            halves.append(states_made_finite(packing.builder, member, states))
        return tuple(packing.builder.concat(pair, 2) for pair in zip(*halves, strict=True))

    def _run_lstm_stack(self, members: list[Recurrence], source: PackedSequence) -> Results:
        """Writes stacked LSTMs as one forward op, in which each layer runs one step behind the layer below."""
        builder = self.native.packing.builder
        x = self._input_of_stack(source, upper_layers=len(members) - 1)
        stack = replace(members[0], cell=_staggered([member.gated_cell for member in members]))
        outputs, _ = self.native.write_forward_op(stack, x, (), returns_cell=False)
        results = {}
        first_unit = 0
        for level, member in enumerate(members):
            units = member.cell.hidden_size
            end_step = builder.op("Add", self.native.packing.steps, level)
            ends = builder.concat([end_step, [first_unit + units]], 0)
            of_layer = builder.slice(outputs, [level, first_unit], ends, [0, 3])
            results[member] = self.native.result_of(of_layer, units, cell_state="")
            first_unit += units
        return results

    def _input_of_stack(self, source: PackedSequence, upper_layers: int) -> str:
        """The features, with one more step and one more channel for each upper layer.

        A layer's channel is 0 before the layer's first step, and 1 from then on.
        """
        packing = self.native.packing
        builder = packing.builder
        all_steps = builder.op("Add", packing.steps, upper_layers)
        step_numbers = builder.unsqueeze(builder.count(all_steps), 1, 2)
        has_begun = builder.op("Greater", step_numbers, np.arange(upper_layers))
        has_begun = builder.cast(has_begun, packing.block.dtype)
        channels = builder.op("Expand", has_begun, builder.concat([[1], packing.rows, [1]], 0))
        features = made_finite(builder, packing.block, source.dense)
        features = builder.with_zeros(features, rank=3, after=upper_layers)
        return builder.concat([features, channels], 2)

    def _run_gru_stack(self, members: list[Recurrence], source: PackedSequence) -> Results:
        """Writes stacked GRUs as a series of ops, in which each layer runs one chunk behind the layer below."""
        packing = self.native.packing
        builder = packing.builder
        steps = packing.block.steps
        assert isinstance(steps, int)
        # The layers in one op run equally many steps, so steps of zeros fill the last chunk.
        filler_steps = _CHUNKS * math.ceil(steps / _CHUNKS) - steps
        x = made_finite(builder, packing.block, source.dense)
        if filler_steps:
            x = builder.with_zeros(x, rank=3, after=filler_steps)
        chunks_by_layer = _run_chunks(builder, members, builder.split(x, _CHUNKS, axis=0))
        results = {}
        for member, chunks in zip(members, chunks_by_layer, strict=True):
            outputs = builder.concat(chunks, 0)
            if filler_steps:
                outputs = builder.slice(outputs, [0], [steps], [0])
            results[member] = self.native.result_of(outputs, member.cell.hidden_size, cell_state="")
        return results


def _run_chunks(builder: Builder, members: list[Recurrence], input_chunks: list[str]) -> list[list[str]]:
    """Runs stacked GRUs on the chunks of their input. Returns each layer's chunks, as [steps, 1, rows, units].

    In turn t, the layer at level l runs chunk t - l. The op of a turn holds only the layers that have such a chunk.
    """
    cells = [member.gated_cell for member in members]
    outputs: list[list[str]] = [[] for _ in members]
    # Turns with the same layers share their weights.
    op_of_levels: dict[range, NativeOp] = {}
    state = ""
    for turn in range(len(input_chunks) + len(members) - 1):
        lowest = max(0, turn - len(input_chunks) + 1)
        highest = min(turn, len(members) - 1)
        levels = range(lowest, highest + 1)
        running = [cells[level] for level in levels]
        if levels not in op_of_levels:
            first = members[lowest]
            op_of_levels[levels] = NativeOp.store(builder, first.name, [_side_by_side(running)], first.dtype)

        if lowest > 0:
            # The layer below has just run its last chunk.
            state = builder.slice(state, [cells[lowest - 1].hidden_size], [END], [2])
        if state and highest == turn:
            # The highest layer starts now, from zeros.
            state = builder.with_zeros(state, rank=3, after=cells[highest].hidden_size, axis=2)

        inputs = []
        for level in levels:
            if level == 0:
                inputs.append(input_chunks[turn])
            else:
                inputs.append(builder.squeeze(outputs[level - 1][turn - level], 1))
        joined, (state,) = op_of_levels[levels].write(builder, builder.concat(inputs, 2), "", (state,))
        for level, chunk in zip(levels, _outputs_of_cells(builder, joined, running), strict=True):
            outputs[level].append(chunk)
    return outputs


def _outputs_of_cells(builder: Builder, joined: str, cells: Sequence[Cell]) -> list[str]:
    """Each cell's part of the Y of an op that ran the cells side by side."""
    if len(cells) == 1:
        return [joined]
    parts = []
    first_unit = 0
    for cell in cells:
        parts.append(builder.slice(joined, [first_unit], [first_unit + cell.hidden_size], [3]))
        first_unit += cell.hidden_size
    return parts


def _block_diagonal(matrices: Sequence[Array]) -> Array:
    """One matrix with the given ones along its diagonal, and zeros elsewhere."""
    height = sum(matrix.shape[0] for matrix in matrices)
    width = sum(matrix.shape[1] for matrix in matrices)
    result = np.zeros((height, width))
    row = 0
    column = 0
    for matrix in matrices:
        result[row : row + matrix.shape[0], column : column + matrix.shape[1]] = matrix
        row += matrix.shape[0]
        column += matrix.shape[1]
    return result


def _side_by_side(cells: Sequence[Cell]) -> Cell:
    """One cell that computes several cells at once, each on its own part of the inputs and of the units."""
    gates = []
    for by_cell in zip(*(cell.gates for cell in cells), strict=True):
        kernel = _block_diagonal([gate.kernel for gate in by_cell])
        recurrent = _block_diagonal([gate.recurrent for gate in by_cell])
        gates.append(Gate(kernel, recurrent, np.concatenate([gate.bias for gate in by_cell])))
    reset_biases = [cell.reset_bias for cell in cells if cell.reset_bias is not None]
    reset_bias = np.concatenate(reset_biases) if reset_biases else None
    return replace(cells[0], gates=tuple(gates), reset_bias=reset_bias)


def _staggered(cells: list[Cell]) -> Cell:
    """One LSTM cell that computes a stack of them, each layer one step behind the layer below."""
    gate_count = len(cells[0].gates)
    gates = []
    for index in range(gate_count):
        by_layer = [cell.gates[index] for cell in cells]
        gates.append(_staggered_gate(by_layer, is_candidate=index == gate_count - 1))
    return replace(cells[0], gates=tuple(gates))


def _staggered_gate(by_layer: list[Gate], is_candidate: bool) -> Gate:
    """Joins the same gate of each layer in a stack. An upper layer's input weights become recurrent weights."""
    units_of_layer = []
    all_units = 0
    for gate in by_layer:
        units_of_layer.append(slice(all_units, all_units + len(gate.bias)))
        all_units += len(gate.bias)
    features = len(by_layer[0].kernel)
    kernel = np.zeros((features + len(by_layer) - 1, all_units))
    kernel[:features, units_of_layer[0]] = by_layer[0].kernel
    recurrent = _block_diagonal([gate.recurrent for gate in by_layer])
    bias = np.concatenate([gate.bias for gate in by_layer])
    for level in range(1, len(by_layer)):
        units = units_of_layer[level]
        recurrent[units_of_layer[level - 1], units] = by_layer[level].kernel
        if is_candidate:
            # The bias comes through the layer's channel, so the layer's state stays zero until its first step.
            channel = features + level - 1
            kernel[channel, units] = by_layer[level].bias
            bias[units] = 0
    return Gate(kernel, recurrent, bias)
