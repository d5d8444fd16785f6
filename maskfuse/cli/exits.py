"""Exit codes, and the one line that goes with a failure."""

import sys

from maskfuse._text import one_line, summary
from maskfuse.errors import MaskfuseError, describe_fault

DONE = 0
PARITY_FAILED = 1
BAD_INPUT = 2
# `--strict` did not accept the result, as when a layer was kept.
KEPT = 3
INTERRUPTED = 130


def words_for(error: Exception) -> str:
    """The message for an exception. One that was caused by Ctrl-C is raised as KeyboardInterrupt instead."""
    # An extension module that is interrupted while it loads reports an ImportError.
    if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
        raise KeyboardInterrupt from error
    if isinstance(error, MaskfuseError):
        return str(error)
    if isinstance(error, (OSError, MemoryError)):
        return summary(error)
    return describe_fault(error)


def fail(message: str, status: int) -> int:
    """Prints the message as an error, and returns the exit code `status`."""
    print(f"maskfuse: error: {one_line(message)}", file=sys.stderr)
    return status
