"""Refuses a model of fixed steps that may have their number built into its arithmetic.

There that number is a constant like any other. `sum / 7` could be a mean or a scale, and that is not guessed.
"""

from __future__ import annotations

import math

from maskfuse.adapt.padding.tracker import PaddingTracker, follows_from_data
from maskfuse.graph.labels import Label
from maskfuse.graph.operators import ELEMENTWISE, SCALINGS
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, Tensor, upstream


class HiddenCounts:
    def __init__(self, tracker: PaddingTracker) -> None:
        self._tracker = tracker
        # The tensors that follow from a reduction over a fixed number of steps, each with that number.
        self._reduced: dict[Tensor, int] = {}

    def note_reduction(self, node: Node, label: Label) -> None:
        if (steps := self._tracker.fixed(label)) is not None:
            self._reduced[node.outputs[0].origin] = steps

    def require_none(self, node: Node) -> None:
        """For a node that has been followed."""
        suspects = self._steps_about_to_be_summed(node.outputs[0])
        for tensor in node.reads:
            if steps := self._reduced.get(tensor.origin):
                suspects += _numbers_made_of(steps)
                self._reduced |= {result.origin: steps for result in node.outputs}
        if not suspects or node.op not in SCALINGS:
            return
        for number in (number for tensor in node.reads for number in _numbers_behind(tensor)):
            if any(_is_close(number, suspect) or _is_close(1 / number, suspect) for suspect in suspects):
                raise Obstacle(
                    f"computes with {number:g}, which may or may not follow from the number of steps; "
                    "export the model with dynamic steps"
                )

    def _steps_about_to_be_summed(self, tensor: Tensor) -> list[float]:
        if not any(user.op == "ReduceSum" for user in tensor.users):
            return []
        counts = map(self._tracker.fixed, self._tracker.steps_axes(tensor).values())
        return [steps for steps in counts if steps]


def _numbers_made_of(steps: int) -> list[float]:
    """What a mean, a scaled sum and an unbiased variance divide or multiply by."""
    return [steps, math.sqrt(steps), steps - 1, steps / max(steps - 1, 1)]


def _numbers_behind(tensor: Tensor) -> list[float]:
    """The constants that a lone number is computed from, if no data has a part in it."""
    if tensor.size != 1 or follows_from_data(tensor):
        return []
    parts = upstream([tensor], lambda node: node.op in ELEMENTWISE)
    numbers = (part.uniform for part in parts if part.size == 1)
    return [number for number in numbers if isinstance(number, (int, float)) and number not in (0, 1)]


def _is_close(number: float, other: float) -> bool:
    return math.isclose(number, other, rel_tol=1e-3)
