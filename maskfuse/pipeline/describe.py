"""Puts recurrences, refusals and native nodes into words for the report. Names are read here for display only."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

from maskfuse.graph.fold import MOVES, REDUCTIONS
from maskfuse.graph.protos import NATIVE_OPS, QUANTISED_LSTM
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import NATIVE_FORM, LengthMask, Mask, Recurrence, layer_name
from maskfuse.ir.refusal import Kept, Refusal
from maskfuse.match.lengths import compacting_masks
from maskfuse.pipeline.hazards import hazards_of
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.pipeline.selection import is_choice_by_batch
from maskfuse.report import Layer, Parity
from maskfuse.targets.base import Target

_CARRIES = MOVES | {"Cast", "ReverseSequence", "TopK"}
_MAKES_MASK = _CARRIES | {"Not", "Greater", *REDUCTIONS}


def layers_of(
    rewrite: Rewrite, target: Target, status: Literal["fused", "fusable"], checks: Mapping[Block, Parity]
) -> list[Layer]:
    """Every layer, those that needed no rewrite included, in the order of the graph."""
    order = {node: index for index, node in enumerate(rewrite.scope.all_nodes())}
    found = [(kept.node, _kept(kept)) for kept in rewrite.kept]
    fused = [(recurrence, block) for block in rewrite.blocks for recurrence in block.recurrences]
    for recurrence, block in fused:
        layer = replace(_understood(recurrence, block), status=status, parity=checks.get(block))
        found.append((recurrence.node, replace(layer, warnings=tuple(target.warnings(block, recurrence)))))
    plain = (recurrence for recurrence in rewrite.left if recurrence.form != NATIVE_FORM)
    found += [(recurrence.node, replace(_understood(recurrence, None), status="unchanged")) for recurrence in plain]

    # A native node that is one step of a listed layer is not a layer of its own.
    listed = {node for node, _ in found} | {inner for node, _ in found if node.loop for inner in node.loop.body.nodes}
    listed |= {tensor.node for recurrence, _ in fused for tensor in recurrence.interior if tensor.node}
    listed |= {inner for node in order if is_choice_by_batch(node) for inner in _other_ways(node)}
    refusals = {kept.node: kept.refusal for kept in rewrite.unchanged}
    for node in order:
        if (node.op in NATIVE_OPS or node.op == QUANTISED_LSTM) and node not in listed:
            found.append((node, _native(node, target, refusals.get(node))))

    hazards = hazards_of(rewrite)
    found = [(node, replace(layer, warnings=(*layer.warnings, *hazards.get(node, ())))) for node, layer in found]
    return [layer for node, layer in sorted(found, key=lambda entry: order.get(entry[0], len(order)))]


def _other_ways(choice: Node) -> Iterator[Node]:
    """The first branch stands for the layer."""
    return list(choice.bodies.values())[1].all_nodes()


def _kept(kept: Kept) -> Layer:
    layer = (
        _understood(kept.recurrence, None)
        if kept.recurrence
        else Layer(layer_name(kept.node, kept.form), kept.form, "kept")
    )
    return replace(layer, reason_code=kept.refusal.code, reason=kept.refusal.reason)


def _understood(recurrence: Recurrence, block: Block | None) -> Layer:
    used = (
        [output.emit for output in block.outputs.values() if recurrence in output.members and output.part != "cell"]
        if block
        else []
    )
    emits = used or [output.emit for output in recurrence.outputs if output.part == "sequence"]
    emit = emits[0] if emits and recurrence.mask else None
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
        masked_output="previous" if emit == "state" and not recurrence.initial_hidden else emit,
    )


def _upstream(tensor: Tensor, through: frozenset[str]) -> Tensor:
    tensor = tensor.origin
    while tensor.node and tensor.op in through and tensor.node.reads:
        tensor = tensor.node.reads[0].origin
    return tensor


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
        data, value = sorted(start.node.reads, key=lambda operand: operand.compute is not None)
        if isinstance(value.uniform, (int, float)):
            return f"{_upstream(data, _CARRIES).name} != {value.uniform:g}"
    return f"tensor {tensor.name}" if start.node else f"input {start.name}"


def _why_left(node: Node, refusal: Refusal | None) -> str:
    if refusal:
        return refusal.reason
    if node.op == QUANTISED_LSTM:
        return "it is quantised; convert the model before that is done"
    if compacting_masks(node.input(0)):
        return "maskfuse has fused it already; for another target, convert the original model"
    return "this target has nothing to gain from a rewrite"


def _native(node: Node, target: Target, refusal: Refusal | None) -> Layer:
    """`refusal` is why the target could not rewrite it."""
    refusal = refusal if target.rewrites_native_ops else None
    kernel, lengths, is_quantised = node.optional(1), node.optional(4), node.op == QUANTISED_LSTM
    width = kernel.shape[1 if is_quantised else 2] if kernel and kernel.shape and kernel.rank == 3 else None
    units, direction = node.attributes.get("hidden_size"), node.attributes.get("direction", b"forward")
    warnings = [] if is_quantised else target.native_warnings(node)
    if lengths and not target.allows_lengths:
        warnings.append("it keeps its sequence_lens, which some runtimes ignore or refuse")
    return Layer(
        name=layer_name(node, NATIVE_FORM),
        form="quantised" if is_quantised else NATIVE_FORM,
        status="native",
        cell="LSTM" if is_quantised else node.op,
        input_size=width if isinstance(width, int) else None,
        hidden_size=units if isinstance(units, int) else None,
        direction=direction.decode(errors="replace") if isinstance(direction, bytes) else None,
        mask=f"sequence_lens from {_source(lengths)}" if lengths else None,
        masked_output="zero" if lengths else None,
        reason_code=refusal.code if refusal else None,
        reason=_why_left(node, refusal) if target.rewrites_native_ops else None,
        warnings=tuple(warnings),
    )
