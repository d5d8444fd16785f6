"""Follows the steps and the batch of a model that is to run in chunks. A step may look back, but never ahead."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from maskfuse.graph.axes import AxisLink, AxisLinks, operands_of, window_pads
from maskfuse.graph.dims import Dim, Linear, symbols_in
from maskfuse.graph.labels import BATCH, STEPS, Label, holds
from maskfuse.graph.operators import Trait, has_trait, operator_of
from maskfuse.graph.tracking import Mixed, Obstacle, Tracker
from maskfuse.graph.view import Node, Tensor


class LooksAhead(Obstacle):
    def __init__(self, steps: int) -> None:
        count = "1 step" if steps == 1 else f"{steps} steps"
        super().__init__(
            f"looks ahead by {count}; make it causal, by padding {count} more in front and less at the end", STEPS
        )


class NotAlongTime(Obstacle):
    """The layers do not run along the axis that was taken for time, which says little if another axis is left."""


class ChunkTracker(Tracker):
    def __init__(self) -> None:
        super().__init__()
        # The tensors that follow from final states, which are the whole run's only after the last chunk.
        self.finals: set[Tensor] = set()
        # Those that follow from a random number, which each chunk would draw anew.
        self.draws: set[Tensor] = set()
        # Those that number the steps. That starts anew in each chunk, so only lengths may be compared with them.
        self.positions: set[Tensor] = set()
        # The order in which the source has the rows of a tensor, if it sorts them. The new graph never does.
        self.sorted_by: dict[Tensor, Tensor] = {}

    def links(self, node: Node, output: int = 0) -> dict[int, AxisLinks]:
        """To cut as many steps off the end as were padded in front is to delay them, as a window would."""
        if operator_of(node.op).rule == "window" and holds(self.layout(node.input(0)).axes[2:], STEPS):
            window_pads(node)  # raises the reason if the pads are not known
        found = super().links(node, output)
        for axis, own in enumerate(self.layout(node.input(0)).axes if node.op == "Slice" else ()):
            link = found[0][axis]
            label = own[0] if len(own) == 1 else None
            if link and isinstance(label, Label) and 0 < -link.end - label.trail <= label.lead + link.front:
                found[0][axis] = link._replace(reach=-link.end - label.trail, end=-label.trail)
        return found

    def passed(self, label: Label, link: AxisLink) -> Label:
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

    def require_chunkable(self, node: Node) -> None:
        """For a node whose axes were followed: refuses what else it takes from the whole run."""
        result = node.outputs[0]
        if isinstance(result.fill, Linear):
            self.require_no_step_count([result.fill])
        # Sizes do not depend on values, and a CastLike takes only a type from its second input.
        reads = node.reads[:1] if node.op == "CastLike" else node.reads
        values = [tensor for tensor in reads if not self.is_sizes(tensor)]
        operands = operands_of(node).values()
        for tensor in values:
            if tensor not in operands and (layout := self.labelled(tensor)):
                raise Mixed(layout.labels[0])
        self.mark_results(values, node.outputs)
        if _draws(node):
            self.draws.update(node.outputs)

    def mark_results(self, reads: Collection[Tensor], results: Collection[Tensor]) -> None:
        """What follows from a value that differs from chunk to chunk does so too, and must have no steps."""
        has_steps = any(map(self.has_steps, results))
        if not self.finals.isdisjoint(reads):
            if has_steps:
                raise Obstacle("spreads a layer's last output over the steps, so it looks across time")
            self.finals.update(results)
        if not self.draws.isdisjoint(reads):
            if has_steps:
                raise Obstacle("spreads one random draw over the steps, which each chunk would draw anew")
            self.draws.update(results)

    def require_no_step_count(self, dims: Iterable[Dim]) -> None:
        """For numbers that results depend on. A chunk knows only its own number of steps."""
        for unknown in self.unknowns_in(dims):
            if not isinstance(unknown, Label):
                for symbol in symbols_in([unknown]):
                    if symbol.tensor:
                        self.layout(symbol.tensor)
            elif unknown.name == STEPS.name:
                raise Obstacle("counts the steps, and its results depend on that", STEPS)

    def row_order(self, operands: Iterable[Tensor]) -> Tensor | None:
        """The order that the source has the rows of all these in."""
        layouts = ((tensor, self.labelled(tensor)) for tensor in operands)
        orders = {
            self.sorted_by.get(t) for t, layout in layouts if layout and holds(layout.axes, BATCH) and t.fill is None
        }
        if len(orders) > 1:
            raise Obstacle("reads rows that are sorted beside rows that are not")
        return next(iter(orders), None)


def _draws(node: Node) -> bool:
    """Whether the node, or one in its subgraphs, may draw random numbers."""
    if node.op == "Dropout":
        training = node.optional(2)
        return training is not None and training.uniform != 0
    inner = (each for body in node.bodies.values() for each in body.nodes)
    return has_trait(node.op, Trait.RANDOM) or any(map(_draws, inner))


def require_plain_steps(labels: Iterable[Label]) -> None:
    """For the input of a layer, or an output of the model."""
    for label in labels:
        if label.trail:
            raise Obstacle(
                f"has {label.trail} steps of padding at its end; cut them off, as a causal convolution does", label
            )
        if label.lead:
            raise Obstacle(f"has {label.lead} steps of padding in front, which no convolution has used up", label)
