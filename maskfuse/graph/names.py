"""Names for new tensors and nodes."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator


class Names:
    """Names that the model does not have yet. Nodes are named after their layer, which errors then show."""

    def __init__(self, taken: set[str]) -> None:
        self.layer = "maskfuse"
        self._taken = taken
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    def tensor(self) -> str:
        return next(name for number in self._numbers[""] if (name := f"mf.{number}") not in self._taken)

    def node(self, op: str, layer: str = "") -> str:
        plain = f"{layer or self.layer}/{op}"
        candidates = (f"{plain}_{number}" if number else plain for number in self._numbers[plain])
        return next(name for name in candidates if name not in self._taken)
