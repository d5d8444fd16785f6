"""Which axes of a tensor hold the steps and the batch."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from maskfuse.graph.dims import Dim
from maskfuse.graph.view import Tensor


class Free(enum.Enum):
    """The sizes that may change from chunk to chunk. The values are their names in the model."""

    STEPS = "steps"
    BATCH = "batch"


STEPS, BATCH = Free.STEPS, Free.BATCH
Factor = Free | Dim
# What an axis is the product of, outermost first. It is empty for an axis with neither steps nor batch.
Axis = tuple[Factor, ...]


@dataclass(frozen=True)
class Flow:
    """A tensor that each chunk computes. One that follows from final states is the whole run's only after the last."""

    # Empty if the rank is not known.
    axes: tuple[Axis, ...] = ()
    is_final: bool = False
    # Whether it numbers the steps. These now start anew in each chunk, so only lengths may be compared with them.
    is_position: bool = False
    # The order in which the source has its rows, if it sorts them. The new graph never does.
    sorted_by: Tensor | None = None

    @property
    def has_steps(self) -> bool:
        return any(STEPS in axis for axis in self.axes)


class Obstacle(Exception):
    """Why a tensor cannot be computed chunk by chunk. It only matters if an output needs the tensor."""


class AcrossBatch(Obstacle):
    pass


ACROSS_TIME = "looks across time"


def require_fixed(axes: Sequence[Axis]) -> None:
    """For the axes along which a node mixes or picks elements."""
    if any(STEPS in axis for axis in axes):
        raise Obstacle(ACROSS_TIME)
    if any(axes):
        raise AcrossBatch("looks across the batch")


def regrouped(factors: Sequence[Factor], target: Sequence[Axis | int | None], sizes: Mapping[Free, Dim]) -> list[Axis]:
    """The factors that a Reshape puts into each new axis. At most one of these may be unknown."""
    if list(target).count(None) > 1:
        raise Obstacle("has sizes that cannot be followed")
    pending = [factor for factor in factors if factor != 1]
    cut = list(target).index(None) if None in target else len(target)
    left = [_take(pending, target[index:], sizes) for index in range(cut)]
    pending.reverse()
    backwards = [size[::-1] if isinstance(size, tuple) else size for size in target[:cut:-1]]
    right = [_take(pending, [*backwards[index:], None], sizes)[::-1] for index in range(len(backwards))]
    if cut == len(target) and pending:
        raise Obstacle(ACROSS_TIME)
    return [*left, *([tuple(pending[::-1])] if cut < len(target) else []), *right[::-1]]


def _take(pending: list[Factor], wanted: Sequence[Axis | int | None], sizes: Mapping[Free, Dim]) -> Axis:
    """Removes the factors of the first wanted axis."""
    size, taken = wanted[0], list[Factor]()
    if not isinstance(size, int):
        taken, pending[:] = pending[: len(size or ())], pending[len(size or ()) :]
        if tuple(taken) != size:
            raise Obstacle(ACROSS_TIME)
        return tuple(taken)
    while size > 1:
        factor = pending.pop(0) if pending else 0
        own = sizes[factor] if isinstance(factor, Free) else factor
        if not isinstance(own, int) or not own:
            raise Obstacle(ACROSS_TIME)
        part = math.gcd(own, size)
        if part != own and (isinstance(factor, Free) or part == 1):
            raise Obstacle(ACROSS_TIME)
        pending[:0] = [own // part] if part != own else []
        taken.append(factor if part == own else part)
        size //= part
    # A batch of one takes an axis of its own if one is to come, and otherwise joins the steps.
    while pending and isinstance(pending[0], Free) and sizes[pending[0]] == 1:
        if taken and (not any(isinstance(factor, Free) for factor in taken) or {1, None} & {*wanted[1:]}):
            break
        taken.append(pending.pop(0))
    return tuple(taken)
