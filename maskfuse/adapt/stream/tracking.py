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
    """A node reads steps that come after the one that it computes."""

    def __init__(self, steps: int) -> None:
        count = "1 step" if steps == 1 else f"{steps} steps"
        super().__init__(
            f"looks ahead by {count}; make it causal, by padding {count} more in front and less at the end", STEPS
        )


class NotAlongTime(Obstacle):
    """The layers do not run along the axis that was taken for time, which says little if another axis is left."""


class ChunkTracker(Tracker):
    """Knows which axes of each tensor hold the steps and the batch, and which tensors depend on the whole run."""

    def __init__(self) -> None:
        super().__init__()
        # The tensors that follow from final states, which are the whole run's only after the last chunk.
        self.finals: set[Tensor] = set()
        # The tensors that follow from a random number, which each chunk would draw anew.
        self.draws: set[Tensor] = set()
        # The tensors that number the steps. Numbering starts anew in each chunk, so they may only meet lengths.
        self.positions: set[Tensor] = set()
        # For each tensor whose rows the source sorts, the indices that it sorts them by. The new graph never sorts.
        self.sorted_by: dict[Tensor, Tensor] = {}

    def links(self, node: Node, output: int = 0) -> dict[int, AxisLinks]:
        """Where each axis of each input goes in an output, as for any tracker, but a Slice may count as a delay."""
        if operator_of(node.op).rule == "window" and holds(self.layout(node.input(0)).axes[2:], STEPS):
            # This raises the reason if the pads are not known.
            window_pads(node)
        links = super().links(node, output)
        if node.op == "Slice":
            for position, axis in enumerate(self.layout(node.input(0)).axes):
                link = links[0][position]
                if link and len(axis) == 1 and isinstance(axis[0], Label):
                    links[0][position] = _as_delay(link, axis[0])
        return links

    def passed(self, label: Label, link: AxisLink) -> Label:
        """The label after a node has padded, cut or windowed its axis. Raises unless that only looks back in time."""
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
        """Raises if a node needs the whole run in a way that its axes do not show. Marks what its results depend on."""
        result = node.outputs[0]
        if isinstance(result.fill, Linear):
            self.require_no_step_count([result.fill])
        # Sizes do not depend on values, and a CastLike takes only a type from its second input.
        reads = node.reads[:1] if node.op == "CastLike" else node.reads
        values = [tensor for tensor in reads if not self.is_sizes(tensor)]
        operands = operands_of(node).values()
        for tensor in values:
            # An input that only steers the node, such as the bounds of a Slice, must have no steps or rows.
            layout = None if tensor in operands else self.labelled(tensor)
            if layout:
                raise Mixed(layout.labels[0])
        self.mark_results(values, node.outputs)
        if _draws(node):
            self.draws.update(node.outputs)

    def mark_results(self, reads: Collection[Tensor], results: Collection[Tensor]) -> None:
        """Adds the results to `finals` or `draws` if a read is in that set. Raises if such a result has steps."""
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
        """Raises if any of these numbers depends on the number of steps. A chunk knows only its own."""
        for unknown in self.unknowns_in(dims):
            if not isinstance(unknown, Label):
                self._require_followed(unknown)
            elif unknown.name == STEPS.name:
                raise Obstacle("counts the steps, and its results depend on that", STEPS)

    def require_no_step_count_in(self, tensor: Tensor) -> None:
        """Raises if the tensor holds sizes that depend on the number of steps."""
        if tensor.symbolic:
            self.require_no_step_count(tensor.symbolic)

    def require_no_obstacle(self, tensor: Tensor) -> None:
        """Raises the obstacle that keeps the tensor from being computed in chunks, if there is one."""
        self.layout(tensor)

    def _require_followed(self, dim: Dim) -> None:
        """Raises if the number comes from a tensor that cannot be computed in chunks."""
        for symbol in symbols_in([dim]):
            if symbol.tensor:
                self.require_no_obstacle(symbol.tensor)

    def row_order(self, operands: Iterable[Tensor]) -> Tensor | None:
        """The indices by which the source has sorted the rows of all these tensors, or None if it has not.

        Raises if their rows are in different orders.
        """
        orders = set()
        for tensor in operands:
            layout = self.labelled(tensor)
            # A tensor that is filled with one value is the same in any order.
            if layout and holds(layout.axes, BATCH) and tensor.fill is None:
                orders.add(self.sorted_by.get(tensor))
        if len(orders) > 1:
            raise Obstacle("reads rows that are sorted beside rows that are not")
        return orders.pop() if orders else None


def _as_delay(link: AxisLink, label: Label) -> AxisLink:
    """Restates a Slice's link as a window's, if it cuts no more real steps off the end than are padded in front.

    Such a cut only delays the steps. Any other link is returned as it is.
    """
    real_steps_cut = -link.end - label.trail
    padding_in_front = label.lead + link.front
    if 0 < real_steps_cut <= padding_in_front:
        return link._replace(reach=real_steps_cut, end=-label.trail)
    return link


def _draws(node: Node) -> bool:
    """Whether the node, or one in its subgraphs, may draw random numbers."""
    if node.op == "Dropout":
        training = node.optional(2)
        return training is not None and training.uniform != 0
    if has_trait(node.op, Trait.RANDOM):
        return True
    return any(any(map(_draws, body.nodes)) for body in node.bodies.values())


def require_plain_steps(labels: Iterable[Label]) -> None:
    """Raises if an axis still carries padding steps, which neither a layer's input nor a model's output may."""
    for label in labels:
        if label.trail:
            raise Obstacle(
                f"has {label.trail} steps of padding at its end; cut them off, as a causal convolution does", label
            )
        if label.lead:
            raise Obstacle(f"has {label.lead} steps of padding in front, which no convolution has used up", label)
