"""Names for new tensors and nodes."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator

NEW_PREFIX = "mf."


class Names:
    """Names that the model does not have yet. Nodes are named after their layer, which errors then show."""

    def __init__(self, list_taken: Callable[[], set[str]]) -> None:
        self.layer = "maskfuse"
        self._list_taken = list_taken
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    @functools.cached_property
    def _taken(self) -> set[str]:
        """Many a patch stays empty, so these are listed only when a name is needed."""
        return self._list_taken()

    @functools.cached_property
    def _tensors(self) -> Iterator[int]:
        """Numbers only rise, so a name that one change has dropped means nothing else after the next."""
        found = (re.fullmatch(re.escape(NEW_PREFIX) + "([0-9]{1,18})", name) for name in self._taken)
        return itertools.count(max((int(match[1]) + 1 for match in found if match), default=0))

    def follow(self, node_name: str) -> None:
        """Names the next nodes after the layer of this node."""
        self.layer = node_name.rpartition("/")[0] or "maskfuse"

    def tensor(self) -> str:
        return f"{NEW_PREFIX}{next(self._tensors)}"

    def node(self, op: str, layer: str = "") -> str:
        plain = f"{layer or self.layer}/{op}"
        candidates = (f"{plain}_{number}" if number else plain for number in self._numbers[plain])
        return next(name for name in candidates if name not in self._taken)
