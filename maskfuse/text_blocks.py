"""Lines and tables of text. All text goes through `styled`, so that no name is read as markup or an escape."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from maskfuse._text import printable

# A string has no right edge, so its tables get more columns than any needs.
_UNLIMITED_WIDTH = 10_000


class Line(NamedTuple):
    text: Text
    indent: int


Block = Line | Table
Blocks = Iterator[Block]


def styled(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def line(*parts: Text | str, indent: int = 0) -> Line:
    return Line(Text.assemble(*(styled(part) if isinstance(part, str) else part for part in parts)), indent)


def table(header: Iterable[str], rows: Iterable[Iterable[Text]]) -> Table:
    """The first column is aligned to the left, and the others to the right."""
    result = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        result.add_column(styled(title), justify="left" if index == 0 else "right", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def write(blocks: Iterable[Block], console: Console) -> None:
    """An indented line is wrapped, but only on a terminal, so that a log can be searched."""
    for block in blocks:
        if isinstance(block, Table):
            console.print(block)
            continue
        pieces = [block.text]
        if console.is_terminal and block.indent:
            pieces = list(block.text.wrap(console, console.width - block.indent))
        for piece in pieces:
            console.print(Text(" " * block.indent) + piece, soft_wrap=True)


def as_string(blocks: Blocks) -> str:
    """The blocks as a command prints them into a file, without the last line break."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=_UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False, color_system=None)
    write(blocks, console)
    return buffer.getvalue().removesuffix("\n")
