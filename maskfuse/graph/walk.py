"""The one walk over a graph. The caller says where each step may lead, be that upstream or downstream."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def walk(starts: Iterable[_Item], next_items: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """Yields the starts and every item that `next_items` leads to from them, each once.

    The walk is depth first, and takes the last of several items first. It calls `next_items` once for each item, after
    yielding that item. It does not recurse, so a graph may be of any depth.
    """
    seen = set()
    pending = list(starts)
    while pending:
        item = pending.pop()
        if item not in seen:
            seen.add(item)
            yield item
            pending.extend(next_items(item))
