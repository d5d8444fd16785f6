"""Writes native ops of the source again as they were, for the batches that no other way runs faster.

    x, lengths --> LSTM, forward or bidirectional --> Y, Y_h, Y_c

The source's op says what is right. So no step is moved, and nothing is added for a NaN or for an empty input.
"""

from __future__ import annotations

from collections.abc import Sequence

from maskfuse.graph.builder import END, Builder
from maskfuse.graph.view import WAS_NATIVE, Tensor
from maskfuse.ir.block import Block, BlockOutput, Stage
from maskfuse.ir.recurrence import InitialState, LengthMask, Recurrence
from maskfuse.lower.native import WeightStore
from maskfuse.lower.outputs import finish, run_stages
from maskfuse.lower.packing import DirectionResult, PackedSequence, Packing
from maskfuse.lower.per_step import write_per_step_layers
from maskfuse.lower.stages import Results, direction_of, stacked_states
from maskfuse.lower.states import States
from maskfuse.lower.unmasked import time_major_input


def can_keep_own_lengths(block: Block) -> bool:
    """Whether the block is native ops that run from the first step, and gives only what such ops give by themselves."""
    if not block.is_native:
        return False
    if any(stage.recurrences[0].input.reverse for stage in block.stages):
        return False
    if block.mask is None:
        return True
    if block.mask != LengthMask(block.mask.tensor):
        return False
    # Past a row's end, Y is zeros and the states stay as they were.
    return all(output.emit == ("previous" if output.is_final else "zero") for output in block.outputs.values())


def lower_with_own_lengths(builder: Builder, block: Block, store: WeightStore) -> dict[Tensor, str]:
    """Writes a block for which `can_keep_own_lengths` holds, and names the new tensor for each of its outputs."""
    packing = _OwnLengths(builder, block, store)
    return finish(packing, run_stages(packing, packing.run), swallows_nan=False)


class _OwnLengths(Packing):
    """The packing that leaves every step in its place, and the padding to the op's `sequence_lens`."""

    def __init__(self, builder: Builder, block: Block, store: WeightStore) -> None:
        super().__init__(builder, block)
        self.store = store
        self._input = time_major_input(builder, block)
        self.steps = builder.axis_size(self._input, 0)
        self.rows = builder.axis_size(self._input, 1)
        self.lengths = builder.name(block.mask.tensor) if block.mask else ""

    def input(self) -> PackedSequence:
        return PackedSequence(self._input)

    def initial(self, member: Recurrence) -> States:
        return tuple(self.state(state) if state else "" for state in member.initial)

    def run(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        """Writes one stage as one native op."""
        builder = self.builder
        (stage,) = stages
        members = stage.recurrences
        initial = stacked_states(self, members, explicit=False)
        outputs, final_states = self.store.op_for(builder, members).write(builder, source.dense, self.lengths, initial)
        builder.nodes[-1].doc_string = WAS_NATIVE
        results = {}
        for index, member in enumerate(members):
            dense = direction_of(builder, outputs, index, len(members), axis=1)
            final = tuple(direction_of(builder, state, index, len(members), axis=0) for state in final_states)
            results[member] = DirectionResult(PackedSequence(dense), final)
        return results

    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        return PackedSequence(dense)

    def sequence(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        result = self.builder.concat([part.dense for part in parts], 2)
        if output.batch_major:
            result = self.builder.swap(result, 3)
        return self._through_per_step_layers(output, result) if output.per_step else result

    def _through_per_step_layers(self, output: BlockOutput, sequence: str) -> str:
        """Runs the output's per-step layers on all steps, as the source does."""
        builder = self.builder
        rows = builder.rows_of(sequence, output.width)
        if output.narrowing:
            rows = builder.op("MatMul", rows, output.narrowing.matrix)
        results = write_per_step_layers(builder, output, rows)
        leading_sizes = builder.slice(builder.op("Shape", sequence), [0], [2], [0])
        step_shape = builder.slice(builder.op("Shape", results), [1], [END], [0])
        return builder.op("Reshape", results, builder.concat([leading_sizes, step_shape], 0))

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        return value
