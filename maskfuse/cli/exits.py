"""Exit codes, and what is printed of a failure."""

import sys
from collections.abc import Collection
from typing import NamedTuple

from maskfuse._text import one_line, summary
from maskfuse.errors import InternalError, MaskfuseError, SetupError, describe_fault

DONE = 0
PARITY_FAILED = 1
BAD_INPUT = 2
# `--strict` did not accept the result, as when a layer was kept.
KEPT = 3
INTERRUPTED = 130

# A build may put up with a kept layer, so that code must not hide another model's failure.
_WORST_FIRST = (BAD_INPUT, PARITY_FAILED, KEPT)


class Problem(NamedTuple):
    """Why a command, or one of its models, has failed. `code` is the stable name of the kind of error."""

    code: str
    message: str
    exit_code: int


INTERRUPTION = Problem("interrupted", "interrupted", INTERRUPTED)


def problem_of(error: Exception) -> Problem:
    """What to say of an exception. One that was caused by Ctrl-C is raised as KeyboardInterrupt instead."""
    # An extension module that is interrupted while it loads reports an ImportError.
    if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
        raise KeyboardInterrupt from error
    if isinstance(error, MaskfuseError):
        return Problem(error.code, str(error), BAD_INPUT)
    if isinstance(error, (OSError, MemoryError)):
        return Problem(SetupError.code, summary(error), BAD_INPUT)
    return Problem(InternalError.code, describe_fault(error), BAD_INPUT)


def worst(exit_codes: Collection[int]) -> int:
    """The exit code of a command for several models."""
    return next((code for code in _WORST_FIRST if code in exit_codes), DONE)


def error_keys(problem: Problem | None) -> dict[str, str | None]:
    """The keys by which a JSON document with a report says why the command failed."""
    if problem is None:
        return {"error": None, "error_code": None}
    return {"error": one_line(problem.message), "error_code": problem.code}


def fail(problem: Problem) -> int:
    """Prints the problem as one line on standard error, and returns its exit code."""
    print(f"maskfuse: error: {one_line(problem.message)}", file=sys.stderr)
    return problem.exit_code
