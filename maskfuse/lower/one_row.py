"""The packing for a batch of one row, which needs no index arithmetic.

    input      .  a  .  b  c  .
    packed     a  b  c  0             Compress, and one step of filler, so that the op is never empty
    table      0  A  B  C  ?          the results, after a step of zeros

The table's last row but one is the last valid result, or zeros if no step is valid. OpenCV and MNN have no Compress.
"""

from __future__ import annotations

import numpy as np

from maskfuse.graph.builder import END, Builder
from maskfuse.graph.protos import Array, numpy_type
from maskfuse.graph.view import Tensor
from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import Mask
from maskfuse.lower.branches import Lowering, branch_of, either
from maskfuse.lower.compaction import LayerResult
from maskfuse.lower.mask import valid_steps_by_cast
from maskfuse.lower.masked import INT64
from maskfuse.lower.native import WeightStore
from maskfuse.lower.outputs import lower_with
from maskfuse.lower.packing import PackedSequence
from maskfuse.lower.stages import NativeOps
from maskfuse.lower.unmasked import time_major_input
from maskfuse.lower.zeros_first import ZerosFirst

# The doc string of a branch that takes no other batch than one row. The check gives it only such batches.
FOR_ONE_ROW = "for one row"


def lower_one_row(builder: Builder, block: Block, store: WeightStore) -> dict[Tensor, str]:
    """Writes a masked block as native ops for one row, and names the new tensor for each of its outputs."""
    assert block.mask
    packing = _OneRow(builder, block, block.mask)
    return lower_with(packing, NativeOps(packing, store, passes_lengths=False))


def lower_one_row_apart(builder: Builder, block: Block, store: WeightStore, for_others: Lowering) -> dict[Tensor, str]:
    """Writes a masked block as an If, with a branch for one row and one for all other batches."""
    rows = builder.sizes(block.batch)
    for_one_row = branch_of(builder, block, lambda inner: lower_one_row(inner, block, store))
    for_one_row.doc_string = FOR_ONE_ROW
    return either(builder, block, builder.op("Equal", rows, 1), for_one_row, branch_of(builder, block, for_others))


class _OneRow(ZerosFirst):
    """Runs the valid steps of a single row. The new nodes raise for any other batch."""

    def __init__(self, builder: Builder, block: Block, mask: Mask) -> None:
        super().__init__(builder, block, mask, trim=True, has_rows=True)
        self._valid_flags = builder.squeeze(valid_steps_by_cast(builder, block, mask), 0)
        self.rows = builder.name([1])
        self.steps = builder.op("Add", builder.cast(self.counts.true_lengths, INT64), 1)

    def input(self) -> PackedSequence:
        return self._valid_input(is_mirrored=False)

    def _mirrored_input(self) -> PackedSequence:
        return self._valid_input(is_mirrored=True)

    def _valid_input(self, is_mirrored: bool) -> PackedSequence:
        """The block's valid steps, followed by one of filler. Of an embedding, only the ids are moved."""
        builder = self.builder
        block = self.block
        if not block.lookup:
            zeros = np.zeros((1, 1, block.recurrences[0].cell.input_size), self.zero.dtype)
            return PackedSequence(self._valid_steps_of(time_major_input(builder, block), zeros, is_mirrored))
        table, ids, id_type = self.input_as_lookup()
        # For one row, this is a Transpose that copies nothing.
        time_major = builder.op("Reshape", ids, [-1, 1])
        zeros = np.zeros((1, 1), numpy_type(id_type))
        return self._looked_up(table, self._valid_steps_of(time_major, zeros, is_mirrored))

    def _valid_steps_of(self, time_major: str, filler: Array, is_mirrored: bool) -> str:
        """The valid steps of a tensor whose first axis is time, and then the filler. This raises for more rows."""
        builder = self.builder
        steps = builder.op("Compress", time_major, self._valid_flags, axis=0)
        if is_mirrored:
            return builder.flip(builder.concat([filler, steps], 0), 0)
        return builder.concat([steps, filler], 0)

    def _side_by_side(self, parts: list[PackedSequence]) -> str:
        """Joins the results of the directions as [valid steps, width], in the order of time and without the filler."""
        builder = self.builder
        without_filler = []
        for part in parts:
            assert isinstance(part, LayerResult)
            if part.is_mirrored:
                without_filler.append(builder.slice(builder.flip(part.table, 0), [1], [END], [0]))
            else:
                without_filler.append(builder.slice(part.table, [0], [-1], [0]))
        return builder.concat(without_filler, 1)

    def _shown_steps_of_batch(self, output: BlockOutput) -> str:
        return self.in_layout(output, self._shown_steps(output))

    def last_step(self, result: PackedSequence) -> str:
        """The last valid step of a result that is not mirrored, or zeros if there is none."""
        assert isinstance(result, LayerResult)
        zeros = np.zeros((1, result.width), self.zero.dtype)
        return self.builder.op("Gather", self.builder.concat([zeros, result.table], 0), [-2])
