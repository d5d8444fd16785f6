"""Sees a forward layer over a reversed sequence as the backward layer that it is.

cuDNN and TensorFlow 1 run only forwards, so their exporters put a ReverseSequence before and after the layer. Several
runtimes have no such operator, and it hides that the layer is one of a pair.
"""

from __future__ import annotations

from dataclasses import replace

from maskfuse.graph.layout import layout_change_of
from maskfuse.graph.protos import INDEX_TYPES
from maskfuse.graph.view import Node, Tensor, before
from maskfuse.ir.recurrence import LengthMask, Output, Recurrence, Sequence


def without_reversals(recurrence: Recurrence) -> Recurrence:
    if not recurrence.input.tensor.name or not recurrence.input.is_whole(recurrence.steps):
        return recurrence
    source = _upstream(recurrence.input)
    # The outputs of a bidirectional node have the forward direction first, so the two must not change places.
    if recurrence.bidirectional_node and source.reverse != recurrence.input.reverse:
        return recurrence
    recurrence = replace(recurrence, input=source)
    if recurrence.bidirectional_node:
        return recurrence
    return _backward_within_lengths(recurrence) or recurrence


def _upstream(source: Sequence) -> Sequence:
    """The same steps, in the tensor before those that only swap the axes or flip time."""
    while (change := layout_change_of(source.tensor)) and change.source.rank == 3:
        if change.flips not in (None, int(source.batch_major)):
            break
        if change.flips is not None:
            source = replace(source, first=source.length - 1 - source.first, reverse=not source.reverse)
        source = replace(source, tensor=change.source, batch_major=source.batch_major != change.swaps)
    return source


def _backward_within_lengths(recurrence: Recurrence) -> Recurrence | None:
    source, mask = recurrence.input, recurrence.mask
    if not isinstance(mask, LengthMask) or mask != LengthMask(mask.tensor) or source.reverse:
        return None
    reversal = source.tensor.node
    if not reversal or not _reverses(reversal, mask, source.batch_major):
        return None
    outputs: list[Output] = []
    for output in recurrence.outputs:
        if output.part != "sequence":
            if output.emit == "zero" or output.step >= 0:
                return None
            outputs.append(output)
        elif output.tensor in output.tensor.scope.live or not output.tensor.name:
            is_plain = output.tensor.name and output.emit == "zero" and not output.reverse and output.stack_axis is None
            restored = _restored(output, mask) if is_plain else None
            if restored is None:
                return None
            outputs += restored
    backward = replace(source, tensor=reversal.input(0).origin).mirrored(recurrence.steps)
    return replace(recurrence, input=_upstream(backward), mask=mask.mirrored(recurrence.steps), outputs=tuple(outputs))


def _restored(output: Output, mask: LengthMask) -> list[Output] | None:
    """The tensors that hold the sequence reversed back, unless something reads it as it is."""
    found: list[Output] = []
    pending = [output]
    while pending:
        current = pending.pop()
        if current.tensor in current.tensor.scope.outputs:
            return None
        for user in current.tensor.users:
            result = user.outputs[0]
            if result not in result.scope.live and len(user.outputs) == 1:
                continue
            if _reverses(user, mask, current.batch_major):
                found.append(replace(current, tensor=result, reverse=True))
                continue
            change = layout_change_of(result) if result.rank == 3 else None
            if not change or change.flips is not None:
                return None
            pending.append(replace(current, tensor=result, batch_major=current.batch_major != change.swaps))
    return found


def _reverses(node: Node, mask: LengthMask, batch_major: bool) -> bool:
    if node.op != "ReverseSequence" or node.attributes.get("time_axis", 0) != batch_major:
        return False
    return _before_casts(node.input(1)) is _before_casts(mask.tensor)


def _before_casts(lengths: Tensor) -> Tensor:
    return before(
        lengths, lambda node: node.op == "Cast" and {node.input(0).dtype, node.outputs[0].dtype} <= INDEX_TYPES
    )
