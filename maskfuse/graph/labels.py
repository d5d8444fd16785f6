"""What an axis holds: the steps, the batch, or a product of those and of other sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from maskfuse.graph.axes import AxisLink
from maskfuse.graph.dims import Dim
from maskfuse.graph.view import NotKnown


@dataclass(frozen=True)
class Label:
    """An axis that is followed through a graph."""

    name: str
    mirrored: bool = False
    # How many more positions a tensor has before the first and after the last, as padding leaves them. A window's
    # result stands at the last position that it reads, so a negative `lead` means that it starts late.
    lead: int = 0
    trail: int = 0

    def after(self, link: AxisLink) -> Label:
        lead, trail = self.lead + link.front - link.reach, self.trail + link.end
        return (
            Label(self.name, not self.mirrored, trail, lead) if link.mirrored else replace(self, lead=lead, trail=trail)
        )


STEPS, BATCH = Label("steps"), Label("batch")
Factor = Label | Dim
# What an axis is the product of, outermost first.
Axis = tuple[Factor, ...]


def labels_in(axes: Iterable[Axis]) -> list[Label]:
    return [factor for axis in axes for factor in axis if isinstance(factor, Label)]


def holds(axes: Iterable[Axis], label: Label) -> bool:
    return any(other.name == label.name for other in labels_in(axes))


def regrouped(
    factors: Sequence[Factor], target: Sequence[Axis | None], fixed: Callable[[Factor], int | None]
) -> list[Axis]:
    """The factors that a Reshape puts into each new axis, of which one may be unknown. Raises if it cuts a label up.

    `fixed` gives the size of a factor, if that is a number.
    """
    pending = [factor for factor in factors if factor != 1]
    cut = list(target).index(None) if None in target else len(target)
    left = [_take(pending, target[index:], fixed) for index in range(cut)]
    pending.reverse()
    backwards = list(target[:cut:-1])
    right = [_take(pending, [*backwards[index:], None], fixed)[::-1] for index in range(len(backwards))]
    if cut == len(target) and pending:
        raise NotKnown("the sizes do not add up")
    return [*left, *([tuple(pending[::-1])] if cut < len(target) else []), *right[::-1]]


def _take(pending: list[Factor], wanted: Sequence[Axis | None], fixed: Callable[[Factor], int | None]) -> Axis:
    """Removes the factors of the first wanted axis from the pending ones."""
    if wanted[0] is None:
        raise NotKnown("several sizes are not known")
    number = math.prod(size for factor in wanted[0] if (size := fixed(factor)) is not None)
    unknowns = Counter(_by_size(factor) for factor in wanted[0] if fixed(factor) is None)
    taken: list[Factor] = []
    while number > 1 or unknowns.total():
        factor = pending.pop(0) if pending else 0
        size = fixed(factor)
        part = math.gcd(size or 0, number)
        if size is None and unknowns[_by_size(factor)]:
            unknowns[_by_size(factor)] -= 1
        elif size and (part == size or (part > 1 and isinstance(factor, int))):
            number //= part
            if part < size:
                pending.insert(0, size // part)
                factor = part
        else:
            raise NotKnown("an axis is cut up")
        taken.append(factor)
    # A label of size 1 takes an axis of its own if one is to come, and otherwise joins the label before it.
    while pending and isinstance(pending[0], Label) and fixed(pending[0]) == 1:
        if taken and (not labels_in([tuple(taken)]) or any(later in (None, (1,)) for later in wanted[1:])):
            break
        taken.append(pending.pop(0))
    return tuple(taken)


def _by_size(factor: Factor) -> object:
    return (factor.name, factor.lead + factor.trail) if isinstance(factor, Label) else factor
