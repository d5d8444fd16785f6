"""What an axis holds: the steps, the batch, or a product of those and of other sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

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
    # In a stream: how many steps of the input one position takes, and the axis' size in the source if that is fixed.
    period: Fraction = Fraction(1)
    size: int | None = field(default=None, compare=False)

    def after(self, link: AxisLink) -> Label:
        """The label that the axis has after a node has padded, cut or mirrored it as the link says."""
        lead = self.lead + link.front - link.reach
        trail = self.trail + link.end
        if link.mirrored:
            return Label(self.name, not self.mirrored, lead=trail, trail=lead)
        return replace(self, lead=lead, trail=trail)


STEPS = Label("steps")
BATCH = Label("batch")
# A labelled axis, or the plain size of one without a label.
Factor = Label | Dim
# What an axis is the product of, outermost first. An axis that merges the batch and the steps has two factors.
Axis = tuple[Factor, ...]
# Gives the size of a factor, if that is a number.
FixedSize = Callable[[Factor], int | None]


def labels_in(axes: Iterable[Axis]) -> list[Label]:
    """All the labels among the factors of the axes, in order."""
    return [factor for axis in axes for factor in axis if isinstance(factor, Label)]


def holds(axes: Iterable[Axis], label: Label) -> bool:
    """Whether any of the axes has the label, however that is mirrored or padded."""
    return any(other.name == label.name for other in labels_in(axes))


def regrouped(factors: Sequence[Factor], target: Sequence[Axis | None], fixed: FixedSize) -> list[Axis]:
    """Shares the factors of a Reshape's input out among its new axes. Raises NotKnown if a label would be cut up.

    `target` has the wanted size of each new axis. One may be None, and gets what the axes on either side leave.
    """
    pending = [factor for factor in factors if factor != 1]
    open_axis = list(target).index(None) if None in target else len(target)
    front = [_take_axis(pending, target[axis], target[axis + 1 :], fixed) for axis in range(open_axis)]
    if open_axis == len(target):
        if pending:
            raise NotKnown("the sizes do not add up")
        return front

    # The axes after the open one are filled from the back, so everything is reversed meanwhile.
    pending.reverse()
    back: list[Axis] = []
    for axis in range(len(target) - 1, open_axis, -1):
        taken = _take_axis(pending, target[axis], target[open_axis:axis], fixed)
        back.insert(0, taken[::-1])
    return [*front, tuple(reversed(pending)), *back]


def _take_axis(pending: list[Factor], wanted: Axis | None, to_come: Sequence[Axis | None], fixed: FixedSize) -> Axis:
    """Removes the factors of one new axis from the front of `pending`. `to_come` has the axes still to be filled."""
    if wanted is None:
        raise NotKnown("several sizes are not known")
    taken = _take_size(pending, wanted, fixed)
    # A label of size 1 takes an axis of its own if one is to come, and otherwise joins the label before it.
    has_axis_to_come = any(axis in (None, (1,)) for axis in to_come)
    while pending and isinstance(pending[0], Label) and fixed(pending[0]) == 1:
        has_label = any(isinstance(factor, Label) for factor in taken)
        if taken and (has_axis_to_come or not has_label):
            break
        taken.append(pending.pop(0))
    return tuple(taken)


def _take_size(pending: list[Factor], wanted: Axis, fixed: FixedSize) -> list[Factor]:
    """Removes factors from the front of `pending` until their product is that of `wanted`, and returns them.

    A plain number may be divided, and its rest stays pending. A label may not.
    """
    # What is still missing: a number, and some sizes that are only known at run time.
    number = math.prod(size for size in map(fixed, wanted) if size is not None)
    unknowns = Counter(_size_key(factor) for factor in wanted if fixed(factor) is None)
    taken: list[Factor] = []
    while number > 1 or unknowns.total() > 0:
        if not pending:
            raise NotKnown("an axis is cut up")
        factor = pending.pop(0)
        size = fixed(factor)
        if size is None and unknowns[_size_key(factor)] > 0:
            unknowns[_size_key(factor)] -= 1
            taken.append(factor)
            continue
        if not size:
            raise NotKnown("an axis is cut up")
        part = math.gcd(size, number)
        if part == size:
            taken.append(factor)
        elif part > 1 and isinstance(factor, int):
            taken.append(part)
            pending.insert(0, size // part)
        elif isinstance(factor, int) and pending and isinstance(pending[0], int):
            # Plain numbers may be cut anywhere, as when 17 by 4 features become 4 by 17.
            pending[0] *= factor
            continue
        else:
            raise NotKnown("an axis is cut up")
        number //= part
    return taken


def _size_key(factor: Factor) -> object:
    """A key that is equal for factors of equal size, whether or not a label is mirrored."""
    if isinstance(factor, Label):
        return factor.name, factor.period, factor.lead + factor.trail
    return factor
