"""A disagreement between the two sides of a comparison, and the words for it."""

from __future__ import annotations

from dataclasses import dataclass

from maskfuse.parity.deviation import Deviation
from maskfuse.parity.inputs.generator import Case
from maskfuse.report import Failure


@dataclass(frozen=True)
class Mismatch:
    """One output that was wrong in one case."""

    case: Case
    output: str
    # The shape of the reference's output.
    shape: tuple[int, ...]
    deviation: Deviation

    def describe(self, noun: str = "output") -> str:
        """Says where the wrong value is, and what is wrong with it. `noun` is what the tensor is called."""
        row, step = self._row_and_step()
        where = f"pattern {self.case.pattern!r}, {noun} {self.output!r}"
        if row is not None:
            where += f", row {row}"
        if step is not None:
            where += f", step {step}"
        value = f"the value at {list(self.deviation.index)}" if self.deviation.index else "the value"
        return f"{where}: {value} {self.deviation.problem}"

    def as_failure(self) -> Failure:
        """The mismatch as a report gives it."""
        row, step = self._row_and_step()
        return Failure(
            pattern=self.case.pattern,
            output=self.output,
            message=self.describe(),
            index=self.deviation.index,
            row=row,
            step=step,
            passing_atol=self.deviation.passing_atol,
            inputs=self.case.feeds,
        )

    def _row_and_step(self) -> tuple[int | None, int | None]:
        """The row and the step of the wrong value, as far as the output's sizes show which axes those are."""
        index = self.deviation.index
        batch = self.case.batch
        steps = self.case.steps
        if not index:
            return None, None
        is_time_major = self.shape[:2] == (steps, batch) and steps != batch
        if is_time_major:
            return index[1], index[0]
        if self.shape[:2] == (batch, steps):
            return index[0], index[1]
        if self.shape[0] == batch:
            return index[0], None
        return None, None
