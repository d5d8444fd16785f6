"""`--repair`: gives a native node whose `sequence_lens` is the sum of a mask the mask itself, as Keras has it.

The other nodes go through the rules of `--add-mask`, but may change no result of a row that is padded at the end.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from maskfuse.adapt.padding.layers import Repair
from maskfuse.adapt.padding.marks import PaddedSequence, StepsMark, batch_axes_of
from maskfuse.adapt.padding.masking import Aim, Masking
from maskfuse.adapt.padding.summed_lengths import layers_as_written, summed_lengths
from maskfuse.adapt.padding.tracker import ReadsPadding, steps_in
from maskfuse.adapt.padding.walk import Masked, Walk
from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.operators import STEP_FINDERS, operator_of
from maskfuse.graph.protos import FLOATS
from maskfuse.graph.tracking import AxisLabels, Obstacle
from maskfuse.graph.view import Node, Tensor, before
from maskfuse.ir.recurrence import NATIVE_FORM, Emit, Recurrence, layer_name
from maskfuse.lower.mask import Stepped
from maskfuse.match.lengths import Count, Lengths, Unproved
from maskfuse.prepare.findings import Findings


class RepairWalk(Walk):
    """A walk that gives each layer in `counts` the mask whose sum it had as its lengths."""

    def __init__(self, findings: Findings, counts: Mapping[Node, Count], masked_steps: Emit | None) -> None:
        scope = findings.model.scope
        self.lengths = Lengths(scope, layers_as_written(findings, scope))
        # For each layer to repair: its mask, and whether that has the steps in the opposite order to the layer's input.
        self.marks: dict[Recurrence, StepsMark] = {}
        for layer in self.lengths.layers:
            if count := counts.get(layer.node):
                self.marks[layer] = _mark_of(count, self.lengths.is_mirrored(layer.input.tensor, 0, count))
        # A ReverseSequence by the count makes a backward layer of a forward one. It now turns all the steps round.
        self._reversals = [node for node, count in self.lengths.reversals.items() if count in counts.values()]
        aim = Aim.REPAIR if masked_steps is None else Aim.REPAIR_LAYERS
        masking = Masking(findings.model, self._sequences(counts), aim, is_compacted=False)
        repairs = {layer: self._repair_of(layer, masking, masked_steps) for layer in self.marks}
        super().__init__(masking, findings, list(self.lengths.layers), repairs)

    def _sequences(self, counts: Mapping[Node, Count]) -> list[PaddedSequence]:
        """Groups the layers to repair by the inputs that they run along, as one sequence for each group.

        A sequence has the mask of its first layer.
        """
        groups: list[tuple[dict[Tensor, int], StepsMark]] = []
        for layer in self.marks:
            count = counts[layer.node]
            marked = self.lengths.sources(count.flags, count.time_axis)
            places = [*self.lengths.sources(layer.input.tensor, 0), *marked]
            time_axes = dict(places)
            group_axes = next((axes for axes, _ in groups if axes.keys() & time_axes.keys()), None)
            if group_axes is None:
                groups.append((time_axes, _mark_of(count, any(marked.values()))))
            else:
                group_axes.update(time_axes | group_axes)
        layers = self.lengths.layers
        return [
            PaddedSequence(time_axes, batch_axes_of(time_axes, [], layers, self.lengths.sequences), mark)
            for time_axes, mark in groups
        ]

    def _repair_of(self, layer: Recurrence, masking: Masking, masked_steps: Emit | None) -> Repair:
        """The mask that a layer gets, in the order of its input, and what the layer is to emit at masked steps."""
        mark = self.marks[layer]
        flags = mark.flags(masking.builder)
        if mark.is_mirrored:
            flags = Stepped(masking.builder.flip(*flags), flags.axis)
        sequence_marks = [sequence.mark for sequence in masking.sequences if isinstance(sequence.mark, StepsMark)]
        is_shared = any(_is_one_mask(mark, other) for other in sequence_marks)
        # Keras' Bidirectional sets zero_output_for_mask on both of its layers.
        emit = "zero" if self._has_both_directions(layer) else masked_steps or "previous"
        return Repair(flags, emit, has_the_sequences_mask=is_shared)

    def _has_both_directions(self, layer: Recurrence) -> bool:
        """Whether the layers to repair that read this layer's input include a forward and a backward one."""
        source = _before_layout(layer.input.tensor)
        twins = [other for other in self.marks if _before_layout(other.input.tensor) is source]
        return len({twin.input.reverse != self.marks[twin].is_mirrored for twin in twins}) == 2

    def follow_special(self, node: Node) -> bool:
        """Replaces a ReverseSequence by the summed lengths with a reversal of all steps.

        Returns False for other nodes.
        """
        if node not in self._reversals:
            return False
        data = node.input(0)
        result = node.outputs[0]
        time_axis = node.attributes.get("time_axis", 0)
        self.masking.patch.define(result, self.masking.builder.flip(data.name, time_axis))
        axes = list(self.tracker.layout(data).axes)
        label = steps_in(axes[time_axis])
        if label is None or axes[time_axis] != (label,):
            raise ReadsPadding()
        axes[time_axis] = (replace(label, mirrored=not label.mirrored),)
        self.tracker.record(result, AxisLabels(tuple(axes)))
        if held := self.masking.held.at(data, time_axis):
            self.masking.held.record(result, time_axis, held)
        return True

    def require_no_other_use(self, counts: Mapping[Node, Count]) -> None:
        """Raises if a node that could not be rewritten finds a step by the sum of a mask.

        Such a node is right only for padding at the end.
        """
        from_sums = {count.total for count in counts.values()}
        for node in self.masking.model.scope.live_nodes():
            if from_sums.isdisjoint(node.reads) or node in counts or node in self._reversals or node.op == "Shape":
                continue
            is_lookup = node.op.startswith("Gather") and node.input(0) not in from_sums
            if not is_lookup and node.op not in STEP_FINDERS:
                from_sums.update(tensor for tensor in node.outputs if tensor.dtype not in FLOATS or node.op == "Cast")
            elif isinstance(obstacle := self.tracker.layouts.get(node.outputs[0]), Obstacle):
                raise MaskfuseError(f"cannot repair {node.mention}, which also goes by the sum of the mask: {obstacle}")


def repair_lengths(findings: Findings, masked_steps: Emit | None) -> Masked:
    """Gives every native node whose lengths are the sum of a mask that mask. Raises unless all can be repaired."""
    counts: dict[Node, Count] = {}
    for node, found in summed_lengths(findings).items():
        if isinstance(found, Unproved):
            name = layer_name(node, NATIVE_FORM)
            raise MaskfuseError(f"cannot repair layer {name!r}, whose sequence_lens come from a sum: {found}")
        counts[node] = found
    walk = RepairWalk(findings, counts, masked_steps)
    walk.run()
    walk.require_no_other_use(counts)
    try:
        walk.require_outputs()
    except Obstacle as obstacle:
        if masked_steps is None:
            raise UsageError(
                f"cannot repair the model: {obstacle}, so an output depends on what the masked steps hold; "
                "say what the layers emit there with --masked-steps zero or --masked-steps previous, "
                "and the other nodes stay as they are"
            ) from None
    model = findings.model
    return Masked(model.with_graph(walk.masking.patch.graph(model.graph.input, model.graph.output)), walk)


def _mark_of(count: Count, is_mirrored: bool) -> StepsMark:
    return StepsMark(count.flags, count.time_axis, padding=count.inverted, is_mirrored=is_mirrored)


def _is_one_mask(mark: StepsMark, other: StepsMark) -> bool:
    """Whether two marks are the same mask, apart from reversals and changes of layout."""
    return mark.padding == other.padding and _are_equal(_before_layout(mark.tensor), _before_layout(other.tensor))


def _are_equal(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors are computed alike from the same ones, as when each layer makes its own mask."""
    pairs = [(tensor, other)]
    seen = set()
    while pairs:
        first, second = (each.origin for each in pairs.pop())
        if first is second or (first, second) in seen:
            continue
        seen.add((first, second))
        if first.elements is not None and second.elements is not None:
            if not np.array_equal(first.elements, second.elements):
                return False
        elif first.node and second.node and _are_alike(first.node, second.node):
            pairs += zip(first.node.reads, second.node.reads, strict=True)
        else:
            return False
    return True


def _are_alike(node: Node, other: Node) -> bool:
    """Whether two nodes are the same known operator of one output, with equal attributes and as many inputs."""
    is_plain = len(node.outputs) == 1 and operator_of(node.op).rule != "unknown"
    has_same_settings = node.proto.attribute == other.proto.attribute and len(node.reads) == len(other.reads)
    return is_plain and node.op == other.op and has_same_settings


def _before_layout(tensor: Tensor) -> Tensor:
    """The tensor as it was before any reversals and changes of layout."""
    return before(tensor, lambda node: node.op == "ReverseSequence" or layout_change_of(node.outputs[0]) is not None)
