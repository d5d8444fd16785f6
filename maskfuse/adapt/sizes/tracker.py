"""Follows the batch and the steps of a model that is to take other sizes. Only the length of an axis matters here.

An axis that padding or a window has made longer or shorter keeps its label, with the difference as the label's `lead`.
An axis whose length follows in another way, as after a stride, gets a label of its own.
"""

from __future__ import annotations

from collections.abc import Iterable

from maskfuse.adapt.padding.tracker import PaddingTracker
from maskfuse.graph.dims import Dim
from maskfuse.graph.labels import BATCH, Axis, Label
from maskfuse.graph.patch import Patch
from maskfuse.graph.respelling import Respeller
from maskfuse.graph.tracking import Obstacle
from maskfuse.graph.view import Node, Tensor


class WeightForEachStep(Obstacle):
    def __init__(self) -> None:
        super().__init__("has weights that depend on the number of steps")


class SizeTracker(PaddingTracker):
    """Knows the labels on each tensor's axes, and writes nodes for their new sizes with `speller`."""

    def __init__(self, patch: Patch) -> None:
        super().__init__(valid_steps_come_first=True)
        self.patch = patch
        # How the new graph computes the size of each label, by the label's name.
        self._new_sizes: dict[str, int | str] = {}
        self.speller = Respeller(self, patch.builder, self._new_sizes)

    def measure(self, label: Label, tensor: Tensor, axis: int) -> Label:
        """Has the new graph read the label's size from this axis, unless it has a place to read it from already."""
        if label.name not in self._new_sizes:
            self.sizes[label.name] = tensor.dim(axis)
            self._new_sizes[label.name] = self.patch.builder.axis_size(tensor, axis)
        return label

    def own_label(self, tensor: Tensor, axis: int) -> Label:
        """A label for an axis of steps that is not known to be as long as any other."""
        return self.measure(Label(f"steps on axis {axis} of {tensor.name!r}"), tensor, axis)

    def _regrouped(self, node: Node, label: Label) -> tuple[Axis, ...]:
        """A batch of 1 fits on either side of a new axis. Where a width is parted into heads, it goes with those."""
        axes = list(super()._regrouped(node, label))
        before = self.layout(node.input(0)).axes
        makes_heads = len(axes) >= len(before) and (BATCH,) in before and self.fixed(BATCH) == 1
        for index in range(len(axes) - 2):
            if makes_heads and len(axes[index]) > 1 and axes[index][-1] == BATCH:
                axes[index] = axes[index][:-1]
                axes[index + 1] = (BATCH, *axes[index + 1])
        return tuple(axes)

    def is_sizes(self, tensor: Tensor) -> bool:
        """No tensor is taken for settled, since what is a constant at the source's sizes need not be one at others."""
        return False

    def require_free(self, dims: Iterable[Dim]) -> None:
        """Allows a node to count the steps. `measures.py` follows such counts."""

    def meets_values(self, tensor: Tensor, label: Label) -> None:
        position = "row" if label == BATCH else "step"
        raise Obstacle(f"reads {tensor.name!r}, which has a value for each {position}", label)
