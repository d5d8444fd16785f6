"""Turns the findings into the layers of a report. Names are read here for display only."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from maskfuse.graph.native import KERNEL, Native
from maskfuse.graph.operators import NATIVE_OPS
from maskfuse.graph.protos import QUANTISED_LSTM
from maskfuse.graph.view import Node, Scope
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import NATIVE_FORM, Emit, Kept, Recurrence, layer_name
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.stages import needs_lengths
from maskfuse.pipeline.confirm import Checks
from maskfuse.pipeline.mask_words import describe_mask, describe_origin
from maskfuse.prepare.find import ALREADY_FUSED
from maskfuse.prepare.findings import Findings, Replaced
from maskfuse.prepare.loops import origin_of
from maskfuse.report import Fault, Layer
from maskfuse.targets.base import NATIVE, Target
from maskfuse.workarounds.misread_ops import HAS_A_GUARD, SHARED_INPUT, is_guarded, parts_of_cell, parts_of_node
from maskfuse.workarounds.openvino_shared_input import sharing_their_input

# The statuses of layers that needed no rewrite.
UNTOUCHED = ("native", "unchanged")


class _Entry(NamedTuple):
    """A layer of the report, and the origin of its node, which is the same before and after any preparation."""

    origin: str
    layer: Layer


def layers_and_faults(
    findings: Findings, hazards: Mapping[str, list[Fault]], checks: Checks | None
) -> tuple[list[Layer], list[Fault]]:
    """Every layer with the warnings for its faults, and every fault with the name of its layer, if it has one.

    `hazards` holds the faults by the origin of their node. An inspection has no `checks`.
    """
    entries = _entries(findings, checks)
    layers = []
    faults = []
    for origin, layer in entries:
        faults_of_layer = hazards.get(origin, [])
        messages = [fault.message for fault in faults_of_layer]
        layers.append(replace(layer, warnings=(*messages, *layer.warnings)))
        faults += [replace(fault, layer=layer.name) for fault in faults_of_layer]
    listed = {entry.origin for entry in entries}
    for origin, faults_of_node in hazards.items():
        if origin not in listed:
            faults += faults_of_node
    return layers, list(dict.fromkeys(faults))


def _entries(findings: Findings, checks: Checks | None) -> list[_Entry]:
    """Every layer, those that needed no rewrite included, in the order of the graph."""
    entries = [_Entry(origin_of(kept.node), _kept_layer(kept, findings.target)) for kept in findings.kept]
    for block in findings.blocks:
        for recurrence in block.recurrences:
            entries.append(_Entry(origin_of(recurrence.node), _fused_layer(recurrence, block, findings, checks)))
    for recurrence in findings.as_wanted:
        if recurrence.form != NATIVE_FORM:
            layer = replace(_understood_layer(recurrence), status="unchanged")
            entries.append(_Entry(origin_of(recurrence.node), layer))
    entries += _untouched_entries(findings, listed={entry.origin for entry in entries})
    for replaced in findings.replaced:
        entries = _with_replaced_node(entries, replaced, checks)

    positions = {origin_of(node): index for index, node in enumerate(findings.model.scope.all_nodes())}
    return sorted(entries, key=lambda entry: positions.get(entry.origin, len(positions)))


def _status_of_rewritten(checks: Checks | None) -> Literal["fused", "fusable"]:
    return "fused" if checks else "fusable"


def _fused_layer(recurrence: Recurrence, block: Block, findings: Findings, checks: Checks | None) -> Layer:
    """The report's entry for a rewritten layer, with its lowerings, its parity and any warnings about runtimes."""
    lowerings = tuple(findings.target.lowerings(block))
    warnings: tuple[str, ...] = ()
    if NATIVE in lowerings:
        parts = parts_of_cell(recurrence.gated_cell, needs_lengths(block, recurrence))
        warnings = _warnings_of_misreading(findings, parts, has_guard=True)
    return replace(
        _understood_layer(recurrence, block),
        status=_status_of_rewritten(checks),
        parity=checks.blocks[block].parity if checks else None,
        lowerings=lowerings,
        warnings=warnings,
    )


def _with_replaced_node(entries: list[_Entry], replaced: Replaced, checks: Checks | None) -> list[_Entry]:
    """Lists a node that was written in another way as one fused layer, unless it is listed as fused or kept already."""
    node = replaced.node
    origin = origin_of(node)
    listed = [entry.layer for entry in entries if entry.origin == origin]
    if any(layer.status not in UNTOUCHED for layer in listed):
        return entries
    layer = listed[0] if listed else Layer(layer_name(node, ""), node.op.lower(), "kept")
    layer = replace(
        layer,
        status=_status_of_rewritten(checks),
        reason=None,
        lowerings=(replaced.lowering,),
        parity=checks.whole.parity if checks else None,
    )
    others = [entry for entry in entries if entry.origin != origin]
    return [*others, _Entry(origin, layer)]


def _untouched_entries(findings: Findings, listed: set[str]) -> Iterator[_Entry]:
    """The native nodes, and the loops that maskfuse wrote, whose origins are not `listed` yet.

    A native node that is only one step of a listed layer is no layer of its own.
    """
    layers_with_steps = [layer for layer in findings.layers if layer.form != NATIVE_FORM]
    nodes_of_steps = {tensor.node for layer in layers_with_steps for tensor in layer.interior}
    refusals = {kept.node: kept.refusal for kept in findings.refused_natives}

    def visit(scope: Scope, is_inside_layer: bool) -> Iterator[_Entry]:
        """Yields an entry for each native op, and each Loop that maskfuse wrote, that is not listed yet.

        It searches subgraphs too, and skips native ops that are single steps of another layer.
        """
        sharing = _left_sharing_their_input(scope, findings)
        for node in scope.live_nodes():
            origin = origin_of(node)
            is_listed = origin in listed
            is_native = node.op in NATIVE_OPS or node.op == QUANTISED_LSTM
            if is_native and not is_listed:
                is_step = node in nodes_of_steps or (is_inside_layer and Native(node).is_one_step)
                if not is_step:
                    yield _Entry(origin, _native_layer(node, findings, refusals.get(node), node in sharing))
            elif node.is_ours and node.loop and not is_listed:
                yield _Entry(origin, Layer(layer_name(node, ""), "loop", "unchanged", reason=ALREADY_FUSED))
            for body in _bodies_to_search(node, is_listed):
                yield from visit(body, is_inside_layer or is_listed)

    return visit(findings.model.scope, is_inside_layer=False)


def _left_sharing_their_input(scope: Scope, findings: Findings) -> set[Node]:
    """The native nodes of a graph whose input something else reads too, where that matters to the target."""
    # In a model that is changed anyway, each gets an input of its own.
    is_changed = bool(findings.blocks or findings.replaced)
    if is_changed or not findings.target.runs_elsewhere:
        return set()
    return {native.node for native in sharing_their_input(scope)}


def _bodies_to_search(node: Node, is_listed: bool) -> list[Scope]:
    """The subgraphs of a node that may hold a layer which is not listed yet."""
    bodies = list(node.bodies.values())
    if not node.is_ours:
        return bodies
    if is_listed:
        return []
    # Where maskfuse wrote an If that chooses by the batch, each branch is the same layer.
    return bodies[:1]


def _kept_layer(kept: Kept, target: Target) -> Layer:
    """A layer that was not rewritten. For a target that wants plain steps, such steps are listed as unchanged."""
    layer = _understood_layer(kept.recurrence) if kept.recurrence else Layer(kept.name, kept.form, "kept")
    is_plain_steps = kept.form == "unrolled" and not kept.node.scope.parent and kept.node.op not in NATIVE_OPS
    if is_plain_steps and not target.has_recurrent_ops and kept.refusal.code != "internal":
        return replace(layer, status="unchanged")
    return replace(layer, reason_code=kept.refusal.code, reason=kept.refusal.reason)


def _understood_layer(recurrence: Recurrence, block: Block | None = None) -> Layer:
    """What matching has found out about a layer, with the status `kept`. `block` is the one that it is fused in."""
    masked_output = _masked_output(recurrence, block)
    # From a zero state, holding the state and repeating the previous output are the same.
    if masked_output == "state" and not recurrence.initial[0]:
        masked_output = "previous"
    return Layer(
        name=recurrence.name,
        form=recurrence.form,
        status="kept",
        cell=recurrence.cell.kind,
        input_size=recurrence.cell.input_size,
        hidden_size=recurrence.cell.hidden_size,
        direction="reverse" if recurrence.input.reverse else "forward",
        mask=describe_mask(recurrence.mask) if recurrence.mask else None,
        masked_output=masked_output,
    )


def _masked_output(recurrence: Recurrence, block: Block | None) -> Emit | None:
    """What a masked step emits. A sequence that is read shows that best; next comes a last step that is read."""
    if not recurrence.mask:
        return None
    read = []
    if block:
        stage_inputs = [stage.source for stage in block.stages if stage.source]
        read = [output for output in (*block.outputs.values(), *stage_inputs) if recurrence in output.members]
    emits = [output.emit for output in read if output.part == "sequence"]
    if recurrence.form == NATIVE_FORM:
        emits.append("zero")
    else:
        emits += [output.emit for output in read if output.part == "step"]
        emits += [output.emit for output in recurrence.outputs if output.part == "sequence"]
    return emits[0] if emits else None


def _native_layer(node: Node, findings: Findings, refusal: Refusal | None, shares_input: bool) -> Layer:
    """A native node that stays. `refusal` says why the target could not rewrite it, if it tried."""
    native = Native(node)
    hidden_size = node.attributes.get("hidden_size")
    layer = Layer(
        name=layer_name(node, NATIVE_FORM),
        form=NATIVE_FORM,
        status="native",
        cell=node.op,
        input_size=_input_size(node),
        hidden_size=hidden_size if isinstance(hidden_size, int) else None,
        direction=native.direction or None,
    )
    if node.op == QUANTISED_LSTM:
        layer = replace(layer, form="quantised", cell="LSTM")
    else:
        layer = replace(layer, warnings=_warnings_of_source_op(native, findings, shares_input))
    if node.is_ours:
        layer = replace(layer, mask="by compaction")
    elif native.lengths:
        layer = replace(layer, mask=f"sequence_lens from {describe_origin(native.lengths)}", masked_output="zero")
    if findings.target.rewrites_native_ops:
        layer = replace(layer, reason_code=refusal.code if refusal else None, reason=_why_left(node, refusal))
    return layer


def _input_size(node: Node) -> int | None:
    """The number of features that a native node takes, if the shape of its kernel shows that."""
    kernel = node.optional(KERNEL)
    if kernel is None or kernel.rank != 3:
        return None
    # The quantised op stores its kernel transposed.
    size = kernel.dim(1 if node.op == QUANTISED_LSTM else 2)
    return size if isinstance(size, int) else None


def _why_left(node: Node, refusal: Refusal | None) -> str:
    """Why a target that rewrites native ops has left this one."""
    if node.op == QUANTISED_LSTM:
        return "it is quantised; convert the model before that is done"
    if refusal:
        return refusal.reason
    if node.is_ours:
        return ALREADY_FUSED
    return "this target has nothing to gain from a rewrite"


def _warnings_of_source_op(native: Native, findings: Findings, shares_input: bool) -> tuple[str, ...]:
    """The warnings about runtimes that misread a native op which was in the source."""
    parts = parts_of_node(native)
    if shares_input:
        parts.append(SHARED_INPUT)
    is_replaced = any(origin_of(each.node) == origin_of(native.node) for each in findings.replaced)
    return _warnings_of_misreading(findings, parts, has_guard=is_replaced or is_guarded(native))


def _warnings_of_misreading(findings: Findings, parts: list[str], has_guard: bool) -> tuple[str, ...]:
    """The target's warnings for a native op with these `parts`, which are features that some runtime misreads."""
    warnings = findings.target.warnings(parts, findings.model.opset)
    if parts and has_guard and findings.target.runs_elsewhere:
        warnings.append(HAS_A_GUARD)
    return tuple(warnings)
