"""Exit codes, and the one line that goes with a failure."""

import sys

from maskfuse._text import one_line, summary
from maskfuse.errors import MaskfuseError, describe_fault

DONE, PARITY_FAILED, BAD_INPUT, KEPT, INTERRUPTED = 0, 1, 2, 3, 130


def words_for(error: Exception) -> str:
    # An extension module that is interrupted while it loads reports an ImportError.
    if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
        raise KeyboardInterrupt from error
    if isinstance(error, MaskfuseError):
        return str(error)
    return summary(error) if isinstance(error, (OSError, MemoryError)) else describe_fault(error)


def fail(message: str, status: int) -> int:
    print(f"maskfuse: error: {one_line(message)}", file=sys.stderr)
    return status
