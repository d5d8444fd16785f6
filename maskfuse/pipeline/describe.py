"""Puts recurrences, refusals and native nodes into words for the report. Names are read here for display only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from maskfuse.graph.fold import MOVES, REDUCTIONS
from maskfuse.graph.protos import NATIVE_OPS
from maskfuse.graph.view import Node, Tensor
from maskfuse.ir.block import Block
from maskfuse.ir.recurrence import LengthMask, Mask, Recurrence, layer_name
from maskfuse.ir.refusal import Kept
from maskfuse.pipeline.rewrite import Rewrite
from maskfuse.report import Layer, Parity
from maskfuse.targets.base import Target

_CARRIES = MOVES | {"Cast", "ReverseSequence"}
_MAKES_MASK = _CARRIES | {"Not", "Greater", *REDUCTIONS}


def layers_of(
    rewrite: Rewrite, target: Target, status: Literal["fused", "fusable"], checks: Mapping[Block, Parity]
) -> list[Layer]:
    """Every layer, the native ones included, in the order of the graph."""
    order = {node: index for index, node in enumerate(rewrite.scope.all_nodes())}
    found = [(kept.node, _kept(kept)) for kept in rewrite.kept]
    for block in rewrite.blocks:
        for recurrence in block.recurrences:
            layer = replace(_understood(recurrence, block), status=status, parity=checks.get(block))
            found.append((recurrence.node, replace(layer, warnings=tuple(target.warnings(block, recurrence)))))
    # A native node that is one step of a listed loop is not a layer of its own.
    steps = {inner for node, _ in found if node.loop for inner in node.loop.body.nodes}
    found += [(node, _native(node, target)) for node in order if node.op in NATIVE_OPS and node not in steps]
    return [layer for node, layer in sorted(found, key=lambda entry: order.get(entry[0], len(order)))]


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
        return f"step {'>=' if mask.inverted else '<'} {_source(mask.tensor)}"
    if mask.padding is not None:
        return f"{_upstream(mask.tensor, _CARRIES).name} != {mask.padding:g}"
    return _source(mask.tensor)


def _source(tensor: Tensor) -> str:
    start = _upstream(tensor, _MAKES_MASK)
    if start.node and start.op == "Equal" and len(start.node.reads) == 2:
        data, value = sorted(start.node.reads, key=lambda operand: operand.compute is not None)
        if isinstance(value.uniform, (int, float)):
            return f"{_upstream(data, _CARRIES).name} != {value.uniform:g}"
    return f"tensor {tensor.name}" if start.node else f"input {start.name}"


def _native(node: Node, target: Target) -> Layer:
    kernel, lengths = node.optional(1), node.optional(4)
    width = kernel.shape[-1] if kernel and kernel.shape else None
    units, direction = node.attributes.get("hidden_size"), node.attributes.get("direction", b"forward")
    return Layer(
        name=layer_name(node, "native"),
        form="native",
        status="native",
        cell=node.op,
        input_size=width if isinstance(width, int) else None,
        hidden_size=units if isinstance(units, int) else None,
        direction=direction.decode(errors="replace") if isinstance(direction, bytes) else None,
        mask=f"sequence_lens from {_source(lengths)}" if lengths else None,
        masked_output="zero" if lengths else None,
        warnings=tuple(target.native_warnings(node)),
    )
