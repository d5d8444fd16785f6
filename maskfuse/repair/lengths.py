"""Gives a native node whose `sequence_lens` is the sum of a mask the mask itself, as Keras has it."""

from __future__ import annotations

from collections.abc import Iterator

from maskfuse.errors import MaskfuseError
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.native import Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.patch import Patch
from maskfuse.graph.protos import FLOATS, QUANTISED_LSTM
from maskfuse.graph.view import Node, Scope, Tensor, before
from maskfuse.ir.recurrence import NATIVE_FORM, Emit, Recurrence, Sequence, StepMask, layer_name
from maskfuse.lower.plain_loop import Stepped, flags_of
from maskfuse.match.forms.native import recurrences_of
from maskfuse.match.lengths import Count, Lengths, Unproved, count_behind
from maskfuse.prepare.findings import Findings
from maskfuse.repair.masking import Group, Masking, write_masked


def summed_lengths(findings: Findings) -> dict[Node, Count | Unproved]:
    """For each native node whose lengths come from a sum: what they count, if the node can be repaired, or why not."""
    found: dict[Node, Count | Unproved] = {}
    for scope in findings.plans:
        lengths = Lengths(scope, _layers(findings, scope))
        for node in (
            node for node in scope.live_nodes() if node.op in (*NATIVE_OPS, QUANTISED_LSTM) and not node.is_ours
        ):
            try:
                if (given := Native(node).lengths) and (count := count_behind(given)):
                    _require_repairable(node, count, lengths, findings)
                    found[node] = count
            except Unproved as unproved:
                found[node] = unproved
    return found


def _layers(findings: Findings, scope: Scope) -> list[Recurrence]:
    """The native ones as their nodes have them, since the planner may have taken in the reversals around those."""
    layers = findings.layers_in(scope)
    natives = dict.fromkeys(layer.node for layer in layers if layer.form == NATIVE_FORM)
    own = [
        *(layer for layer in layers if layer.form != NATIVE_FORM),
        *(each for node in natives for each in recurrences_of(node)),
    ]
    return sorted(own, key=lambda layer: layer.node.position)


def _require_repairable(node: Node, count: Count, lengths: Lengths, findings: Findings) -> None:
    if node.op == QUANTISED_LSTM:
        raise Unproved("it is quantised; repair the model before that is done")
    if node.scope.parent:
        raise Unproved("it is inside a Loop, Scan or If")
    if all(layer.node is not node for layer in lengths.layers):
        raise Unproved(
            next(kept.refusal.reason for kept in (*findings.refused_natives, *findings.kept) if kept.node is node)
        )
    lengths.is_mirrored(Native(node).x, 0, count)


def repair_lengths(findings: Findings) -> tuple[Masking, list[str]]:
    """The repair and its warnings. Raises if any node whose lengths come from a sum would be left."""
    counts, scope = dict[Node, Count](), findings.model.scope
    for node, found in summed_lengths(findings).items():
        if isinstance(found, Unproved):
            name = layer_name(node, NATIVE_FORM)
            raise MaskfuseError(f"cannot repair layer {name!r}, whose sequence_lens come from a sum: {found}")
        counts[node] = found
    patch, lengths = Patch(scope), Lengths(scope, _layers(findings, scope))
    builder, layers = patch.builder, [layer for layer in lengths.layers if layer.node in counts]
    groups: dict[Count, Group] = {}
    flags: dict[Recurrence, Stepped] = {}
    ways: dict[Tensor, set[bool]] = {}
    for layer in layers:
        count = counts[layer.node]
        valid = flags_of(
            builder, StepMask(Sequence(count.flags, bool(count.time_axis), 0, False), None, count.inverted)
        )
        own, marked = lengths.sources(layer.input.tensor, 0), lengths.sources(count.flags, count.time_axis)
        is_mirrored = lengths.is_mirrored(layer.input.tensor, 0, count)
        flags[layer] = Stepped(builder.flip(*valid), valid.axis) if is_mirrored else valid
        ways.setdefault(_before_layout(layer.input.tensor), set()).add(layer.input.reverse != is_mirrored)
        if count not in groups:
            grid = builder.flip(*valid) if any(marked.values()) else valid.name
            groups[count] = Group({}, patch.names.tensor())
            patch.define(groups[count].flags, grid if valid.axis else builder.swap(grid, 2))
        groups[count].time_axes |= dict([*own, *marked])
        groups[count].layers.append(layer)

    def emit(layer: Recurrence) -> Emit:
        """Bidirectional sets zero_output_for_mask on both of its layers."""
        return "zero" if len(ways[_before_layout(layer.input.tensor)]) == 2 else "previous"

    write_masked(patch, {layer: (flags[layer], emit(layer)) for layer in layers})
    reversals = [node for node, count in lengths.reversals.items() if count in groups]
    for node in reversals:
        patch.define(node.outputs[0], builder.flip(node.input(0).name, node.attributes.get("time_axis", 0)))
    masking = Masking(findings.model, patch, lengths.layers, list(groups.values()), reversals, takes_end_padding=True)
    return masking, list(_other_uses(scope, counts, reversals))


def _before_layout(tensor: Tensor) -> Tensor:
    return before(tensor, lambda node: node.op == "ReverseSequence" or layout_change_of(node.outputs[0]) is not None)


def _other_uses(scope: Scope, repaired: dict[Node, Count], reversals: list[Node]) -> Iterator[str]:
    """A step that is picked by the count, as `y[length - 1]` is, stays right only for padding at the end."""
    counts = {count.total for count in repaired.values()}
    for node in scope.live_nodes():
        if counts.isdisjoint(node.reads) or node in repaired or node.op == "Shape" or node in reversals:
            continue
        picks = node.op.startswith("Gather") and node.input(0) not in counts
        if picks or node.op in ("Less", "LessOrEqual", "OneHot", "ReverseSequence"):
            yield (
                f"{node.mention} also goes by the sum of the mask, "
                "and was not repaired: it may still be wrong unless all padding is at the end"
            )
        elif all(tensor.dtype not in FLOATS for tensor in node.outputs):
            counts.update(node.outputs)
