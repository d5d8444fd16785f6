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
    """The same layer, reading its input from before any nodes that only transpose or reverse that input."""
    if not recurrence.input.tensor.name or not recurrence.input.is_whole(recurrence.steps):
        return recurrence
    source = _before_layout_changes(recurrence.input)
    if recurrence.bidirectional_node:
        # The outputs of a bidirectional node have the forward direction first, so the two must not change places.
        keeps_direction = source.reverse == recurrence.input.reverse
        return replace(recurrence, input=source) if keeps_direction else recurrence
    recurrence = replace(recurrence, input=source)
    return _as_backward_layer(recurrence) or recurrence


def _before_layout_changes(sequence: Sequence) -> Sequence:
    """The same steps in the same order, read from before the nodes that only swap the axes or reverse time."""
    while True:
        change = layout_change_of(sequence.tensor)
        if not change or change.source.rank != 3 or change.flips not in (None, sequence.steps_axis):
            return sequence
        if change.flips is not None:
            sequence = replace(sequence, first=sequence.length - 1 - sequence.first, reverse=not sequence.reverse)
        if change.swaps:
            sequence = replace(sequence, batch_major=not sequence.batch_major)
        sequence = replace(sequence, tensor=change.source)


def _as_backward_layer(recurrence: Recurrence) -> Recurrence | None:
    """A forward layer between two ReverseSequence nodes over its own lengths, as one backward layer. Otherwise None."""
    source = recurrence.input
    mask = recurrence.mask
    if source.reverse or not isinstance(mask, LengthMask) or mask != LengthMask(mask.tensor):
        return None
    reversal = source.tensor.node
    if not reversal or not _reverses_within_lengths(reversal, mask, source.batch_major):
        return None
    outputs: list[Output] = []
    for output in recurrence.outputs:
        replacements = _outputs_of_backward_layer(output, mask)
        if replacements is None:
            return None
        outputs += replacements
    backward = replace(source, tensor=reversal.input(0).origin).mirrored(recurrence.steps)
    return replace(
        recurrence,
        input=_before_layout_changes(backward),
        mask=mask.mirrored(recurrence.steps),
        outputs=tuple(outputs),
    )


def _outputs_of_backward_layer(output: Output, mask: LengthMask) -> list[Output] | None:
    """What the backward layer gives in place of one output of the forward layer. None if it cannot give that output.

    The two layers run the same valid steps, but the backward one meets the padding first.
    """
    if output.part != "sequence":
        is_final_state = output.emit != "zero" and output.step < 0
        return [output] if is_final_state else None
    tensor = output.tensor
    if not tensor.name:
        return None  # the next cell in the same loop reads these steps as they are
    if tensor not in tensor.scope.live:
        return []
    if output.emit != "zero" or output.reverse or output.stack_axis is not None:
        return None
    return _reversed_back(output, mask)


def _reversed_back(output: Output, mask: LengthMask) -> list[Output] | None:
    """The results of the ReverseSequence nodes that put a layer's sequence back in order.

    None if anything reads the sequence while it is still reversed. Transposes on the way are followed.
    """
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
            if _reverses_within_lengths(user, mask, current.batch_major):
                found.append(replace(current, tensor=result, reverse=True))
                continue
            change = layout_change_of(result) if result.rank == 3 else None
            if not change or change.flips is not None:
                return None
            batch_major = not current.batch_major if change.swaps else current.batch_major
            pending.append(replace(current, tensor=result, batch_major=batch_major))
    return found


def _reverses_within_lengths(node: Node, mask: LengthMask, batch_major: bool) -> bool:
    """Whether a node is a ReverseSequence along the steps, with the same lengths as the mask."""
    steps_axis = 1 if batch_major else 0
    if node.op != "ReverseSequence" or node.attributes.get("time_axis", 0) != steps_axis:
        return False
    return _before_integer_casts(node.input(1)) is _before_integer_casts(mask.tensor)


def _before_integer_casts(lengths: Tensor) -> Tensor:
    """The lengths as they were before any casts between int32 and int64."""

    def is_integer_cast(node: Node) -> bool:
        return node.op == "Cast" and node.input(0).dtype in INDEX_TYPES and node.outputs[0].dtype in INDEX_TYPES

    return before(lengths, is_integer_cast)
