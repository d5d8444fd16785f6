"""Runs several layers as one native op. On CUDA a step costs its launches, almost whatever its size.

    a pair     [x, mirrored x] --> W = | Wf  .  |   R = | Rf  .  | --> [forward, backward]
                                       | .   Wb |       | .   Rb |

    a stack    x --> W = | W0  . |   R = | R0  W1 | --> [lower at step t, upper at step t - 1]
                                         | .   R1 |

An upper layer idles until its first step: its candidate's bias comes through an input channel that is 0 until then, so
its state stays zero. A GRU's reset gate would scale W1 too, so only LSTMs are stacked.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskfuse.graph.protos import Array
from maskfuse.ir.block import Block, Stage
from maskfuse.ir.recurrence import Cell, Gate, Recurrence
from maskfuse.lower.nans import made_finite, states_made_finite
from maskfuse.lower.native import States, has_int8_weights
from maskfuse.lower.packing import DirectionResult, PackedSequence
from maskfuse.lower.stages import NativeOps, Results, either_way, stacked_states

# On an H200, a forward op of 768 units still took less time a step than two of 384.
MAX_UNITS = 768


def can_pair(stage: Stage) -> bool:
    return len(stage.recurrences) == 2 and _fits(stage.recurrences)


def can_stack(block: Block, chain: Sequence[Stage], stage: Stage) -> bool:
    members = [each.recurrences[0] for each in (*chain, stage)]
    stateless = not any(member.given_states or block.returns_cell(member) for member in members)
    # One row of R would hold the weights of two layers, which int8 cannot store with one scale.
    is_int8 = has_int8_weights(members[0].node.scope)
    return stateless and not is_int8 and all(member.cell.kind == "LSTM" for member in members) and _fits(members)


def _fits(members: Sequence[Recurrence]) -> bool:
    """An unusual cell runs on the CPU, where the blocks of zeros would be paid for."""
    cells = [member.cell for member in members]
    return sum(cell.hidden_size for cell in cells) <= MAX_UNITS and all(cell.is_usual for cell in cells)


@dataclass(frozen=True)
class MergedOps:
    native: NativeOps

    def __call__(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        if len(stages) > 1:
            members = [stage.recurrences[0] for stage in stages]
            forwards = functools.partial(self._stack, members)
            return either_way(self.native.packing, members[0].input.reverse, source, forwards)
        return self._pair(stages[0].recurrences, source) if can_pair(stages[0]) else self.native(stages, source)

    def _pair(self, members: list[Recurrence], source: PackedSequence) -> Results:
        packing = self.native.packing
        builder, units = packing.builder, members[0].cell.hidden_size
        x = made_finite(builder, packing.block, builder.concat([source.dense, packing.mirrored(source).dense], 2))
        initial: States = ()
        if any(member.given_states for member in members):
            halves = [self._initial_half(member) for member in members]
            initial = tuple(builder.concat(pair, 2) for pair in zip(*halves, strict=True))
        both = replace(members[0], cell=_side_by_side(*(member.gated_cell for member in members)))
        outputs, cell = self.native.run_forwards(both, x, initial, any(map(packing.block.returns_cell, members)))
        cells = builder.split(cell, 2, axis=2) if cell else ["", ""]
        forward, backward = (
            self.native.result_of(half, units, own_cell)
            for half, own_cell in zip(builder.split(outputs, 2, axis=3), cells, strict=True)
        )
        return {members[0]: forward, members[1]: DirectionResult(packing.mirrored(backward.sequence), backward.final)}

    def _initial_half(self, member: Recurrence) -> States:
        """A NaN in it would reach the other direction through the blocks of zeros."""
        packing = self.native.packing
        return states_made_finite(packing.builder, member, stacked_states(packing, [member], explicit=True))

    def _stack(self, members: list[Recurrence], source: PackedSequence) -> Results:
        packing = self.native.packing
        lag = len(members) - 1
        builder, dtype, steps = packing.builder, packing.block.dtype, packing.steps
        longer = builder.op("Add", steps, lag)
        has_begun = builder.op("Greater", builder.unsqueeze(builder.count(longer), 1, 2), np.arange(lag))
        channels = builder.op("Expand", builder.cast(has_begun, dtype), builder.concat([[1], packing.rows, [1]], 0))
        x = builder.concat(
            [builder.with_zeros(made_finite(builder, packing.block, source.dense), 3, after=lag), channels], 2
        )
        stacked = replace(members[0], cell=_staggered([member.gated_cell for member in members]))
        outputs, _ = self.native.run_forwards(stacked, x, (), returns_cell=False)
        results, first_unit = {}, 0
        for level, member in enumerate(members):
            units = member.cell.hidden_size
            ends = builder.concat([builder.op("Add", steps, level), [first_unit + units]], 0)
            results[member] = self.native.result_of(
                builder.slice(outputs, [level, first_unit], ends, [0, 3]), units, ""
            )
            first_unit += units
        return results


def _diagonal(blocks: Sequence[Array]) -> Array:
    return np.block(
        [[a if i == j else np.zeros((len(a), b.shape[1])) for j, b in enumerate(blocks)] for i, a in enumerate(blocks)]
    )


def _side_by_side(forward: Cell, backward: Cell) -> Cell:
    gates = tuple(
        Gate(_diagonal([a.kernel, b.kernel]), _diagonal([a.recurrent, b.recurrent]), np.concatenate([a.bias, b.bias]))
        for a, b in zip(forward.gates, backward.gates, strict=True)
    )
    biases = [cell.reset_bias for cell in (forward, backward) if cell.reset_bias is not None]
    return replace(forward, gates=gates, reset_bias=np.concatenate(biases) if biases else None)


def _staggered(cells: list[Cell]) -> Cell:
    ends = np.cumsum([cell.hidden_size for cell in cells])
    spans = [slice(end - cell.hidden_size, end) for cell, end in zip(cells, ends, strict=True)]
    inputs, gates = cells[0].input_size, []
    for own in zip(*(cell.gates for cell in cells), strict=True):
        kernel = np.zeros((inputs + len(cells) - 1, ends[-1]))
        kernel[:inputs, spans[0]] = own[0].kernel
        recurrent = _diagonal([gate.recurrent for gate in own])
        bias = np.concatenate([gate.bias for gate in own])
        for level in range(1, len(cells)):
            recurrent[spans[level - 1], spans[level]] = own[level].kernel
            if own[0] is cells[0].gates[-1]:  # the candidate
                kernel[inputs + level - 1, spans[level]], bias[spans[level]] = own[level].bias, 0
        gates.append(Gate(kernel, recurrent, bias))
    return replace(cells[0], gates=tuple(gates))
