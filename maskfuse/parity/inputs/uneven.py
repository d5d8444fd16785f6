"""Plans cases in which dynamic axes of the inputs differ in length.

Only a shared name says that two axes are equal. Any others are given unequal lengths, and the source model may then
reject the case. A sequence and its mask may have to change together, so sets of axes are tried as well as single ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from maskfuse.parity.inputs.usage import InputUsage

# An input's name, and the position of an axis in it.
Axis = tuple[str, int]
# Each single axis is always tried. Sets of several are tried up to this number, the smallest first.
_MOST_SETS = 15


@dataclass(frozen=True)
class Unevenness:
    """The axes that differ from the others in one case."""

    axes: frozenset[Axis] = frozenset()
    is_longer: bool = True
    # Whether they count rows, and not steps.
    is_of_rows: bool = False
    # The input of lengths that counts up to the longest sequence. All others stay within the shortest.
    longest_lengths: str | None = None

    def size(self, axis: Axis, usual: int) -> int:
        if axis not in self.axes:
            return usual
        change = max(1, usual // 2)
        return usual + change if self.is_longer else max(1, usual - change)


EVEN = Unevenness()


def uneven_steps(usages: Sequence[InputUsage], has_fixed_steps: bool) -> Iterator[Unevenness]:
    """Nothing shows which sequence an input of lengths goes with, so each in turn goes with the longest."""
    lengths = [usage.name for usage in usages if usage.is_lengths]
    for axes, is_longer in _changes(_equal_axes(usages, of_rows=False), has_fixed_steps):
        for name in (None, *lengths):
            yield Unevenness(axes, is_longer, longest_lengths=name)


def uneven_rows(usages: Sequence[InputUsage], has_fixed_rows: bool) -> Iterator[Unevenness]:
    for axes, is_longer in _changes(_equal_axes(usages, of_rows=True), has_fixed_rows):
        yield Unevenness(axes, is_longer, is_of_rows=True)


def _equal_axes(usages: Sequence[InputUsage], of_rows: bool) -> list[frozenset[Axis]]:
    """The dynamic axes that count rows, or all the other dynamic ones, grouped by the names that they share."""
    groups: dict[str | Axis, set[Axis]] = {}
    for usage in usages:
        for position, size in enumerate(usage.sizes or ()):
            if size is None and usage.counts_rows(position) == of_rows:
                axis = usage.name, position
                groups.setdefault(usage.name_of(position) or axis, set()).add(axis)
    return [frozenset(group) for group in groups.values()]


def _changes(groups: list[frozenset[Axis]], has_fixed_size: bool) -> list[tuple[frozenset[Axis], bool]]:
    """The axes to change, and whether to lengthen them, so that each set is both longer and shorter than the rest."""
    singles = [(group,) for group in groups]
    several = (each for count in range(2, len(groups) + 1) for each in itertools.combinations(groups, count))
    every_axis = frozenset[Axis]().union(*groups)
    changes = []
    for chosen in (*singles, *itertools.islice(several, _MOST_SETS)):
        axes = frozenset[Axis]().union(*chosen)
        if has_fixed_size:
            changes += [(axes, True), (axes, False)]
        elif axes != every_axis:
            # A model may need a least number of steps, so the others grow in place of these shrinking.
            changes += [(axes, True), (every_axis - axes, True)]
    return list(dict.fromkeys(changes))
