"""Plans cases in which dynamic axes of the inputs differ in length.

Only a shared name says that two axes are equal. Any others are given unequal lengths, and the source model may then
reject the case. A sequence and its mask may have to change together, so sets of axes are tried as well as single ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from maskfuse.parity.inputs.usage import InputUsage

# An input's name, and the position of an axis in it.
InputAxis = tuple[str, int]
_Axes = frozenset[InputAxis]
# Each single axis is always tried. Sets of several are tried up to this number, the smallest first.
_MOST_SETS = 15


@dataclass(frozen=True)
class Unevenness:
    """The axes that differ from the others in one case."""

    axes: _Axes = frozenset()
    is_longer: bool = True
    # Whether the axes count rows, and not steps.
    is_of_rows: bool = False
    # The input of lengths that counts up to the longest sequence. All others stay within the shortest.
    longest_lengths: str | None = None

    def size(self, axis: InputAxis, usual: int) -> int:
        """The size of an axis in this case: the usual one, or for one of `axes` half as much more or less."""
        if axis not in self.axes:
            return usual
        change = max(1, usual // 2)
        return usual + change if self.is_longer else max(1, usual - change)


EVEN = Unevenness()


def uneven_steps(usages: Sequence[InputUsage], has_fixed_steps: bool) -> Iterator[Unevenness]:
    """The ways in which the inputs' numbers of steps may differ."""
    lengths = [usage.name for usage in usages if usage.is_lengths]
    for unevenness in _ways_to_differ(_groups_of_equal_axes(usages, of_rows=False), has_fixed_steps):
        yield unevenness
        # Nothing shows which sequence an input of lengths goes with, so each in turn goes with the longest.
        for name in lengths:
            yield replace(unevenness, longest_lengths=name)


def uneven_rows(usages: Sequence[InputUsage], has_fixed_rows: bool) -> Iterator[Unevenness]:
    """The ways in which the inputs' numbers of rows may differ."""
    for unevenness in _ways_to_differ(_groups_of_equal_axes(usages, of_rows=True), has_fixed_rows):
        yield replace(unevenness, is_of_rows=True)


def _groups_of_equal_axes(usages: Sequence[InputUsage], of_rows: bool) -> list[_Axes]:
    """Groups the dynamic axes by their names: with `of_rows` the axes that count rows, otherwise all the others."""
    groups: dict[str | InputAxis, set[InputAxis]] = {}
    for usage in usages:
        for position in usage.dynamic_axes:
            if usage.counts_rows(position) == of_rows:
                axis = (usage.name, position)
                # An axis without a name is a group by itself.
                key = usage.name_of(position) or axis
                groups.setdefault(key, set()).add(axis)
    return [frozenset(group) for group in groups.values()]


def _ways_to_differ(groups: list[_Axes], has_fixed_size: bool) -> list[Unevenness]:
    """Makes each set of groups once longer and once shorter than the rest.

    `has_fixed_size` says that some input has a fixed axis of the same kind, from which all groups can differ at once.
    """
    all_axes = _union(groups)
    ways = []
    for axes in _sets_to_change(groups):
        if has_fixed_size:
            ways.append(Unevenness(axes, is_longer=True))
            ways.append(Unevenness(axes, is_longer=False))
        elif axes != all_axes:
            ways.append(Unevenness(axes, is_longer=True))
            # A model may need a least number of steps, so the others grow in place of these shrinking.
            ways.append(Unevenness(all_axes - axes, is_longer=True))
    return list(dict.fromkeys(ways))


def _sets_to_change(groups: list[_Axes]) -> list[_Axes]:
    """Each group alone, and then a limited number of unions of several groups, the smallest first."""
    by_count = (itertools.combinations(groups, count) for count in range(2, len(groups) + 1))
    combinations = itertools.islice(itertools.chain.from_iterable(by_count), _MOST_SETS)
    return groups + [_union(combination) for combination in combinations]


def _union(groups: Sequence[_Axes]) -> _Axes:
    return frozenset(itertools.chain.from_iterable(groups))
