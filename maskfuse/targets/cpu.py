"""For ONNX Runtime's CPU provider: pays for the valid steps only, in the way that suits the batch."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from onnx import GraphProto, helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.int8.arithmetic import MIN_UNITS
from maskfuse.ir.block import Block
from maskfuse.lower.branches import branch_of, either
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.lanes import Lanes, can_use_lanes
from maskfuse.lower.lean_loop import LeanLoops
from maskfuse.lower.native import WeightStore
from maskfuse.lower.one_row import lower_one_row, lower_one_row_apart
from maskfuse.lower.outputs import finish, run_stages
from maskfuse.lower.own_lengths import can_keep_own_lengths, lower_with_own_lengths
from maskfuse.lower.packing import Packing, Reversible
from maskfuse.lower.plain_steps import lower_plain_steps
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import LANES, LEAN_LOOP, NATIVE, PLAIN_STEPS, Target
from maskfuse.targets.cpu_rule import Way, fastest_ways, gains_from_one_row_apart, lanes_by_batch

_LANE_COUNTS_TO_TIME = (2, 4, 6, 8, 12, 24)


@dataclass(frozen=True)
class Cpu(Target):
    # One way for every batch, in place of the ways that `cpu_rule.py` picks. Tuning sets it.
    only: Way | None = None

    runs_elsewhere = False
    step_overhead = 2**13
    takes_per_step_layers = True
    computes_in_int8 = True
    may_branch = True
    has_frame_form = True

    def ways(self, block: Block) -> list[Way]:
        """The ways in which the block is written, by rising batch. A fixed batch has just one."""
        if self.only is None or not block.has_native_ops:
            ways = fastest_ways(block, is_one_thread=self.threads == 1)
        elif self.only.lowering == LANES and not can_use_lanes(block):
            ways = [Way(NATIVE)]
        else:
            ways = [self.only]
        if isinstance(block.batch, int):
            reached = [way for way in ways if way.from_rows <= block.batch]
            return reached[-1:]
        return ways

    def lowerings(self, block: Block) -> list[str]:
        if self.takes_one_plain_step(block):
            return [PLAIN_STEPS]
        return list(dict.fromkeys(way.lowering for way in self.ways(block)))

    def takes_one_plain_step(self, block: Block) -> bool:
        return self.only is None and super().takes_one_plain_step(block)

    def variants(self) -> dict[str, Target]:
        ways = {NATIVE: Way(NATIVE)}
        for count in _LANE_COUNTS_TO_TIME:
            ways[f"{count} {LANES}"] = Way(LANES, lanes=count)
        ways[LEAN_LOOP] = Way(LEAN_LOOP)
        return {name: replace(self, only=way) for name, way in ways.items()}

    def leaves(self, block: Block) -> bool:
        return block.is_native and self.ways(block) == [Way(NATIVE)]

    def lengths_are_hints(self, block: Block) -> bool:
        return not self._keeps_own_lengths(block) and super().lengths_are_hints(block)

    def _is_in_int8(self, block: Block) -> bool:
        return self.int8 and any(member.cell.hidden_size >= MIN_UNITS for member in block.recurrences)

    def _keeps_own_lengths(self, block: Block) -> bool:
        """Whether small batches get the source's own ops. The int8 kernel cannot take their lengths, which may be 0."""
        return len(self.ways(block)) > 1 and can_keep_own_lengths(block) and not self._is_in_int8(block)

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        """Writes a block in the ways that suit its batch. Returns the new name for each tensor that it replaces."""
        if self.takes_one_plain_step(block):
            return lower_plain_steps(builder, block)
        ways = self.ways(block)
        store = WeightStore(builder, block, shared=len(ways) > 1, computes_in_int8=self._is_in_int8(block))
        if self._keeps_own_lengths(block):
            return self._lower_native_source(builder, block, ways, store)
        if len(ways) > 1 and gains_from_one_row_apart(block):
            return lower_one_row_apart(builder, block, store, functools.partial(self._lower_ways, block, ways, store))
        if block.mask and block.batch == 1 and ways[0].lowering == NATIVE:
            return lower_one_row(builder, block, store)
        return self._lower_ways(block, ways, store, builder)

    def _lower_native_source(
        self, builder: Builder, block: Block, ways: list[Way], store: WeightStore
    ) -> dict[Tensor, str]:
        """Writes an If that runs the source's own ops in place of the first way, which is native ops."""
        is_small = builder.op("Greater", ways[1].from_rows, builder.sizes(block.batch))
        for_small = branch_of(builder, block, lambda inner: lower_with_own_lengths(inner, block, store))
        for_larger = branch_of(builder, block, functools.partial(self._lower_ways, block, ways[1:], store))
        return either(builder, block, is_small, for_small, for_larger)

    def _lower_ways(self, block: Block, ways: list[Way], store: WeightStore, builder: Builder) -> dict[Tensor, str]:
        """Writes the block in each of the ways, and names the new tensor for each of its outputs."""
        if len(ways) == 1:
            packing, values = self._write_way(builder, block, ways[0], store)
        else:
            values = self._write_branches(builder, block, builder.name(builder.sizes(block.batch)), ways, store)
            # This packing only finishes the outputs. Under a mask, the branches have dropped the dummy row already.
            packing = _packing(builder, block, has_rows=bool(block.mask))
        has_native_op = any(way.lowering != LEAN_LOOP for way in ways)
        has_lanes = any(way.lowering == LANES for way in ways)
        return finish(packing, values, swallows_nan=has_native_op, takes_nan_out=has_lanes)

    def _write_branches(
        self, builder: Builder, block: Block, rows: str, ways: list[Way], store: WeightStore
    ) -> list[str]:
        """Writes nested Ifs that pick one of the ways by the number of `rows`. Returns a value for each output.

        The way for the smallest batches comes first, so that those batches pass only one If.
        """
        if len(ways) == 1:
            _, values = self._write_way(builder, block, ways[0], store)
            return values

        def branch(ways_of_branch: list[Way]) -> GraphProto:
            inner = builder.nested()
            values = self._write_branches(inner, block, rows, ways_of_branch, store)
            return inner.graph([], [helper.make_tensor_value_info(value, block.dtype, None) for value in values])

        is_small = builder.op("Greater", ways[1].from_rows, rows)
        for_small = branch(ways[:1])
        for_larger = branch(ways[1:])
        return builder.node("If", [is_small], len(block.outputs), then_branch=for_small, else_branch=for_larger)

    def _write_way(self, builder: Builder, block: Block, way: Way, store: WeightStore) -> tuple[Packing, list[str]]:
        """Writes the block in one way. Returns the packing, and a value for each output, both for `finish`."""
        has_rows = way.from_rows > 1
        if way.lowering == LANES and block.mask:
            lane_count = functools.partial(self._lane_count, block, way)
            lanes = Lanes(builder, block, block.mask, store, lane_count, has_rows)
            return lanes, run_stages(lanes, lanes.run)
        packing = _packing(builder, block, has_rows)
        if way.lowering == LEAN_LOOP:
            loops = LeanLoops(packing, store, way.shrinks, way.hoists)
            # Any number of stacked layers may share one Loop.
            return packing, run_stages(packing, loops, may_join=lambda chain, stage: True)
        return packing, run_stages(packing, NativeOps(packing, store))

    def _lane_count(self, block: Block, way: Way, builder: Builder, rows: str) -> str:
        """Writes the number of lanes for a batch of `rows` rows, unless the way has a fixed number."""
        if way.lanes:
            return builder.name([way.lanes])
        counts = lanes_by_batch(block, is_one_thread=self.threads == 1)
        has_too_few_rows = builder.op("Less", rows, list(counts.keys()))
        allowed_counts = builder.op("Where", has_too_few_rows, 0, list(counts.values()))
        return builder.op("ReduceMax", allowed_counts)


def _packing(builder: Builder, block: Block, has_rows: bool) -> Reversible:
    """The packing for native ops and for the lean Loop. `has_rows` says that the batch is not empty."""
    if block.mask:
        return Compaction(builder, block, block.mask, trim=True, has_rows=has_rows)
    return Unmasked(builder, block, has_rows)
