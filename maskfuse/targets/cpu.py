"""For ONNX Runtime's CPU provider: pays for the valid steps only, in the way that suits the batch."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnx import GraphProto, helper

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import PER_STEP_OPERATORS, Block
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.equations import ACTIVATION_OPERATORS
from maskfuse.lower.lanes import Lanes, can_use_lanes
from maskfuse.lower.lean_loop import LeanLoops
from maskfuse.lower.native import Kernels
from maskfuse.lower.outputs import finish, run_stages
from maskfuse.lower.packing import Packing
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import Unmasked
from maskfuse.targets.base import Target
from maskfuse.targets.generic import Generic

NATIVE, LANES, LEAN_LOOP = "native ops", "lanes", "lean Loop"
LANE_COUNT = 4
_LANE_COUNTS_TO_TIME = (2, 4, 6, 12, 24)


@dataclass(frozen=True)
class Way:
    lowering: str
    # The smallest batch that takes it.
    from_rows: int = 0
    lanes: int = LANE_COUNT


class Cpu(Target):
    operators = Generic.operators | ACTIVATION_OPERATORS | PER_STEP_OPERATORS
    operators |= {"If", "Loop", "TopK", "Mod", "Compress", "IsNaN", "Gemm", "Split"}
    takes_per_step_layers = True

    def __init__(self, only: Way | None = None) -> None:
        """`only` takes the place of the rule, wherever it can be written."""
        self.only = only

    def ways(self, block: Block) -> list[Way]:
        """By rising batch, without those that a fixed batch rules out."""
        ways = _by_rule(block)
        if self.only and (self.only.lowering != LANES or can_use_lanes(block)):
            ways = [self.only]
        elif self.only:
            ways = [Way(NATIVE)]
        if isinstance(block.batch, int):
            ways = [way for way in ways if way.from_rows <= block.batch][-1:]
        # A Loop always has a native op beside it, by which a second conversion knows to leave it alone.
        return [Way(NATIVE), *ways] if ways[0].lowering == LEAN_LOOP else ways

    def variants(self) -> dict[str, Target]:
        lanes = {f"{count} {LANES}": Cpu(Way(LANES, lanes=count)) for count in _LANE_COUNTS_TO_TIME}
        return {NATIVE: Cpu(Way(NATIVE)), **lanes, LEAN_LOOP: Cpu(Way(LEAN_LOOP))}

    def leaves(self, block: Block) -> bool:
        return block.is_native and self.ways(block) == [Way(NATIVE)]

    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        ways = self.ways(block)
        kernels = Kernels(builder, block.dtype, shared=len(ways) > 1)
        if len(ways) == 1:
            return finish(*_run(builder, block, ways[0], kernels))
        # What the branches have in common is written once, outside them.
        common = Compaction(builder, block, block.mask, trim=True) if block.mask else Unmasked(builder, block)
        return finish(common, _choose(builder, block, common.rows, ways, kernels))


def _by_rule(block: Block) -> list[Way]:
    cells = [recurrence.cell for recurrence in block.recurrences]
    cost = max(len(cell.gates) * cell.hidden_size * (cell.input_size + cell.hidden_size) for cell in cells)
    if cost < 2000:
        return [Way(NATIVE)]
    lanes = [Way(LANES, 6)] if can_use_lanes(block) else []
    return [Way(NATIVE), *lanes, Way(LEAN_LOOP, 48)]


def _choose(builder: Builder, block: Block, rows: str, ways: list[Way], kernels: Kernels) -> list[str]:
    """The smallest batches pass only one If."""
    if len(ways) == 1:
        return _run(builder, block, ways[0], kernels)[1]

    def branch(its_ways: list[Way]) -> GraphProto:
        inner = builder.nested()
        values = _choose(inner, block, rows, its_ways, kernels)
        return inner.graph([], [helper.make_tensor_value_info(value, block.dtype, None) for value in values])

    is_small = builder.op("Greater", ways[1].from_rows, rows)
    return builder.node(
        "If", [is_small], len(block.outputs), then_branch=branch(ways[:1]), else_branch=branch(ways[1:])
    )


def _run(builder: Builder, block: Block, way: Way, kernels: Kernels) -> tuple[Packing, list[str]]:
    if way.lowering == LANES and block.mask:
        lanes = Lanes(builder, block, block.mask, way.lanes)
        return lanes, run_stages(lanes, functools.partial(lanes.run, kernels))
    packing = Compaction(builder, block, block.mask, trim=True) if block.mask else Unmasked(builder, block)
    if way.lowering == LEAN_LOOP:
        return packing, run_stages(packing, LeanLoops(packing, kernels), may_join=lambda *_: True)
    return packing, run_stages(packing, NativeOps(packing, kernels))
