"""Printing, progress and the log. All text goes through `styled`, so that no name is read as markup or an escape."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from maskfuse._text import printable
from maskfuse.options import Progress

# Off a terminal, progress is a line now and then, and only once the wait is long enough to notice.
_QUIET_SECONDS = 2.0


def styled(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def print_line(*parts: Text | str, indent: int = 0) -> None:
    """Prints the parts as one line. An indented line is wrapped, but only on a terminal, so a log can be searched."""
    console = Console(soft_wrap=True)
    text = Text.assemble(*(styled(part) if isinstance(part, str) else part for part in parts))
    lines = [text]
    if console.is_terminal and indent:
        lines = list(text.wrap(console, console.width - indent))
    for line in lines:
        console.print(Text(" " * indent) + line)


def print_table(header: Iterable[str], rows: Iterable[Iterable[Text]]) -> None:
    """The first column is aligned to the left, and the others to the right."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(styled(title), justify="left" if index == 0 else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console().print(table)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """Gives a function that shows a message on standard error: beside a spinner on a terminal, and else as a line."""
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
