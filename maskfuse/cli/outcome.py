"""What `convert` or `inspect` has made of one model, and how that is printed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskfuse import render
from maskfuse.cli.exits import DONE, Problem, error_keys
from maskfuse.report import Inspection, Report
from maskfuse.text_blocks import Blocks, Line, line, styled


@dataclass(frozen=True)
class Outcome:
    model: Path
    report: Report | Inspection | None = None
    problem: Problem | None = None
    # The path of the output, if one was written.
    written: str | None = None
    # The names of the model's inputs, if it got far enough to know them.
    inputs: Sequence[str] = ()

    @property
    def exit_code(self) -> int:
        return self.problem.exit_code if self.problem else DONE

    def document(self) -> dict[str, Any] | None:
        """What `--json` prints for this model."""
        if self.report is None:
            return None
        document = {**self.report.to_dict(), "input": str(self.model)}
        if isinstance(self.report, Inspection):
            return document
        return {**document, "output": self.written, **error_keys(self.problem)}

    def text(self) -> Blocks:
        if isinstance(self.report, Report):
            yield from render.report(self.report, self.written)
        elif isinstance(self.report, Inspection):
            yield from render.inspection(self.report)

    def summary(self) -> Line:
        """The model's line in the summary of several."""
        if self.problem:
            return line(styled("failed  ", "red"), f"{self.model}: {self.problem.message}")
        assert self.report
        subject = f"{self.model} -> {self.written}" if self.written else str(self.model)
        return line(styled("ok      ", "green"), f"{subject} ({render.counts_of_layers(self.report)})")
