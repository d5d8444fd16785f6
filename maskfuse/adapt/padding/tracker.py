"""Follows the rows and the steps of every masked sequence through the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from maskfuse.graph.axes import AxisLink
from maskfuse.graph.dims import Dim
from maskfuse.graph.labels import BATCH, Axis, Label, labels_in
from maskfuse.graph.operators import Trait, has_trait
from maskfuse.graph.tracking import AxisLabels, Carried, Mixed, Obstacle, Tracker
from maskfuse.graph.view import Node, Tensor, upstream


class Crossing(NamedTuple):
    """An axis of steps in one input of a node, which the node does not simply keep."""

    position: int
    axis: int
    label: Label
    link: AxisLink | None


# What a rule makes of each crossing in the node's result. One that is not listed is gone.
Outcomes = Mapping[Crossing, Carried]


class ReadsPadding(Obstacle):
    """The obstacle of a node whose result depends on what the masked steps hold."""

    def __init__(self, how: str = "") -> None:
        super().__init__(f"reads the padding{how}")


class DependsOnPositions(Obstacle):
    """The obstacle of a node that is right only if the valid steps are the first ones of their row."""

    def __init__(self) -> None:
        super().__init__("depends on where in its row a step stands")


class MayBeTheSteps(Obstacle):
    """A node has a number that may have been computed from the number of steps, or may be meant as it is."""

    def __init__(self, what: str) -> None:
        advice = "export the model with dynamic steps"
        super().__init__(f"{what}, which may or may not follow from the number of steps; {advice}")


def steps_in(axis: Axis) -> Label | None:
    """The label of the steps that an axis holds, or None if it holds none."""
    return next((label for label in labels_in([axis]) if label != BATCH), None)


def follows_from_data(tensor: Tensor) -> bool:
    """False for a tensor that is made of constants and shapes alone."""
    sources = upstream([tensor], lambda node: node.op != "Shape")
    return any(source.varies and (not source.node or has_trait(source.op, Trait.RANDOM)) for source in sources)


class PaddingTracker(Tracker):
    def __init__(self, valid_steps_come_first: bool) -> None:
        super().__init__()
        self.valid_steps_come_first = valid_steps_come_first
        # The crossings that a rule has made safe, by their node, input and axis.
        self._outcomes: dict[tuple[Node, int, int], Carried | None] = {}

    def require_valid_steps_first(self) -> None:
        if not self.valid_steps_come_first:
            raise DependsOnPositions()

    def steps_axes(self, tensor: Tensor) -> dict[int, Label]:
        """The label of each axis of a tensor that holds steps. Raises the tensor's obstacle, if it has one."""
        found = ((index, steps_in(axis)) for index, axis in enumerate(self.layout(tensor).axes))
        return {index: label for index, label in found if label}

    def fixed_counts(self) -> set[int]:
        """The numbers of steps that are fixed in the source, and more than one."""
        sizes = [size for name, size in self.sizes.items() if name != BATCH.name]
        return {size for size in sizes if isinstance(size, int) and size > 1}

    def counted_steps(self, size: Dim) -> Label | None:
        """The label of the steps whose padded number `size` is, or None if it is any other size."""
        factors = self.factors(size)
        return steps_in(factors) if len(factors) == 1 else None

    def counts_steps(self, tensor: Tensor) -> bool:
        """Whether the tensor holds a number that follows from how many steps there are, padding included."""
        fill = () if tensor.fill is None or isinstance(tensor.fill, float) else (tensor.fill,)
        return steps_in(tuple(self.unknowns_in([*(tensor.symbolic or ()), *fill]))) is not None

    def crossings(self, node: Node) -> Iterator[Crossing]:
        """Yields each axis of steps in a node's inputs that the node does not simply keep.

        Raises if such an axis also holds the rows or other steps.
        """
        for position, links in self.links(node).items():
            for axis, label in self.steps_axes(node.input(position)).items():
                link = links[axis]
                if link and link.is_kept:
                    continue
                if len(labels_in([self.layout(node.input(position)).axes[axis]])) > 1:
                    raise Mixed(label)
                yield Crossing(position, axis, label, link)

    def allow(self, node: Node, crossings: list[Crossing], outcomes: Outcomes) -> None:
        """Records that a rule has made these crossings safe, and what becomes of each in the node's result."""
        for crossing in crossings:
            self._outcomes[node, crossing.position, crossing.axis] = outcomes.get(crossing)

    def record_by_sizes(self, tensor: Tensor) -> None:
        """Labels a tensor's axes by their sizes alone, for the result of an unknown node that reads no steps."""
        axes = [self.factors(size) for size in tensor.dims]
        self.record(tensor, AxisLabels(tuple(axes)))

    def across(self, node: Node, position: int, index: int, link: AxisLink | None) -> Carried | None:
        """What becomes of an axis that a node does not simply keep: the outcome that a rule has allowed, if any."""
        if (node, position, index) in self._outcomes:
            return self._outcomes[node, position, index]
        return super().across(node, position, index, link)

    def may_repeat(self, label: Label) -> bool:
        """Whether a tensor may have a label on two axes. Steps may, as self-attention has a score for each pair."""
        return label != BATCH

    def meets_values(self, tensor: Tensor, label: Label) -> None:
        """Raises unless an unlabelled tensor may have a value for each position of a labelled axis.

        Only a constant along the steps may: it is a table of positions, which is right if the valid steps come first.
        """
        if label == BATCH or follows_from_data(tensor):
            super().meets_values(tensor, label)
        self.require_valid_steps_first()
