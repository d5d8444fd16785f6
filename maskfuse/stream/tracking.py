"""Follows the steps and the batch of a model that is to run in chunks. A step may look back, but never ahead."""

from __future__ import annotations

from collections.abc import Iterable

from maskfuse.graph.axes import Link, Links
from maskfuse.graph.labels import BATCH, STEPS, Label, holds
from maskfuse.graph.tracking import Mixed, Obstacle, Tracker
from maskfuse.graph.view import Node, Tensor


class LooksAhead(Obstacle):
    def __init__(self, steps: int) -> None:
        count = f"{steps} step" + "s" * (steps > 1)
        super().__init__(
            f"looks ahead by {count}; make it causal, by padding {count} more in front and less at the end", STEPS
        )


class ChunkTracker(Tracker):
    def __init__(self) -> None:
        super().__init__()
        # The tensors that follow from final states, which are the whole run's only after the last chunk.
        self.finals: set[Tensor] = set()
        # Those that number the steps. That starts anew in each chunk, so only lengths may be compared with them.
        self.positions: set[Tensor] = set()
        # The order in which the source has the rows of a tensor, if it sorts them. The new graph never does.
        self.sorted_by: dict[Tensor, Tensor] = {}

    def links(self, node: Node, output: int = 0) -> dict[int, Links]:
        """To cut as many steps off the end as were padded in front is to delay them, as a window would."""
        found = super().links(node, output)
        for axis, own in enumerate(self.layout(node.input(0)).axes if node.op == "Slice" else ()):
            link, label = found[0][axis], own[0] if len(own) == 1 else None
            if link and isinstance(label, Label) and 0 < -link.end - label.trail <= label.lead + link.front:
                found[0][axis] = link._replace(reach=-link.end - label.trail, end=-label.trail)
        return found

    def passed(self, label: Label, link: Link) -> Label:
        moved = label.after(link)
        if label.name != STEPS.name or link.mirrored or link.mixes:
            raise Mixed(label)
        if moved.lead < 0 and (link.reach or moved.trail > 0):
            raise LooksAhead(-moved.lead)
        if moved.lead < 0 or moved.trail < 0:
            raise Obstacle("drops steps of the whole run, so it looks across time", label)
        return moved

    def has_steps(self, tensor: Tensor) -> bool:
        layout = self.labelled(tensor)
        return layout is not None and holds(layout.axes, STEPS)

    def row_order(self, operands: Iterable[Tensor]) -> Tensor | None:
        """The order that the source has the rows of all these in."""
        layouts = ((tensor, self.labelled(tensor)) for tensor in operands)
        orders = {
            self.sorted_by.get(t) for t, layout in layouts if layout and holds(layout.axes, BATCH) and t.fill is None
        }
        if len(orders) > 1:
            raise Obstacle("reads rows that are sorted beside rows that are not")
        return next(iter(orders), None)


def require_plain_steps(labels: Iterable[Label]) -> None:
    """For the input of a layer, or an output of the model."""
    for label in labels:
        if label.trail:
            raise Obstacle(
                f"has {label.trail} steps of padding at its end; cut them off, as a causal convolution does", label
            )
        if label.lead:
            raise Obstacle(f"has {label.lead} steps of padding in front, which no convolution has used up", label)
