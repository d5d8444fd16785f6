"""Gives a native node whose `sequence_lens` is the sum of a mask the mask itself, as Keras has it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import ModelProto

from maskfuse.adapt.draft import Draft
from maskfuse.adapt.plain_loop import Stepped, flags_of, matrix_of, write_loop, zero_state
from maskfuse.errors import MaskfuseError
from maskfuse.graph.fold import slice_ranges
from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.protos import FLOATS, NATIVE_OPS, QUANTISED_LSTM
from maskfuse.graph.view import Node, NotKnown, Scope, Tensor
from maskfuse.ir.recurrence import NATIVE_FORM, Emit, Recurrence, layer_name
from maskfuse.ir.refusal import Kept
from maskfuse.lower.native import States
from maskfuse.match.forms import native
from maskfuse.match.lengths import SummedMask, summed_lengths, summed_mask


@dataclass(frozen=True)
class RepairedLayer:
    node: Node
    mask: SummedMask
    # In the repaired model: the flags of the steps that the node's input holds.
    valid: Stepped
    # Whether that input runs against the model's time.
    is_flipped: bool


@dataclass(frozen=True)
class Repair:
    draft: Draft
    layers: list[RepairedLayer]
    warnings: list[str]


def faulty_nodes(scope: Scope) -> dict[Node, SummedMask]:
    natives = (node for node in scope.all_nodes() if node.op in (*NATIVE_OPS, QUANTISED_LSTM))
    live = (node for node in natives if not node.scope.live.isdisjoint(node.outputs))
    return {node: mask for node in live if (mask := summed_mask(node)) and not mask.is_compacted}


def repair(model: ModelProto, scope: Scope) -> Repair:
    """Raises if any such node would be left as it is."""
    draft, masks = Draft(model), faulty_nodes(scope)
    directions = {node: _directions(node, scope) for node in masks}
    ways: dict[Tensor, set[bool]] = {}
    for node, recurrences in directions.items():
        own = {recurrence.input.reverse != _is_flipped(node.input(0)) for recurrence in recurrences}
        ways.setdefault(_before_layout(node.input(0)), set()).update(own)

    layers = []
    for node in scope.nodes:
        if node in masks:
            # Bidirectional sets zero_output_for_mask on both of its layers.
            emit: Emit = "zero" if len(ways[_before_layout(node.input(0))]) == 2 else "previous"
            layers.append(_rewrite(draft, node, directions[node], masks[node], emit))
        elif _reverses_within(node, masks):
            draft.define(node.outputs[0], draft.builder.flip(node.input(0).name, node.attributes.get("time_axis", 0)))
        else:
            draft.keep(node.proto)
    return Repair(draft, layers, list(_other_uses(scope, masks)))


def _directions(node: Node, scope: Scope) -> list[Recurrence]:
    if node.op == QUANTISED_LSTM:
        obstacle = "it is quantised; repair the model before it is quantised"
    elif node.scope is not scope:
        obstacle = "it is inside a Loop, Scan or If"
    else:
        found = [finding for search in native.searches(scope) if search.node is node for finding in search.run()]
        if not (kept := [finding for finding in found if isinstance(finding, Kept)]):
            return [finding for finding in found if isinstance(finding, Recurrence)]
        obstacle = kept[0].refusal.reason
    raise MaskfuseError(
        f"cannot repair layer {layer_name(node, NATIVE_FORM)!r}, whose sequence_lens is the sum of a mask: {obstacle}"
    )


def _rewrite(draft: Draft, node: Node, recurrences: list[Recurrence], mask: SummedMask, emit: Emit) -> RepairedLayer:
    builder, x, is_flipped = draft.builder, Stepped(node.input(0).name, 0), _is_flipped(node.input(0))
    valid = Stepped(flags_of(builder, mask.tensor, None, mask.inverted), int(mask.batch_major))
    if is_flipped != _is_flipped(mask.tensor):  # a sum is the same either way round
        valid = Stepped(builder.flip(*valid), valid.axis)
    sequences, finals = [], []
    for recurrence in recurrences:
        given = (recurrence.initial_hidden, recurrence.initial_cell)[: 1 + (node.op == "LSTM")]
        initial = (matrix_of(builder, state) if state else zero_state(builder, recurrence, x) for state in given)
        run = write_loop(draft, recurrence, x, valid, States(*initial), [emit])
        sequences.append(builder.flip(run.sequences[emit], 0) if recurrence.input.reverse else run.sequences[emit])
        finals.append(run.final)

    sequence, *states = node.outputs
    draft.define(sequence, builder.concat([builder.unsqueeze(part, 1) for part in sequences], 1))
    for tensor, parts in zip(states, zip(*finals, strict=True), strict=False):
        draft.define(tensor, builder.concat([builder.unsqueeze(part, 0) for part in parts], 0))
    return RepairedLayer(node, mask, valid, is_flipped)


def _reverses_within(node: Node, masks: dict[Node, SummedMask]) -> bool:
    """Whether it turns each row's first `sum(mask)` steps round, to make a backward layer of a forward one."""
    summed = summed_lengths(node.input(1)) if node.op == "ReverseSequence" else None
    return summed is not None and summed in masks.values()


def _is_flipped(tensor: Tensor) -> bool:
    """Whether an odd number of reversals lies between the model's input and the tensor."""
    flipped = False
    while (node := tensor.origin.node) and (varying := [operand for operand in node.reads if operand.varies]):
        flipped ^= node.op == "ReverseSequence" or (node.op == "Slice" and _slices_backwards(node))
        tensor = varying[0]
    return flipped


def _slices_backwards(node: Node) -> bool:
    try:
        return any(axis < 2 and step == -1 for axis, (*_, step) in slice_ranges(node).items())
    except (NotKnown, ValueError):
        return False


def _before_layout(tensor: Tensor) -> Tensor:
    while True:
        if change := layout_change_of(tensor):
            tensor = change.source
        elif tensor.node and tensor.op == "ReverseSequence":
            tensor = tensor.node.input(0)
        else:
            return tensor


def _other_uses(scope: Scope, masks: dict[Node, SummedMask]) -> Iterator[str]:
    """A step that is picked by the count, as `y[length - 1]` is, stays right only for padding at the end."""
    counts = {mask.total for mask in masks.values()}
    for node in scope.live_nodes():
        if counts.isdisjoint(node.reads) or node in masks or node.op == "Shape" or _reverses_within(node, masks):
            continue
        picks = node.op.startswith("Gather") and node.input(0) not in counts
        if picks or node.op in ("Less", "LessOrEqual", "OneHot", "ReverseSequence"):
            yield (
                f"the {node.op} node {node.proto.name or node.outputs[0].name!r} also goes by the sum of the mask, "
                "and was not repaired: it may still be wrong unless all padding is at the end"
            )
        elif all(tensor.dtype not in FLOATS for tensor in node.outputs):
            counts.update(node.outputs)
