"""For ONNX Runtime's CPU provider: pays for the valid steps only, in the way that suits the batch."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from onnx import GraphProto, helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.int8.arithmetic import MIN_UNITS
from maskfuse.ir.block import Block
from maskfuse.lower import steering
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.lanes import Lanes, can_use_lanes
from maskfuse.lower.lean_loop import LeanLoops, can_project
from maskfuse.lower.native import Kernels
from maskfuse.lower.outputs import finish, run_stages
from maskfuse.lower.packing import Packing
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import LANES, LEAN_LOOP, NATIVE, Target

# Where lanes can be written, they run at least these batches.
_LANES_FROM_ROWS, _LANES_TO_ROWS = 6, 24
# The lanes from each number of rows on. Each lane needs a few rows to even out their lengths. The LSTM kernel gives
# each thread an equal share of the lanes for all steps, and multiplies 4, 6 or 12 of them in one pass. The GRU kernel
# shares out nothing but its products.
_LANES_FOR_ONE_THREAD = {0: 3, 10: 4, 24: 6}
_LANES_FOR_THREADS = {0: 4, 12: 8, 60: 12, 108: 24, 228: 48, 468: 96}
_LANE_COUNTS_TO_TIME = (2, 4, 6, 8, 12, 24)


@dataclass(frozen=True)
class Way:
    lowering: str
    # The smallest batch that takes it.
    from_rows: int = 0
    # None lets their number grow with the batch.
    lanes: int | None = None
    # For the lean Loop; see `LeanLoops`.
    shrinks: bool = True
    hoists: bool = True


@dataclass(frozen=True)
class Cpu(Target):
    # Takes the place of the rule, wherever it can be written.
    only: Way | None = None

    runs_elsewhere = False
    step_overhead = 2**13
    takes_per_step_layers = True
    computes_in_int8 = True
    may_branch = True

    def ways(self, block: Block) -> list[Way]:
        """By rising batch, without those that a fixed batch rules out."""
        ways = _by_rule(block, self.threads == 1)
        if self.only and block.has_native_ops:
            ways = [self.only if self.only.lowering != LANES or can_use_lanes(block) else Way(NATIVE)]
        return [way for way in ways if way.from_rows <= block.batch][-1:] if isinstance(block.batch, int) else ways

    def lowerings(self, block: Block) -> list[str]:
        return list(dict.fromkeys(way.lowering for way in self.ways(block)))

    def variants(self) -> dict[str, Target]:
        lanes = {f"{count} {LANES}": replace(self, only=Way(LANES, lanes=count)) for count in _LANE_COUNTS_TO_TIME}
        return {NATIVE: replace(self, only=Way(NATIVE)), **lanes, LEAN_LOOP: replace(self, only=Way(LEAN_LOOP))}

    def leaves(self, block: Block) -> bool:
        return block.is_native and self.ways(block) == [Way(NATIVE)]

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        ways = self.ways(block)
        swallows_nan = any(way.lowering != LEAN_LOOP for way in ways)
        in_int8 = self.int8 and any(member.cell.hidden_size >= MIN_UNITS for member in block.recurrences)
        kernels = Kernels(builder, block, shared=len(ways) > 1, computes_in_int8=in_int8)
        if len(ways) == 1:
            return finish(*self._run(builder, block, ways[0], kernels), swallows_nan)
        if not block.mask:
            values = self._choose(builder, block, builder.name(builder.sizes(block.batch)), ways, kernels)
            return finish(Unmasked(builder, block), values, swallows_nan)
        # What the branches have in common is written once, outside them.
        common = Compaction(builder, block, block.mask, trim=True)
        return finish(common, self._choose(builder, block, common.rows, ways, kernels), swallows_nan)

    def _choose(self, builder: Builder, block: Block, rows: str, ways: list[Way], kernels: Kernels) -> list[str]:
        """The smallest batches pass only one If."""
        if len(ways) == 1:
            return self._run(builder, block, ways[0], kernels)[1]

        def branch(its_ways: list[Way]) -> GraphProto:
            inner = builder.nested()
            values = self._choose(inner, block, rows, its_ways, kernels)
            return inner.graph([], [helper.make_tensor_value_info(value, block.dtype, None) for value in values])

        is_small = builder.op("Greater", ways[1].from_rows, rows)
        return builder.node(
            "If", [is_small], len(block.outputs), then_branch=branch(ways[:1]), else_branch=branch(ways[1:])
        )

    def _run(self, builder: Builder, block: Block, way: Way, kernels: Kernels) -> tuple[Packing, list[str]]:
        if way.lowering == LANES and block.mask:
            lanes = Lanes(builder, block, block.mask, kernels, functools.partial(self._lane_count, block, way))
            return lanes, run_stages(lanes, lanes.run)
        has_rows = way.from_rows > 1
        packing = Compaction(builder, block, block.mask, True) if block.mask else Unmasked(builder, block, has_rows)
        if way.lowering == LEAN_LOOP:
            return packing, run_stages(
                packing, LeanLoops(packing, kernels, way.shrinks, way.hoists), may_join=lambda *_: True
            )
        return packing, run_stages(packing, NativeOps(packing, kernels))

    def _lane_count(self, block: Block, way: Way, builder: Builder, rows: str) -> str:
        if way.lanes:
            return builder.name([way.lanes])
        is_shared_out = self.threads != 1 and any(member.cell.kind == "LSTM" for member in block.recurrences)
        counts = _LANES_FOR_THREADS if is_shared_out else _LANES_FOR_ONE_THREAD
        return builder.op("ReduceMax", builder.op("Where", builder.op("Less", rows, [*counts]), 0, [*counts.values()]))


def _by_rule(block: Block, is_one_thread: bool) -> list[Way]:
    """The numbers are where the ways' times crossed, for 8 to 256 units on one thread and on two."""
    if not block.has_native_ops:
        return [Way(LEAN_LOOP, shrinks=False), Way(LEAN_LOOP, 6), Way(LEAN_LOOP, 48, hoists=False)]
    cell = max((recurrence.cell for recurrence in block.recurrences), key=lambda cell: cell.hidden_size)
    is_small, has_fast_kernel = cell.hidden_size < 32, cell.kind == "LSTM" and cell.is_usual
    if is_small and has_fast_kernel and block.mask:
        return [Way(NATIVE)]
    has_lanes = can_use_lanes(block) and not is_small
    # A step of the Loop has a fixed cost, which it earns back on each row and unit.
    if cell.kind == "RNN":
        break_even = 1600 if block.mask else 400
    elif has_fast_kernel:
        break_even = 15000 if has_lanes else 6000
    elif has_lanes:
        break_even = 5000 if cell.is_usual else 3200
    else:
        break_even = 2400
    # A projected embedding spares it the input product too.
    spared = block.recurrences[0].cell.input_size * (3 if has_fast_kernel else 1.5) if can_project(block) else 0
    rows = math.ceil(
        break_even * (2 if cell.kind == "LSTM" and not is_one_thread else 1) / (cell.hidden_size + 8 + spared)
    )
    lean = Way(LEAN_LOOP, max(_LANES_TO_ROWS if has_lanes else 2, rows))
    # A narrow GRU needs more rows to earn back its longer resets.
    lanes_from = _LANES_FROM_ROWS * (3 if steering.leaks(cell) and cell.hidden_size < 64 else 1)
    ways = [Way(NATIVE), *([Way(LANES, lanes_from)] if has_lanes else [])]
    # The LSTM kernel shares all its work out among the threads, and a Loop only its products.
    return ways if has_fast_kernel and not is_one_thread and (has_lanes or not block.mask) else [*ways, lean]
