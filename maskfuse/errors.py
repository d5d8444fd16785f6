"""The exceptions that callers see."""

from __future__ import annotations

from maskfuse.report import Report
from maskfuse.text import one_line


class MaskfuseError(Exception):
    """Bad input, bad usage, or a model that cannot be worked on. The message is one printable line."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class ParityError(MaskfuseError):
    """The rewritten model disagreed with its source, so no model is returned."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type[ParityError], tuple[str, Report]]:
        return type(self), (str(self), self.report)
