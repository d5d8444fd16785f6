"""Printing, progress and the log."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator

from rich.console import Console

from maskfuse.options import Progress
from maskfuse.text_blocks import Block, styled, write

# Off a terminal, progress is a line now and then, and only once the wait is long enough to notice.
_QUIET_SECONDS = 2.0


def show(blocks: Iterable[Block]) -> None:
    write(blocks, Console())


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


@contextlib.contextmanager
def progress(is_quiet: bool) -> Iterator[Progress | None]:
    """Gives a function that shows a message on standard error: beside a spinner on a terminal, and else as a line."""
    if is_quiet:
        yield None
        return
    console = Console(stderr=True, soft_wrap=True)
    if console.is_terminal:
        with console.status("working") as status:
            yield lambda message: status.update(styled(message))
        return
    last_printed = time.monotonic()

    def print_now_and_then(message: str) -> None:
        nonlocal last_printed
        if time.monotonic() - last_printed > _QUIET_SECONDS:
            last_printed = time.monotonic()
            console.print(styled(message))

    yield print_now_and_then


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, since the spinner replaces that stream to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


@contextlib.contextmanager
def logging_passes(is_verbose: bool) -> Iterator[None]:
    """With `--verbose`, prints the log of the passes on standard error."""
    if not is_verbose:
        yield
        return
    logger = logging.getLogger("maskfuse")
    handler = _StandardErrorHandler()
    old_level = logger.level
    old_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    # TensorFlow and tf2onnx may give the root logger a handler, which would print each line again.
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
        logger.propagate = old_propagate
