"""Names for new tensors and nodes."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator

NEW_PREFIX = "mf."


class Names:
    """Makes names that the model does not have yet. Nodes are named after their layer, which errors then show."""

    def __init__(self, list_taken: Callable[[], set[str]]) -> None:
        self.layer = "maskfuse"
        self._list_taken = list_taken
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    @functools.cached_property
    def _taken(self) -> set[str]:
        """The names that the model has. They are only listed on first use, as many patches never need a name."""
        return self._list_taken()

    @functools.cached_property
    def _tensor_numbers(self) -> Iterator[int]:
        """Counts on from the highest number in use, so that a name which one patch has dropped is not given again."""
        pattern = re.compile(re.escape(NEW_PREFIX) + "([0-9]{1,18})")
        used = [int(match[1]) for match in map(pattern.fullmatch, self._taken) if match]
        return itertools.count(max(used, default=-1) + 1)

    def follow(self, node_name: str) -> None:
        """Names the next nodes after the layer of this node."""
        self.layer = node_name.rpartition("/")[0] or "maskfuse"

    def tensor(self) -> str:
        """A new name for a tensor, such as "mf.12"."""
        return f"{NEW_PREFIX}{next(self._tensor_numbers)}"

    def node(self, op: str, layer: str = "") -> str:
        """A new name for a node: "layer/Op" at first, and then "layer/Op_1" and so on."""
        plain = f"{layer or self.layer}/{op}"
        while True:
            number = next(self._numbers[plain])
            name = f"{plain}_{number}" if number else plain
            if name not in self._taken:
                return name
