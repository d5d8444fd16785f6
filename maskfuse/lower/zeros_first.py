"""A compaction that reads each row's last step from behind a step of zeros, so that an empty row needs no care.

    results          A  B  C  ?
    after zeros   0  A  B  C  ?      a row with n valid steps reads position n

That copies the results, and saves a Cast and a Where. It pays where the results are few.
"""

from __future__ import annotations

from maskfuse.ir.block import Block, BlockOutput
from maskfuse.ir.recurrence import InitialState, Recurrence
from maskfuse.lower.compaction import Compaction, LayerResult
from maskfuse.lower.packing import PackedSequence

# For this many units, the copy saves one row 3% of its time, and costs a large batch 2%.
_MOST_UNITS = 32


def gains_from_zeros_first(block: Block) -> bool:
    """Whether the block is so small that a copy of its results takes less time than a node, and starts from zeros."""
    if isinstance(block.batch, int):
        return False
    return all(member.cell.hidden_size <= _MOST_UNITS and not member.given_states for member in block.recurrences)


class ZerosFirst(Compaction):
    """Its `last_step` gives zeros for a row without valid steps."""

    def last_step(self, result: PackedSequence) -> str:
        assert isinstance(result, LayerResult)
        after_zeros = self.builder.with_zeros(result.by_step, 4, before=1)
        return self._step_of_each_row(after_zeros, result.width, offset=0)

    def last(self, output: BlockOutput, member: Recurrence, value: str, initial: InitialState | None) -> str:
        """The value as it is, if `last_step` has given it the zeros that the output needs."""
        # A cell state comes from the op itself, and an output that emits zeros has them after any masked last step.
        comes_from_last_step = output.state == 0
        if comes_from_last_step and initial is None and output.emit != "zero":
            return value
        return super().last(output, member, value, initial)
