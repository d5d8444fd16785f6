"""Lays the rows end to end in a few lanes, so that the native op multiplies no padding.

    rows     a a a a a      lane 0   | a a a a a | d
             b b b b        lane 1   | b b b b | c c
             c c
             d              | is a step that resets the state to zero, in either direction

Rows are dealt longest first, to and fro, which leaves the lanes nearly equal. This takes zero initial states and gates
that can be shut, and gives no final cell state. Where a reset leaks, it takes four steps: reset, overwrite, overwrite,
reset. See `steering.py`.

A "place" is one step of one lane, and is numbered as in [steps, lanes] flattened.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from maskfuse.graph.builder import Builder
from maskfuse.ir.block import Block, BlockOutput, Stage
from maskfuse.ir.recurrence import Mask, Recurrence
from maskfuse.lower import steering
from maskfuse.lower.counts import COUNT, ONE, ZERO, as_count
from maskfuse.lower.finite import has_finite_input, made_finite
from maskfuse.lower.masked import BOOL, INT64, Masked
from maskfuse.lower.native import WeightStore
from maskfuse.lower.packing import DirectionResult, PackedSequence
from maskfuse.lower.stages import Results, direction_of

_MAX_COPIED_ELEMENTS = 2**20
# The steps between two rows of a lane, if a reset leaks.
_LONG_RESET = 4

# Gives the number of lanes for a number of rows. Both are one-element vectors.
LaneCount = Callable[[Builder, str], str]


def can_use_lanes(block: Block) -> bool:
    """Whether the block has a mask, and each of its layers can start a new row in the middle of a sequence."""
    return bool(block.mask) and all(_can_share_a_lane(block, member) for member in block.recurrences)


def _can_share_a_lane(block: Block, member: Recurrence) -> bool:
    """Whether the layer starts from zeros, can be reset to zeros, and is not asked for its final cell state."""
    return steering.can_reset(member.cell) and not member.given_states and not block.returns_cell(member)


class Lanes(Masked):
    """The packing that puts several rows in each column, with steps between them that reset the state."""

    def __init__(
        self, builder: Builder, block: Block, mask: Mask, store: WeightStore, count_for: LaneCount, has_rows: bool
    ) -> None:
        super().__init__(builder, block, mask, has_rows)
        self.store = store
        self.lane_count = count_for(builder, self.rows)
        self._reset_leaks = any(steering.reset_leaks(member.cell) for member in block.recurrences)
        # The shape for a Reshape to a column for each lane.
        self._by_lane = builder.concat([[-1], self.lane_count], 0)
        self.steps, last_resets = self._deal_rows()
        # A row's valid step p, counted from 1, has the place `start + p * stride`.
        self.start = builder.cast(last_resets, COUNT)
        self.stride = builder.cast(self.lane_count, COUNT)
        # The place of each step of the batch. Every place that no valid step has resets the state.
        places = self._table_rows(self.counts.valid_so_far, self.start, self.stride)
        self._places = self._zero_where_masked(builder.flat(places), COUNT)
        self._table, self._index, self._is_reset = self._input_by_place()

    def _deal_rows(self) -> tuple[str, str]:
        """Deals the rows out to the lanes, longest first.

        Returns the number of steps that the lanes run, and for each row the place of the last reset step before it.
        """
        builder = self.builder
        op = builder.op
        lane_count = self.lane_count
        reset_steps = _LONG_RESET if self._reset_leaks else 1
        sorted_lengths, rows_by_length = builder.ops("TopK", 2, builder.cast(self.lengths, INT64), self.rows)
        turns = builder.count(self.rows)
        lanes = self._lane_of_turn(turns)
        # A round gives one row to each lane. Each turn has a slot in a table of [rounds, lanes], flattened.
        rounds = op("Div", turns, lane_count)
        slots = op("Add", op("Mul", rounds, lane_count), lanes)
        # The table has a round to spare, which begins where each lane ends.
        round_count = op("Add", op("Div", self.rows, lane_count), 2)
        empty_table = builder.full(op("Mul", round_count, lane_count), 0, INT64)
        steps_of_slot = op("ScatterElements", empty_table, slots, op("Add", sorted_lengths, reset_steps))
        steps_before_slot = builder.flat(op("CumSum", op("Reshape", steps_of_slot, self._by_lane), 0, exclusive=1))
        steps = op("ReduceMax", steps_before_slot)
        last_reset_steps = op("Gather", steps_before_slot, slots)
        if self._reset_leaks:
            # A backward layer must meet the last row of a lane as it meets any other: after a whole reset.
            steps = op("Add", steps, reset_steps)
            last_reset_steps = op("Add", last_reset_steps, reset_steps - 1)
        last_reset_places = op("Add", op("Mul", last_reset_steps, lane_count), lanes)
        # The Scatter undoes the sorting.
        return steps, op("ScatterElements", turns, rows_by_length, last_reset_places)

    def _lane_of_turn(self, turns: str) -> str:
        """The lane that gets a row at each turn. The deal goes to and fro: 0, 1, 2, 2, 1, 0, 0, 1, ..."""
        op = self.builder.op
        period = op("Add", self.lane_count, self.lane_count)
        from_start = op("Mod", turns, period)
        from_end = op("Sub", op("Sub", period, 1), from_start)
        return self.builder.minimum(from_start, from_end)

    def _input_by_place(self) -> tuple[str, str, str]:
        """Lays the block's input out in the lanes.

        Returns a table of features, the [steps, lanes] index of the table's row for each place, and a flat vector
        that is 1 at each place that resets.
        """
        builder = self.builder
        op = builder.op
        table, index, index_type = self.input_as_lookup()
        table_rows = builder.flat(index)
        if self._copied_vocabulary:
            # The copy opens with a row for the resets, so each id moves up by one. A lookup, unlike an Add, still
            # raises on an id out of range.
            table = builder.with_zeros(table, 2, before=1)
            moved_ids = builder.cast(builder.count([self._copied_vocabulary], first=1), COUNT)
            table_rows = op("GatherElements", moved_ids, table_rows)
            index_type = COUNT
        if self.block.lookup:
            # Ids, unlike the numbers of steps, are not zero at the masked steps yet.
            table_rows = self._zero_where_masked(table_rows, index_type)
        flat_index = op("ScatterElements", self._zero_at_each_place(index_type), self._places, table_rows)
        # Row 0 of the model's own embedding may be that of a valid step too.
        zero_at_resets = flat_index if self._resets_read_zeros else self._marked(self._places)
        index = op("Reshape", flat_index, self._by_lane)
        is_reset = builder.cast(op("Equal", zero_at_resets, ZERO), self.block.dtype)
        return table, index, is_reset

    def _zero_where_masked(self, by_step: str, dtype: int) -> str:
        """A vector of integers for all steps of the batch, with zero at the masked ones.

        Each masked step then writes 0 to place 0, which holds that already. So the order of writing does not matter,
        and it takes less time than to leave those steps out.
        """
        builder = self.builder
        return builder.op("Mul", by_step, builder.cast(builder.flat(self.counts.valid), dtype))

    def _zero_at_each_place(self, dtype: int) -> str:
        return self.builder.full(self.builder.op("Mul", self.steps, self.lane_count), 0, dtype)

    def _marked(self, places: str) -> str:
        """A vector that is zero except at these places. Each one's own number marks it, so place 0 stays unmarked."""
        return self.builder.op("ScatterElements", self._zero_at_each_place(COUNT), places, places)

    @functools.cached_property
    def _is_overwrite(self) -> str:
        """As [steps, lanes, 1]: 1 at the middle two of the four reset steps before each row, and after each row."""
        builder = self.builder
        op = builder.op
        to_next_start = op("Mul", op("Add", self.lengths, as_count(_LONG_RESET)), self.stride)
        next_start = op("Add", self.start, to_next_start)
        last_resets = builder.unsqueeze(builder.concat([self.start, next_start], 0), 1)
        one_and_two_steps = op("Mul", self.stride, as_count([1, 2]))
        places = builder.flat(op("Sub", last_resets, one_and_two_steps))
        is_marked = builder.cast(self._marked(places), BOOL)
        return self._as_channel(builder.cast(is_marked, self.block.dtype))

    @property
    def _resets_read_zeros(self) -> bool:
        """Whether row 0 of the table, which the resets read, is zeros. That is not known of the model's embedding."""
        return bool(self._copied_vocabulary) or not self.block.lookup

    @functools.cached_property
    def _copied_vocabulary(self) -> int:
        """The number of rows in the embedding if it is to be copied with the steering channels in it, and else 0.

        Such a copy saves two passes over the input. Quantisation tools shrink only an embedding that is read as it is
        stored, and only outside an If. So the copy is made only in a branch, where the weights are shared.
        """
        if not self.block.lookup or not self.store.shared or self._reset_leaks:
            return 0
        embedding, _ = self.block.lookup
        if (embedding.size or 0) > _MAX_COPIED_ELEMENTS or not has_finite_input(self.block):
            return 0
        return embedding.fixed_shape[0]

    def _as_channel(self, flat: str) -> str:
        """Reshapes a value for each place to [steps, lanes, 1].

        Do arithmetic before this, since a last axis of 1 makes it many times slower.
        """
        return self.builder.op("Reshape", flat, self.builder.concat([[-1], self.lane_count, [1]], 0))

    def input(self) -> PackedSequence:
        """The block's input as [steps, lanes, features]. It is finite everywhere, and zero at the resets."""
        op = self.builder.op
        x = made_finite(self.builder, self.block, op("Gather", self._table, self._index))
        if not self._resets_read_zeros:
            is_valid = op("Sub", np.ones_like(self.zero), self._is_reset)
            x = op("Mul", x, self._as_channel(is_valid))
        return PackedSequence(x, index=self._index)

    def _steered_input(self, steered: steering.Steered, source: PackedSequence) -> str:
        """A stage's input, followed by the steering channels that reset the state between rows."""
        builder = self.builder
        overwrites = self._is_overwrite if steering.reset_leaks(steered.op.cells[0]) else ""
        is_block_input = bool(source.index)
        if is_block_input and self._copied_vocabulary:
            # The channels become columns of the embedding's copy. They are zero except in the row for the resets.
            channels = builder.with_zeros(builder.name(steered.channels[None]), 2, after=self._copied_vocabulary)
            return builder.op("Gather", builder.concat([self._table, channels], 1), source.index)
        return steered.inputs(builder, source.dense, self._as_channel(self._is_reset), overwrites)

    def packed(self, dense: str, width: int, columns: str = "") -> PackedSequence:
        return PackedSequence(dense, self.builder.rows_of(dense, width), start=self.start, stride=self.stride)

    def _spread(self, output: BlockOutput, parts: list[PackedSequence]) -> str:
        """Gathers an output sequence from the lanes back into rows.

        `parts` has the result of each direction. A row of zeros is put before the results, for the steps that show
        zeros.
        """
        builder = self.builder
        shown = self._shown_steps(output)
        indices = []
        for part in parts:
            after_zeros = builder.op("Add", part.start, ONE)
            indices.append(self._output_index(output, self._table_rows(shown, after_zeros, part.stride)))
        # Both directions come of one op, and so share a table.
        zeros = np.zeros((1, output.width // len(parts)), self.zero.dtype)
        table = builder.concat([zeros, parts[0].table], 0)
        return builder.op("Gather", table, self._stacked(indices, 2))

    def run(self, stages: Sequence[Stage], source: PackedSequence) -> Results:
        """Writes one stage as a native op over the lanes."""
        builder = self.builder
        (stage,) = stages
        members = stage.recurrences
        units = members[0].cell.hidden_size
        outputs = self._write_op(members, source)
        results: Results = {}
        for direction, member in enumerate(members):
            dense = direction_of(builder, outputs, direction, len(members), axis=1)
            if len(members) == 1:
                sequence = self.packed(dense, units)
            else:
                sequence = self._packed_direction(outputs, dense, direction, units)
            first_step = builder.op("Gather", sequence.table, builder.op("Add", sequence.start, sequence.stride))
            final_hidden = first_step if member.input.reverse else self.last_step(sequence)
            results[member] = DirectionResult(sequence, (final_hidden,))
        return results

    def _write_op(self, members: list[Recurrence], source: PackedSequence) -> str:
        """Writes the steered op for one direction or two, and returns its Y. A lone backward layer is flipped."""
        builder = self.builder
        steered = steering.steer(builder, self.store, members, steering.RESET)
        x = self._steered_input(steered, source)
        is_backward = all(member.input.reverse for member in members)
        if is_backward:
            x = builder.flip(x, 0)
        outputs, _ = steered.op.write(builder, x, "", ())
        return builder.flip(outputs, 0) if is_backward else outputs

    def _packed_direction(self, outputs: str, dense: str, direction: int, units: int) -> PackedSequence:
        """One direction of a bidirectional op's Y, as rows of the table that [steps, 2, lanes] flattens to."""
        builder = self.builder
        # Each earlier step has twice as many places as with one direction.
        places_in_earlier_steps = builder.op("Mul", builder.op("Div", self.start, self.stride), self.stride)
        start = builder.op("Add", self.start, places_in_earlier_steps)
        if direction == 1:
            start = builder.op("Add", start, self.stride)
        table = builder.rows_of(outputs, units)
        stride = builder.op("Add", self.stride, self.stride)
        return PackedSequence(dense, table, start=start, stride=stride)
