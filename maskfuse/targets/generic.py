"""One native node for each layer, with `sequence_lens`, and no control flow."""

from __future__ import annotations

import functools

from maskfuse.graph.builder import Builder
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block
from maskfuse.lower import stages
from maskfuse.lower.compaction import Compaction
from maskfuse.lower.outputs import finish, run_stages
from maskfuse.lower.packing import Unmasked
from maskfuse.targets.base import Target


class Generic(Target):
    def lower(self, builder: Builder, block: Block) -> dict[Tensor, str]:
        packing = Compaction(builder, block, block.mask, trim=True) if block.mask else Unmasked(builder, block)
        run_stage = functools.partial(stages.run_as_one_node, packing, stages.shared_kernels(builder, block))
        return finish(packing, run_stages(packing, packing.input(), run_stage))
