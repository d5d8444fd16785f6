"""Goes through the graph once, and hands each node that looks across the steps to the rule for its kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from maskfuse.adapt.padding import attention, reductions, windows
from maskfuse.adapt.padding.comparisons import follow_comparison
from maskfuse.adapt.padding.counts import Counts, CountsSteps
from maskfuse.adapt.padding.hidden_counts import HiddenCounts
from maskfuse.adapt.padding.hidden_places import require_plain_places, require_tables_of_positions
from maskfuse.adapt.padding.layers import Layers, Repair
from maskfuse.adapt.padding.masking import Masking
from maskfuse.adapt.padding.picks import Picks
from maskfuse.adapt.padding.tracker import Crossing, Outcomes, ReadsPadding
from maskfuse.graph.axes import operands_of
from maskfuse.graph.labels import BATCH
from maskfuse.graph.model import Model
from maskfuse.graph.operators import Trait, has_trait, operator_of
from maskfuse.graph.protos import QUANTISED_LSTM, STANDARD_DOMAINS
from maskfuse.graph.tracking import Obstacle, Untraceable
from maskfuse.graph.view import Node, NotKnown, Tensor
from maskfuse.ir.recurrence import Recurrence
from maskfuse.match.sequences import Sequences, in_turn, steps_place
from maskfuse.prepare.findings import Findings

Rule = Callable[[Masking, Node, list[Crossing]], Outcomes]
# By the kind of operator, as `graph/operators.py` names it.
RULES: dict[str, Rule] = {
    "reduction": reductions.reduce,
    "global_pool": reductions.reduce,
    "along_axis": reductions.mix_in_place,
    "matmul": reductions.sum_products,
    "gemm": reductions.sum_products,
    "einsum": reductions.sum_products,
    "attention": attention.attend,
    "window": windows.slide,
    "slice": windows.cut,
    "pad": windows.pad,
    "concat": windows.extend,
    "triangle": windows.stay_in_place,
    "reverse": windows.stay_in_place,
}


class Masked(NamedTuple):
    """The new model, and the walk that made it."""

    model: Model
    walk: Walk


class Walk:
    """One pass that masks a graph.

    An obstacle is recorded on the tensors it affects, and raised only if an output needs one of them.
    """

    def __init__(
        self, masking: Masking, findings: Findings, layers: list[Recurrence], repairs: Mapping[Recurrence, Repair]
    ) -> None:
        self.masking = masking
        self.tracker = masking.tracker
        self.layers = Layers(masking, repairs)
        self.counts = Counts(masking)
        self.hidden_counts = HiddenCounts(self.tracker, Sequences(masking.model.scope, layers))
        self.picks = Picks(masking, self.counts)
        # The nodes that read several rows, of which only the check can show that they keep those apart.
        self.may_mix_rows: list[Node] = []
        self._all_layers = layers
        self._inside_layers = {tensor for layer in layers for tensor in layer.interior}
        self._unreadable = _unreadable_layers(findings)

    def run(self) -> None:
        """Visits every recurrent layer and live node in order, and writes the changes into the masking's patch."""
        scope = self.masking.model.scope
        for item in in_turn(scope, self._all_layers):
            if isinstance(item, Recurrence):
                self._visit_layer(item)
            elif not scope.live.isdisjoint(item.outputs):
                self._visit_node(item)
        self.layers.finish()

    def require_outputs(self) -> None:
        """Raises the first obstacle that an output runs into."""
        for tensor in self.masking.model.scope.outputs:
            self.tracker.layout(tensor)
            if self.counts.is_count(tensor):
                raise Obstacle(f"output {tensor.name!r} {CountsSteps()}")
            try:
                self.hidden_counts.require_none_in_output(tensor)
            except Obstacle as obstacle:
                raise Obstacle(f"output {tensor.name!r} {obstacle}") from None

    def follow_special(self, node: Node) -> bool:
        """A hook by which a subclass handles some nodes itself. Returns whether it has handled this one."""
        return False

    def _visit_layer(self, layer: Recurrence) -> None:
        """Masks a recurrent layer, or records on its outputs why that cannot be done."""
        try:
            self.layers.follow(layer)
            self.hidden_counts.require_none_in_cell(layer)
            self.hidden_counts.note_results(layer.operands, (output.tensor for output in layer.outputs))
            if layer not in self.layers.along_steps:
                self.hidden_counts.require_no_repetition(steps_place(layer.input))
        except (Obstacle, NotKnown) as error:
            obstacle = _as_obstacle(error).at(layer.node, f"layer {layer.name!r}")
            self._block([output.tensor for output in layer.outputs], obstacle)

    def _visit_node(self, node: Node) -> None:
        """Follows a node whose outputs have no layout yet, or records on them why it cannot be followed."""
        tracker = self.tracker
        pending = [tensor for tensor in node.outputs if tensor not in tracker.layouts and not tracker.is_sizes(tensor)]
        pending = [tensor for tensor in pending if not tensor.alias]
        if not pending:
            return
        if any(tensor in tracker.layouts or tensor in self._inside_layers for tensor in node.outputs):
            self._block(pending, Obstacle("gives an inner value of a recurrent layer").at(node))
            return
        try:
            self._follow(node)
            self.hidden_counts.note_results(node.reads, node.outputs)
            self.hidden_counts.require_none_in_arithmetic(node)
            require_plain_places(tracker, node)
            require_tables_of_positions(tracker, node)
        except (Obstacle, NotKnown) as error:
            self._block(pending, _as_obstacle(error).at(node))

    def _block(self, tensors: list[Tensor], obstacle: Obstacle) -> None:
        """Records an obstacle in place of the layouts of these tensors. It is raised when one of them is read."""
        self.tracker.layouts |= dict.fromkeys(tensors, obstacle)

    def _follow(self, node: Node) -> None:
        """Hands a node to the first rule that applies to it. Raises an Obstacle if it cannot ignore the padding."""
        if self.follow_special(node) or follow_comparison(self.masking, node):
            return
        if windows.reverses_all_steps(self.tracker, node):
            windows.turn_round(self.masking, node, node.attributes.get("time_axis", 0))
            return
        if self.counts.follow(node) or self.picks.follow(node):
            return
        kind = operator_of(node.op).rule
        operands = node.reads if kind == "unknown" else list(operands_of(node).values())
        has_steps = any(self.tracker.steps_axes(tensor) for tensor in operands)
        if any(map(self.counts.is_count, [*operands, *node.outputs])) or any(map(self.counts.is_derived, node.reads)):
            raise CountsSteps()
        if has_steps and node in self._unreadable:
            raise Obstacle(self._unreadable[node])
        if has_steps and kind not in ("unknown", "reshape", "repeat"):
            self._follow_steps(node, kind)
        elif has_steps:
            self._follow_plainly(node)
        else:
            self._follow_rows(node, kind)

    def _follow_steps(self, node: Node, kind: str) -> None:
        """Follows a node that reads steps. If it looks across them, the rule for its `kind` of operator rewrites it."""
        crossings = list(self.tracker.crossings(node))
        if kind == "resize" and not crossings:
            reductions.keep_finite(self.masking, node)
        if not crossings:
            self._follow_plainly(node)
            return
        if len(crossings) == 1 and crossings[0].link and crossings[0].link.mirrored:
            windows.turn_round(self.masking, node, crossings[0].axis)
            return
        if kind == "window" and windows.pools_all_steps(self.tracker, node):
            kind = "global_pool"
        if kind not in RULES:
            raise ReadsPadding()
        self.tracker.allow(node, crossings, RULES[kind](self.masking, node, crossings))
        self.tracker.record(node.outputs[0], self.tracker.linked(node, 0))
        self._block(node.outputs[1:], ReadsPadding().at(node))
        takes_all_steps = operator_of(node.op).neutral is not None or has_trait(node.op, Trait.PRODUCT)
        self.hidden_counts.note_results(node.reads, node.outputs, takes_all_steps and kind != "window")

    def _follow_plainly(self, node: Node) -> None:
        """Passes the labels and the values at masked steps through a node that needs no rewriting."""
        self.tracker.follow(node)
        # This raises the obstacle, if the tracker has just recorded one.
        self.tracker.layout(node.outputs[0])
        self.masking.held.follow(node)

    def _follow_rows(self, node: Node, kind: str) -> None:
        """Follows the rows through a node that reads no steps, and so no padding.

        Where the node is unknown or cannot be traced, the sizes of its results show the rows.
        """
        if kind != "unknown":
            self.tracker.follow(node)
        for tensor in node.outputs:
            found = self.tracker.layouts.get(tensor)
            has_lost_the_rows = isinstance(found, Untraceable) and found.node is node and found.label is not None
            if kind == "unknown" or has_lost_the_rows:
                self.tracker.record_by_sizes(tensor)
                if self._needs_the_check(node):
                    self.may_mix_rows.append(node)

    def _needs_the_check(self, node: Node) -> bool:
        """Whether a node reads several rows. An operator of another domain is left out, since no check can run it."""
        has_rows = any(map(self.tracker.labelled, node.reads)) and self.tracker.sizes.get(BATCH.name, 1) != 1
        return has_rows and node.proto.domain in STANDARD_DOMAINS


def _as_obstacle(error: Obstacle | NotKnown) -> Obstacle:
    return error if isinstance(error, Obstacle) else Untraceable(f"cannot be followed: {error}")


def _unreadable_layers(findings: Findings) -> dict[Node, str]:
    """Why a node of the main graph that is a recurrent layer, or holds one, cannot get a mask."""
    scope = findings.model.scope
    reasons = {}
    for kept in (*findings.kept, *findings.refused_natives):
        if not kept.recurrence and kept.refusal.code != "not-recurrent":
            reasons[kept.node] = f"is a recurrent layer that cannot be rewritten: {kept.refusal.reason}"
    nested = {layer.node for layer in findings.layers if layer.node.scope is not scope}
    for node in scope.live_nodes():
        if node.op == QUANTISED_LSTM:
            reasons[node] = "is quantised; mask the model before that is done"
        elif any(inner in nested for body in node.bodies.values() for inner in body.all_nodes()):
            reasons[node] = "has a recurrent layer inside it"
    return reasons
