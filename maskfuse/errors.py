"""The exceptions that callers see, and what becomes of those that they should not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from maskfuse._text import one_line, summary
from maskfuse.report import Report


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


def own_up_to(error: Exception) -> str:
    """Words for a fault in maskfuse itself. With MASKFUSE_DEBUG=1 the error is raised instead, traceback and all."""
    if os.environ.get("MASKFUSE_DEBUG") == "1":
        raise error
    return (
        f"a fault in maskfuse ({type(error).__name__}: {summary(error)}); "
        "please report it, with the traceback that MASKFUSE_DEBUG=1 gives"
    )


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Whatever goes wrong, the caller is owed one clear error."""
    try:
        yield
    except MaskfuseError:
        raise
    except MemoryError as error:
        raise MaskfuseError("there is not enough memory for this model") from error
    except Exception as error:
        raise MaskfuseError(own_up_to(error)) from error
