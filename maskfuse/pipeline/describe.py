"""Puts recurrences, refusals and native nodes into words for the report. Names are read here for display only."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from maskfuse.graph.fold import REDUCTIONS
from maskfuse.graph.names import NEW_PREFIX
from maskfuse.graph.native import KERNEL, Native
from maskfuse.graph.operators import MOVES, NATIVE_OPS
from maskfuse.graph.protos import QUANTISED_LSTM
from maskfuse.graph.view import Node, Scope, Tensor, before, upstream
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import NATIVE_FORM, Emit, Kept, LengthMask, Mask, Recurrence, layer_name
from maskfuse.ir.refusal import Refusal
from maskfuse.lower.stages import needs_lengths
from maskfuse.pipeline.confirm import Checks
from maskfuse.prepare.find import ALREADY_FUSED
from maskfuse.prepare.findings import Findings
from maskfuse.prepare.loops import origin_of
from maskfuse.report import Fault, Layer
from maskfuse.targets.base import NATIVE, Target
from maskfuse.workarounds.misread_ops import HAS_A_GUARD, SHARED_INPUT, is_guarded, parts_of_cell, parts_of_node
from maskfuse.workarounds.openvino_shared_input import sharing_their_input

UNTOUCHED = ("native", "unchanged")
_CARRIES = MOVES | {"Cast", "ReverseSequence", "TopK"}
_MAKES_MASK = _CARRIES | {"Not", "Greater", *REDUCTIONS}


def layers_and_faults(
    findings: Findings, hazards: Mapping[str, list[Fault]], checks: Checks | None
) -> tuple[list[Layer], list[Fault]]:
    """Gives each layer the warnings for its faults, and each fault the name of its layer, if it has one."""
    layers, faults = [], []
    without_layer = dict(hazards)
    for node, layer in _layers(findings, checks):
        own = hazards.get(origin_of(node), [])
        without_layer.pop(origin_of(node), None)
        messages = [fault.message for fault in own]
        layers.append(replace(layer, warnings=(*messages, *layer.warnings)))
        faults += [replace(fault, layer=layer.name) for fault in own]
    for own in without_layer.values():
        faults += own
    return layers, list(dict.fromkeys(faults))


def _layers(findings: Findings, checks: Checks | None) -> list[tuple[Node, Layer]]:
    """Every layer, those that needed no rewrite included, in the order of the graph. An inspection has no checks."""
    target = findings.target
    found = [(kept.node, _kept(kept, target)) for kept in findings.kept]
    for block in findings.blocks:
        lowerings, parity = tuple(target.lowerings(block)), checks.blocks[block].parity if checks else None
        for each in block.recurrences:
            parts = parts_of_cell(each.gated_cell, needs_lengths(block, each)) if NATIVE in lowerings else None
            warnings = () if parts is None else _warnings(findings, parts, has_guard=True)
            layer = replace(_understood(each, block), status="fused" if checks else "fusable", parity=parity)
            found.append((each.node, replace(layer, lowerings=lowerings, warnings=warnings)))
    plain = (layer for layer in findings.as_wanted if layer.form != NATIVE_FORM)
    found += [(layer.node, replace(_understood(layer, None), status="unchanged")) for layer in plain]
    found += _untouched(findings, {origin_of(node) for node, _ in found})

    for node, lowering in findings.replaced:
        same = [entry for entry in found if origin_of(entry[0]) == origin_of(node)]
        if all(layer.status in UNTOUCHED for _, layer in same):
            layer = same[0][1] if same else Layer(layer_name(node, ""), node.op.lower(), "kept")
            layer = replace(layer, status="fused" if checks else "fusable", reason=None, lowerings=(lowering,))
            found = [entry for entry in found if entry not in same]
            found.append((node, replace(layer, parity=checks.whole.parity if checks else None)))

    order = {origin_of(node): index for index, node in enumerate(findings.model.scope.all_nodes())}
    found.sort(key=lambda entry: order.get(origin_of(entry[0]), len(order)))
    return found


def _untouched(findings: Findings, listed: set[str]) -> Iterator[tuple[Node, Layer]]:
    """The native nodes, and the loops that maskfuse wrote. A node that is one step of a listed layer is no layer."""
    steps = {tensor.node for layer in findings.layers if layer.form != NATIVE_FORM for tensor in layer.interior}
    refusals = {kept.node: kept.refusal for kept in findings.refused_natives}

    def visit(scope: Scope, is_in_layer: bool) -> Iterator[tuple[Node, Layer]]:
        for node in scope.live_nodes():
            is_listed = origin_of(node) in listed
            if node.op in (*NATIVE_OPS, QUANTISED_LSTM) and not is_listed and node not in steps:
                if not (is_in_layer and Native(node).is_one_step):
                    yield node, _native(node, findings, refusals.get(node))
            elif node.is_ours and node.loop and not is_listed:
                yield node, Layer(layer_name(node, ""), "loop", "unchanged", reason=ALREADY_FUSED)
            # Each branch of a choice by the batch is the same layer.
            for body in list(node.bodies.values())[: (0 if is_listed else 1) if node.is_ours else None]:
                yield from visit(body, is_in_layer or is_listed)

    return visit(findings.model.scope, False)


def _kept(kept: Kept, target: Target) -> Layer:
    layer = _understood(kept.recurrence, None) if kept.recurrence else Layer(kept.name, kept.form, "kept")
    is_plain = kept.form == "unrolled" and not kept.node.scope.parent and kept.node.op not in NATIVE_OPS
    if is_plain and not target.has_recurrent_ops and kept.refusal.code != "internal":
        return replace(layer, status="unchanged")
    return replace(layer, reason_code=kept.refusal.code, reason=kept.refusal.reason)


def _masked_output(recurrence: Recurrence, block: Block | None) -> Emit | None:
    """What a masked step emits. A last output says that only where no sequence is read."""
    if not recurrence.mask:
        return None
    used = [*block.outputs.values(), *(stage.source for stage in block.stages if stage.source)] if block else []
    own = [output for output in used if recurrence in output.members]
    emits = [output.emit for output in own if output.part == "sequence"]
    if recurrence.form != NATIVE_FORM:
        emits += [output.emit for output in own if output.part == "step"]
        emits += [output.emit for output in recurrence.outputs if output.part == "sequence"]
    else:
        emits.append("zero")
    return emits[0] if emits else None


def _understood(recurrence: Recurrence, block: Block | None) -> Layer:
    emit = _masked_output(recurrence, block)
    return Layer(
        name=recurrence.name,
        form=recurrence.form,
        status="kept",
        cell=recurrence.cell.kind,
        input_size=recurrence.cell.input_size,
        hidden_size=recurrence.cell.hidden_size,
        direction="reverse" if recurrence.input.reverse else "forward",
        mask=_mask(recurrence.mask) if recurrence.mask else None,
        # From a zero state, holding the state and repeating the previous output are the same.
        masked_output="previous" if emit == "state" and not recurrence.initial[0] else emit,
    )


def _upstream(tensor: Tensor, through: frozenset[str]) -> Tensor:
    return before(tensor, lambda node: node.op in through)


def _mask(mask: Mask) -> str:
    if isinstance(mask, LengthMask):
        return f"step {'>=' if mask.inverted else '<'} {_lengths(mask.tensor)}"
    if mask.padding is not None:
        return f"{_upstream(mask.tensor, _CARRIES).name} != {mask.padding:g}"
    return _source(mask.tensor)


def _lengths(tensor: Tensor) -> str:
    return f"sum({_source(tensor)})" if _upstream(tensor, _CARRIES).op == "ReduceSum" else _source(tensor)


def _source(tensor: Tensor) -> str:
    start = _upstream(tensor, _MAKES_MASK)
    if start.node and start.op == "Equal" and len(start.node.reads) == 2:
        data, value = sorted(start.node.reads, key=lambda operand: operand.is_constant)
        if isinstance(value.uniform, (int, float)):
            return f"{_upstream(data, _CARRIES).name} != {value.uniform:g}"
    if tensor.name.startswith(NEW_PREFIX):  # that name would tell the user nothing
        sources = upstream([tensor], lambda node: node.op != "Shape")
        return "from " + ", ".join(f"input {each.name}" for each in sources if each.varies and not each.node)
    return f"tensor {tensor.name}" if start.node else f"input {start.name}"


def _why_left(node: Node, refusal: Refusal | None) -> str:
    if node.op == QUANTISED_LSTM:
        return "it is quantised; convert the model before that is done"
    return (
        refusal.reason
        if refusal
        else ALREADY_FUSED
        if node.is_ours
        else "this target has nothing to gain from a rewrite"
    )


def _native(node: Node, findings: Findings, refusal: Refusal | None) -> Layer:
    """`refusal` is why the target could not rewrite it."""
    target, native, is_quantised = findings.target, Native(node), node.op == QUANTISED_LSTM
    lengths = None if node.is_ours else native.lengths
    kernel, units = node.optional(KERNEL), node.attributes.get("hidden_size")
    width = kernel.shape[1 if is_quantised else 2] if kernel and kernel.shape and kernel.rank == 3 else None
    return Layer(
        name=layer_name(node, NATIVE_FORM),
        form="quantised" if is_quantised else NATIVE_FORM,
        status="native",
        cell="LSTM" if is_quantised else node.op,
        input_size=width if isinstance(width, int) else None,
        hidden_size=units if isinstance(units, int) else None,
        direction=native.direction or None,
        mask="by compaction" if node.is_ours else f"sequence_lens from {_source(lengths)}" if lengths else None,
        masked_output="zero" if lengths else None,
        reason_code=refusal.code if refusal and target.rewrites_native_ops else None,
        reason=_why_left(node, refusal) if target.rewrites_native_ops else None,
        warnings=() if is_quantised else _warnings_of_node(native, findings),
    )


def _warnings_of_node(native: Native, findings: Findings) -> tuple[str, ...]:
    """For a native op that was in the source."""
    parts = parts_of_node(native)
    # In a model that is changed anyway, the op gets an input of its own.
    is_changed = bool(findings.blocks or findings.replaced)
    if findings.target.runs_elsewhere and not is_changed and native in sharing_their_input(native.node.scope):
        parts.append(SHARED_INPUT)
    is_replaced = any(origin_of(each.node) == origin_of(native.node) for each in findings.replaced)
    return _warnings(findings, parts, has_guard=is_replaced or is_guarded(native))


def _warnings(findings: Findings, parts: list[str], has_guard: bool) -> tuple[str, ...]:
    """For a native op with these parts that some runtime misreads."""
    warnings = findings.target.warnings(parts, findings.model.opset)
    if parts and has_guard and findings.target.runs_elsewhere:
        warnings.append(HAS_A_GUARD)
    return tuple(warnings)
