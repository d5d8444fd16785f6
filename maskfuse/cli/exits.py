"""Exit codes, and the one line that goes with a failure."""

import sys

from maskfuse._text import one_line

DONE, PARITY_FAILED, BAD_INPUT, KEPT, INTERRUPTED = 0, 1, 2, 3, 130


def fail(message: str, status: int) -> int:
    print(f"maskfuse: error: {one_line(message)}", file=sys.stderr)
    return status
